"""Circle's own operators, with their definitions in TFLite's builtins."""

from circlepass.ir import DYNAMIC, Activation, Node, Shape, Value
from circlepass.ops.builder import Builder
from circlepass.ops.entry import Operator, entry
from circlepass.ops.evaluation import CLAMPS
from circlepass.ops.indexing_map import Axes
from circlepass.ops.shapes import dims, normal_axis, product, unknown
from circlepass.ops.table.conversions import SameShape


@entry("ATTENTION RUN_MODEL")
class CircleOnly(Operator):
    is_circle_only = True


def _normalised(op: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    power = op.MEAN(op.MUL(x, x), axes, keep_dims=True)
    return op.MUL(x, op.RSQRT(op.ADD(power, epsilon)))


@entry("RMS_NORM", axes=Axes(fixed=(-1,)), keeps_layout=True)
class RmsNorm(CircleOnly, SameShape):
    def lower(self, op: Builder, node: Node) -> Value:
        x, gamma = node.inputs
        return op.MUL(_normalised(op, x, [(x.rank or 0) - 1], node.option("epsilon")), gamma)


@entry("INSTANCE_NORM", clamps=True)
class InstanceNorm(CircleOnly, SameShape):
    def lower(self, op: Builder, node: Node) -> Value | None:
        x, gamma, beta = node.inputs
        if x.rank not in (3, 4) or (node.activation and node.activation not in CLAMPS):
            return None
        axes = [1, 2] if x.rank == 4 else [2]
        if x.rank == 3:  # There the channels come before the length.
            gamma, beta = op.RESHAPE(gamma, [-1, 1]), op.RESHAPE(beta, [-1, 1])
        centred = op.SUB(x, op.MEAN(x, axes, keep_dims=True))
        scaled = op.MUL(_normalised(op, centred, axes, node.option("epsilon")), gamma)
        return op.ADD(scaled, beta, fused_activation_function=node.activation)


@entry("ROPE")
class Rope(CircleOnly, SameShape):
    def lower(self, op: Builder, node: Node) -> Value | None:
        x, sin, cos = node.inputs
        if node.option("mode") or not x.shape or x.shape[-1] == DYNAMIC:
            return None
        axis = len(x.shape) - 1
        low, high = op.node("SPLIT", [axis, x], {"num_splits": 2}).outputs
        turned = op.CONCATENATION(op.NEG(high), low, axis=axis)
        return op.ADD(op.MUL(x, cos), op.MUL(turned, sin))


@entry("GRU", required=2)
class Gru(CircleOnly):
    def shape(self, node: Node) -> Shape:
        if node.option("return_sequences"):
            return unknown(None)  # No runtime defines it.
        return (1, *dims(node.inputs[5]))

    def lower(self, op: Builder, node: Node) -> Value | None:
        x, input_weights, input_bias, state_weights, state_bias, state = node.inputs
        shape = x.static_shape
        unusual = node.activation not in (Activation.NONE, Activation.TANH) or state.is_variable
        if shape is None or shape[1:2] != (1,) or unusual or node.option("return_sequences"):
            return None

        def thirds(source: Value, weights: Value, bias: Value) -> list[Value]:
            gates = op.FULLY_CONNECTED(source, weights, bias)
            return op.node("SPLIT", [1, gates], {"num_splits": 3}).outputs

        for step in op.node("UNPACK", [x], {"num": shape[0], "axis": 0}).outputs:
            a, b = thirds(step, input_weights, input_bias), thirds(state, state_weights, state_bias)
            update, reset = op.LOGISTIC(op.ADD(a[0], b[0])), op.LOGISTIC(op.ADD(a[1], b[1]))
            candidate = op.TANH(op.ADD(a[2], op.MUL(reset, b[2])))
            state = op.ADD(op.MUL(update, state), op.MUL(op.SUB(1, update), candidate))
        return op.RESHAPE(state, [1, 1, -1])


def _coded_rows(clusters: Value) -> int:
    """The rows of binary-coded weights. Each cluster is a number of bits and one of rows."""
    return DYNAMIC if clusters.ints is None else sum(clusters.ints[1::2])


@entry("BCQ_FULLY_CONNECTED", required=3, clamps=True)
class BinaryCodedLayer(CircleOnly):
    def shape(self, node: Node) -> Shape:
        return _coded_rows(node.inputs[4]), dims(node.inputs[0])[1]


@entry("BCQ_GATHER")
class BinaryCodedGather(CircleOnly):
    def shape(self, node: Node) -> Shape:
        _, binary, indices, clusters = node.inputs
        width = node.option("input_hidden_size") or product((32, dims(binary)[1]))
        table, axis = (_coded_rows(clusters), width), normal_axis(node.option("axis"), 2)
        return (*table[:axis], *dims(indices), *table[axis + 1 :])
