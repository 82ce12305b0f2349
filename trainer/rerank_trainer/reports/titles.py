"""Looks up what documents are called."""

from rerank_server.config import Config
from rerank_trainer.cluster.checks import fields_in
from rerank_trainer.cluster.connection import Cluster

LONGEST_TITLE, _IDS_PER_SEARCH = 160, 500


def fetch_titles(config: Config, doc_ids: list[str]) -> dict[str, str]:
    """Return each document's `title` or `name`, or else the first field that the first stage searches."""
    fields = ["title", "name", *(name for name in fields_in(config.first_stage) if "*" not in name)]
    searches = [
        {
            "query": {"ids": {"values": doc_ids[first : first + _IDS_PER_SEARCH]}},
            "size": _IDS_PER_SEARCH,
            "_source": False,
            "fields": fields,
            "search_pipeline": "_none",
        }
        for first in range(0, len(doc_ids), _IDS_PER_SEARCH)
    ]
    titles = {}
    for reply in Cluster(config).search_each(searches, keep=("hits.hits._id", "hits.hits.fields")):
        for hit in reply.get("hits", {}).get("hits", ()):
            if values := next(filter(None, map(hit.get("fields", {}).get, fields)), None):
                title = str(values[0])
                titles[hit["_id"]] = title if len(title) <= LONGEST_TITLE else f"{title[:LONGEST_TITLE]}…"
    return titles
