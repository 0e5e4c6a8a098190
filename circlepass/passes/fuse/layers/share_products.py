"""One layer is applied to several pieces or views of one tensor: it runs once, on the whole."""

from __future__ import annotations

from circlepass.analysis.layers import Layer
from circlepass.analysis.slices import read_cut
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import Node, Value
from circlepass.ops import VIEWS
from circlepass.passes.common.views import reshaped, sliced
from circlepass.rewrite import Pass, Patch, Rule, Stage

_OPTIONS = ("fused_activation_function", "asymmetric_quantize_inputs")
_MAX_USERS = 16


def _behind_view(value: Value) -> Value:
    view = value.made_by(*VIEWS)
    return view.inputs[0] if view else value


def _layer(node: Node) -> Layer | None:
    """A FULLY_CONNECTED that takes its input row by row."""
    layer = Layer.of(node, "FULLY_CONNECTED")
    is_by_row = layer and layer.source.dims[-1:] == layer.weights.dims[-1:]
    return layer if is_by_row and can_reshape_to(node.output.shape) else None


def _layers_on(value: Value, like: Layer) -> list[Layer]:
    """Return the layers that do what `like` does, to `value` or to a view of it."""
    # A computed shape might in turn depend on the layer's result.
    users = [user for user in value.users if user.op in VIEWS and not user.input(1).producer]
    views = [user.output for user in users if user.inputs[0] is value]
    return [
        layer
        for each in (value, *views)
        for node in each.users
        if node.inputs[1:] == like.node.inputs[1:] and (layer := _layer(node))
        if all(node.option(name) == like.node.option(name) for name in _OPTIONS)
    ]


class OnViews(Rule):
    roots = ("FULLY_CONNECTED",)
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        whole = _behind_view(node.inputs[0])
        if not 1 < len(whole.users) <= _MAX_USERS or len(node.inputs[1].users) < 2:
            return None
        layer = _layer(node)
        equivalents = [each.node for each in _layers_on(whole, layer)] if layer else []
        if node not in equivalents[1:]:
            return None
        op.take_activation(node)
        op.stop_at(whole, *node.inputs)
        return op.RESHAPE(equivalents[0].output, node.output.shape)


class OnSteps(Rule):
    """Serves an unrolled recurrent layer. Dynamic-range kernels quantize each row by itself."""

    roots = ("FULLY_CONNECTED",)
    shares = True
    stage = Stage.POLISH

    def rewrite(self, op: Patch, node: Node) -> None:
        if len(node.inputs[1].users) < 2 or not (layer := _layer(node)):
            return
        cut = read_cut(_behind_view(layer.source))
        if cut is None or cut.start or cut.axis + 1 == cut.source.rank:
            return
        whole, depth = cut.source, layer.source.dims[-1:]
        if whole.dims[-1:] != depth or (whole.rank or 0) > 4:
            return
        steps = [
            (piece, each)
            for user in whole.users
            for value in user.outputs
            if (piece := read_cut(value)) and piece.source is whole and piece.axis == cut.axis
            for each in _layers_on(value, layer)
        ]
        covered = {row for piece, _ in steps for row in range(piece.start, piece.stop)}
        if len(steps) < 2 or len(covered) < cut.length:
            return
        products = op.clone(node, [whole, *node.inputs[1:]], keep_num_dims=True)
        for piece, each in steps:
            op.take_activation(each.node)
            old = each.node.output
            rows = sliced(op, products, piece.axis, piece.start, piece.stop - piece.start)
            op.replace(old, reshaped(op, rows, old.shape))


PASSES = [
    Pass(
        "share_fully_connected",
        "Run a FULLY_CONNECTED once on a whole tensor, not on each of its steps or reshapes.",
        *(OnViews, OnSteps),
    )
]
