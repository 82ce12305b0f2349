"""Times an epoch against a padded all-pairs LambdaRank loss, and serving against eager torch. One thread."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from benchmarks.generated import mslr_shaped
from benchmarks.machine import cpu_name, print_table
from benchmarks.padded_loss import padded_lambdarank
from rerank_server.core.networks.encoding import Encoding
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.fitting import Fit, RunOptions
from rerank_trainer.neural.export import load_weights
from rerank_trainer.neural.loop import Descent
from rerank_trainer.neural.network import Network, Shape
from rerank_trainer.neural.params import NeuralParams
from rerank_trainer.neural.share import Share
from rerank_trainer.neural.tasks import tasks_of
from rerank_trainer.neural.training import train_network
from rerank_trainer.neural.transforms import fit_encoding

N_QUERIES = 2000


def lists_of(size: int, n_features: int) -> RankingDataset:
    """All lists have one length, so the padded loss wastes nothing."""
    data = mslr_shaped(N_QUERIES * size, n_features=n_features)
    return replace(data, offsets=np.arange(N_QUERIES + 1) * size, query_ids=np.arange(N_QUERIES))


def padded_epoch(
    data: RankingDataset, encoding: Encoding, shape: Shape, params: NeuralParams
) -> Callable[[], None]:
    """The same network, batches, noise, clipping and averaging. Its inputs are encoded before the timing."""
    inputs = torch.from_numpy(encoding(data.features)).view(data.n_queries, -1, shape.n_inputs)
    gains = torch.from_numpy(2**data.labels - 1).float().view(data.n_queries, -1)
    network, is_real = Network(shape), torch.ones_like(gains, dtype=torch.bool)
    optimizer = torch.optim.AdamW(network.parameters(), params.learning_rate, fused=True)
    averaged = torch.optim.swa_utils.AveragedModel(
        network, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn()
    )

    def run() -> None:
        for batch in torch.randperm(data.n_queries).split(params.batch_queries):
            rows = inputs[batch]
            if params.noise:
                rows += params.noise * torch.randn_like(rows)
            optimizer.zero_grad()
            padded_lambdarank(network(rows)[..., 0], gains[batch], is_real[batch]).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), params.max_grad_norm)
            optimizer.step()
            averaged.update_parameters(network)

    return run


def medians(calls: list[Callable[[], object]], n_rounds: int) -> np.ndarray:
    """The calls take turns, and the first round only warms up."""
    seconds = np.zeros((n_rounds + 1, len(calls)))
    for row in seconds:
        for at, call in enumerate(calls):
            started = time.perf_counter()
            call()
            row[at] = time.perf_counter() - started
    return np.median(seconds[1:], axis=0)


def epoch_row(size: int, n_features: int, noise: float | None) -> list[object]:
    data = lists_of(size, n_features)
    params = NeuralParams(noise=noise).resolved(data.n_rows, data.n_queries)
    encoding = fit_encoding(data, params.input_transform)
    shape = Shape(encoding.n_inputs, tuple(params.hidden), 1, False)
    tasks = tasks_of(Fit.of(data, None, params, None), params)
    ours = Descent(Network(shape), encoding, Share.of(data), tasks, params)
    own, padded = medians([lambda: ours.run_epoch(0), padded_epoch(data, encoding, shape, params)], 5)
    return [
        size,
        n_features,
        "on" if params.noise else "off",
        f"{own * 1e3:.0f}",
        f"{padded * 1e3:.0f}",
        f"{padded / own:.1f}x",
    ]


def serving_row(n_features: int) -> list[object]:
    data = lists_of(24, n_features)
    model = train_network(data, None, NeuralParams(epochs=2), RunOptions(n_jobs=1))
    encoding, n_inputs = model.encoding, model.encoding.n_inputs
    load_weights(
        network := Network(Shape(n_inputs, tuple(model.facts["params"]["hidden"]), 1, False)), model.graph
    )
    starts, slopes = torch.from_numpy(encoding.knots[0, :, :, :n_features]).unbind(1)
    centres, factors = torch.from_numpy(encoding.scales[0, :, :n_features])

    @torch.inference_mode()
    def eager(rows: np.ndarray) -> np.ndarray:
        sums = ((torch.from_numpy(rows)[:, None] - starts) * slopes).clamp_(0, 1).sum(1)
        return network(((sums - centres) * factors).nan_to_num_())[:, 0].numpy()

    @torch.inference_mode()
    def on_our_encoding(rows: np.ndarray) -> np.ndarray:
        return network(torch.from_numpy(encoding(rows)))[:, 0].numpy()

    lists = np.split(data.features[:10_000], 100)
    calls = [
        lambda score=score: [score(rows) for rows in lists] for score in (model.score, eager, on_our_encoding)
    ]
    own, *others = medians(calls, 15) / len(lists) * 1e6
    error = np.abs(model.score(data.features) - eager(data.features)).max()
    return [n_features, f"{own:.0f}", *(f"{each:.0f} ({each / own:.1f}x)" for each in others), f"{error:.0e}"]


def main() -> None:
    torch.set_num_threads(1)
    print(f"{cpu_name()}. An epoch of {N_QUERIES:,} generated queries:")
    rows = (epoch_row(size, width, noise) for size in (24, 120) for width in (21, 136) for noise in (None, 0))
    print_table(["Documents", "Features", "Noise", "Ours, ms", "Padded, ms", "Ratio"], rows)
    print("\nScoring 100 documents, in microseconds:")
    header = ["Features", "Ours", "Eager torch", "Eager torch after our encoding", "Largest difference"]
    print_table(header, map(serving_row, (21, 136)))


if __name__ == "__main__":
    main()
