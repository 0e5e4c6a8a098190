"""GATHER and FULLY_CONNECTED take the binary-coded weights that came with the model."""

from __future__ import annotations

from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, DType, Graph, Model, Node, Value
from circlepass.ops import Builder
from circlepass.ops.lowering import lower
from circlepass.passes.quantized.bcq_bundles import Bundle, read_bundles
from circlepass.rewrite import MatchFailure, ModelPass, Pass
from circlepass.rewrite.surgery import Namer


class FuseBcq(ModelPass):
    lossy = "weights become their binary approximation, which no published runtime can check"

    def apply(self, model: Model) -> bool:
        found = read_bundles(model.main)
        if found is None:
            return False
        if model.format != "circle":
            reason = "the BCQ operators exist only in Circle: run `circlepass convert` first"
            raise MatchFailure(reason, is_unsupported=True)
        outputs, bundles = found
        model.main.set_interface(model.main.inputs, outputs)
        for signature in model.signatures:
            signature.outputs = [pair for pair in signature.outputs if pair[1].is_output]
        _fuse(model, bundles)
        return True


def _fuse(model: Model, bundles: list[Bundle]) -> None:
    copies: dict[Graph | None, _Copies] = {graph: _Copies() for graph in model.graphs}

    def binary_coded(op: Builder, node: Node) -> Value | None:
        lowering = _gather if node.op == "GATHER" else _fully_connected
        results = (lowering(op, node, bundle, copies[node.graph]) for bundle in bundles)
        return next(filter(None, results), None)

    lower(model, {"FULLY_CONNECTED": binary_coded, "GATHER": binary_coded})
    for graph in model.graphs:
        namer = Namer(graph)
        for node in graph.nodes:
            if node.version is None:
                for value in (*node.inputs, *node.outputs):
                    namer.name(value, f"fuse_bcq/{node.kind.lower()}")


class _Copies(dict[Value, Value]):
    """A tensor belongs to one graph, so each graph has its own for a bundle's constants."""

    def __missing__(self, value: Value) -> Value:
        self[value] = Value(value.dtype, value.shape, buffer=value.buffer)
        return self[value]


def _gather(op: Builder, node: Node, bundle: Bundle, own: _Copies) -> Value | None:
    (table, indices), shape = node.inputs, node.output.shape
    if not shape or node.option("batch_dims") or not bundle.stands_for(table):
        return None
    rows, columns = bundle.weights.shape[:: -1 if bundle.is_transposed else 1]
    if not bundle.fits(rows, columns):
        return None
    axis, order = node.option("axis") % 2, list(range(len(shape)))
    if bundle.is_transposed:  # The whole axis then comes out at the other end.
        order, axis = [*order[1:], 0] if axis == 0 else [order[-1], *order[:-1]], 1 - axis
    like = Value(DType.FLOAT32, tuple(shape[order.index(each)] for each in sorted(order)))
    operands = own[bundle.scales], own[bundle.codes], indices, own[bundle.clusters]
    result = op.BCQ_GATHER(*operands, like=like, input_hidden_size=columns, axis=axis)
    return result if order == sorted(order) else op.TRANSPOSE(result, order)


def _fully_connected(op: Builder, node: Node, bundle: Bundle, own: _Copies) -> Value | None:
    """The BCQ operator multiplies from the left: it takes and gives a column for each row here."""
    (x, weights), bias, shape = node.inputs[:2], node.input(2), node.output.shape
    rows, depth = bundle.weights.shape
    if node.option("weights_format") or not bundle.fits(rows, depth):
        return None

    def product(other: Value, bias: Value | None, activation: int) -> Value:
        is_matrix = other.dims[1:] == (depth,)
        columns = op.TRANSPOSE(other if is_matrix else op.RESHAPE(other, [DYNAMIC, depth]), [1, 0])
        like = Value(DType.FLOAT32, (rows, columns.dims[1]))
        return op.BCQ_FULLY_CONNECTED(
            *(columns, own[bundle.scales], own[bundle.codes], bias, own[bundle.clusters]),
            like=like,
            weights_hidden_size=depth,
            fused_activation_function=activation,
        )

    if bundle.stands_for(weights) and shape and (len(shape) == 2 or can_reshape_to(shape)):
        result = op.TRANSPOSE(product(x, bias, node.activation), [1, 0])
        return result if len(shape) == 2 else op.RESHAPE(result, shape)
    if weights.dtype is not DType.FLOAT32 or weights.is_const or not bundle.stands_for(x):
        return None
    if weights.dims[1:] != (depth,):
        return None
    if not bias:
        return product(weights, None, node.activation)
    # This bias runs along the columns, and that of the BCQ operator along the rows.
    return op.ADD(product(weights, None, 0), bias, fused_activation_function=node.activation)


PASSES = [
    Pass(
        "fuse_bcq",
        "Use the binary-coded weights that a model carries as extra outputs, and drop those.",
        FuseBcq,
        changes_interface=True,
    ),
]
