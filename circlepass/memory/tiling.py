"""Rewrites a stage as strips, each of which runs all of the stage's operators on a few rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from circlepass.analysis.failure import require
from circlepass.ir import Graph, Node, Padding, Value
from circlepass.ir.node import Lineage
from circlepass.memory.costs import is_view
from circlepass.memory.stages import Passage
from circlepass.memory.strips import Rows, Strips
from circlepass.ops import RESIZES, VIEWS, Builder, Margin, Operand, axis_cuts, margins, pad_widths
from circlepass.ops.shapes import with_size
from circlepass.passes.slice.parts import Part
from circlepass.passes.slice.selections import SLICES
from circlepass.passes.slice.taking import can_cut_constant, cut_constant

_MOST_JOINED = 10
"""tflite-micro's CONCATENATION takes no more inputs."""


class Piece(NamedTuple):
    """Some rows of a tensor."""

    value: Value
    rows: range


def tile(graph: Graph, cuts: Sequence[tuple[Strips, Sequence[int]]]) -> None:
    """Cut each stage at its borders. Raises MatchFailure if a constant cannot be cut."""
    op = _SharingBuilder()
    taken = {value.name for value in graph.values}
    names = (name for number in count() if (name := f"strip{number}") not in taken)
    for strips, borders in cuts:
        op.nodes = []
        _Tiler(op, strips).build(borders)
        position = strips.passages[0].node.position
        for each in strips.passages:
            graph.remove(each.node)
        for node in op.nodes:
            graph.add(node, position)
            for value in filter(None, (*node.inputs, *node.outputs)):
                if value.name is None and value in op.made:
                    value.name = next(names)


class _SharingBuilder(Builder):
    """Makes each list of sizes once, since every tensor takes room in the arena."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[Value] = set()
        self.lineage: Lineage = ()
        """The origins of the operator that the next copies serve."""
        self._sizes: dict[tuple[tuple[int, ...], bytes], Value] = {}

    def sizes(self, numbers: object) -> Value:
        array = np.asarray(numbers, np.int32)
        value = self._sizes.setdefault((array.shape, array.tobytes()), Value.constant(array))
        self.made.add(value)
        return value

    def shaped(self, op: str, operands: Sequence[Operand], like: Value, **options: object) -> Value:
        result = self.node(op, operands, options, [like]).output
        result.shape, self.nodes[-1].lineage = like.shape, self.lineage
        self.made.add(result)
        return result


class _Tiler:
    def __init__(self, op: _SharingBuilder, strips: Strips) -> None:
        self._op, self._strips, self._stage = op, strips, strips.stage
        self._step = -1 if strips.style.runs_backwards else 1
        self._pieces: dict[Value, Piece] = {}
        self._halos: dict[Value, Piece] = {}
        self._slices: dict[tuple[Value, range], Value] = {}

    def build(self, borders: Sequence[int]) -> None:
        strips, stage = self._strips, self._stage
        for value in stage.axes:
            if value.producer not in stage.nodes:
                self._pieces[value] = Piece(value, range(stage.rows(value)))
        self._op.lineage = strips.passages[0].node.lineage
        # With all its views taken at the start, an operand is freed strip by strip.
        for a, b in pairwise(borders):
            for each, wanted in zip(strips.passages, strips.computed, strict=True):
                for value in (each.node.inputs[place] for place in each.sources):
                    if value in self._pieces and is_view(stage, value):
                        self._rows_of(value, Rows(*each.reads(*wanted)).between(a, b))
        parts: dict[Value, list[Value]] = {each: [] for each in stage.results}
        for a, b in pairwise(borders):
            for each, wanted in zip(strips.passages, strips.computed, strict=True):
                self._op.lineage = each.node.lineage
                for value, piece in self._computed(each, wanted, a, b):
                    self._keep(value, piece, wanted.between(a, b), a, b)
                    if value in parts:
                        parts[value].append(self._rows_of(value, strips.share(value).between(a, b)))
        for value, own in parts.items():
            while len(own) > _MOST_JOINED:
                own[:_MOST_JOINED] = [self._joined(value, own[:_MOST_JOINED])]
            self._joined(value, own)
            self._op.nodes[-1].outputs = [value]

    def _keep(self, value: Value, made: Piece, fresh: range, a: int, b: int) -> None:
        """Make `made` the piece that this strip reads, after the halo of the strip before."""
        if (needed := self._strips.needed.get(value)) is None:
            return
        self._pieces[value] = made
        if halo := self._halos.pop(value, None):
            whole = self._joined(value, [halo.value, self._rows_of(value, fresh)])
            self._pieces[value] = Piece(whole, range(halo.rows.start, fresh.stop))
        rows = range(needed.starts[b], fresh.stop)
        if self._strips.style.hands_on_halos and rows and b < self._strips.last_border:
            self._halos[value] = Piece(self._rows_of(value, rows), rows)

    def _like(self, value: Value, rows: int) -> Value:
        shape = with_size(value.dims, self._stage.axes[value], rows)
        return Value(value.dtype, shape, None, value.quantization)

    def _joined(self, value: Value, parts: list[Value]) -> Value:
        axis = self._stage.axes[value]
        like = self._like(value, sum(each.dims[axis] for each in parts))
        return self._op.shaped("CONCATENATION", parts[:: self._step], like, axis=axis)

    def _rows_of(self, value: Value, rows: range) -> Value:
        piece, op, axis = self._pieces[value], self._op, self._stage.axes[value]
        if rows == piece.rows:
            return piece.value
        if (piece.value, rows) not in self._slices:
            rank = len(value.dims)
            margins = rows.start - piece.rows.start, piece.rows.stop - rows.stop
            begin = op.sizes(with_size((0,) * rank, axis, margins[:: self._step][0]))
            size = op.sizes(with_size((-1,) * rank, axis, len(rows)))
            like = self._like(value, len(rows))
            self._slices[piece.value, rows] = op.shaped("SLICE", [piece.value, begin, size], like)
        return self._slices[piece.value, rows]

    def _computed(
        self, passage: Passage, wanted: Rows, a: int, b: int
    ) -> list[tuple[Value, Piece]]:
        node, op = passage.node, self._op
        read, given, under = (
            Rows(*method(*wanted)).between(a, b)
            for method in (passage.reads, passage.gives, passage.under)
        )
        operands = list(node.inputs)
        for place, axis in passage.sources.items():
            if operands[place].buffer:
                picks = sorted(range(passage.size)[:: self._step][read.start : read.stop])
                part = Part(axis, passage.size, (*picks,))
                require(can_cut_constant(operands[place], part), "a constant cannot be cut")
                operands[place] = cut_constant(operands[place], part)
                op.made.add(operands[place])
            else:
                operands[place] = self._rows_of(operands[place], read)
        likes = [self._like(each, len(given)) for each in node.outputs]
        before, after = [read.start - under.start, under.stop - read.stop][:: self._step]
        copy = replace(node, inputs=operands, outputs=likes, graph=None)
        op.nodes.append(self._resized(passage, copy, (before, after)))
        op.made.update(likes)
        return [(old, Piece(new, given)) for old, new in zip(node.outputs, likes, strict=True)]

    def _resized(self, passage: Passage, node: Node, overhang: Margin) -> Node:
        """Put right the sizes that `node` holds in its operands and options."""
        op, old, axis, shape = self._op, passage.node, passage.axis, node.output.dims
        source = node.inputs[0]
        if node.op in VIEWS:
            return Node("RESHAPE", [source, op.sizes(shape)], node.outputs, lineage=node.lineage)
        if node.op in SLICES:
            sizes = [*map(abs, old.inputs[0].dims)]
            kept = [
                range(n)[e.cut or slice(None)]
                for e, n in zip(axis_cuts(old) or (), sizes, strict=True)
            ]
            kept[axis] = range(0, source.dims[axis], kept[axis].step)
            to_end = sum(1 << n for n, size in enumerate(shape) if size < 0 or kept[n].stop < 0)
            bounds = zip(*((each.start, each.stop, each.step) for each in kept), strict=True)
            operands = [source, *map(op.sizes, bounds)]
            return Node(
                "STRIDED_SLICE", operands, node.outputs, {"end_mask": to_end}, lineage=node.lineage
            )
        if node.op in ("PAD", "PADV2"):
            widths = pad_widths(old) or []
            widths[axis] = overhang
            node.inputs[1] = op.sizes(widths)
        elif node.op in RESIZES and passage.factor > 1:
            node.inputs[1] = op.sizes(shape[1:3])
        elif node.op == "TRANSPOSE_CONV":
            node.inputs[0] = op.sizes(shape)
        elif passage.is_padded:
            widths = [(0, 0), *(margins(old) or ()), (0, 0)]
            widths[axis] = overhang
            if replace(passage.window, pads=overhang).is_same(source.dims[axis]):
                return node
            padded = tuple(n + sum(more) for n, more in zip(source.dims, widths, strict=True))
            like = Value(source.dtype, padded, None, source.quantization)
            if padded != source.dims:
                node.inputs[0] = op.shaped("PAD", [source, op.sizes(widths)], like)
            node.options = node.options | {"padding": Padding.VALID}
        return node
