"""Looks a little way ahead for operators that bring the last bits of a number to light."""

from __future__ import annotations

from collections.abc import Callable, Collection
from itertools import islice

from circlepass.analysis.failure import require
from circlepass.ir import Node, Value
from circlepass.ops import BINARY, COMPARISONS, MOVEMENT, REDUCTIONS, UNARY, names

_HORIZON = 24
_STEP_HORIZON = 128
_CARRYING = BINARY | MOVEMENT | UNARY
_KEEPING_WHOLE = _CARRYING | REDUCTIONS | names("ADD_N CUMSUM MAX_POOL_2D SELECT SELECT_V2")
"""These can take whole numbers to whole numbers."""
_STEPPING = COMPARISONS | names("CAST CEIL FLOOR FLOOR_DIV FLOOR_MOD ROUND SIGN")


def require_free_rounding(value: Value) -> None:
    """Raise if a later operator needs the last bits, as FLOOR(i * 10 / 3) does."""
    is_stepped = _reaches(
        value, lambda node, _: node.op in _STEPPING, _KEEPING_WHOLE, _STEP_HORIZON
    )
    require(not is_stepped, "a later operator rounds this value, and needs its last bits", value)


def is_recentred_later(value: Value) -> bool:
    """Whether a later operator may take a large shift off again, which exposes its rounding."""
    return _reaches(value, lambda node, _: node.op in ("ADD", "LOG_SOFTMAX", "SOFTMAX", "SUB"))


def shows_sign_of_zero(value: Value) -> bool:
    """Whether a later operator tells the zeros apart: 1 / -0.0 is not 1 / 0.0."""
    return _reaches(
        value,
        lambda node, operand: (
            node.op in ("ATAN2", "POW", "RSQRT") or (node.op == "DIV" and node.inputs[1] is operand)
        ),
    )


def _reaches(
    value: Value,
    is_wanted: Callable[[Node, Value], bool],
    through: Collection[str] = _CARRYING,
    horizon: int = _HORIZON,
) -> bool:
    reached, seen = [value], set[Node]()
    for operand in islice(reached, horizon):
        for user in islice(operand.users, horizon):
            if is_wanted(user, operand):
                return True
            if user.op in through and user not in seen:
                seen.add(user)
                reached += user.outputs
    return False
