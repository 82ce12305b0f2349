"""Errors that a user can mend. The CLI prints them without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class RerankError(ValueError):
    """Bad input or a missing resource. The message says where, what, and what to do next."""


class UnknownModelError(RerankError):
    """A request names a model that is not being served."""


class FeatureMismatchError(RerankError):
    """A model needs a feature that its input lacks or defines otherwise."""


class DeadlineError(RerankError):
    """The work cannot end before the caller stops waiting."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Begin the message of any error in the block with the setting that it comes from."""
    try:
        yield
    except RerankError as error:
        raise type(error)(f"{where}: {error}") from error


def suggest(wrong: str, choices: Iterable[str], *, limit: int = 12) -> str:
    """Return a sentence that offers the nearest choice, or else lists the choices.

    >>> suggest("titel", ["title", "votes"])
    'Did you mean "title"?'
    >>> suggest("x", ["title", "votes"])
    'Choose from: title, votes.'
    """
    names = list(choices)
    if near := difflib.get_close_matches(wrong, names, n=1):
        return f'Did you mean "{near[0]}"?'
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return f"Choose from: {', '.join(names[:limit])}{more}." if names else "There are none to choose from."
