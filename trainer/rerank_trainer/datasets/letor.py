"""LETOR text: what its comments and side files mean, in other tools' files and in ours.

Our files keep to what other readers accept: whole-number qids, every feature written, the rest in comments.

    # rerank-features {"format_version": 1, "feature_names": ["bm25", "votes"], ...}
    # rerank-query ["1", "q7", "desk lamp"]
    # qid:1: desk lamp*1
    3 qid:1 1:7.25 2:nan # p1 score=7.25 weight=1.0
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from rerank_server.core.errors import RerankError
from rerank_trainer.datasets.dataset import RankingDataset
from rerank_trainer.datasets.file_header import KEY, FileHeader, damaged
from rerank_trainer.datasets.input_files import decode, read_bytes
from rerank_trainer.datasets.letor_rows import LetorRows, read_rows

_QUERY_KEY = "rerank-query"
_QUERY_LINE = re.compile(r"\s*qid:([^\s:]+):\s*(.*?)(?:\*(\d+(?:\.\d+)?))?\s*", re.IGNORECASE)
_TRAILER = re.compile(r"doc_?id\s*[=:]\s*(\S+).*|([^\t]*[^\t ]) *\t\s*(.*)|(\S*)\s*(.*)", re.IGNORECASE)
_OUR_TRAILER = re.compile(r"(?: ([^\s=]*))??(?: score=(\S+))?(?: weight=(\S+))?(?: labels=(\S+))?")


@dataclass(frozen=True)
class LetorFile:
    """The rows in file order, and for each what the comments say. `columns` are `from_rows` arguments."""

    rows: LetorRows
    header: FileHeader | None
    query_ids: np.ndarray
    columns: dict[str, Any]


def parse_letor(path: Path) -> LetorFile:
    rows = read_rows(path)
    if ours := _tagged(rows.header, KEY):
        if len(set(ours)) > 1:
            raise damaged(path, "it joins files that have different features")
        return _our_file(path, rows, FileHeader.parse(ours[0], path))
    qids = _query_ids(path, rows)
    return LetorFile(rows, None, qids, _foreign_columns(rows, qids))


def read_letor(path: Path) -> RankingDataset:
    file = parse_letor(path)
    rows = file.rows
    numbers = range(rows.first_index, rows.first_index + rows.features.shape[1])
    omits_zeros = bool(rows.n_entries < rows.features.size)
    header = file.header or FileHeader([f"f{number}" for number in numbers], [], {"sparse": omits_zeros})
    return RankingDataset.from_rows(
        rows.features,
        rows.labels,
        file.query_ids,
        header.feature_names,
        categorical=tuple(header.categorical),
        provenance=header.provenance,
        **file.columns,
    )


def letor_lines(dataset: RankingDataset) -> Iterator[str]:
    ids = [str(query_id) for query_id in dataset.query_ids]
    whole_numbers = all(re.fullmatch(r"0|[1-9][0-9]{0,8}", query_id) for query_id in ids)
    qids = ids if whole_numbers else [str(n + 1) for n in range(len(ids))]
    texts = [None] * len(ids) if dataset.queries is None else dataset.queries.tolist()
    yield f"# {KEY} {FileHeader.of(dataset).to_json()}\n"
    for qid, query_id, text in zip(qids, ids, texts, strict=True):
        yield f"# {_QUERY_KEY} {json.dumps([qid, query_id, text])}\n"
        if text is not None:  # for people and hello-ltr; the line above keeps the text exactly
            yield f"# qid:{qid}: {' '.join(text.split())}*1\n"
    # Nine digits tell any two float32 values apart.
    entries = "".join(f" {n + 1}:%.9g" for n in range(len(dataset.feature_names)))
    features, doc_ids = np.asarray(dataset.features), np.asarray(dataset.doc_ids)
    for row, query in enumerate(np.repeat(np.arange(len(ids)), dataset.sizes)):
        trailer = "" if dataset.doc_ids is None else " " + quote(str(doc_ids[row]), safe=":/@,+")
        if dataset.first_stage_scores is not None:
            trailer += f" score={dataset.first_stage_scores[row]:.9g}"
        if dataset.weights is not None:
            trailer += f" weight={dataset.weights[row]}"
        if dataset.further_labels:
            trailer += f" labels={'/'.join(str(each[row]) for each in dataset.further_labels.values())}"
        label = str(dataset.labels[row]).removesuffix(".0")
        values = entries % tuple(features[row].tolist())
        yield f"{label} qid:{qids[query]}{values}{trailer and ' #'}{trailer}\n"


def _tagged(comments: list[str], key: str) -> list[str]:
    return [line.removeprefix(f" {key} ") for line in comments if line.startswith(f" {key} ")]


def _our_file(path: Path, rows: LetorRows, header: FileHeader) -> LetorFile:
    if rows.features.shape[1] != len(header.feature_names) or rows.n_entries != rows.features.size:
        raise damaged(path, f"its rows do not have the {len(header.feature_names)} features that it names")
    try:
        listed = [tuple(json.loads(line)) for line in _tagged(rows.header, _QUERY_KEY)]
        queries = {qid: (query_id, text) for qid, query_id, text in listed}
        ids, texts = zip(*(queries[qid] for qid in rows.qids), strict=True)
        trailers = [match.groups() for text in rows.comments if (match := _OUR_TRAILER.fullmatch(text))]
        docs, scores, weights, labels = zip(*trailers, strict=True)
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, "its header and its rows disagree") from error
    if len(queries) < len(set(listed)):
        raise damaged(path, "it joins files that give one qid to different queries")
    shapes = {tuple(part is None for part in trailer) for trailer in trailers}
    if len(trailers) < len(ids) or len(shapes) > 1:
        raise damaged(path, "a row's comment is cut short or altered")
    try:
        further = np.array([each.split("/") for each in labels if each], float)
        columns = {
            "queries": np.array(texts, dtype=object) if any(text is not None for text in texts) else None,
            "doc_ids": None if docs[0] is None else np.array([unquote(doc) for doc in docs], dtype=object),
            "first_stage_scores": scores[0] and np.array([float(score) for score in scores], np.float32),
            "weights": weights[0] and np.array([float(weight) for weight in weights]),
            "further_labels": dict(zip(header.label_names, further.T, strict=True)),
        }
    except ValueError as error:
        raise damaged(path, "a row's score, weight or further label is not a number") from error
    return LetorFile(rows, header, np.array(ids, dtype=object), columns)


def _query_ids(path: Path, rows: LetorRows) -> np.ndarray:
    """Return each row's qid, or its group's number in LightGBM's or XGBoost's side file."""
    if not (lacking := rows.qids == "").any():
        return rows.qids
    if not lacking.all():
        raise RerankError(
            f"{path}, line {rows.lines[lacking][0]}: the row has no qid:, as others do. Add it."
        )
    stems = dict.fromkeys([path.name, path.name.removesuffix(".gz")])
    sides = [
        path.with_name(f"{stem}.{kind}{gz}")
        for stem in stems
        for kind in ("query", "group")
        for gz in ("", ".gz")
    ]
    if not (side := next(filter(Path.exists, sides), None)):
        raise RerankError(
            f"{path}: the rows have no qid:. Add them, or list each query's size in {sides[0]}."
        )
    sizes = decode(read_bytes(side)).split()
    if bad := [size for size in sizes if not re.fullmatch(r"[0-9]{1,12}", size)]:
        raise RerankError(f'{side}: "{bad[0][:40]}" is not a count. Give the rows of each query, one a line.')
    if (total := sum(map(int, sizes))) != len(rows.labels):
        raise RerankError(
            f"{side} counts {total:,} rows, but {path} has {len(rows.labels):,}. Make them agree."
        )
    # With the file's name, group 1 of a training file is not taken for group 1 of a test file.
    groups = np.array([f"{path.name}:{n + 1}" for n in range(len(sizes))], dtype=object)
    return np.repeat(groups, list(map(int, sizes)))


def _foreign_columns(rows: LetorRows, qids: np.ndarray) -> dict[str, Any]:
    """Read `# qid:1: text*weight` headers, and the trailers `# docid = p1 ...` and `# p1 text`."""
    named = [match for line in rows.header if (match := _QUERY_LINE.fullmatch(line))]
    texts = {match[1]: match[2] for match in named if match[2]}
    weights = {match[1]: float(match[3]) for match in named if match[3] and float(match[3]) != 1}
    columns: dict[str, Any] = {}
    if any(rows.comments):
        trailers = [match for comment in rows.comments if (match := _TRAILER.match(comment.strip()))]
        columns["doc_ids"] = np.array([match[1] or match[2] or match[4] for match in trailers], dtype=object)
        # Some files put the document's title there, so the rows of a query have to agree.
        said = set(zip(qids, (match[3] or match[5] for match in trailers), strict=True))
        n_texts = Counter(qid for qid, _ in said)
        texts = {qid: text for qid, text in said if text and n_texts[qid] == 1} | texts
    if texts:
        columns["queries"] = np.array([texts.get(qid) for qid in qids], dtype=object)
    if weights:
        columns["weights"] = np.array([weights.get(qid, 1.0) for qid in qids])
    return columns
