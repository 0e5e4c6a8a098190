"""Keeps a runtime from merging two operators that it merges wrongly."""

from circlepass.ir import DType, Node, Value
from circlepass.ir.constants import is_unpacked
from circlepass.rewrite import Pass, Patch
from circlepass.rewrite.workaround import Workaround


class CopiedOperand(Workaround):
    """Copies by two NEGs: runtimes drop a RESHAPE that changes nothing, and merge a MUL by 1."""

    def __init__(self, place: int) -> None:
        self._place = place

    def lower(self, op: Patch, node: Node) -> Value | None:
        x = node.input(self._place)
        if not x or is_unpacked(x) or x.dtype not in (DType.FLOAT32, DType.INT32):
            return None
        if len(node.outputs) != 1 or node.subgraphs or node.op == "NEG":
            return None
        if op.context.target.unsupported(node) and node.inputs.count(x) == 1:
            return None
        operands = [*node.inputs]
        operands[self._place] = op.NEG(op.NEG(x))
        return op.clone(node, operands, like=node.output)


PASSES = [
    Pass(
        "copy_operands",
        "Give an operator a copy of its operand, where the target would fuse the two wrongly.",
        *map(CopiedOperand, range(3)),
    )
]
