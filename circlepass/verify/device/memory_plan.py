"""Proves a memory plan: no operator writes into bytes that are still to be read.

It shares no reasoning with the planner. An operator that only copies is run on the addresses of
its elements, which shows the ones that it leaves where they are.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

import numpy as np

from circlepass.errors import MismatchError
from circlepass.formats import written_sizes
from circlepass.ir import Array, Graph, Node, Value
from circlepass.limits import MAX_PLANNED_BYTES
from circlepass.ops import VIEWS, data_inputs, entry_of
from circlepass.targets.micro.builds import ALIGNMENT, width
from circlepass.targets.micro.in_place import IN_PLACE

_COPIES = VIEWS | {"CONCATENATION", "SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE"}


def prove_plan(graph: Graph) -> None:
    """Raise MismatchError unless the plan of `graph` is right with any kernels that we know."""
    _Proof(graph).run()


class _Proof:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._shapes = graph, written_sizes(graph)
        self._bytes = {
            value: range(offset, offset + prod(self._shapes[value]) * width(value))
            for value, offset in graph.offsets.items()
            if value.buffer is None
        }

    def run(self) -> None:
        for value, place in self._bytes.items():
            if place.start < 0 or place.start % ALIGNMENT:
                raise MismatchError(f"the memory plan does not align {value.name!r}")
            if place.stop > MAX_PLANNED_BYTES:
                raise MismatchError("the memory plan is too large to be proved")
        readers = {value: len(value.users) + value.is_output for value in self._bytes}
        needed = [value for value in self._bytes if value.is_variable]
        for value in dict.fromkeys(self._graph.inputs):
            self._require_apart(value, self._overlapping(value, needed), "the caller")
            needed += [value] * (value in self._bytes)
        for node in self._graph.nodes:
            for value in readers.keys() & node.inputs:
                readers[value] -= not value.is_variable
            needed = [each for each in needed if readers[each] or each in node.inputs]
            for result in node.outputs:
                met = self._overlapping(result, needed)
                met = [e for e in met if readers[e] or not self._is_in_place(node, e)]
                if met and (changed := self._changed(node, result)) is not None:
                    met = [each for each in met if self._meets(changed, width(result), each)]
                self._require_apart(result, met, node.kind)
                needed += [result] * (result in self._bytes)

    def _overlapping(self, value: Value, others: Iterable[Value]) -> list[Value]:
        own = self._bytes.get(value, range(0))
        places = ((each, self._bytes[each]) for each in others if each is not value)
        return [e for e, place in places if max(own.start, place.start) < min(own.stop, place.stop)]

    def _require_apart(self, value: Value, met: list[Value], writer: str) -> None:
        if met:
            raise MismatchError(
                f"under the memory plan, {writer} writes {value.name!r} over {met[0].name!r}, "
                "which is still needed"
            )

    def _is_in_place(self, node: Node, operand: Value) -> bool:
        sides = ((self._bytes[each], self._shapes[each]) for each in (operand, node.output))
        return node.op in IN_PLACE and len(set(sides)) == 1

    def _addresses(self, value: Value) -> Array:
        shape = self._shapes[value]
        if value not in self._bytes:
            return np.full(shape, -1)
        return (self._bytes[value].start + width(value) * np.arange(prod(shape))).reshape(shape)

    def _changed(self, node: Node, result: Value) -> Array | None:
        """The addresses of the elements of `result` that get other bytes. None stands for all."""
        sources, kernel = data_inputs(node), entry_of(node.op).evaluate
        kinds = {(each.dtype, each.quantization == result.quantization) for each in sources}
        if node.op not in _COPIES or node.activation or kinds != {(result.dtype, True)}:
            return None
        own = self._addresses(result).reshape(-1)
        if node.op in VIEWS:
            origins = self._addresses(sources[0])
        else:
            operands = [self._addresses(v) if v in sources else v.array for v in node.inputs]
            if kernel is None or any(each is None for each in operands):
                return None
            found = kernel(node, *operands)
            origins = found[node.outputs.index(result)] if isinstance(found, list) else found
        return own[origins.reshape(-1) != own] if origins.size == own.size else None

    def _meets(self, addresses: Array, size: int, value: Value) -> bool:
        place = self._bytes[value]
        return bool(((addresses + size > place.start) & (addresses < place.stop)).any())
