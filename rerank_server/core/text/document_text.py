"""Makes each candidate's text from its fields."""

from itertools import accumulate

from rerank_server.core.features.fields import read_field
from rerank_server.core.request import RankRequest
from rerank_server.core.templates import PLACEHOLDER
from rerank_server.core.text.settings import DocumentText


def texts_of(text: DocumentText, request: RankRequest) -> list[str]:
    """A list's values are joined by commas. A candidate with nothing in any field gets "".

    >>> from rerank_server.core.documents import build_request
    >>> request = build_request("", [{"title": "Up", "tags": ["old", "man"]}, {"title": "It"}, {}])
    >>> texts_of(DocumentText(fields=("title", "tags")), request)
    ['Up old, man', 'It', '']
    >>> texts_of(DocumentText(template="{{title}} ({{tags}})"), request)
    ['Up (old, man)', 'It ()', '']
    """
    if not (paths := text.paths):
        return [""] * len(request.ids)
    rows = zip(*(_column(request, path) for path in paths), strict=True)
    if text.template is None:
        return [" ".join(filter(None, row)) for row in rows]
    parts = PLACEHOLDER.split(text.template)
    form = "".join(
        f"{{{paths.index(part)}}}" if at % 2 else part.replace("{", "{{").replace("}", "}}")
        for at, part in enumerate(parts)
    )
    return [form.format(*row) if any(row) else "" for row in rows]


def _column(request: RankRequest, path: str) -> list[str]:
    counts, values = read_field(request, path, "text")
    if (counts == 1).all():
        return [value.strip() for value in values]
    ends = list(accumulate(counts.tolist()))
    return [
        ", ".join(filter(None, map(str.strip, values[start:end])))
        for start, end in zip([0, *ends], ends, strict=False)
    ]
