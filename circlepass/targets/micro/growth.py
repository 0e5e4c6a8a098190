"""What a rewrite would add to tflite-micro's arena.

It counts the bytes that are alive at the peak, and the persistent ones. Gaps that the greedy
planner would leave do not count, since the memory plan closes them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from circlepass.analysis.liveness import Liveness
from circlepass.errors import ModelError
from circlepass.ir import Model, Node, Shape, Value
from circlepass.ir.model import execution_order
from circlepass.ops import ShapeError
from circlepass.ops.propagation import inferred_shapes
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.micro.builds import M4, M55, WHEEL, Kernels, aligned, dims, tensor_bytes
from circlepass.targets.micro.persistent import persistent_bytes, tensor_record
from circlepass.targets.micro.scratch import scratch_bytes

_BUILDS = WHEEL, M4, M55


def arena_growth(
    model: Model, old: Collection[Node], new: Collection[Node], replaced: Mapping[Value, Value]
) -> int:
    """The bytes by which the arena grows if `new` takes the place of `old`, or else 0."""
    read = {value for node in old for value in node.inputs if value.producer not in old}
    staying = {v for v in read if v.is_visible or any(user not in old for user in v.users)}
    before = _Part(execution_order(old), {*replaced, *staying})
    after = _Part(list(new), {*replaced.values(), *staying})
    try:
        changes = {
            kernels: (
                after.peak(kernels) - before.peak(kernels),
                after.persistent(kernels) - before.persistent(kernels),
            )
            for kernels in _BUILDS
        }
    except ModelError:
        return 0  # The needs of a kernel are not known.
    if max(map(max, changes.values())) <= 0:
        return 0
    liveness, layouts = Liveness(model.main), arena_of(model, _BUILDS).layouts
    spans = [liveness.nodes[node] for node in old if node in liveness.nodes]
    steps = {step for first, last in spans for step in range(first, last + 1)}
    now = then = 0
    for kernels, (rise, kept) in changes.items():
        in_use, persistent = layouts[kernels].in_use, layouts[kernels].persistent
        peak = max((size + rise * (step in steps) for step, size in in_use.items()), default=0)
        now = max(now, max(in_use.values(), default=0) + persistent)
        then = max(then, peak + persistent + kept)
    return max(then - now, 0)


class _Part:
    """Some operators in their order, with the graphs that they call."""

    def __init__(self, nodes: list[Node], lasting: set[Value]) -> None:
        """The tensors in `lasting` are still needed after the last operator."""
        self._nodes, self._lasting = nodes, lasting
        self._sized: dict[Value, Value] = {}
        self._stand_ins = {node: self._with_sizes(node) for node in _with_callees(nodes)}

    def _with_sizes(self, node: Node) -> Node:
        """A dynamic size that comes in counts as 1, and those that follow from it are inferred."""
        if all(value.static_shape is not None for value in (*node.inputs, *node.outputs) if value):
            return node
        inputs = [v and self._sized.setdefault(v, replace(v, shape=dims(v))) for v in node.inputs]
        shapes: list[Shape | None] = [None] * len(node.outputs)
        with suppress(ShapeError):
            shapes = inferred_shapes(replace(node, inputs=inputs))
        for value, shape in zip(node.outputs, shapes, strict=True):
            self._sized[value] = replace(value, shape=shape or dims(value))
        return replace(node, inputs=inputs, outputs=[self._sized[v] for v in node.outputs])

    def persistent(self, kernels: Kernels) -> int:
        tensors = {v for node in self._stand_ins for v in (*node.inputs, *node.outputs) if v}
        own = sum(persistent_bytes(node, kernels) for node in self._stand_ins.values())
        return own + tensor_record(kernels) * len(tensors | self._lasting)

    def peak(self, kernels: Kernels) -> int:
        return self._peak(self._nodes, self._lasting, kernels)

    def _peak(self, nodes: list[Node], lasting: Collection[Value], kernels: Kernels) -> int:
        readers = Counter(value for node in nodes for value in node.inputs)
        made = {value for node in nodes for value in node.outputs}
        peak = alive = sum(map(self._bytes, {*readers, *lasting} - made))
        for node in nodes:
            alive += sum(map(self._bytes, node.outputs))
            scratch = sum(map(aligned, scratch_bytes(self._stand_ins[node], kernels)))
            inner = (self._peak(graph.nodes, graph.outputs, kernels) for graph in node.subgraphs)
            peak = max(peak, alive + scratch + max(inner, default=0))
            readers.subtract(node.inputs)
            ended = {v for v in (*node.inputs, *node.outputs) if not readers[v]}
            alive -= sum(self._bytes(value) for value in ended if value not in lasting)
        return peak

    def _bytes(self, value: Value) -> int:
        is_planned = value and value.buffer is None and not value.is_variable
        return tensor_bytes(self._sized.get(value, value)) if is_planned else 0


def _with_callees(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for graph in node.subgraphs:
            yield from _with_callees(graph.nodes)
