"""a / sqrt(b) as a * rsqrt(b)."""

from circlepass.analysis.downstream import is_rounded_later
from circlepass.analysis.ranges import lower_bound
from circlepass.ir import DType, Node, Value
from circlepass.rewrite import Pass, Patch, Rule

_SMALLEST_EPSILON = 1e-30


class DivisionByRoot(Rule):
    roots = ("DIV",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        dividend, divisor = node.inputs
        root = divisor.made_by("SQRT")
        if root is None or divisor.dtype is not DType.FLOAT32 or dividend is divisor:
            return None
        if not divisor.sole_user or not self.admits(root.inputs[0], node.output):
            return None
        inverse = op.RSQRT(root.inputs[0])
        is_reciprocal = dividend.size == 1 and dividend.scalar == 1 and not node.activation
        if is_reciprocal and inverse.shape is not None and inverse.shape == node.output.shape:
            return inverse
        return op.MUL(dividend, inverse, fused_activation_function=op.take_activation(node))

    def admits(self, radicand: Value, result: Value) -> bool:
        """An epsilon must keep the radicand from 0, where XNNPACK's RSQRT gives NaN."""
        return lower_bound(radicand) >= _SMALLEST_EPSILON and not is_rounded_later(result)


class DivisionByAnyRoot(DivisionByRoot):
    lossy = "where no epsilon is under the root, a root of 0 gives NaN in XNNPACK, not infinity"

    def admits(self, radicand: Value, result: Value) -> bool:
        return True


PASSES = [
    Pass(
        "transform_sqrt_div_to_rsqrt_mul",
        "Turn a DIV by a SQRT into a MUL by an RSQRT.",
        DivisionByRoot,
        DivisionByAnyRoot,
    )
]
