"""An exported model at the fastest precision that is accurate on this machine."""

import logging
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_server.core.text.cache import ContentCache, content_key
from rerank_server.core.text.manifest import FLOAT32, INT8, TOKENIZER, Manifest, Similarity, intact
from rerank_server.core.text.network import Network, has_gpu
from rerank_server.core.text.settings import Precision
from rerank_server.core.text.tokens import Subwords, Tokenizer, Trigrams

# The most error on the probes, as a share of their scores' spread. Real lists spread about half as far.
INT8_TOLERANCE, FLOAT32_TOLERANCE = 0.05, 0.01
_N_QUERY_VECTORS = 4096

_SIMILARITIES: dict[Similarity, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    # Unlike BLAS, einsum sums each row the same way wherever the row stands.
    "cosine": lambda rows, query: np.einsum("ij,j->i", rows, query) / _lengths(rows) / _lengths(query[None]),
    "dot": lambda rows, query: np.einsum("ij,j->i", rows, query),
    "euclidean": lambda rows, query: -_lengths(rows - query),
    "manhattan": lambda rows, query: -np.abs(rows - query).sum(axis=1),
}


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)


class Encoder:
    """A graph, with the tokenizer, length limit and prefixes by which it reads."""

    def __init__(self, folder: Path, manifest: Manifest, network: Network, precision: str) -> None:
        self.manifest, self.network, self.precision = manifest, network, precision
        self._tokenizer: Tokenizer = (
            Trigrams(manifest.trigram_buckets, manifest.max_tokens)
            if manifest.trigram_buckets
            else Subwords(intact(folder, manifest, TOKENIZER).read_text("utf-8"), manifest.max_tokens)
        )
        self._queries = ContentCache(_N_QUERY_VECTORS)
        self._caches: dict[int, ContentCache] = {}

    def shared_cache(self, size: int) -> ContentCache:
        """Two features that read the same text with one model need its work only once."""
        return self._caches.setdefault(size, ContentCache(size))

    def score_pairs(self, query: str, texts: Sequence[str], deadline: float = math.inf) -> list[float]:
        """Return a cross-encoder's logits, for as many of the texts as the deadline allows."""
        query, prefix = self.manifest.query_prefix + query, self.manifest.document_prefix
        logits = self.network.run(self._tokenizer, [(query, prefix + text) for text in texts], deadline)
        return [each.item() for each in logits]

    def embed_documents(self, texts: Sequence[str], deadline: float = math.inf) -> list[np.ndarray]:
        return self._embed(self.manifest.document_prefix, texts, deadline)

    def embed_query(self, query: str) -> np.ndarray:
        prefix = self.manifest.query_prefix
        return self._queries.fetch([content_key(query)], lambda _: self._embed(prefix, [query], math.inf))[0]

    def similarities(self, vectors: np.ndarray, query: np.ndarray) -> np.ndarray:
        return _SIMILARITIES[self.manifest.similarity](vectors, query)

    def probe_error(self) -> float:
        """Return the root mean square error against the original model, over its scores' deviation."""
        probes = self.manifest.probes
        if self.manifest.kind == "cross-encoder":
            scores = [self.score_pairs(probe.query, [probe.document])[0] for probe in probes]
        else:
            texts = list(dict.fromkeys(probe.document for probe in probes))
            vectors = dict(zip(texts, self.embed_documents(texts), strict=True))
            scores = [
                self.similarities(vectors[probe.document][None], self.embed_query(probe.query)).item()
                for probe in probes
            ]
        expected = np.array([probe.score for probe in probes])
        return float(np.sqrt(np.mean((scores - expected) ** 2)) / max(expected.std(), 1e-3))

    def _embed(self, prefix: str, texts: Sequence[str], deadline: float) -> list[np.ndarray]:
        skips = prefix and not self.manifest.pools_prefix
        n_unpooled = len(self._tokenizer([prefix])[0].ids) - 1 if skips else 0
        return self.network.run(self._tokenizer, [prefix + text for text in texts], deadline, n_unpooled)


_lock = threading.Lock()
_in_use: "weakref.WeakValueDictionary[tuple[object, ...], Encoder]" = weakref.WeakValueDictionary()


def open_encoder(folder: Path, manifest: Manifest, precision: Precision, **changes: object) -> Encoder:
    """Scorers and features that read with one model share its weights and its queries' vectors.

    Args:
        changes: The length limit and the prefixes, where they are not the model's own.
    """
    key = (folder, manifest.version, precision, *sorted(changes.items()))
    with _lock:
        if (encoder := _in_use.get(key)) is None:
            encoder = _checked(folder, manifest, precision)
            if changes:
                encoder = Encoder(
                    folder, manifest.model_copy(update=changes), encoder.network, encoder.precision
                )
            _in_use[key] = encoder
        return encoder


def _checked(folder: Path, manifest: Manifest, precision: Precision) -> Encoder:
    """int8 overflows on some CPUs and suits some models badly, so it has to pass here, on each start."""

    def load(name: str, on_gpu: bool = False) -> Encoder:
        # Vectors are stored, and compared with those that other machines make.
        is_stored = manifest.kind == "bi-encoder"
        network = Network(
            intact(folder, manifest, name), manifest.pad_id, on_gpu=on_gpu, exact_sums=is_stored
        )
        return Encoder(folder, manifest, network, Path(name).stem)

    on_gpu = load(FLOAT32, on_gpu=True) if has_gpu() else None
    if precision == "auto" and INT8 in manifest.sha256 and not (on_gpu and on_gpu.network.on_gpu):
        if (error := (encoder := load(INT8)).probe_error()) <= INT8_TOLERANCE:
            return encoder
        logging.getLogger(__name__).warning(
            "%s runs in float32: int8 is off by %.0f%% of its scores' spread here.", folder, 100 * error
        )
    if not (error := (encoder := on_gpu or load(FLOAT32)).probe_error()) <= FLOAT32_TOLERANCE:
        raise RerankError(
            f"{folder}: the exported graph does not give the original model's scores (it is off by "
            f"{error:.0%} of their spread). Export it again, or choose another model."
        )
    return encoder
