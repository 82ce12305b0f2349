"""The options of `train` and `tune`, which say where the rows come from and where the model goes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from rerank_cli.commands.data import DataOptions
from rerank_cli.commands.ray_options import log_shards
from rerank_cli.commands.results import ReportPath, check_report_path
from rerank_cli.output import note
from rerank_server.core.errors import RerankError, suggest

if TYPE_CHECKING:
    from rerank_trainer.datasets.dataset import RankingDataset
    from rerank_trainer.distributed.workers import Workers
    from rerank_trainer.holdout import Parts


@Parameter(name="*", group="Training")
@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """What `train` and `tune` share.

    Attributes:
        out: The model's folder; by default the config's first model.
        valid: A feature file of other queries, to stop early on.
        categorical: Columns of a feature file that hold category numbers.
        n_jobs: Threads, with Ray of each worker. Trees come out the same with any number.
        stream: Leave the features of Parquet files on disk; by default where they would take over 1 GB.
    """

    out: Path | None = None
    valid: Path | None = None
    categorical: Annotated[list[str] | None, Parameter(negative="", consume_multiple=True)] = None
    n_jobs: Annotated[int | None, Parameter(alias="--threads")] = None
    stream: bool | None = None
    report: ReportPath = None

    def folder(self, source: DataOptions) -> Path:
        """Return where the model goes, and refuse now whatever could not be written after training."""
        from rerank_server.core.model_store import check_replaceable
        from rerank_server.scoring.sources import learned_paths

        if (out := self.out) is None:
            models = source.load_config().models if source.config.exists() else {}
            if not (paths := learned_paths(models, source.config.parent)):
                raise RerankError("Name the model's folder with --out, or under `models` in the config.")
            out = next(iter(paths.values()))
        check_replaceable(out)
        check_report_path(self.report, out)
        return out

    def load(
        self, source: DataOptions, workers: "Workers | None", now_ms: int | None = None
    ) -> "tuple[RankingDataset, dict[str, Any]]":
        if source.data:
            return source.load(stream=self.stream, workers=workers)
        if self.stream and source.judgments:
            raise RerankError(
                "--stream reads a file. Write one with `rerank features`, and give it as --data."
            )
        with log_shards(workers) as shards:  # which lie on this machine, where other nodes cannot read them
            dataset, account = source.load(now_ms=now_ms, shards=shards)
            return dataset.in_memory(), account

    def divide(
        self,
        source: DataOptions,
        dataset: "RankingDataset",
        share: float | None,
        seed: int,
        workers: "Workers | None" = None,
    ) -> "Parts":
        import numpy as np

        from rerank_trainer.datasets.splits import query_keys
        from rerank_trainer.holdout import divide

        for name in set(self.categorical or ()) - set(dataset.feature_names):
            raise RerankError(
                f'--categorical: no feature is named "{name}". {suggest(name, dataset.feature_names)}'
            )
        categorical = tuple(dict.fromkeys([*dataset.categorical, *(self.categorical or ())]))
        parts = divide(replace(dataset, categorical=categorical), share, seed)
        if n_repeats := dataset.n_queries - sum(part.n_queries for part in parts if part):
            note(f"Left out {n_repeats:,} held-out queries that repeat a query to be trained on.")
        if self.valid:
            valid = source.read_features(self.valid, False if self.stream is False else None, workers)
            if (repeats := np.isin(query_keys(valid), query_keys(parts.train))).all():
                raise RerankError(
                    f"{self.valid} holds only queries to be trained on. Validate on other ones."
                )
            if repeats.any():
                note(f"Left out {repeats.sum():,} queries of {self.valid} that are trained on.")
            parts = parts._replace(valid=valid.take(~repeats))
        sizes = (f"{part.n_queries:,} {name}" for name, part in parts._asdict().items() if part)
        note(f"Queries: {', '.join(sizes)}.")
        if n_tied := (~parts.train.varies(parts.train.labels)).sum():
            note(f"{n_tied:,} of the training queries have one grade only, and teach nothing.")
        return parts


DEFAULT_TRAINING = TrainingOptions()
