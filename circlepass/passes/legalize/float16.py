"""Rewrites that keep their steps within float16 wherever their result is."""

import math

import numpy as np

from circlepass.analysis.downstream import require_free_rounding
from circlepass.ir import Node, Value
from circlepass.ops import VIEWS, names, reduced_count, worked_axes
from circlepass.passes.common.views import reshaped
from circlepass.rewrite import Pass, Patch, Rule, Stage, require
from circlepass.rewrite.guards.float16 import LARGEST

_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_STEP = 2.0**15
_MASKING = VIEWS | names("ADD MAXIMUM MINIMUM MUL SELECT SELECT_V2 SUB TILE TRANSPOSE")
_MASK_DEPTH = 8


def _with_number(value: Value, op: str) -> tuple[Value, float] | None:
    """The other operand and the number, if `op` makes `value` from these."""
    node = value.made_by(op)
    if node is None or node.activation:
        return None
    for other, number in (node.inputs, node.inputs[::-1])[: 1 if op == "DIV" else 2]:
        if number.size == 1 and number.scalar and other.size == value.size:
            return other, number.scalar
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    """What `value` is a multiple of, in any shape, and the factor."""
    factor = 1.0
    while True:
        if view := value.made_by(*VIEWS):
            value = view.inputs[0]
        elif found := _with_number(value, "MUL"):
            value, factor = found[0], factor * found[1]
        elif found := _with_number(value, "DIV"):
            value, factor = found[0], factor / found[1]
        else:
            return value, factor


def _count(reduction: Node) -> int:
    """How many elements go into each result."""
    count = reduced_count(reduction) if worked_axes(reduction) else 0
    require(count > 0, "the number of terms is not fixed", reduction.output)
    return count


def _times(op: Patch, value: Value, factor: float) -> Value:
    return value if math.isclose(factor, 1, rel_tol=1e-7) else op.MUL(value, factor)


class SumAsMean(Rule):
    """SUM(x) * k is MEAN(x) * (k * n), and SUM(x) / y is MEAN(x) / (y / n)."""

    roots = ("DIV", "MUL")
    stage = Stage.LOWER
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        source, factor = _unscaled(node.output)
        if node.op == "DIV" and source is node.output:
            source = node.inputs[0]
        total = source.made_by("SUM")
        is_quotient = source is node.inputs[0] and node.op == "DIV" and factor == 1
        if total is None or not (is_quotient or abs(factor) < 1):
            return None
        require_free_rounding(node.output)  # Half of a count is exact, and a mean is not.
        count, mean = _count(total), op.MEAN(*total.inputs, keep_dims=total.option("keep_dims"))
        if not is_quotient:
            return reshaped(op, _times(op, mean, factor * count), node.output.shape)
        if node.inputs[1].is_const:
            return op.clone(node, [mean, np.asarray(node.inputs[1].const) / count])
        # A count, as in a masked mean. Any other divisor could vanish once it is divided.
        divisor = _unscaled(node.inputs[1])[0]
        while step := divisor.made_by("CAST", "MAXIMUM"):
            divisor = _unscaled(step.inputs[0])[0]
        if not divisor.made_by("SUM") or count * _SMALLEST > 1:
            return None
        return op.clone(node, [mean, op.MUL(node.inputs[1], 1 / count)])


class ScaledSquares(Rule):
    """The root of a mean of squares, with the largest term divided out before they are squared.

    A fixed scale would lose small numbers instead.
    """

    roots = ("RSQRT", "SQRT")
    stage = Stage.LOWER
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if _is_in_plain_layer_norm(node):
            return None
        radicand, outer = _unscaled(node.inputs[0])
        shifted, floored = (_with_number(radicand, each) for each in ("ADD", "MAXIMUM"))
        radicand, epsilon = shifted or floored or (radicand, 0.0)
        total, factor = _unscaled(radicand)
        if (reduction := total.made_by("MEAN", "SUM")) is None:
            return None
        squares, inner = _unscaled(reduction.inputs[0])
        x = self._base(op, squares)
        if x is None or _is_over_its_peak(x):
            return None
        if not (shifted and epsilon):  # The length of (3, 4) is exact.
            require_free_rounding(node.output)
        x, scale = _unscaled(x)
        x = reshaped(op, x, reduction.inputs[0].shape)
        factor *= inner * scale**2 * (_count(reduction) if reduction.op == "SUM" else 1)
        require(min(outer, factor) > 0 and epsilon >= 0, "a factor or the epsilon is negative")
        least, axes = math.sqrt(epsilon / factor), reduction.inputs[1]
        require(least < LARGEST, "the epsilon is beyond float16")
        peak = op.MAXIMUM(op.REDUCE_MAX(op.ABS(x), axes, keep_dims=True), max(least, _SMALLEST))
        mean = op.MEAN(op.SQUARE(op.DIV(x, peak)), axes, keep_dims=True)
        if epsilon:
            # In two steps, since `least` itself may be too small for float16.
            ratio = _times(op, op.DIV(max(least, _SMALLEST), peak), min(1, least / _SMALLEST))
            mean = op.call("ADD" if shifted else "MAXIMUM", mean, op.SQUARE(ratio))
        gain = math.sqrt(outer * factor)
        if node.op == "SQRT":
            result = op.MUL(_times(op, op.SQRT(mean), gain), peak)
        else:
            result = op.DIV(_times(op, op.RSQRT(mean), 1 / gain), peak)
        return reshaped(op, result, node.output.shape)

    def _base(self, op: Patch, squares: Value) -> Value | None:
        node = squares.made_by("MUL", "POW", "SQUARE", "SQUARED_DIFFERENCE")
        if node is None or node.activation:
            return None
        x, y = node.input(0), node.input(1)
        if node.op == "SQUARED_DIFFERENCE":
            return op.SUB(x, y)
        is_square = {"MUL": x is y, "POW": y.size == 1 and y.scalar == 2, "SQUARE": True}[node.op]
        return x if is_square else None


def _is_in_plain_layer_norm(root: Node) -> bool:
    """GPUs make one kernel of that, which works in float32."""
    shifted, last = _with_number(root.inputs[0], "ADD"), root.output.sole_user
    variance = shifted[0].made_by("MEAN") if shifted else None
    square = variance.inputs[0].made_by("MUL", "SQUARE") if variance else None
    centring = square.inputs[0].made_by("SUB") if square else None
    mean = centring.inputs[1].made_by("MEAN") if centring else None
    if not (last and variance and square and centring and mean):
        return False
    x, centred = centring.inputs[0], centring.output
    steps = (mean, centring, square, variance, last)
    return (
        (root.op, last.op) == ("RSQRT", "MUL")
        and x.rank in (2, 3, 4)
        and mean.inputs[0] is x
        and set(square.inputs) == {centred}
        and set(centred.users) == {square, last}
        and all(each.inputs[1].ints in ((-1,), (x.rank - 1,)) for each in (mean, variance))
        and all(each.option("keep_dims") for each in (mean, variance))
        and all(v.sole_user for v in (mean.output, square.output, variance.output, *root.inputs))
        and not (centred.is_visible or any(each.activation for each in steps))
    )


def _is_over_its_peak(value: Value) -> bool:
    quotient = value.made_by("DIV")
    found = quotient and _with_number(quotient.inputs[1], "MAXIMUM")
    return bool(found and found[0].made_by("MAX_POOL_2D", "REDUCE_MAX"))


class LargeFactor(Rule):
    """A factor beyond float16 is infinite there, and makes NaN of the zeros in a mask."""

    roots = ("MUL",)
    stage = Stage.LOWER

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x, factor = _with_number(node.output, "MUL") or (node.output, 1.0)
        if not LARGEST < abs(factor) < math.inf or x.is_const:
            return None
        while abs(factor) > LARGEST:
            x, factor = op.MUL(x, _STEP), factor / _STEP
        return reshaped(op, op.MUL(x, factor), node.output.shape)


class MaskedRow(Rule):
    """A fill beyond float16 is -inf there, so a row that is masked throughout would give NaN."""

    roots = ("SOFTMAX",)
    stage = Stage.LOWER

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        scores = node.inputs[0]
        if not _may_be_filled(scores):
            return None
        is_lost = op.EQUAL(op.REDUCE_MAX(scores, [-1], keep_dims=True), -math.inf)
        return op.clone(node, [op.SELECT_V2(is_lost, 0.0, scores)], like=node.output)


def _may_be_filled(scores: Value) -> bool:
    """Whether a mask may put a finite number beyond float16 into a whole row."""
    level = {scores}
    for _ in range(_MASK_DEPTH + 1):
        if any(map(_is_fill, level)):
            return True
        nodes = [node for each in level if (node := each.made_by(*_MASKING))]
        level = {v for n in nodes if not _is_rescued(n) for v in n.inputs if v.dtype.is_float}
    return False


def _is_fill(value: Value) -> bool:
    if not value.is_const:
        return abs(_unscaled(value)[1]) > LARGEST
    sizes = np.abs(np.atleast_1d(np.asarray(value.const)))
    return bool(((sizes > LARGEST) & (sizes < math.inf)).all(-1).any())


def _is_rescued(node: Node) -> bool:
    test = node.inputs[0].made_by("EQUAL")
    return test is not None and test.inputs[1].scalar == -math.inf


PASSES = [
    Pass(
        "keep_masks_in_float16",
        "Keep a mask whose fill is beyond float16 from making NaN there.",
        *(LargeFactor, MaskedRow),
    ),
    Pass(
        "keep_sums_in_float16",
        "Turn a SUM that is then divided into a MEAN, which cannot overflow float16.",
        SumAsMean,
    ),
    Pass(
        "keep_norms_in_float16",
        "Divide the largest term out of a norm's squares, so that they cannot overflow float16.",
        ScaledSquares,
    ),
]
