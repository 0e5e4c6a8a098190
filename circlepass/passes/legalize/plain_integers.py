"""Operators on integers that stand for themselves: pixels, indices and counts."""

from circlepass.analysis.ranges import Ranges
from circlepass.ir import DYNAMIC, DType, Node, Quantization, Value
from circlepass.passes.common.low_rank import cast
from circlepass.rewrite import Numbers, Pass, Patch, require
from circlepass.rewrite.workaround import Workaround


def _runs_nowhere(op: Patch, node: Node) -> bool:
    """A CPU beside the target runs the operator faster than any of these forms."""
    return op.context.target.stops_at(node) and not op.context.target.leaves_to_cpu(node)


class FloorDivision(Workaround):
    """DIV rounds towards zero, which is one too high where the remainder is negative."""

    roots = ("FLOOR_DIV", "FLOOR_MOD")

    def lower(self, op: Patch, node: Node) -> Value | None:
        (x, divisor), ranges = node.inputs, Ranges()
        if x.dtype is not DType.INT32 or not _runs_nowhere(op, node):
            return None
        require(ranges.of(divisor).low > 0, "nothing proves that the divisor is positive", divisor)
        quotient = op.DIV(x, divisor)
        remainder = op.SUB(x, op.MUL(quotient, divisor))
        if ranges.of(x).low >= 0:
            return quotient if node.op == "FLOOR_DIV" else remainder
        excess = cast(op, op.LESS(remainder, 0), x.dtype)
        if node.op == "FLOOR_DIV":
            return op.SUB(quotient, excess)
        return op.ADD(remainder, op.MUL(excess, divisor))


class CastPixels(Workaround):
    """A RESHAPE copies the bytes into a tensor with the scale 1, which DEQUANTIZE can read."""

    roots = ("CAST",)
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, result = node.inputs[0], node.output
        if (
            x.dtype is not DType.UINT8
            or x.is_quantized
            or result.is_quantized
            or not _runs_nowhere(op, node)
        ):
            return None
        require(x.shape is not None and x.dims.count(DYNAMIC) < 2, "the shape is dynamic", x)
        like = Value(x.dtype, x.shape, None, Quantization.of(1.0, 0))
        return cast(op, op.DEQUANTIZE(op.RESHAPE(x, x.dims, like=like)), result.dtype)


PASSES = [
    Pass(
        "decompose_floor_division",
        "Lower an int32 FLOOR_DIV or FLOOR_MOD with a positive divisor to DIV.",
        FloorDivision,
    ),
    Pass("decompose_uint8_cast", "Lower a CAST from uint8 to a DEQUANTIZE.", CastPixels),
]
