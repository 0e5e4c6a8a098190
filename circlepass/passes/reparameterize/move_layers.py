"""A layer mixes channels and a resize or a mean mixes positions, so either can go first."""

from circlepass.analysis.precision import require_precision
from circlepass.ir import DYNAMIC, Node, Value
from circlepass.ops import RESIZES, reduced_count
from circlepass.passes.common.route import Route
from circlepass.passes.common.views import reshaped
from circlepass.passes.reparameterize.paths import BLENDS, COPIES, Hop, Path, carried, source_of
from circlepass.passes.reparameterize.projection import PROJECTIONS, Projection
from circlepass.rewrite import Pass, Patch, Rule, Stage, require
from circlepass.rewrite.weights import stored_like


class Faster(Rule):
    """Scales, shifts and transposes have gone by its stage, and the estimate can be trusted."""

    stage = Stage.POLISH
    is_speculative = True


class LayerFirst(Faster):
    roots = PROJECTIONS
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        path = Path(node.inputs[0], -1).from_smallest(op.context, COPIES | BLENDS)
        if path is None or (layer := Projection.read(node)) is None:
            return None
        # The bias still cancels within the layer's own sums, so no digit is lost.
        activation = op.take_activation(node) if path.only_copies else 0
        small = layer.applied(op, path.start, path.axis or -1, activation=activation)
        large = path.repeated(op, small, layer.channels)
        return reshaped(op, large if path.only_copies else op.activated(large), node.output.shape)


class LayerLast(Faster):
    roots = BLENDS | RESIZES | {"MEAN", "SUM"}

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        route = Route.of_moves(node.inputs[0])
        layer = Projection.read(route.start.producer)
        # A mean that is taken off the same value again has to be rounded as that value is.
        if layer is None or not all(each.sole_user for each in route.values):
            return None
        if layer.node.activation and node.op != "RESIZE_NEAREST_NEIGHBOR":
            return None
        axis, hops = -1, []
        for each in (*route.moves, node):
            source = source_of(op.context, each)
            if source is None or (after := carried(each, source).get(axis)) is None:
                return None
            axis = after
            hops.append(Hop(each, source, axis))
        require_precision(layer.bias_numbers, node.output)
        bias = None
        if node.op == "SUM" and layer.bias_numbers.any():
            count = reduced_count(node)
            require(count != DYNAMIC, "the bias is summed over a size that is not fixed")
            bias = stored_like(op, count * layer.bias_numbers, layer.bias)
        x = reshaped(op, layer.source, (*route.start.dims[:-1], layer.inputs))
        x = Path(route.start, -1, tuple(hops)).repeated(op, x, layer.inputs)
        activation = op.take_activation(layer.node) or op.take_activation(node)
        return layer.applied(op, x, axis, bias=bias, activation=activation)


PASSES = [
    Pass(
        "move_layers_to_small_tensors",
        "Swap a 1x1 convolution or FULLY_CONNECTED with a resize, a broadcast, an average pool, a "
        "mean or a sum, where that is faster.",
        LayerFirst,
        LayerLast,
    )
]
