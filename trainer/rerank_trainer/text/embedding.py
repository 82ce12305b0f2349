"""Computes an index's document vectors ahead of any search."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rerank_server.config import Config
from rerank_server.core.cpus import usable_cpus
from rerank_server.core.errors import RerankError, located
from rerank_server.core.files import check_writable
from rerank_server.core.text.cache import content_key
from rerank_server.core.text.matcher import Matcher, open_matcher
from rerank_server.core.text.settings import TextSettings
from rerank_server.core.text.vector_file import is_vector_file, read_vectors, write_vectors
from rerank_trainer.cluster.connection import Cluster
from rerank_trainer.cluster.documents import fetch_texts
from rerank_trainer.cluster.scan import scan

if TYPE_CHECKING:
    from rerank_trainer.distributed.text_shards import TextShards
    from rerank_trainer.distributed.workers import Workers

_TEXTS_PER_TASK = 64

ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


class Counts(NamedTuple):
    n_vectors: int
    n_embedded: int


def embed_index(
    config: Config, progress_bar: ProgressBar, workers: "Workers | None" = None
) -> dict[Path, Counts]:
    """Write each `vectors` file of the config. Settings that name one file share it."""
    readers: dict[Path, list[Matcher]] = {}
    for section, entries in (("features", config.features), ("models", config.models)):
        for name, settings in entries.items():
            if isinstance(settings, TextSettings) and settings.vectors:
                with located(f"{config.path}, {section}.{name}"):
                    matcher = open_matcher(settings.model_copy(update={"vectors": None}), config.path.parent)
                    sharing = readers.setdefault(path := config.resolve(settings.vectors), [])
                    _check(path, matcher, sharing)
                sharing.append(matcher)
    if not readers:
        raise RerankError(f"{config.path} names no file to write. Give a bi-encoder `vectors: FILE.npz`.")
    cluster, written = Cluster(config), {}
    doc_ids = [hit["_id"] for hit in scan(cluster, cluster.index, {"_source": False})]
    for path, matchers in readers.items():
        texts = [text for each in matchers for text in fetch_texts(cluster, each.text, doc_ids).values()]
        shards = None
        if workers:
            from rerank_trainer.distributed.text_shards import TextShards

            shards = TextShards(workers, matchers[0], config.path.parent, path)
        written[path] = write_embedded(matchers[0], texts, path, progress_bar, shards)
    return written


def _check(path: Path, matcher: Matcher, sharing: list[Matcher]) -> None:
    check_writable(path)
    if matcher.encoder.manifest.kind != "bi-encoder" or not matcher.text.paths:
        raise RerankError("Only a bi-encoder that reads text has vectors to compute. Remove `vectors`.")
    if sharing and sharing[0].model_version != matcher.model_version:
        raise RerankError(f"another model's vectors go to {path} too. Give each model a file of its own.")
    if path.exists() and not is_vector_file(path):
        raise RerankError(f"{path} holds something other than vectors. Remove it, or name another file.")


def write_embedded(
    matcher: Matcher,
    texts: list[str],
    path: Path,
    progress_bar: ProgressBar,
    shards: "TextShards | None" = None,
) -> Counts:
    by_key, known = {content_key(text): text for text in texts if text}, shards.kept() if shards else {}
    with suppress(RerankError):  # absent, or another model's: everything is embedded
        known |= read_vectors(path, matcher.model_version, len(matcher.encoder.embed_query("a")))
    vectors = {key: known[key] for key in by_key if key in known}
    new = {key: text for key, text in by_key.items() if key not in vectors}
    with progress_bar(f"Embedding for {path.name}", len(new)) as advance:
        for found in shards.embed(new) if shards else embed_here(matcher, new, usable_cpus()):
            vectors |= found
            advance(len(found))
    write_vectors(path, vectors, matcher.model_version)
    if shards:
        shards.forget()
    return Counts(len(vectors), len(new))


def embed_here(
    matcher: Matcher, texts: Mapping[bytes, str], n_threads: int
) -> Iterator[dict[bytes, np.ndarray]]:
    """Yield the vectors by key, some at a time."""
    keys, pool = list(texts), ThreadPoolExecutor(n_threads)
    tasks = [keys[first : first + _TEXTS_PER_TASK] for first in range(0, len(keys), _TEXTS_PER_TASK)]
    try:
        results = pool.map(lambda own: matcher.encoder.embed_documents([texts[key] for key in own]), tasks)
        for own, found in zip(tasks, results, strict=True):
            yield dict(zip(own, found, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
