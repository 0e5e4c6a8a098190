"""a / sqrt(b) as a * rsqrt(b)."""

import numpy as np

from circlepass.analysis.downstream import is_rounded_later
from circlepass.ir import Activation, DType, Node, Value
from circlepass.ops import VIEWS, names
from circlepass.rewrite import Pass, Patch, Rule

_SMALLEST_EPSILON = 1e-30
_MAX_DEPTH = 6
_NEVER_NEGATIVE = names("ABS EXP LOGISTIC RELU RELU6 SQUARE SQUARED_DIFFERENCE")
_KEEP_SIGN = VIEWS | names("AVERAGE_POOL_2D MEAN REDUCE_MAX SUM TRANSPOSE")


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
        guard = radicand.made_by("ADD", "MAXIMUM")
        if guard is None or guard.activation or is_rounded_later(result):
            return False
        if guard.op == "ADD" and not _is_never_negative(radicand):
            return False
        epsilons = [np.asarray(each.const) for each in guard.inputs if each.is_const]
        return any((each >= _SMALLEST_EPSILON).all() for each in epsilons)


def _is_never_negative(value: Value, depth: int = _MAX_DEPTH) -> bool:
    node = value.producer
    if value.is_const:
        return bool((np.asarray(value.const) >= 0).all())
    if node is None or not depth:
        return False
    is_square = node.op == "MUL" and node.inputs[0] is node.inputs[1]
    if is_square or node.op in _NEVER_NEGATIVE or (node.op == "POW" and node.inputs[1].scalar == 2):
        return True
    if node.op in ("ADD", "DIV", "MAXIMUM", "MUL", "SUB"):
        if node.activation in (Activation.RELU, Activation.RELU6):
            return True
        signs = (_is_never_negative(each, depth - 1) for each in node.inputs)
        return any(signs) if node.op == "MAXIMUM" else node.op != "SUB" and all(signs)
    return node.op in _KEEP_SIGN and _is_never_negative(node.inputs[0], depth - 1)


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
