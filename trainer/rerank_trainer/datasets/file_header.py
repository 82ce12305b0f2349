"""What our own feature files say about themselves, in Parquet's metadata or in a LETOR comment."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.dataset import RankingDataset

KEY = "rerank-features"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class FileHeader:
    feature_names: list[str]
    categorical: list[str]
    provenance: dict[str, Any]
    label_names: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, dataset: RankingDataset) -> "FileHeader":
        return cls(
            list(dataset.feature_names),
            list(dataset.categorical),
            dataset.provenance,
            list(dataset.further_labels),
        )

    @classmethod
    def parse(cls, text: str, path: Path) -> "FileHeader":
        try:
            facts = json.loads(text)
            if (version := facts["format_version"]) <= FORMAT_VERSION:
                return cls(
                    list(facts["feature_names"]),
                    list(facts["categorical"]),
                    dict(facts["provenance"]),
                    list(facts.get("label_names", ())),
                )
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(path, "its header is unreadable") from error
        raise RerankError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade rerank-server."
        )

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})


def damaged(path: Path, reason: str) -> RerankError:
    return RerankError(f"{path} is damaged: {reason}. Write it again with `rerank features`.")
