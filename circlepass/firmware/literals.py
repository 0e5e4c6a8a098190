"""Names and numbers as C++ text."""

from __future__ import annotations

import re
import string
from collections.abc import Iterator

import numpy as np

from circlepass.ir import Array, DType

C_TYPES = {DType.FLOAT32: "float", DType.FLOAT64: "double", DType.BOOL: "bool"} | {
    DType[f"{sign}INT{bits}"]: f"{sign.lower()}int{bits}_t"
    for sign in ("", "U")
    for bits in (8, 16, 32, 64)
}

_PLAIN = frozenset((string.ascii_letters + string.digits + " _-+=.,:;/()[]").encode())
_LONGEST_NAME = 200
_LONGEST_STEM = 64
_SPECIAL = {
    "nan": "NAN",
    "inf": "INFINITY",
    "-inf": "-INFINITY",
    "True": "true",
    "False": "false",
    str(-(2**63)): "INT64_MIN",
}


def quoted(name: str | None) -> str:
    """A string literal, which is safe in a comment too: it has no star, line end or trigraph."""
    raw = (name or "").encode(errors="surrogateescape")
    raw = raw if len(raw) <= _LONGEST_NAME else raw[:_LONGEST_NAME] + b"..."
    return '"' + "".join(chr(each) if each in _PLAIN else f"\\{each:03o}" for each in raw) + '"'


def identifier(stem: str) -> str:
    """A name for the namespace and the files. Its ending rules out keywords and macros."""
    words = re.findall("[a-z0-9]+", stem[:_LONGEST_STEM].lower())
    words = words[:-1] if words[-1:] == ["model"] else words
    start = [] if words and words[0][0].isalpha() else ["exported"]
    return "_".join([*start, *words, "model"])


def byte_rows(data: bytes) -> Iterator[str]:
    for start in range(0, len(data), 16):
        yield "0x" + data[start : start + 16].hex(",").replace(",", ", 0x") + ","


def number_rows(array: Array) -> Iterator[str]:
    flat, width = array.reshape(-1), 16 if array.itemsize == 1 else 5
    for start in range(0, flat.size, width):
        yield " ".join(f"{number(each)}," for each in flat[start : start + width])


def number(item: np.generic) -> str:
    """With the digits that give the same number again."""
    text = str(item)
    suffix = {"float32": "f", "uint64": "u"}.get(item.dtype.name, "")
    return _SPECIAL.get(text) or text + suffix
