"""How each operator computes on quantized values. One that is not here stays in float."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from circlepass.analysis.attention import MASKING
from circlepass.ir import ACTIVATION, DType, Model, Node, Value
from circlepass.ops import COMPARISONS, MOVEMENT, VIEWS, Builder, names
from circlepass.ops.integer_kernels import SHARE_A_SCALE, fixed_params
from circlepass.ops.lowering import lower
from circlepass.ops.quantization import QuantParams
from circlepass.quantizer.calibration import Histogram
from circlepass.targets.target import Target

_CLAMPS = names("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")

PICKING = (
    MOVEMENT
    | _CLAMPS
    | names(
        """BATCH_TO_SPACE_ND EMBEDDING_LOOKUP MAXIMUM MAX_POOL_2D MINIMUM REDUCE_MAX REDUCE_MIN
        RESIZE_NEAREST_NEIGHBOR SELECT SELECT_V2 SPACE_TO_BATCH_ND"""
    )
)
"""Each result is one of their operands' numbers, so the operands need only the results' range."""
ONE_SCALE = PICKING | COMPARISONS | (SHARE_A_SCALE - {"FILL"}) | names("ARG_MAX ARG_MIN")
"""All their operands and results have one scale."""
RESCALING = names(
    """ABS ADD BATCH_MATMUL ELU EXP FULLY_CONNECTED GELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOG
    LOGISTIC LOG_SOFTMAX MEAN MUL PRELU RSQRT SOFTMAX SQRT SQUARED_DIFFERENCE SUB SUM TANH"""
)
"""Each operand has a scale of its own."""
LOWERED_IN_16_BITS = names("GELU HARD_SWISH")
"""The pipeline makes a chain of 16-bit operators of these, where a target has no such kernel."""

_DELICATE = names(
    """BATCH_MATMUL DIV EXP L2_NORMALIZATION LOG LOG_SOFTMAX POW RSQRT SOFTMAX SQRT SQUARE
    SQUARED_DIFFERENCE"""
)
_FIXED = {
    "L2_NORMALIZATION": QuantParams(DType.INT8, 2.0**-7),
    "LOG_SOFTMAX": QuantParams(DType.INT8, 2.0**-4, 127),
}


def required_coding(op: str, dtype: DType) -> QuantParams | None:
    """The quantization that the kernel of `op` demands of its result."""
    return _FIXED.get(op) if op in _FIXED and dtype is DType.INT8 else fixed_params(op, dtype)


def is_delicate(node: Node) -> bool:
    """Whether 8 bits are often too few for it: attention, norms, and what evens out channels."""
    if node.op == "MUL":
        factors = [each for each in node.inputs if each.is_const and each.scalar is None]
        return bool(factors) or node.inputs[0] is node.inputs[1]
    if node.op in ("MEAN", "SUM"):
        return not {-1, (node.inputs[0].rank or 0) - 1}.isdisjoint(node.inputs[1].ints or ())
    return node.op in _DELICATE


def lower_for_integers(model: Model, histograms: Mapping[Value, Histogram], target: Target) -> None:
    """Expand the operators that have no safe integer kernel into those that have one."""

    def quotient(op: Builder, node: Node) -> Value | None:
        x, y = node.inputs
        fused = {ACTIVATION: node.activation}
        if (divisors := y.const) is not None:
            is_safe = (np.abs(divisors) > 1e-30).all()
            return op.MUL(x, 1 / divisors, **fused) if is_safe else None
        if y not in histograms or not histograms[y].least > 0:
            return None
        # An integer DIV aborts on a divisor that was rounded to 0, where RSQRT saturates.
        root = op.RSQRT(op.ABS(y))
        return op.MUL(x, op.MUL(root, root), **fused)

    def power(op: Builder, node: Node) -> Value | None:
        x, exponent = node.inputs
        if exponent.scalar not in (2, 3) or x.shape != node.output.shape:
            return None
        square = op.MUL(x, x)
        return square if exponent.scalar == 2 else op.MUL(square, x)

    def total(op: Builder, node: Node) -> Value | None:
        result, *others = node.inputs
        for each in others:
            result = op.ADD(result, each)
        return result if others else None

    def choice(op: Builder, node: Node) -> Value | None:
        """Between two constants, by whether a mask of whole numbers equals a third."""
        flags, views = node.inputs[0], list[Node]()
        while view := flags.made_by(*VIEWS):
            flags, views = view.inputs[0], [view, *views]
        test, (first, second) = flags.made_by("EQUAL", "NOT_EQUAL"), node.inputs[1:]
        if target.has(node.op) or test is None or first.const is None or second.const is None:
            return None
        mask, level = test.inputs[0], test.inputs[1].scalar
        if mask not in histograms or not histograms[mask].is_whole or level is None or level % 1:
            return None
        if mask.shape != flags.shape or not np.abs(first.const - second.const).max() < MASKING:
            return None
        first, second = (first, second) if test.op == "EQUAL" else (second, first)
        gap = op.ABS(op.SUB(mask, level) if level else mask)
        is_equal = op.RELU(op.ADD(op.MUL(op.MINIMUM(gap, 1), -2), 1))
        for view in views:
            is_equal = op.call(view.op, is_equal, *view.inputs[1:], **view.options)
        return op.ADD(op.MUL(is_equal, np.asarray(first.const) - np.asarray(second.const)), second)

    lowerings = {
        "ADD_N": total,
        "DIV": quotient,
        "NEG": lambda op, node: op.MUL(node.inputs[0], -1),
        "POW": power,
        "SELECT_V2": choice,
        "SQUARE": lambda op, node: op.MUL(node.inputs[0], node.inputs[0]),
    }
    lower(model, lowerings)
    for graph in model.graphs:
        for node in reversed(graph.nodes):
            if node.is_pure and not any(each.users or each.is_visible for each in node.outputs):
                graph.remove(node)
