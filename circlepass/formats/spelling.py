"""The names of operators and options that some format knows."""

from collections.abc import Iterable, Iterator

from circlepass.formats.dialects import DIALECTS
from circlepass.ir import CUSTOM
from circlepass.ops.entry import OPERATORS
from circlepass.wording import unknown


def option_names(op: str) -> Iterator[str]:
    return (name for dialect in DIALECTS.values() for name in dialect.option_names(op))


def check_spelling(op: str, options: Iterable[str] = ()) -> None:
    if op.startswith(CUSTOM):
        return
    # The table comes first, which spares loading a schema.
    if op not in OPERATORS and not any(dialect.has_operator(op) for dialect in DIALECTS.values()):
        known = [name for dialect in DIALECTS.values() for name in dialect.operators]
        raise TypeError(unknown("operator", op, known))
    for option in options:
        if option not in option_names(op):
            raise TypeError(unknown(f"option of {op} called", option, option_names(op)))
