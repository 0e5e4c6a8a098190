"""The arena that tflite-micro needs for a model, worked out as its allocator would.

The planned part, at the start, holds the computed tensors and the scratch buffers. The persistent
part lies at the end. While the model is loaded, the start holds the allocator's own tables.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from circlepass.analysis.liveness import Liveness, Span
from circlepass.errors import ModelError
from circlepass.formats.writer import tensor_numbers, written_sizes
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ops import names
from circlepass.targets.micro import persistent
from circlepass.targets.micro.builds import (
    BUILDS,
    WHEEL,
    Kernels,
    aligned,
    data_bytes,
    tensor_bytes,
)
from circlepass.targets.micro.greedy import Block, bytes_in_use, greedy_offsets
from circlepass.targets.micro.scratch import scratch_bytes

_NEVER = Span(-1, -1)
"""Tensors that the main graph never reaches are planned too, as if all were alive together."""
_SPARE_REQUESTS = 12
_PLANNER_ENTRY = 40
_OPEN_TWICE = names(
    "AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D MEAN REDUCE_ALL REDUCE_MAX REDUCE_MIN "
    "SUM TANH TRANSPOSE_CONV"
)


@dataclass(frozen=True)
class Layout:
    """The arena in one build."""

    kernels: Kernels
    blocks: list[Block]
    """Each has the offset that it ends up at."""
    owners: list[Value | Node]
    """For each block its tensor, or the operator whose scratch buffer it is."""
    planned: int
    persistent: int
    loading: int
    """The most that AllocateTensors needs on the way. It sets the size for small models."""

    @property
    def used(self) -> int:
        """What `arena_used_bytes` returns."""
        return self.planned + self.persistent

    @property
    def enough(self) -> int:
        return aligned(max(self.used, self.loading))

    @cached_property
    def in_use(self) -> Counter[int]:
        """The planned bytes at each step."""
        return bytes_in_use(self.blocks)


@dataclass(frozen=True)
class Peak:
    """The operator of the main graph at which most is alive."""

    node: Node
    size: int
    tensors: list[tuple[Value, int]]
    """With their bytes, the largest first."""
    scratch: int


@dataclass(frozen=True)
class Arena:
    layouts: dict[Kernels, Layout]
    unknown: tuple[str, ...]
    """The operators whose kernels' needs are not known. The figures leave those needs out."""
    spans: dict[Node, Span]
    """The steps of each operator of the main graph."""

    @property
    def wheel(self) -> int:
        """The bytes that the Python wheel reports."""
        return self.layouts[WHEEL].used

    @property
    def largest(self) -> Layout:
        return max(self.layouts.values(), key=lambda layout: layout.enough)

    @property
    def enough(self) -> int:
        """The least size that does in every build, if the arena starts on a multiple of 16."""
        return self.largest.enough

    @cached_property
    def live(self) -> list[int]:
        """The planned bytes in use at each operator of the main graph, in the largest layout."""
        return [size for size, _ in self._fullest]

    @cached_property
    def peak(self) -> Peak | None:
        if not self.spans:
            return None
        place, layout = self.live.index(max(self.live)), self.largest
        size, step = self._fullest[place]
        alive = [
            (owner, block.size)
            for owner, block in zip(layout.owners, layout.blocks, strict=True)
            if block.first <= step <= block.last
        ]
        tensors = [(owner, count) for owner, count in alive if isinstance(owner, Value)]
        scratch = sum(count for owner, count in alive if isinstance(owner, Node))
        return Peak([*self.spans][place], size, sorted(tensors, key=lambda e: -e[1]), scratch)

    @cached_property
    def _fullest(self) -> list[tuple[int, int]]:
        """For each operator, the bytes and the number of its fullest step."""
        in_use = self.largest.in_use
        return [
            max((in_use[step], step) for step in range(first, last + 1))
            for first, last in self.spans.values()
        ]


def arena_of(model: Model, builds: tuple[Kernels, ...] = BUILDS) -> Arena:
    """The arena for the file that `model` would be written as."""
    allocator = _Allocator(model)
    layouts = {kernels: allocator.layout(kernels) for kernels in builds}
    spans = {node: allocator.liveness.nodes[node] for node in model.main.nodes}
    return Arena(layouts, tuple(sorted(allocator.unknown)), spans)


def variable_names(model: Model) -> set[object]:
    """The resource variables that the interpreter needs room for."""
    return {_variable_name(node) for node in model.nodes() if node.op == "VAR_HANDLE"}


def _variable_name(handle: Node) -> object:
    return handle.options.get("container") or "", handle.options.get("shared_name")


def _stand_ins(graph: Graph) -> Iterator[tuple[Value, Value]]:
    """Copies of the tensors whose written sizes, which alone count here, are not their shapes."""
    for value, shape in written_sizes(graph).items():
        if shape != value.declared_shape:
            yield value, replace(value, shape=shape)


class _Allocator:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.liveness = Liveness(model.main)
        self.unknown: set[str] = set()
        self._values: list[Value] = []
        self._sized: dict[Value, Value] = {}
        for graph in model.graphs:
            self._values += filter(None, tensor_numbers(graph))
            self._sized.update(_stand_ins(graph))
        self._nodes = {node: self._with_sizes(node) for node in model.nodes()}
        plan = model.memory_plan
        self._tensors = {
            value: Block(size, *self.liveness.values.get(value, _NEVER), offset)
            for value in self._values
            if (offset := plan.get(value)) is not None or not value.is_variable
            if value.buffer is None and not value.made_by("VAR_HANDLE")
            if (size := tensor_bytes(self._sized.get(value, value)))
        }
        self._placed: dict[tuple[Block, ...], list[Block]] = {}

    def _with_sizes(self, node: Node) -> Node:
        if self._sized.keys().isdisjoint((*node.inputs, *node.outputs)):
            return node
        inputs, outputs = ([self._sized.get(v, v) for v in e] for e in (node.inputs, node.outputs))
        return replace(node, inputs=inputs, outputs=outputs)

    def layout(self, kernels: Kernels) -> Layout:
        model, pointer = self._model, kernels.pointer
        request, entry = (12, 24) if kernels.cmsis_nn else (16, 32)
        tail, loading = self._before_preparing(kernels), 0
        owners: list[Value | Node] = [*self._tensors]
        scratch: list[Block] = []
        variables: set[object] = set()
        for node, sized in self._nodes.items():
            kept, buffers = self._needs(sized, kernels)
            handle = node.input(0).made_by("VAR_HANDLE") if node.op == "ASSIGN_VARIABLE" else None
            if handle and _variable_name(handle) not in variables:
                variables.add(_variable_name(handle))
                kept.append(data_bytes(sized.input(1)))
            for size in kept:
                tail = aligned(tail + size)
            requests = request * (len(scratch) + _SPARE_REQUESTS)
            loading = max(loading, tail + requests + _opened_bytes(node, kernels))
            span = self.liveness.nodes.get(node, _NEVER)
            scratch += (Block(aligned(size), *span) for size in buffers)
            owners += [node] * len(buffers)
        if scratch:
            tail = aligned(tail + pointer * len(scratch), pointer)
        for value in self._values:
            if value.is_variable and value not in self._tensors:
                tail = aligned(tail + data_bytes(self._sized.get(value, value)))
        tables = request * (len(scratch) + _SPARE_REQUESTS) + pointer * len(model.graphs)
        tables += entry * (len(self._values) + len(scratch))
        loading = max(loading, aligned(tables) + _PLANNER_ENTRY * len(owners) + aligned(tail))
        for side in (model.main.inputs, model.main.outputs):
            tail = aligned(tail + pointer * len(side))
            for value in side:
                tail = aligned(tail, pointer) + persistent.full_record(value, kernels)
        blocks = self._place(tuple(scratch))
        planned = max(((block.offset or 0) + block.size for block in blocks), default=0)
        return Layout(kernels, blocks, owners, planned, tail, loading)

    def _before_preparing(self, kernels: Kernels) -> int:
        model, pointer = self._model, kernels.pointer
        tail = 116 if kernels.cmsis_nn else 448  # The allocators. The wheel's keep statistics.
        if count := len(variable_names(model)):
            tail = aligned(tail + 8 + pointer) + aligned(5 * pointer * count)
        tail += pointer * (2 + 3 * len(model.graphs))
        tail += persistent.tensor_record(kernels) * len(self._values)
        tail += persistent.node_record(kernels) * len(self._nodes)
        for node in self._nodes:
            if size := persistent.option_bytes(node, kernels):
                tail = aligned(tail + size, persistent.option_alignment(node, kernels))
        for node in self._nodes:
            if size := persistent.initial_bytes(node, kernels):
                tail = aligned(tail + size)
        return tail

    def _needs(self, node: Node, kernels: Kernels) -> tuple[list[int], tuple[int, ...]]:
        """What preparing the node adds to the persistent part, and its scratch buffers."""
        # Compressed weights need buffers of their own, in a build that can unpack them.
        if persistent.is_known(node) and not any(value.opaque for value in node.inputs):
            with suppress(ModelError, IndexError):  # It lacks an option, or its result.
                return persistent.prepared_bytes(node, kernels), scratch_bytes(node, kernels)
        self.unknown.add(node.kind)
        return [], ()

    def _place(self, scratch: tuple[Block, ...]) -> list[Block]:
        """Builds that ask for the same buffers share a result."""
        if scratch not in self._placed:
            blocks = [*self._tensors.values(), *scratch]
            pairs = zip(blocks, greedy_offsets(blocks), strict=True)
            self._placed[scratch] = [Block(*block[:3], offset) for block, offset in pairs]
        return self._placed[scratch]


def _opened_bytes(node: Node, kernels: Kernels) -> int:
    """At most this much holds the records of the operands while a kernel is prepared."""
    operands = filter(None, (*node.inputs, *node.outputs))
    once = sum(aligned(persistent.full_record(v, kernels), kernels.pointer) for v in operands)
    return 2 * once if node.op in _OPEN_TWICE else once
