"""GroupNorm on channels-last data, without the TRANSPOSE that makes each group one run."""

from __future__ import annotations

from circlepass.analysis.axes import flat, own_layout, permutation
from circlepass.analysis.moments import MEAN, VARIANCE, Moments
from circlepass.analysis.norms import ROOTS, read_norms, read_spread
from circlepass.analysis.symbols import Symbols
from circlepass.analysis.views import can_reshape_to
from circlepass.analysis.work import elements
from circlepass.ir import DYNAMIC, DType, Node, Value
from circlepass.passes.common.views import reshaped
from circlepass.rewrite import Pass, Patch, Rule, Stage
from circlepass.rewrite.patch import Context

_CHANNELS_FIRST = ((0, 2, 1), (0, 3, 1, 2))
_FEWEST_PLACES = 16
"""In a smaller image, the work for each channel weighs as much as the TRANSPOSE."""


class _Groups:
    """The moments of each group, from those of its channels: [batch, 1, groups, channels]."""

    def __init__(self, op: Patch, x: Value, count: int) -> None:
        batch, *image, channels = x.dims
        places = list(range(1, len(image) + 1))
        self.by_channel = (batch, *[1] * len(image), channels)
        self.width = channels // count
        own = op.MEAN(x, places, keep_dims=True)
        self.centred = op.SUB(x, own)
        within = op.MEAN(op.SQUARE(self.centred), places, keep_dims=True)
        own, within = (op.RESHAPE(each, (batch, 1, count, self.width)) for each in (own, within))
        self.mean = op.MEAN(own, [3], keep_dims=True)
        self.offsets = op.SUB(own, self.mean)
        self.variance = op.MEAN(op.ADD(within, op.SQUARE(self.offsets)), [3], keep_dims=True)

    def normalised(self, op: Patch, epsilon: float) -> Value:
        factor = op.RSQRT(op.ADD(self.variance, epsilon))
        scale, shift = (
            op.RESHAPE(op.MUL(factor, each), self.by_channel)
            for each in ([1.0] * self.width, self.offsets)
        )
        return op.ADD(op.MUL(self.centred, scale), shift)


class GroupNorm(Rule):
    roots = ROOTS
    stage = Stage.LOWER  # Its form is longer, and pays only once the TRANSPOSEs around it cancel.

    def rewrite(self, op: Patch, node: Node) -> None:
        spread = read_spread(node) if op.context.remembered(_has_channels_first) else None
        if spread is None or not spread.is_centred or not (move := _transpose(spread.moments)):
            return
        moments, x = spread.moments, move.inputs[0]
        groups = _Groups(op, x, moments.sizes[1])
        op.keep(move.output)
        op.stop_at(*move.inputs[1:], *(moments.source.producer or move).inputs[1:])
        for norm in read_norms(node):
            is_bare = norm.scale == 1 and norm.bias == 0 and not norm.moments.outer_epsilon
            if is_bare and norm.layout == own_layout(moments.sizes):
                if norm.epsilon and can_reshape_to(norm.result.shape):
                    result = op.clone(move, [groups.normalised(op, norm.epsilon), move.inputs[1]])
                    result = op.activated(result, norm.result.producer)
                    op.replace(norm.result, op.RESHAPE(result, norm.result.shape))
                return
        # The exporter scales and shifts outside the groups, where any layout serves.
        for formula, new in ((MEAN, groups.mean), (VARIANCE, groups.variance)):
            for old, term in moments.terms.items():
                if term and term.formula == formula and flat(term.layout) in ((1,), (0, 1)):
                    op.replace(old, reshaped(op, new, old.shape))
                    break
        op.handled.update(moments.idle_clamps)


def _has_channels_first(context: Context) -> bool:
    return any(permutation(node) in _CHANNELS_FIRST for node in context.graph.nodes)


def _transpose(moments: Moments) -> Node | None:
    """Find the TRANSPOSE from channels-last, if the moments are over groups of its channels."""
    view = moments.source.made_by("RESHAPE")
    move = view.inputs[0].made_by("TRANSPOSE") if view else None
    if move is None or permutation(move) not in _CHANNELS_FIRST or len(moments.sizes) < 3:
        return None
    x, symbols = move.inputs[0], Symbols()
    if x.dtype is not DType.FLOAT32 or not x.shape or DYNAMIC in (x.shape[-1], moments.sizes[1]):
        return None
    count = moments.sizes[1]
    is_by_sample = (symbols.shape(x) or ())[:1] == (symbols.shape(moments.source) or ())[:1]
    rest = {axis for axis, size in enumerate(moments.sizes) if axis > 1 and size != 1}
    is_large = elements(x) >= _FEWEST_PLACES * elements(Value(x.dtype, (x.shape[0], x.shape[-1])))
    is_grouped = 0 < count < x.shape[-1] and not x.shape[-1] % count
    return move if is_by_sample and is_grouped and is_large and moments.axes == rest else None


PASSES = [
    Pass(
        "keep_group_norm_channels_last",
        "Compute a GroupNorm channels-last, from each channel's moments, so that its TRANSPOSEs "
        "cancel.",
        GroupNorm,
    )
]
