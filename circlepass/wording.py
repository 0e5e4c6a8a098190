"""Text for messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


def printable(text: str) -> str:
    """With control characters escaped, so that a name from a model cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def suggestion(word: str, known: Iterable[str]) -> str | None:
    return next((f"did you mean {each}?" for each in get_close_matches(word, known, 1)), None)


def unknown(kind: str, word: str, known: Iterable[str]) -> str:
    hint = suggestion(word, known)
    return f"there is no {kind} {word!r}" + (f": {hint}" if hint else "")


def without_repeats(message: str) -> str:
    """A runtime's message, without the sentences that only repeat one with other numbers."""
    sentences: dict[str, str] = {}
    for each in re.split(r"(?<=[a-z)\d]\.)(?: |(?=[A-Z]))", message):
        sentences.setdefault(re.sub(r"\d+", "", each).rstrip("."), each)
    return re.sub(r"(\S.{15,300}?)(?: ?\1)+", r"\1", " ".join(sentences.values())[:2000])


def by_name(remarks: Iterable[tuple[str, str]]) -> list[str]:
    """Each remark once, after the names of all that it is about."""
    names: dict[str, list[str]] = {}
    for name, remark in remarks:
        names.setdefault(remark, []).append(name)
    return [f"{', '.join(each)}: {remark}" for remark, each in names.items()]
