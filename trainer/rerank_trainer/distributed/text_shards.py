"""Embeds documents on Ray. Finished shards are kept as Parquet, so that an interrupted run goes on."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from rerank_server.core.errors import RerankError, located
from rerank_server.core.files import replacing
from rerank_server.core.text.matcher import Matcher, open_matcher
from rerank_server.core.text.settings import TextSettings
from rerank_trainer.distributed.workers import Workers, keep_open
from rerank_trainer.text.embedding import embed_here

_MOST_TEXTS = 4096


class TextShards:
    """The shards of one vector file, in a folder beside it."""

    def __init__(self, workers: Workers, matcher: Matcher, base: Path, path: Path) -> None:
        self._workers, self._folder = workers, path.with_name(f"{path.name}.shards")
        self._version = matcher.model_version
        self._model = (matcher.settings, base.absolute(), self._version)

    def kept(self) -> dict[bytes, np.ndarray]:
        vectors: dict[bytes, np.ndarray] = {}
        for file in self._folder.glob(f"{self._version}-*.parquet"):
            with suppress(OSError, pl.exceptions.PolarsError):  # its texts are embedded again
                frame = pl.read_parquet(file, glob=False)
                vectors.update(zip(frame["key"], frame["vector"].to_numpy(), strict=True))
        return vectors

    def embed(self, texts: Mapping[bytes, str]) -> Iterator[dict[bytes, np.ndarray]]:
        keys, workers = list(texts), self._workers
        size = min(len(keys) // (4 * workers.n_workers) + 1, _MOST_TEXTS)
        shards = (keys[first : first + size] for first in range(0, len(keys), size))
        jobs = (({key: texts[key] for key in shard}, workers.n_threads, *self._model) for shard in shards)
        for own, vectors in workers.starmap(_embed, jobs):
            with replacing(self._folder / f"{self._version}-{own[0].hex()}.parquet") as draft:
                pl.DataFrame({"key": own, "vector": vectors}).write_parquet(draft)
            yield dict(zip(own, vectors, strict=True))

    def forget(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def _embed(
    texts: dict[bytes, str], n_threads: int, settings: TextSettings, base: Path, version: str
) -> tuple[list[bytes], np.ndarray]:
    with located("On a Ray worker"):
        if (matcher := open_matcher(settings, base)).model_version != version:
            raise RerankError(f"{settings.text_model} is another version. Give every node the same one.")
    keep_open(matcher)
    vectors = [vector for found in embed_here(matcher, texts, n_threads) for vector in found.values()]
    return list(texts), np.array(vectors, np.float32)
