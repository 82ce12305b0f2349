"""Small UBI logs, and the command that reads them."""

import json

import numpy as np

from rerank_trainer.clicks import label_clicks, read_click_files


def search(query_id, text, hits=None, **rest):
    return {"query_id": query_id, "user_query": text, "query_response_hit_ids": hits, **rest}


def event(action, query_id, doc, ordinal=None, dwell_time=None, **rest):
    attributes = {"object": {"object_id": doc}, "position": {"ordinal": ordinal}, "dwell_time": dwell_time}
    return {"action_name": action, "query_id": query_id, "event_attributes": attributes, **rest}


def json_lines(documents):
    return "".join(json.dumps(document, ensure_ascii=False) + "\n" for document in documents)


def labels_of(folder, content, **options):
    """Label documents, text or bytes from the file `log.json`."""
    content = content if isinstance(content, str | bytes) else json_lines(content)
    (path := folder / "log.json").write_bytes(content.encode() if isinstance(content, str) else content)
    return label_clicks(read_click_files([path]), **options)


def counts(groups):
    return {reason: records.count for reason, records in groups.items()}


def shop_log(n_searches=300, *, base=lambda n: 0):
    """Three queries over five shuffled documents, with impression events, one search a minute."""
    random, log = np.random.default_rng(0), []
    for n in range(n_searches):
        shared = {"client_id": f"u{n % 90}", "timestamp": 1_700_000_000_000 + 60_000 * n}
        log.append(search(f"s{n}", ("lamp", "café", "NA")[n % 3], **shared))
        docs = random.permutation(["007", "7", "a", "b", "c"]).tolist()
        log += [event("impression", f"s{n}", doc, at + base(n), **shared) for at, doc in enumerate(docs)]
        for at, doc in enumerate(docs):
            if random.random() < (0.9 if doc == "007" else 0.2) / (at + 1):
                log.append(event("click", f"s{n}", doc, at + base(n), **shared))
    return log
