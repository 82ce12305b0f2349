"""The documents, judgments and features that the demo runs on."""

import csv
import datetime
import gzip
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from rerank_cli.demo import shop
from rerank_server.core.errors import RerankError
from rerank_server.search.mappings import DATE_TYPES
from rerank_trainer.cluster.checks import NUMBER_TYPES


@dataclass(frozen=True)
class Collection:
    """`config` is rerank.yaml's `first_stage` and `features`. The experiment needs `objectives`."""

    index: str
    description: str
    index_settings: dict[str, Any]
    documents: Iterable[dict[str, Any]]
    judgments: Path
    split: Path | None
    config: dict[str, Any]
    objectives: dict[str, Any] = field(default_factory=dict)


def generated_shop(folder: Path) -> Collection:
    documents, judgments = shop.generate_shop(datetime.date.today())
    with (folder / "judgments.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("query", "doc_id", "grade"), *judgments])
    config = YAML(typ="safe").load(Path(shop.__file__).with_suffix(".yaml"))
    description = "a generated shop catalogue with generated judgments; pass --data for real ones"
    objectives = {
        "freshness": {"field": "listed", "half_life": "180d"},
        "diversity": {"fields": ["maker.name"]},
    }
    return Collection(
        "shop",
        description,
        shop.INDEX_SETTINGS,
        documents,
        folder / "judgments.csv",
        None,
        config,
        objectives,
    )


def read_collection(folder: Path) -> Collection:
    """Read a folder laid out like the MSRD film set."""

    def find(pattern: str) -> Path:
        if len(found := sorted(folder.glob(pattern))) != 1:
            raise RerankError(
                f"--data {folder}: expected one file named {pattern}, but found {len(found)}. "
                "See docs/demo.md."
            )
        return found[0]

    corpus, judgments, settings_file = find("*corpus.jsonl*"), find("*judgments*"), find("*settings.json")
    try:
        settings = json.loads(settings_file.read_bytes())
        types = {name: each.get("type") for name, each in settings["mappings"]["properties"].items()}
        config = _config_for(types)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RerankError(
            f"{settings_file}: expected JSON with text fields under mappings.properties ({error})."
        ) from error
    index = corpus.name.partition("corpus")[0].strip("-_.").lower() or "documents"
    split = folder / "split.tsv" if (folder / "split.tsv").exists() else None
    return Collection(
        index,
        f"the data in {folder}",
        settings,
        _read_documents(corpus),
        judgments,
        split,
        config,
        _objectives_for(types),
    )


def _read_documents(path: Path) -> Iterator[dict[str, Any]]:
    number = 1
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007
                if line.strip():
                    document = json.loads(line)
                    yield {**document, "id": document["id"]}
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        raise RerankError(f"{path}, line {number}: expected a JSON object with an `id` ({error}).") from error


def _objectives_for(types: dict[str, str]) -> dict[str, Any]:
    dates = [name for name, kind in types.items() if kind in DATE_TYPES or name == "year"]
    if not dates or "genres" not in types:
        return {}
    return {"freshness": {"field": dates[0], "half_life": "5y"}, "diversity": {"fields": ["genres"]}}


def _config_for(types: dict[str, str]) -> dict[str, Any]:
    """Score each text field and all together, look closer at the title, and read every number and date."""
    texts = [name for name, kind in types.items() if kind == "text"]
    if not texts:
        raise ValueError("there are none")
    title, query = "title" if "title" in texts else texts[0], "{{query}}"
    first_stage = {"multi_match": {"query": query, "fields": texts}}
    queries = {
        **{f"{name}_bm25": {"match": {name: query}} for name in texts},
        "across_fields": {"multi_match": {"query": query, "fields": texts, "type": "cross_fields"}},
        f"{title}_all_terms": {"match": {title: {"query": query, "operator": "and"}}},
        f"{title}_phrase": {"match_phrase": {title: query}},
        f"{title}_fuzzy": {"match": {title: {"query": query, "fuzziness": "AUTO"}}},
    }
    features = {
        "first_stage": {"first_stage": "score"},
        **{name: {"query": template} for name, template in queries.items()},
        **{name: {"field": name} for name, kind in types.items() if kind in NUMBER_TYPES},
        **{f"{name}_age": {"age": name} for name, kind in types.items() if kind in DATE_TYPES},
        "query_terms": {"query_length": "terms"},
        f"{title}_terms": {"field_length": title},
        f"query_in_{title}": {"overlap": title},
        f"{title}_in_query": {"overlap": title, "form": "field_share"},
    }
    return {"first_stage": first_stage, "features": features}
