"""Has the operators of a channels-first model work channels-last, as its convolutions must."""

from __future__ import annotations

from circlepass.analysis.axes import MOVERS, inverse
from circlepass.ir import Graph, Model, Node, Shape, Value
from circlepass.ops import (
    REDUCTIONS,
    Builder,
    ShapeError,
    data,
    data_inputs,
    entry_of,
    having,
    settle_shapes,
    worked_axes,
)
from circlepass.passes.layout.fuse_mean import reduced_first
from circlepass.passes.layout.layouts import Transposed, stored
from circlepass.passes.layout.rebuilding import (
    MOVABLE,
    fits,
    has_plain_type,
    is_axis_blind,
    moved_constant,
    rebuild,
)
from circlepass.rewrite import ModelPass
from circlepass.rewrite.surgery import Namer, remove_dead

TO_NHWC: Shape = (0, 2, 3, 1)
TO_NCHW = inverse(TO_NHWC)

_NHWC = Transposed(TO_NHWC)
_CHANNELS_LAST = {"INSTANCE_NORM", "TRANSPOSE_CONV"} | {
    op for op in having("axes") if (axes := entry_of(op).axes) and axes.fixed[:2] == (1, 2)
}


class ConvertToNhwc(ModelPass):
    """Have operators on NCHW tensors work in NHWC, between TRANSPOSEs that other passes cancel.

    No rule, since other passes remove the TRANSPOSEs by which it would know its own work.
    """

    name = "convert_nchw_to_nhwc"
    once = True

    def apply(self, model: Model) -> bool:
        changed = False
        for graph in model.graphs:
            try:
                settle_shapes(graph)
            except ShapeError:
                continue  # The engine says why it leaves this graph alone.
            done = _working_channels_last(graph)
            if nodes := [node for node in graph.nodes if node not in done and _can_convert(node)]:
                _Conversion(graph).run(nodes)
                changed = True
        return changed


def _drops_axes(node: Node) -> bool:
    return node.op in REDUCTIONS and not node.option("keep_dims")


def _can_convert(node: Node) -> bool:
    if node.op not in MOVABLE:
        return False
    if not _drops_axes(node):
        return fits(node, _NHWC) and any(v.rank == 4 for v in data_inputs(node))
    source = node.inputs[0]
    is_image = source.rank == 4 and has_plain_type(source) and not stored(source)
    return is_image and bool(worked_axes(node)) and is_axis_blind(node)


def _working_channels_last(graph: Graph) -> set[Node]:
    """The movable operators that are joined to a value known to be NHWC."""
    pending: list[Value] = []
    for node in graph.nodes:
        if node.op in _CHANNELS_LAST:
            pending += [data(node), node.output]
        elif node.op in MOVERS and node.inputs[0].rank == node.output.rank == 4:
            source, result = node.inputs[0], node.output
            if node.op == "TRANSPOSE" or source.shape != result.shape:
                pairs = (source, result), (result, source)
                pending += [last for first, last in pairs if _NHWC.is_equivalent(first, last, node)]
    found: set[Node] = set()
    seen: set[Value] = set()
    for value in pending:
        if value in seen or value.rank != 4 or stored(value):
            continue
        seen.add(value)
        for each in (value.producer, *value.users):
            if each is not None and each.op in MOVABLE and each not in found:
                found.add(each)
                pending += [*data_inputs(each), *each.outputs]
    return found


class _Conversion:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._namer = graph, Namer(graph)
        self._equivalents: dict[Value, Value] = {}

    def run(self, nodes: list[Node]) -> None:
        suspects: list[Node] = []
        for node in nodes:
            self._op = op = Builder()
            results = self._converted(node)
            self._graph.remove(node)
            for new in op.nodes:
                new.lineage = node.lineage
                self._graph.add(new, node.position)
            for old, result in zip(node.outputs, results, strict=True):
                assert result.producer is not None
                self._graph.swap_output(result.producer, result, old)
            for new in op.nodes:
                for value in (*new.inputs, *new.outputs):
                    self._namer.name(value, f"convert_nchw_to_nhwc/{new.kind.lower()}")
            suspects += [v.producer for v in (*node.inputs, *node.outputs) if v.producer]
        remove_dead(self._graph, suspects)

    def _converted(self, node: Node) -> list[Value]:
        op = self._op
        if _drops_axes(node):
            result, due = reduced_first(op, node, self._equivalent(node.inputs[0]), TO_NCHW)
            return [result if list(due) == sorted(due) else op.TRANSPOSE(result, due)]
        self._equivalents.update(
            zip(node.outputs, rebuild(op, node, _NHWC, self._equivalent), strict=True)
        )
        return [_NHWC.leave(op, self._equivalents[value], value) for value in node.outputs]

    def _equivalent(self, value: Value) -> Value:
        if value not in self._equivalents:
            if value.size == 1 and (value.rank != 4 or stored(value)):
                return value
            if stored(value):
                self._equivalents[value] = moved_constant(self._op, value, _NHWC)
            else:
                self._equivalents[value] = _NHWC.enter(self._op, value)
        return self._equivalents[value]
