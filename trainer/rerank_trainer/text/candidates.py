"""A dataset's rows as pairs of texts."""

from collections.abc import Mapping

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.dataset import RankingDataset

Pairs = list[tuple[str, str]]


def doc_ids_of(dataset: RankingDataset) -> list[str]:
    if dataset.queries is None or dataset.doc_ids is None:
        raise RerankError("A text model needs the queries' texts and the documents' ids. Use --judgments.")
    return dataset.doc_ids.tolist()


class Candidates:
    """`rows` holds, for each query, its rows that have text, with the first stage's best first."""

    def __init__(self, dataset: RankingDataset, texts: Mapping[str, str]) -> None:
        self.texts = [texts.get(doc_id, "") for doc_id in doc_ids_of(dataset)]
        self.queries: list[str] = np.asarray(dataset.queries).tolist()
        scores = (
            np.zeros(dataset.n_rows) if dataset.first_stage_scores is None else dataset.first_stage_scores
        )
        has_text = np.array(list(map(bool, self.texts)), bool)
        lists = np.split(np.arange(dataset.n_rows), dataset.offsets[1:-1])
        ranked = (rows[np.argsort(-scores[rows], kind="stable")] for rows in lists)
        self.rows = [rows[has_text[rows]] for rows in ranked]

    def pairs(self, query: int, rows: np.ndarray, *others: str) -> Pairs:
        return [(self.queries[query], text) for text in (*(self.texts[row] for row in rows), *others)]
