"""The guard that keeps a rewrite right after LiteRT-LM has replaced the model's magic sizes.

It replaces them as the runtime does, in the graph and in the patch. The rule must then build
exactly that patch. So it has put no magic size where the runtime does not look, has computed no
constant from one, and has made no new multiple of one by chance.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.litert_lm import has_multiple, holds_magic, magic_sizes, size_operand
from circlepass.analysis.sizes import is_small_integer
from circlepass.ir import Buffer, Graph, Node, Shape, Value
from circlepass.ir.copying import Copier, reachable_graphs
from circlepass.ops import ShapeError, completed, inferred_shapes
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.rewrite.replay import replayed_shapes
from circlepass.rewrite.rule import Rule
from circlepass.rewrite.shape_views import at_shapes

_REASON = "this would be wrong, or fail, once LiteRT-LM has replaced the magic sizes"


def check_magic_sizes(region: Region, rule: Rule) -> None:
    """Raise a MatchFailure unless the patch holds at other values of the magic sizes."""
    if not region.patch.context.remembered(_MagicSizes).allows(region, rule):
        raise MatchFailure(_REASON, next(iter(region.patch.replacements)))


class _MagicSizes:
    def __init__(self, context: Context) -> None:
        self._magic = magic_sizes(context.model)
        # Even numbers show a reliance on parity, and unequal steps one on a difference.
        self._stand_ins = {size: max(2, size - 3 - 2 * n) for n, size in enumerate(self._magic)}
        self._shaped: set[Value] = set()
        self._operands: set[Value] = set()
        self._unforeseen: set[Value] = set()
        """The values whose sizes follow from a magic one without being multiples, as n + 1 does."""
        self._entangled: set[Buffer | None] = set()
        """Other operands read these buffers, and so see a size operand's replacement too."""
        if self._magic:
            self._entangled = self._other_buffers([*context.model.nodes()])
            nodes = [node for graph in reachable_graphs([context.graph]) for node in graph.nodes]
            self._take_in(nodes)
            self._find_unforeseen(context.graph)

    def allows(self, region: Region, rule: Rule) -> bool:
        if not self._magic:
            return True
        nodes = [*region.nodes, *region.new_nodes]
        values = {*region.read, *(v for node in nodes for v in (*node.inputs, *node.outputs))}
        entangled = self._entangled | self._other_buffers(nodes)
        for value in values:
            if value in self._unforeseen or (
                value.buffer is not None
                and (value.buffer in entangled or has_multiple(value.shape, self._magic))
            ):
                return False
        if any(holds_magic(value, self._magic) for value in region.patch.replacements.values()):
            return False
        self._take_in(nodes)
        is_measured = any(is_small_integer(value) and value.producer for value in values)
        is_apart = values.isdisjoint(self._operands) and values.isdisjoint(self._shaped)
        if is_apart and not is_measured:
            return True
        with self._as_loaded():
            shapes = replayed_shapes(region, rule)
            return shapes is not None and all(v.shape == shape for v, shape in shapes.items())

    def _take_in(self, nodes: Collection[Node]) -> None:
        for node in nodes:
            self._shaped.update(
                value
                for value in (*node.inputs, *node.outputs)
                if value.buffer is None and has_multiple(value.declared_shape, self._magic)
            )
            if (operand := size_operand(node)) and holds_magic(operand, self._magic):
                self._operands.add(operand)

    def _other_buffers(self, nodes: Collection[Node]) -> set[Buffer | None]:
        """Return the buffers with a magic size that are read as anything but a size operand."""
        return {
            value.buffer
            for node in nodes
            for value in node.inputs
            if holds_magic(value, self._magic)
            and (value is not size_operand(node) or node.inputs.count(value) > 1)
        }

    def _find_unforeseen(self, graph: Graph) -> None:
        copier = Copier()
        with self._as_loaded():
            copier.graph(graph)
        for node in (node for each in reachable_graphs([graph]) for node in each.nodes):
            loaded = copier.node(node)
            try:
                shapes = inferred_shapes(loaded)
            except ShapeError:
                self._unforeseen.update(node.outputs)
                continue
            for value, copy, shape in zip(node.outputs, loaded.outputs, shapes, strict=True):
                if completed(copy.shape, shape) != completed(shape, copy.shape):
                    self._unforeseen.add(value)
                    copy.shape = shape

    @contextmanager
    def _as_loaded(self) -> Iterator[None]:
        """Replace the magic sizes for a while."""
        buffers = {value: value.buffer for value in self._operands}
        shapes = {value: self._replaced(value.shape) for value in self._shaped}
        declared = {value: self._replaced(value.declared_shape) for value in self._shaped}
        try:
            for value in buffers:
                value.buffer = Buffer.of(np.array(self._replaced(value.ints), value.dtype.numpy))
            with at_shapes(shapes, declared):
                yield
        finally:
            for value, buffer in buffers.items():
                value.buffer = buffer

    def _replaced(self, numbers: Shape | None) -> Shape | None:
        for size, other in self._stand_ins.items():
            numbers = numbers and tuple(n if n % size else n // size * other for n in numbers)
        return numbers
