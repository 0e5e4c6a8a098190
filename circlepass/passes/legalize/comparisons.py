"""A comparison with its operands in the order in which the target takes them."""

from circlepass.ir import Node, Value
from circlepass.ir.constants import is_stored
from circlepass.rewrite import Numbers, Patch, Workaround

_MIRRORED = {"GREATER": "LESS", "GREATER_EQUAL": "LESS_EQUAL"}
_MIRRORED |= {after: before for before, after in _MIRRORED.items()}


class Mirrored(Workaround):
    """Swap the operands of a comparison, if the target fails on a constant on the left."""

    name = "mirror_comparisons"
    roots = frozenset(_MIRRORED)
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> Value | None:
        left, right = node.inputs
        return (
            op.call(_MIRRORED[node.op], right, left)
            if is_stored(left) and not is_stored(right)
            else None
        )
