"""What users did with results, and the searches that a server never answered."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias

import msgspec

from rerank_server.core.errors import RerankError
from rerank_server.core.parsing import parse_date, parse_number
from rerank_server.core.request import RankRequest

MAX_EVENTS, MAX_ID_CHARACTERS = 10_000, 512
ACTIONS = {
    "impression": ("impression",),
    "click": ("click", "click_through", "item_click"),
    "cart": ("add_to_cart", "cart"),
    "purchase": ("purchase",),
    "dwell": ("dwell", "page_exit"),
}
_YEAR_2001_MS = 1e12


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    """The parts of a UBI event that rewards and labels need. An absent text is empty."""

    action: str
    query_id: str = ""
    doc: str = ""
    time_ms: int | None = None
    dwell_s: float | None = None
    ordinal: int | None = None


if TYPE_CHECKING:
    _Empty: TypeAlias = None
else:  # what some languages write for an empty object
    _Empty = Annotated[list, msgspec.Meta(max_length=0)] | Annotated[str, msgspec.Meta(max_length=0)] | None


class _Object(msgspec.Struct, gc=False):
    object_id: Any = None


class _Position(msgspec.Struct, gc=False):
    ordinal: Any = None


class _Attributes(msgspec.Struct, gc=False):
    object: _Object | _Empty = None
    position: _Position | _Empty = None
    dwell_time: Any = None


class _Ubi(msgspec.Struct, gc=False):
    action_name: Any = None
    query_id: Any = None
    timestamp: Any = None
    event_attributes: _Attributes | _Empty = None


_NO_ATTRIBUTES = _Attributes()


class Fallback(NamedTuple):
    """A search that kept the engine's order. The request's ids are those of the page that was shown."""

    request: RankRequest
    reason: str
    waited_ms: float
    age_ms: int = 0


def action_meanings(own: Mapping[str, str]) -> dict[str, str]:
    """Return the key of ACTIONS that each action name, in lower case, stands for."""
    standard = {name: meaning for meaning, names in ACTIONS.items() for name in names}
    return standard | {name.lower(): meaning for name, meaning in own.items()}


def read_events(documents: Any) -> list[Event]:
    """Read a list of UBI events, or refuse all of it, so that the sender can mend and repeat the call."""
    if not isinstance(documents, Sequence) or isinstance(documents, str | bytes):
        raise RerankError('Expected a list of UBI events, such as [{"action_name": "click", ...}].')
    check_count(len(documents))
    events = []
    for at, document in enumerate(documents):
        try:
            events.append(read_event(document))
        except RerankError as error:
            raise RerankError(f"Event {at}: {error} None of the events was stored.") from None
    return events


def check_count(n_events: int) -> None:
    if n_events > MAX_EVENTS:
        raise RerankError(f"The call has {n_events:,} events; the limit is {MAX_EVENTS:,}. Send fewer.")


def read_event(document: Any) -> Event:
    """A time or number that cannot be read is absent: browsers write these, and the click still counts."""
    try:
        event = msgspec.convert(document, _Ubi)
    except msgspec.ValidationError as error:
        if key := str(error).partition("`$")[2].rpartition(".")[2].rstrip("`"):
            raise RerankError(f"`{key}` must be an object.") from None
        raise RerankError("expected an object with `action_name` and `query_id`.") from None
    if not (action := _text(event.action_name, "action_name").strip().lower()):
        raise RerankError('`action_name` is missing. Give one, such as "click".')
    attributes = event.event_attributes or _NO_ATTRIBUTES
    time_ms = math.nan if event.timestamp is None else parse_date(str(event.timestamp)[:64])
    if (ordinal := attributes.position.ordinal if attributes.position else None) is not None:
        ordinal = _number(ordinal.get("index") if isinstance(ordinal, dict) else ordinal)  # UBI 1.0's object
    return Event(
        action,
        _text(event.query_id, "query_id"),
        _text(attributes.object.object_id, "object_id") if attributes.object else "",
        int(time_ms) if _YEAR_2001_MS <= time_ms < 1000 * _YEAR_2001_MS else None,
        None if attributes.dwell_time is None else _number(attributes.dwell_time),
        None if ordinal is None else int(ordinal),
    )


def _text(value: Any, key: str) -> str:
    if type(value) is str and value.isascii() and len(value) <= MAX_ID_CHARACTERS:
        return value
    if value is None:
        return ""
    if isinstance(value, Mapping | list | bool) or len(text := str(value)) > MAX_ID_CHARACTERS:
        raise RerankError(f"`{key}` must be a text of at most {MAX_ID_CHARACTERS} characters.")
    return text.encode(errors="replace").decode()


def _number(value: Any) -> float | None:
    number = parse_number(str(value)[:64])
    return number if 0 <= number < 2**31 else None
