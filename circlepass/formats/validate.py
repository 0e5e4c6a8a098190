"""Checks on a model that was just read, beyond its offsets and indices."""

from __future__ import annotations

from circlepass.errors import ModelError
from circlepass.formats.decoder import damaged
from circlepass.ir import Graph, Model, Value
from circlepass.ir.model import execution_order
from circlepass.limits import MAX_NESTING

_CALLERS = ("CALL_ONCE", "IF", "STABLEHLO_COMPOSITE", "WHILE")


def check_graph(graph: Graph) -> str | None:
    """Raise on a cycle. Return why the graph may not be rewritten, if there is a reason."""
    nodes = graph.nodes
    written = [value for node in nodes for value in node.outputs if value]
    if len(set(written)) < len(written) or any(v.is_input or v.is_variable for v in written):
        return "an operator overwrites a tensor, so results depend on the exact order"
    for node in nodes:
        if node.op in _CALLERS and not node.subgraphs:
            return f"a {node.op} does not say which subgraph it calls"
        for value in node.inputs:
            if value.producer is not None and value.producer.position >= node.position:
                execution_order(dict.fromkeys(nodes))
                return f"tensor {value.name!r} is read before it is written"
            if value.buffer is not None and not _scales_fit(value):
                return f"the scales of tensor {value.name!r} do not fit its shape"
    return None


def _scales_fit(value: Value) -> bool:
    scheme, shape = value.quantization, value.dims
    if scheme is None or scheme.details or scheme.scale.size <= 1:
        return True
    # Old converters give a bias the axis of its weights.
    axis = 0 if len(shape) == 1 else scheme.axis
    return 0 <= axis < len(shape) and scheme.scale.size % max(shape[axis], 1) == 0


def check_model(model: Model, tensors: list[list[Value]]) -> None:
    for values in tensors:
        for value in values:
            if value.buffer is not None:
                _check_size(value, len(value.buffer))
    depths: dict[Graph, int] = {}
    for graph in model.graphs:
        _depth(graph, depths, ())


def _check_size(value: Value, size: int) -> None:
    if value.size is None:
        raise damaged(f"constant {value.name!r} has the shape {list(value.dims)}")
    if value.dtype.bits is None or value.sparsity is not None or value.opaque:
        return
    needed = (value.size * value.dtype.bits + 7) // 8
    if size < needed:
        raise damaged(
            f"tensor {value.name!r} of shape {list(value.dims)} needs {needed:,} bytes, "
            f"and its buffer has {size:,}"
        )


def _depth(graph: Graph, depths: dict[Graph, int], callers: tuple[Graph, ...]) -> int:
    if graph in callers:
        raise ModelError(f"subgraph {graph.carried['number']} calls itself: subgraphs form a cycle")
    if graph not in depths and len(callers) <= MAX_NESTING:
        callees = {callee for node in graph.nodes for callee in node.subgraphs}
        inner = (1 + _depth(callee, depths, (*callers, graph)) for callee in callees)
        depths[graph] = max(inner, default=0)
    if len(callers) + depths.get(graph, 0) > MAX_NESTING:
        raise ModelError(f"subgraphs are nested more than {MAX_NESTING} deep")
    return depths[graph]
