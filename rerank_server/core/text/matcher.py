"""How well each candidate's text matches the query. Scorers, cascades and features all come here."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rerank_server.core.errors import FeatureMismatchError, RerankError
from rerank_server.core.features.fields import read_field
from rerank_server.core.request import RankRequest
from rerank_server.core.text.cache import content_key
from rerank_server.core.text.document_text import texts_of
from rerank_server.core.text.encoder import Encoder, open_encoder
from rerank_server.core.text.locating import locate
from rerank_server.core.text.manifest import Manifest, read_manifest
from rerank_server.core.text.settings import TextSettings
from rerank_server.core.text.vector_file import read_vectors

MAX_TEXTS = 1000
# In feedback, a weight falls by e for each this many deviations from the nearest document.
_FEEDBACK_WIDTH = 0.4


class Matches(NamedTuple):
    """The result for each row that was asked for.

    Attributes:
        scores: float32 similarities or logits. NaN where there is no text, or the deadline came first.
        is_late: Where the deadline came first.
    """

    scores: np.ndarray
    is_late: np.ndarray


class Matcher(ABC):
    """Safe to share between threads."""

    def __init__(self, settings: TextSettings, encoder: Encoder) -> None:
        self.settings, self.encoder, manifest = settings, encoder, encoder.manifest
        self.text, self.fields = settings.text_or(manifest.text), settings.fields_read(manifest.text)
        self._cache = encoder.shared_cache(settings.cache_size)
        reading = (manifest.version, manifest.max_tokens, manifest.query_prefix, manifest.document_prefix)
        self.model_version = content_key(ascii(reading)).hex()[:12]
        self.version = content_key(ascii((reading, self.fields, self.text.template))).hex()[:12]

    def absent_fields(self, request: RankRequest) -> list[str]:
        """Return the fields that no candidate has."""
        return [path for path, kind in self.fields if not read_field(request, path, kind).counts.any()]

    @abstractmethod
    def match(
        self, request: RankRequest, rows: Sequence[int] | None = None, deadline: float = math.inf
    ) -> Matches:
        """Score the candidates at `rows`, by default all. Under a deadline, earlier rows come first."""

    def _texts(self, request: RankRequest, rows: Sequence[int] | None) -> dict[int, str]:
        rows = range(len(request.ids)) if rows is None else rows
        if len(rows) > MAX_TEXTS:
            raise RerankError(
                f"A text model reads at most {MAX_TEXTS:,} documents a request, and this has {len(rows):,}. "
                "Send fewer, or put the model last in a cascade."
            )
        texts = texts_of(self.text, request)
        return {row: texts[row] for row in rows}


class CrossEncoderMatcher(Matcher):
    def match(
        self, request: RankRequest, rows: Sequence[int] | None = None, deadline: float = math.inf
    ) -> Matches:
        texts, query = self._texts(request, rows), content_key(request.query)
        readable = [row for row, text in texts.items() if text]
        logits = self._cache.fetch(
            [query + content_key(texts[row]) for row in readable],
            lambda absent: self.encoder.score_pairs(
                request.query, [texts[readable[at]] for at in absent], deadline
            ),
        )
        by_row = dict(zip(readable, logits, strict=True))
        scores = np.array([by_row.get(row) for row in texts], np.float32)
        return Matches(scores, np.isnan(scores) & np.array([row in by_row for row in texts], bool))


class _Vectors(NamedTuple):
    """`matrix` has a row for each candidate that `is_known`."""

    matrix: np.ndarray
    is_known: np.ndarray
    is_late: np.ndarray


class BiEncoderMatcher(Matcher):
    """A document's vector comes from its field, or else from the file, the cache or the model."""

    def __init__(self, settings: TextSettings, encoder: Encoder, base: Path) -> None:
        super().__init__(settings, encoder)
        self._n_dimensions = len(encoder.embed_query("a"))
        self._ahead: dict[bytes, np.ndarray] = {}
        if settings.vectors:
            path = base / settings.vectors.expanduser()
            self._ahead = read_vectors(path, self.model_version, self._n_dimensions)

    def match(
        self, request: RankRequest, rows: Sequence[int] | None = None, deadline: float = math.inf
    ) -> Matches:
        return self._near(self.encoder.embed_query(request.query), self._vectors(request, rows, deadline))

    def feedback(self, request: RankRequest, window: RankRequest, deadline: float = math.inf) -> Matches:
        """Compare each candidate with the window's documents that are nearest the query (Rocchio, 1971).

        That finds the sequels and siblings of a good hit, which may share no word with the query.
        """
        own = self._vectors(request, None, deadline)
        top = own if window is request else self._vectors(window, None, deadline)
        if not len(top.matrix):
            return Matches(np.full(len(request.ids), np.nan, np.float32), own.is_late)
        nearness = self.encoder.similarities(top.matrix, self.encoder.embed_query(request.query))
        nearness = nearness.astype(np.float64)  # so that the candidates' order cannot round a sum
        weights = np.exp((nearness - nearness.max()) / (_FEEDBACK_WIDTH * nearness.std() or 1))
        return self._near((weights @ top.matrix / weights.sum()).astype(np.float32), own)

    def _near(self, target: np.ndarray, vectors: _Vectors) -> Matches:
        scores = np.full(len(vectors.is_known), np.nan, np.float32)
        scores[vectors.is_known] = self.encoder.similarities(vectors.matrix, target)
        return Matches(scores, vectors.is_late)

    def _vectors(self, request: RankRequest, rows: Sequence[int] | None, deadline: float) -> _Vectors:
        texts, vectors = self._texts(request, rows), self._vectors_in_field(request)
        keys = {row: content_key(text) for row, text in texts.items() if text and row not in vectors}
        vectors |= {row: self._ahead[key] for row, key in keys.items() if key in self._ahead}
        wanted = [row for row in keys if row not in vectors]
        found = self._cache.fetch(
            [keys[row] for row in wanted],
            lambda absent: self.encoder.embed_documents([texts[wanted[at]] for at in absent], deadline),
        )
        vectors |= {row: vector for row, vector in zip(wanted, found, strict=True) if vector is not None}
        matrix = np.array([vectors[row] for row in texts if row in vectors], np.float32)
        is_known = np.array([row in vectors for row in texts], bool)
        is_late = ~is_known & np.array([row in keys for row in texts], bool)
        return _Vectors(matrix.reshape(-1, self._n_dimensions), is_known, is_late)

    def _vectors_in_field(self, request: RankRequest) -> dict[int, np.ndarray]:
        if not (path := self.settings.vector_field):
            return {}
        counts, values = read_field(request, path, "number")
        owners = np.flatnonzero(counts)
        if len(wrong := owners[counts[owners] != self._n_dimensions]):
            raise RerankError(
                f'"{path}" of document {request.ids[wrong[0]][:100]} holds {counts[wrong[0]]} numbers, and '
                f"{self.settings.text_model} makes {self._n_dimensions}. Index vectors from the same model."
            )
        with np.errstate(over="ignore"):
            vectors = np.asarray(values, np.float32).reshape(len(owners), self._n_dimensions)
        if not (np.abs(vectors) < 1e15).all():  # so that no sum of squares overflows
            raise RerankError(f'"{path}" holds a value that is huge or no number. Index the vectors again.')
        return dict(zip(owners.tolist(), vectors, strict=True))


def open_matcher(settings: TextSettings, base: Path) -> Matcher:
    """Load a model, and export it first if that is still to do. Relative paths count from `base`."""
    manifest = read_manifest(folder := locate(settings.text_model, base))
    _check_fit(settings, manifest)
    changes = settings.model_dump(
        include={"max_tokens", "query_prefix", "document_prefix"}, exclude_none=True
    )
    encoder = open_encoder(folder, manifest, settings.precision, **changes)
    if manifest.kind == "cross-encoder":
        return CrossEncoderMatcher(settings, encoder)
    return BiEncoderMatcher(settings, encoder, base)


def _check_fit(settings: TextSettings, manifest: Manifest) -> None:
    name = settings.text_model
    if settings.version not in (None, manifest.version):
        raise FeatureMismatchError(
            f"{name} is version {manifest.version}, where {settings.version} is expected. "
            "Restore that text model, or train whatever reads it again."
        )
    if (settings.max_tokens or 0) > manifest.max_tokens:
        raise RerankError(f"{name} reads at most {manifest.max_tokens} tokens. Lower max_tokens.")
    if manifest.kind == "cross-encoder" and (
        settings.vectors or settings.vector_field or getattr(settings, "feedback", False)
    ):
        raise RerankError(
            f"{name} is a cross-encoder, and vectors and feedback need a bi-encoder. Remove them."
        )
