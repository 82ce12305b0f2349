"""The generated shop as a user's own index, with a spreadsheet of judgments."""

import csv
import datetime

from opensearchpy import OpenSearch, helpers

from rerank_cli.demo.shop import INDEX_SETTINGS, generate_shop


def make_shop(url, index, folder, change=lambda document: document):
    """Write judgments.csv, with a fifth of the queries, and return a client."""
    client, (documents, judgments) = OpenSearch(url, timeout=60), generate_shop(datetime.date.today())
    client.indices.create(index=index, body=INDEX_SETTINGS)
    helpers.bulk(
        client, ({"_id": d["id"], "_source": change(d)} for d in documents), index=index, refresh=True
    )
    queries = {"red kettle", *list(dict.fromkeys(row[0] for row in judgments))[::5]}
    with (folder / "judgments.csv").open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(
            [("query", "doc_id", "grade"), *(r for r in judgments if r[0] in queries)]
        )
    return client
