"""Where the offline verbs get their rows: a feature file, or judgments and a cluster."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from rerank_cli.commands.judgments import (
    DEFAULT_CONFIG,
    DEFAULT_OPTIONS,
    ConfigPath,
    JudgmentOptions,
    note_dropped,
)
from rerank_cli.output import note, progress_bar
from rerank_server.core.errors import RerankError

if TYPE_CHECKING:
    from rerank_server.config import Config
    from rerank_trainer.datasets.dataset import RankingDataset
    from rerank_trainer.distributed.log_shards import LogShards
    from rerank_trainer.distributed.workers import Workers
    from rerank_trainer.judgments import Judgments


@Parameter(name="*", group="Data")
@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Judgments to log features for, or a file that has them already.

    Attributes:
        judgments: Judgment files. Their features are logged from the cluster that the config names.
        data: A feature file: Parquet, LETOR or a table. Or a folder of Parquet files.
        split: A table of queries, with any of the columns split (train, valid or test), group and type.
        split_by: Hold out queries, whole groups (of --split, or else by best document) or the latest queries.
        negatives: Give unjudged top hits grade 0; by default only for lists of positives.
    """

    config: ConfigPath = DEFAULT_CONFIG
    judgments: Annotated[list[Path] | None, Parameter(negative="", consume_multiple=True)] = None
    data: Path | None = None
    split: Path | None = None
    split_by: Literal["query", "group", "time"] | None = None
    negatives: bool | None = None
    reading: JudgmentOptions = DEFAULT_OPTIONS

    def load_config(self) -> "Config":
        from rerank_server.config import load_config

        return load_config(self.config)

    def load(
        self,
        *,
        type_column: str | None = None,
        now_ms: int | None = None,
        with_features: bool = True,
        stream: bool | None = False,
        workers: "Workers | None" = None,
        shards: "LogShards | None" = None,
    ) -> "tuple[RankingDataset, dict[str, Any]]":
        """Return the rows, and an account of the judgments that they came from."""
        if bool(self.judgments) == bool(self.data):
            raise RerankError("Give either --judgments FILE, with a config, or --data FILE.")
        if self.split and not self.split.is_file():
            raise RerankError(f"{self.split}: there is no such file. Check --split.")
        account: dict[str, Any] = {}
        if self.data:
            dataset = self.read_features(self.data, stream, workers)
        else:
            judgments = self.reading.read(self.judgments or (), self.config)
            dataset, account = log_with_progress(
                self.load_config(), judgments, now_ms, self.negatives, with_features, shards
            )
        dataset = self._with_query_facts(dataset, type_column)
        return dataset, {"n_queries": dataset.n_queries, "n_rows": dataset.n_rows, **account}

    def _with_query_facts(self, dataset: "RankingDataset", type_column: str | None) -> "RankingDataset":
        from rerank_trainer.datasets.groups import groups_by_best_document

        contexts, key = dataset.provenance.get("contexts", {}), (type_column or "").removeprefix("context.")
        types = {query_id: context[key] for query_id, context in contexts.items() if key in context}
        if self.split:
            from rerank_trainer.datasets.split_file import with_split

            dataset = with_split(dataset, self.split, None if types else type_column, note)
        elif type_column and not types:
            raise RerankError(
                f'--by is "{type_column}", but the judgments have no column context.{key}. '
                "Give --split a table of the queries that has the column."
            )
        facts = dataset.provenance | ({"types": types} if types else {})
        if self.split_by:
            facts["split_by"] = self.split_by
        if self.split_by == "query":
            facts.pop("groups", None)
        elif self.split_by == "group" and not facts.get("groups"):
            facts["groups"] = groups_by_best_document(dataset)
        return replace(dataset, provenance=facts)

    def read_features(
        self, path: Path, stream: bool | None = False, workers: "Workers | None" = None
    ) -> "RankingDataset":
        from rerank_trainer.datasets.feature_files import read_feature_file

        reading = self.reading
        dataset = read_feature_file(
            path,
            query_column=reading.query_id_column or reading.query_column,
            doc_column=reading.doc_column,
            grade_column=reading.grade_column[0] if reading.grade_column else None,
            decimal_comma=reading.decimal_comma,
            stream=stream,
            starmap=workers.starmap if workers else itertools.starmap,
        )
        if ignored := dataset.provenance.get("ignored_columns"):
            note(f"{path}: these columns hold text, and are not used: {', '.join(ignored)}.")
        return dataset


DEFAULT_DATA = DataOptions()


def log_with_progress(
    config: "Config",
    judgments: "Judgments",
    now_ms: int | None = None,
    negatives: bool | None = None,
    with_features: bool = True,
    shards: "LogShards | None" = None,
) -> "tuple[RankingDataset, dict[str, Any]]":
    import numpy as np

    from rerank_trainer.cluster.feature_log import log_features
    from rerank_trainer.datasets.stored import by_piece

    with progress_bar(
        "Logging features", judgments.table.drop_nulls("query")["query_id"].n_unique()
    ) as advance:
        log = log_features(
            config,
            judgments,
            advance,
            now_ms=now_ms,
            negatives=negatives,
            with_features=with_features,
            shards=shards,
        )
    dataset = log.dataset
    note(f"Used {log.n_used:,} of {log.n_read:,} judgments, for {dataset.n_queries:,} queries.")
    note_dropped(log.dropped)
    if log.n_resumed:
        note(f"{log.n_resumed:,} queries were logged by an interrupted run within the last day.")
    if log.n_added_negatives:
        note(f"{log.n_added_negatives:,} unjudged top hits got grade 0, as negatives.")
    elif negatives is None and dataset.labels.min() > 0:
        note(f"The lowest grade is {dataset.labels.min():g}. If that still means relevant, add --negatives.")
    is_empty = [found for _, found in by_piece(dataset.features, lambda rows: np.isnan(rows).all(axis=0))]
    if empty := np.array(dataset.feature_names)[np.all(is_empty, axis=0)].tolist():
        note(
            f"Missing in every row, so of no use: {', '.join(empty)}. A query may never match. Otherwise: "
            "a nested field needs a `nested` query, a field must be in _source, and a context key needs a "
            "context.KEY column in the judgments."
        )
    dropped = {reason: vars(rows) for reason, rows in log.dropped.items()}
    return dataset, {
        "n_read": log.n_read,
        "n_used": log.n_used,
        "n_added_negatives": log.n_added_negatives,
        "dropped": dropped,
    }
