"""Gradient descent on a network, an epoch at a time."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.optim.adamw import adamw

from rerank_server.core.errors import RerankError
from rerank_server.core.networks.encoding import Encoding
from rerank_trainer.neural.network import Network
from rerank_trainer.neural.params import NetworkParams
from rerank_trainer.neural.share import Share
from rerank_trainer.neural.tasks import Tasks

_WARM_UP_SHARE, _AVERAGED_SHARE = 0.05, 0.1
_SCORED_ROWS, _NOISE_POOL = 8192, 2**20


class DivergedError(ArithmeticError):
    """The loss or a weight is no longer finite."""


class Descent:
    """AdamW with a warm-up and a cosine schedule, clipped gradients and a moving average of the weights.

    Workers all draw the same batches, and each runs the network on the queries that it holds. With `add`
    they sum their scores, and then their gradients, so they take the steps that one machine would.

    Attributes:
        averaged: The network to validate and to keep.
    """

    def __init__(
        self,
        network: Network,
        encoding: Encoding,
        train: Share,
        tasks: Tasks,
        params: NetworkParams,
        add: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        self._device, self._add, self._sizes = _device(params.device), add, np.diff(train.offsets)
        self._encoding, self._train, self._tasks, self._params = encoding, train, tasks, params
        self.network, self.averaged = network.to(self._device), copy.deepcopy(network).to(self._device)
        self._weights, self.averaged_weights = self.network.flatten(), self.averaged.flatten()
        # Adam's two moments and its count of steps.
        self._adam = [*torch.zeros(2, len(self._weights), device=self._device), self._weights.new_zeros(())]
        self._queries = np.flatnonzero(np.any([loss.teaches for loss in tasks.losses], axis=0))
        self._n_batches = math.ceil(len(self._queries) / (params.batch_queries or 1))
        self._n_steps = self._n_batches * (params.epochs or 1)
        # Drawing noise would take longer than the network does, so batches take slices of one draw.
        most_rows = int(np.sort(self._sizes)[-(params.batch_queries or 1) :].sum())
        self._noise = np.random.default_rng(params.random_state).standard_normal(
            _NOISE_POOL + most_rows * encoding.n_inputs if params.noise else 0, np.float32
        ) * np.float32(params.noise or 0)

    def run_epoch(self, epoch: int) -> None:
        rng, sizes = np.random.default_rng([self._params.random_state, epoch]), self._sizes
        for number, queries in enumerate(np.array_split(rng.permutation(self._queries), self._n_batches)):
            if self.network.shape.attends:
                queries = queries[np.argsort(sizes[queries], kind="stable")]
            seed = int(rng.integers(2**62))
            self._learn(queries, seed)
            self._step(epoch * self._n_batches + number)
        if not self.averaged_weights.isfinite().all():
            raise DivergedError

    def score(self, share: Share) -> np.ndarray:
        """Return the averaged network's scores by head for all queries, in full precision."""
        offsets, own, sizes = share.offsets, np.arange(share.first, share.stop), np.diff(share.offsets)
        cuts = np.searchsorted(offsets[own], np.arange(_SCORED_ROWS, offsets[-1], _SCORED_ROWS))
        scores = np.zeros((offsets[-1], self.network.shape.n_heads), np.float32)
        with torch.inference_mode():
            for queries in filter(len, np.split(own, cuts)):
                inputs = torch.from_numpy(self._encoding(share.rows_of(queries, sizes[queries])))
                found = self.averaged(inputs.to(self._device), sizes[queries].tolist())
                scores[offsets[queries[0]] : offsets[queries[-1] + 1]] = found.cpu().numpy()
        if self._add:
            self._add(scores)
        if not np.abs(scores).max() < 1e15:
            raise DivergedError
        return scores

    def _learn(self, queries: np.ndarray, seed: int) -> None:
        """Leave the batch's gradient in the weights."""
        sizes, n_inputs = self._sizes[queries], self._encoding.n_inputs
        n_rows, own, outputs = sizes.sum(), queries, None
        rows: slice | np.ndarray = slice(None)
        if self._add:
            is_own = self._train.holds(queries)
            rows, own, sizes = np.repeat(is_own, sizes), queries[is_own], sizes[is_own]
        scores = np.zeros((n_rows, self.network.shape.n_heads), np.float32)
        if len(own):
            inputs = self._encoding(self._train.rows_of(own, sizes))
            if len(self._noise):
                inputs += self._noise[seed % _NOISE_POOL :][: n_rows * n_inputs].reshape(-1, n_inputs)[rows]
            outputs = self._forward(self.network, inputs, sizes)
            scores[rows] = outputs.detach().cpu().numpy()
        if self._add:
            self._add(scores)
        losses, slopes = self._slopes(scores, queries, seed)
        slopes = slopes[rows]
        if len(losses) > 1:
            self._tasks.balancer.update(losses, lambda: self._gradient_norms(outputs, slopes))
            slopes *= self._tasks.balancer.weights
        if outputs is not None:
            outputs.backward(torch.from_numpy(slopes).to(self._device))
        self._sum_over_workers(self._weights.grad)

    def _forward(self, network: Network, inputs: np.ndarray, sizes: np.ndarray) -> torch.Tensor:
        if self._device.type == "cpu":
            return network(torch.from_numpy(inputs), sizes.tolist())
        is_mixed = self._device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=is_mixed):
            return network(torch.from_numpy(inputs).to(self._device), sizes.tolist()).float()

    def _slopes(self, scores: np.ndarray, queries: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each task's mean loss, and its slope at every score."""
        losses, slopes = np.full(len(self._tasks.losses), np.nan), np.empty_like(scores)
        for head, loss in enumerate(self._tasks.losses):
            value, lambdas, _ = loss(scores[:, head], queries, seed)
            if not math.isfinite(value):
                raise DivergedError
            slopes[:, head] = lambdas * (-1 / len(queries))
            if n_taught := np.count_nonzero(loss.teaches[queries]):
                losses[head] = value / n_taught
        return losses, slopes

    def _gradient_norms(self, outputs: torch.Tensor | None, slopes: np.ndarray) -> np.ndarray:
        """Of each task alone, at the last shared layer."""
        shared, norms = (self.network.layers or [self.network.heads])[-1].get_parameter("weight"), []
        for only in np.eye(slopes.shape[1], dtype=np.float32):
            own, gradient = torch.from_numpy(slopes * only).to(self._device), torch.zeros_like(shared)
            if outputs is not None:
                gradient = torch.autograd.grad(outputs, shared, own, retain_graph=True)[0].contiguous()
            self._sum_over_workers(gradient)
            norms.append(float(gradient.norm()))
        return np.array(norms)

    def _sum_over_workers(self, tensor: torch.Tensor | None) -> None:
        if self._add and tensor is not None:
            self._add((summed := tensor.cpu()).numpy())
            tensor.copy_(summed)

    def _step(self, step: int) -> None:
        params, gradient, done = self._params, self._weights.grad, step / self._n_steps
        assert gradient is not None
        if not math.isfinite(length := float(gradient.norm())):
            raise DivergedError
        if length > params.max_grad_norm:
            gradient *= params.max_grad_norm / length
        rise = min((step + 1) / (_WARM_UP_SHARE * self._n_steps), 1)
        rate = (params.learning_rate or 0) * rise * (1 + math.cos(math.pi * done)) / 2
        means, squares, count = self._adam
        # The optimizer class would add a fifth to a step's time.
        adamw(
            [self._weights], [gradient], [means], [squares], [], [count], fused=True, amsgrad=False,
            beta1=0.9, beta2=0.999, lr=rate, weight_decay=params.weight_decay or 0, eps=1e-8, maximize=False,
        )  # fmt: skip
        gradient.zero_()
        memory = min(1 + step / 4, max(_AVERAGED_SHARE * self._n_steps, 1))
        self.averaged_weights.lerp_(self._weights, 1 / memory)

    def state(self) -> dict[str, Any]:
        mixer = self._tasks.mixer
        return {
            "tensors": [
                each.detach().to("cpu", copy=True)
                for each in (self._weights, self.averaged_weights, *self._adam)
            ],
            "balancer": self._tasks.balancer.state.tolist(),
            "multipliers": mixer and mixer.multipliers.tolist(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for own, saved in zip(
            (self._weights, self.averaged_weights, *self._adam), state["tensors"], strict=True
        ):
            own.copy_(saved)
        self._tasks.balancer.state[:] = state["balancer"]
        if self._tasks.mixer:
            self._tasks.mixer.multipliers[:] = state["multipliers"]


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise RerankError(f'Cannot train on the device "{name}": {str(error)[:200]}. Try "cpu".') from None
