"""Text for messages."""

from collections.abc import Iterable
from difflib import get_close_matches


def printable(text: str) -> str:
    """With control characters spelt out, so that a name from a model cannot drive a terminal."""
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
