"""Scan a block of `label qid:Q index:value ... # comment` lines.

The scanner converts a number only where it can prove the result equal to Python's. It lists the positions
of all other numbers, malformed ones included, for the caller to convert or refuse.
"""

import numpy as np

from rerank_server.core.jit import kernel

MAX_INDEX = 10_000  # the size of the largest feature set in OpenSearch's LTR plugin

# The columns of `rows`. Positions are byte offsets in the block; a row without a qid has an empty span.
LINE, START, QID_START, QID_END, COMMENT_START, END, ENTRIES_END = range(7)
OK, BAD_ENTRY, INDEX_TOO_LARGE, REPEATED_INDEX = range(4)

_LF, _CR, _SPACE, _HASH, _PLUS, _MINUS, _POINT, _ZERO, _COLON = b"\n\r #+-.0:"
_A, _D, _E, _I, _N, _Q = b"adeinq"
_LOWER_CASE = 32
_POWERS = np.array([float(10**n) for n in range(80)])

# Nothing here allocates, and counting references to `text` in every call would take a third of the time.
_uncounted = kernel(_nrt=False)
_inlined = kernel(_nrt=False, forceinline=True)


@_inlined
def _at(text: np.ndarray, position: int) -> int:
    # An unsigned index spares numba's test for negative ones.
    return np.int64(text[np.uint64(position)])  # type: ignore[return-value]


@_inlined
def _digits(text: np.ndarray, at: int, number: int) -> tuple[int, int]:
    """Append the digits at `at` to `number`, which wraps around after 18. Return it and their end."""
    while _ZERO <= _at(text, at) <= _ZERO + 9:
        number = number * 10 + _at(text, at) - _ZERO
        at += 1
    return number, at


@_inlined
def _plain_number(text: np.ndarray, start: int) -> tuple[float, bool, int]:
    """Return the value, whether it is exact, and the end of what most numbers are: a short decimal."""
    digits, at = _digits(text, start, 0)
    if negative := at == start and _at(text, at) == _MINUS:
        start += 1
        digits, at = _digits(text, start, 0)
    n_whole, n_decimals = at - start, 0
    if _at(text, at) == _POINT:
        digits, end = _digits(text, at + 1, digits)
        n_decimals, at = end - at - 1, end
    if _at(text, at) > _SPACE or not 0 < n_whole + n_decimals <= 15:
        return 0.0, False, at
    value = digits / _POWERS[np.uint64(n_decimals)]
    return -value if negative else value, True, at


@_uncounted
def _number(text: np.ndarray, at: int) -> tuple[float, bool, bool, int]:
    """Return any token's value, whether it is exact as float64, whether as float32, and its end."""
    byte = _at(text, at)
    sign = -1.0 if byte == _MINUS else 1.0
    at += (byte == _MINUS) | (byte == _PLUS)
    start, point, digits, exponent = at, -1, 0, 0
    while True:
        byte = _at(text, at)
        if 0 <= byte - _ZERO <= 9:
            if digits < 10**17:
                digits = digits * 10 + byte - _ZERO
            else:
                exponent += 1
        elif byte == _POINT and point < 0:
            point = at
        else:
            break
        at += 1
    valid = at - start > (point >= 0)
    if point >= 0:
        exponent -= at - point - 1
    if byte | _LOWER_CASE == _E:
        byte = _at(text, at + 1)
        at += 1 + ((byte == _MINUS) | (byte == _PLUS))
        first, power = at, 0
        while 0 <= _at(text, at) - _ZERO <= 9 and power < 1000:
            power = power * 10 + _at(text, at) - _ZERO
            at += 1
        valid &= at > first
        exponent += -power if byte == _MINUS else power
    while _at(text, at) > _SPACE and _at(text, at) != _HASH:
        valid = False
        at += 1
    if not valid or abs(exponent) >= len(_POWERS):
        is_nan = at - start == 3 and text[start] == _N and text[start + 1] == _A and text[start + 2] == _N
        return np.nan, False, is_nan, at
    value = sign * (digits / _POWERS[-exponent] if exponent < 0 else digits * _POWERS[exponent])
    if digits < 2**53 and abs(exponent) <= 22:  # both operands are exact, so the one rounding is right
        return value, True, True, at
    # Three roundings are off by under 1e-15, which matters only next to the midpoint of two float32 values.
    return value, False, np.float32(value * (1 - 1e-15)) == np.float32(value * (1 + 1e-15)), at


@_uncounted
def scan(
    text: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    indexes: np.ndarray,
    values: np.ndarray,
    deferred: np.ndarray,
    line_of_index: np.ndarray,
) -> tuple[int, int, int, int, int, int]:
    """Fill the arrays from `text`, which ends in a line feed.

    Args:
        rows: [n_lines, 7], one for each line that is not blank. A comment line has START == COMMENT_START.
        labels: NaN where the caller has to convert the label.
        indexes, values: The entries of all rows, one after another.
        deferred: [n, 2], the entry and the position of each value that the caller has to convert.
        line_of_index: [MAX_INDEX + 1], zeros; becomes the last line that has each index.

    Returns:
        The status, the position where scanning stopped, and the counts of lines, rows, entries and
        deferred values.
    """
    at = line = n_rows = n_entries = n_deferred = 0
    while at < len(text):
        line += 1
        start = qid_start = qid_end = -1
        while True:
            byte = _at(text, at)
            if byte <= _SPACE:
                if (byte == _LF) | (byte == _CR):
                    break
                at += 1
                continue
            if byte == _HASH:
                break
            token, index = at, 0
            if start >= 0:
                index, at = _digits(text, token, 0)
                if at == token or _at(text, at) != _COLON:
                    if not (
                        qid_start < 0
                        and _at(text, token) | _LOWER_CASE == _Q
                        and _at(text, token + 1) | _LOWER_CASE == _I
                        and _at(text, token + 2) | _LOWER_CASE == _D
                        and _at(text, token + 3) == _COLON
                    ):
                        return BAD_ENTRY, token, line, n_rows, n_entries, n_deferred
                    qid_start = at = token + 4
                    while _at(text, at) > _SPACE and _at(text, at) != _HASH:
                        at += 1
                    qid_end = at
                    continue
                if index > MAX_INDEX or at - token > 18:
                    return INDEX_TOO_LARGE, token, line, n_rows, n_entries, n_deferred
                if line_of_index[np.uint64(index)] == line:
                    return REPEATED_INDEX, token, line, n_rows, n_entries, n_deferred
                line_of_index[np.uint64(index)] = line
                token = at = at + 1
            value, exact_as_double, at = _plain_number(text, token)
            exact_as_single = exact_as_double
            if not exact_as_double:
                value, exact_as_double, exact_as_single, at = _number(text, token)
            if start < 0:
                start = token
                labels[n_rows] = value if exact_as_double else np.nan
                continue
            if not exact_as_single:
                deferred[n_deferred, 0] = n_entries
                deferred[n_deferred, 1] = token
                n_deferred += 1
            indexes[np.uint64(n_entries)] = index
            values[np.uint64(n_entries)] = value
            n_entries += 1
        comment_start = at
        while _at(text, at) != _LF and _at(text, at) != _CR:
            at += 1
        if start >= 0 or at > comment_start:
            rows[n_rows, LINE] = line
            rows[n_rows, START] = start if start >= 0 else comment_start
            rows[n_rows, QID_START] = qid_start
            rows[n_rows, QID_END] = qid_end
            rows[n_rows, COMMENT_START] = comment_start
            rows[n_rows, END] = at
            rows[n_rows, ENTRIES_END] = n_entries
            n_rows += 1
        at += 2 if _at(text, at) == _CR and _at(text, at + 1) == _LF else 1
    return OK, at, line, n_rows, n_entries, n_deferred


@kernel
def scatter(ends: np.ndarray, indexes: np.ndarray, values: np.ndarray, first: int, out: np.ndarray) -> None:
    """Write each row's entries into `out`, whose column 0 is index `first`."""
    start = 0
    for row in range(len(ends)):
        for entry in range(start, ends[row]):
            out[row, indexes[entry] - first] = values[entry]
        start = ends[row]


@kernel
def copy_spans(text: np.ndarray, starts: np.ndarray, ends: np.ndarray, out: np.ndarray) -> int:
    """Copy the spans to `out`, each followed by a line feed, and return the bytes written."""
    size = 0
    for span in range(len(starts)):
        for at in range(starts[span], ends[span]):
            out[size] = text[at]
            size += 1
        out[size] = _LF
        size += 1
    return size
