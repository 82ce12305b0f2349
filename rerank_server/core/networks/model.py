"""A model that is a neural network, run by ONNX Runtime."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from rerank_server.core.errors import RerankError
from rerank_server.core.features.feature_set import FeatureSet
from rerank_server.core.model import Model
from rerank_server.core.networks.encoding import Encoding
from rerank_server.core.request import Explanation

INPUT, OUTPUT = "inputs", "scores"
# Attention takes memory by the square of a list's length.
LONGEST_ATTENDED_LIST = 2000
_CHUNK_ROWS = 4096


class NetworkModel(Model):
    """`graph` maps one list's encoded rows to a column per head."""

    def __init__(
        self,
        graph: bytes,
        encoding: Encoding,
        features: FeatureSet | Sequence[str],
        facts: Mapping[str, Any] | None = None,
        heads: Sequence[str] = (),
        attends: bool = False,
    ) -> None:
        super().__init__(features, facts)
        self.graph, self.encoding, self.heads, self.attends = graph, encoding, tuple(heads), attends
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            trial = self.score_heads(np.stack([encoding.typical] * 2))
        except Exception as error:  # its errors have no common base
            raise RerankError(f"its network cannot run ({str(error)[:200]})") from error
        if trial.shape != (2, len(heads) or 1) or trial.dtype != np.float32 or not np.isfinite(trial).all():
            raise RerankError("its network does not give a finite score for each head")

    @property
    def summary(self) -> str:
        return f"a network with the heads {', '.join(self.heads)}" if self.heads else "a network"

    def _identity(self) -> Iterable[bytes]:
        yield from (repr(self.heads).encode(), self.graph)
        yield from (array.tobytes() for array in self.encoding.arrays.values())

    def score(self, X: Any) -> np.ndarray:
        return np.ascontiguousarray(self.score_heads(X)[:, 0])

    def score_heads(self, X: Any) -> np.ndarray:
        self._check_width(matrix := self._matrix(X))
        if not len(matrix):
            return np.zeros((0, len(self.heads) or 1), np.float32)
        if self.attends:
            check_attended_length(len(matrix))
        if len(matrix) <= _CHUNK_ROWS:
            return self._session.run([OUTPUT], {INPUT: self.encoding(matrix)})[0]
        starts = range(0, len(matrix), _CHUNK_ROWS)
        return np.concatenate([self.score_heads(matrix[start : start + _CHUNK_ROWS]) for start in starts])

    def explain(self, X: Any) -> Explanation:
        """Change a typical row into each row, a feature at a time, and note each step of the score.

        The mean of the first-to-last and last-to-first paths is exact for effects of up to two features.
        """
        self._check_width(matrix := self._matrix(X))
        contributions, typical = np.zeros(matrix.shape), self.encoding.typical
        base = float(self.score(typical[None])[0])
        for path in (range(len(typical)), reversed(range(len(typical)))):
            rows, before = np.tile(typical.astype(matrix.dtype), (len(matrix), 1)), np.full(len(matrix), base)
            for feature in path:
                rows[:, feature] = matrix[:, feature]
                after = self.score(rows)
                contributions[:, feature] += (after - before) / 2
                before = after
        return Explanation(self.feature_names, matrix, contributions, base)

    def __reduce__(self) -> tuple[Any, ...]:
        return NetworkModel, (self.graph, self.encoding, self.features, self.facts, self.heads, self.attends)


def check_attended_length(n_rows: int) -> None:
    if n_rows > LONGEST_ATTENDED_LIST:
        raise RerankError(
            f"A list has {n_rows:,} rows, and attention takes at most {LONGEST_ATTENDED_LIST:,}. "
            "Keep each query's top rows, or train without attention."
        )
