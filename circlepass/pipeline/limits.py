"""The limits in bytes that a user sets on the arena and on the file."""

from __future__ import annotations

import math
import re
from numbers import Real
from typing import Final, Literal, TypeAlias

from circlepass.errors import UsageError

LEAST: Final = "least"
Limit: TypeAlias = int | Literal["least"]

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_SIZE = re.compile(
    r"((?:\d{1,3}(?:[,_]\d{3}){1,4}|\d{1,15})(?:\.\d{1,9})?)\s*([kmg]i?)?(b|bytes?)?"
)


def read_limit(name: str, given: object) -> Limit | None:
    """Read a number of bytes, or text such as "256 KB". `name` is the option, for the error."""
    if given is None:
        return None
    size = 0.0
    if isinstance(given, str):
        if (text := given.strip().lower()) == LEAST:
            return LEAST
        if found := _SIZE.fullmatch(text):
            size = round(float(found[1].replace(",", "")) * _UNITS[found[2] or ""])
    elif isinstance(given, Real) and not isinstance(given, bool):
        size = float(given)
    if not 1 <= size < math.inf:
        raise UsageError(
            f"{name} takes bytes, as in 13MB, 256KiB or 90000, or the word least, not {given!r}"
        )
    return int(size)
