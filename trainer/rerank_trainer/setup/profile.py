"""What an index's fields are like, from its mapping and a sample of documents."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rerank_server.core.cluster import Connection
from rerank_server.core.document_fields import values_at
from rerank_server.core.errors import RerankError
from rerank_server.core.features.terms import split_terms
from rerank_server.core.tables import as_text
from rerank_server.search.mappings import IndexFields

SAMPLE_SIZE, _LONGEST_TEXT = 400, 5000


@dataclass(frozen=True)
class FieldProfile:
    """`values` has a list for each sampled document."""

    path: str
    type: str
    is_searchable: bool
    values: list[list[Any]]

    @cached_property
    def texts(self) -> list[str]:
        return [
            text for values in self.values for value in values if (text := as_text(value)[:_LONGEST_TEXT])
        ]

    @property
    def filled_share(self) -> float:
        return float(np.mean([any(value != "" for value in values) for values in self.values]))

    @property
    def is_list(self) -> bool:
        return any(len(values) > 1 for values in self.values)

    @property
    def is_vector(self) -> bool:
        return max(map(len, self.values)) >= 64

    @cached_property
    def n_distinct(self) -> int:
        return len(set(self.texts))

    @property
    def distinct_share(self) -> float:
        return self.n_distinct / max(len(self.texts), 1)

    @cached_property
    def mean_terms(self) -> float:
        """Of one value."""
        return len(split_terms(self.texts)[0]) / max(len(self.texts), 1)

    @property
    def words(self) -> list[str]:
        """Of its name, in snake or camel case."""
        return [word.lower() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+", self.path)]

    @property
    def is_identifier(self) -> bool:
        """Ids and links say nothing of relevance, and a model would learn them by heart."""
        if self.words[-1:] in (["id"], ["ids"], ["uuid"], ["sku"], ["url"], ["uri"], ["isbn"], ["asin"]):
            return True
        opaque = [re.fullmatch(r"(https?:/|/)\S+|[!-~]*\d[!-~]*", text) for text in self.texts]
        return (
            self.type in ("text", "keyword")
            and sum(map(bool, opaque)) > 0.9 * len(opaque)
            and self.distinct_share > 0.9
        )


def profile_index(cluster: Connection) -> list[FieldProfile]:
    """Return the fields that some sampled document has. Multi-fields, aliases and copies are left out."""
    mappings = cluster.call("GET", f"{cluster.index_path}/_mapping", allow_no_indices="false")
    indexes = [IndexFields(index["mappings"]) for index in mappings.values()]
    settings = {path: own for index in indexes for path, own in index.settings.items()}
    vectors = [path for path, own in settings.items() if own.get("type") in ("knn_vector", "binary")]
    query = {"function_score": {"random_score": {"seed": 0, "field": "_seq_no"}}}
    search = {
        "query": query,
        "size": SAMPLE_SIZE,
        "_source": {"excludes": vectors},
        "search_pipeline": "_none",
    }
    reply = cluster.call("POST", f"{cluster.index_path}/_search", search)
    if not (documents := [hit.get("_source", {}) for hit in reply["hits"]["hits"]]):
        raise RerankError(f'The index "{cluster.index}" has no documents. Index some first.')
    nested = tuple(f"{path}." for path, own in settings.items() if own.get("type") == "nested")
    profiles = (
        FieldProfile(
            path,
            own.get("type", "object"),
            own.get("index", True) and not path.startswith(nested),
            [values_at(document, path) for document in documents],
        )
        for path, own in settings.items()
    )
    return [profile for profile in profiles if profile.texts]
