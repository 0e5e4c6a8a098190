"""A stage: operators in a row that can all be cut along one axis, by their indexing maps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from circlepass.analysis.dynamic_range import quantized_weights
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, Array, Node, Value
from circlepass.ops import (
    VIEWS,
    AxisCut,
    Direct,
    Regrouped,
    Sliding,
    Upsampled,
    Window,
    axis_cuts,
    data_position,
    entry_of,
    indexing_map,
    margins,
)
from circlepass.passes.slice.selections import SLICES

_SINGLE = Window()


@dataclass(frozen=True)
class Passage:
    """How one axis of an operator's results passes through it. Its places are called rows.

    The methods take a run of rows, or arrays of such runs. A start depends on the start alone, and
    a stop on the stop.
    """

    node: Node
    axis: int
    sources: Direct
    window: Window = _SINGLE
    factor: int = 1
    """So many rows of the result come from each place of the window."""
    is_padded: bool = False
    """A PAD before it stands for its own padding."""
    is_mirrored: bool = False
    """Rows are counted from the far end."""

    @cached_property
    def size(self) -> int:
        """The number of rows of the operands."""
        place, axis = next(iter(self.sources.items()))
        return self.node.inputs[place].dims[axis]

    @property
    def pads_itself(self) -> bool:
        return self.window.pads is None

    @property
    def can_be_padded(self) -> bool:
        """A pool leaves padding out of its window. A depthwise layer's spare rows cost little."""
        is_known = self.node.op == "CONV_2D" and margins(self.node) is not None
        return self.pads_itself and is_known

    def with_explicit_padding(self) -> Passage:
        window = replace(self.window, pads=self.window.margin(self.size))
        return replace(self, window=window, is_padded=True)

    @cached_property
    def _before(self) -> int:
        """How far the first window begins before the first row."""
        count = self.node.output.dims[self.axis] // self.factor
        read = self.window.reads(range(count), self.size)
        return read.stop - self.size if self.is_mirrored else -read.start

    def under(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """The rows under the windows of these results. Those outside the operand are padding."""
        stride, before = self.window.stride, self._before
        first, last = start // self.factor, (stop - 1) // self.factor
        return first * stride - before, last * stride - before + self.window.span

    def reads(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """The rows of the operands that a copy of the operator takes, to give these results."""
        start, stop = self.under(start, stop)
        if self.pads_itself:
            # SAME pads a strip as it does the whole if both end at the same phase of the stride.
            stride = self.window.stride
            start, stop = start - start % stride, stop + (self.size - stop) % stride
        return start.clip(0, self.size), stop.clip(0, self.size)

    def gives(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """The rows that the copy then has. Those beyond the wanted ones may be wrong."""
        if not self.pads_itself:
            return start - start % self.factor, stop + -stop % self.factor
        start, stop = self.reads(start, stop)
        stride = self.window.stride
        return start // stride * self.factor, -(-stop // stride) * self.factor


def passage(node: Node, axis: int) -> Passage | None:
    """None if the operator cannot be cut along that axis of its results."""
    entries = indexing_map(node) if node.is_pure and not node.subgraphs else None
    if not entries or node.intermediates or not all(map(_is_plain, node.outputs)):
        return None
    if quantized_weights(node):  # It rounds its operand by the range of the whole.
        return None
    found = None
    match entry := entries[axis]:
        case _ if node.op in SLICES:
            found = _through_slice(node, axis, entry)
        case dict() if entry:
            found = Passage(node, axis, entry)
        case Sliding() if entry.axis is not None and not entry_of(node.op).all_data:
            found = Passage(node, axis, {0: entry.axis}, entry.windows[0])
        case Upsampled():
            window = Window(2 * entry.reach + 1, pads=None) if entry.reach else Window()
            found = Passage(node, axis, {data_position(node.op): axis}, window, entry.factor)
        case Regrouped() if node.op in VIEWS and entry.whole and can_reshape_to(node.output.shape):
            found = Passage(node, axis, {0: entry.whole[0]})
    if found is None or any(each.dims[axis] < 2 for each in node.outputs):
        return None
    sizes = {node.inputs[place].dims[own] for place, own in found.sources.items()}
    is_plain = all(_is_plain(v) for place in found.sources if not (v := node.inputs[place]).buffer)
    return found if is_plain and sizes == {found.size} != {DYNAMIC} else None


def _is_plain(value: Value) -> bool:
    return value.quantization is None or value.quantization.per_tensor or not value.is_quantized


def _through_slice(node: Node, axis: int, entry: object) -> Passage | None:
    cuts, shape = axis_cuts(node) or [], node.inputs[0].dims
    if len(cuts) != len(shape) or len(shape) != node.output.rank:
        return None
    for each, size in zip(cuts, shape, strict=True):
        if not each.keeps_all(size) and (size == DYNAMIC or not each.cut):
            return None
    if isinstance(entry, AxisCut) and entry.cut:
        kept = range(shape[axis])[entry.cut]
        window = Window(1, kept.step, pads=(-kept.start, 0))
        return Passage(node, axis, {0: axis}, window) if kept.step > 0 else None
    return Passage(node, axis, {0: axis})


@dataclass(frozen=True)
class Stage:
    passages: tuple[Passage, ...]
    axes: dict[Value, int]
    """The axis of each computed tensor that is cut, the stage's operands too."""
    results: tuple[Value, ...]
    """What is read after the stage, and so has to be joined again."""

    @cached_property
    def nodes(self) -> set[Node]:
        return {each.node for each in self.passages}

    def rows(self, value: Value) -> int:
        return value.dims[self.axes[value]]


def stage_of(nodes: Sequence[Node], axis: int) -> Stage | None:
    """The stage whose last result is cut along `axis`, if there is one."""
    inside, rank = set(nodes), nodes[-1].output.rank
    axes: dict[Value, int] = {}
    passages: list[Passage] = []
    for node in reversed(nodes):
        wanted = {axes[each] for each in node.outputs if each in axes}
        if not wanted and node.outputs and node.output.rank == rank:
            wanted = {axis}
        found = passage(node, *wanted) if len(wanted) == 1 else None
        if found is None:
            return None
        axes.update(dict.fromkeys(node.outputs, found.axis))
        for place, value in enumerate(node.inputs):
            own = found.sources.get(place)
            if own is None and value.producer in inside:
                return None
            if own is not None and not value.buffer and axes.setdefault(value, own) != own:
                return None
        passages.append(found)
    results = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_visible or not inside.issuperset(value.users)
    ]
    is_read = all(any(v.users or v.is_visible for v in node.outputs) for node in nodes)
    return Stage(tuple(passages[::-1]), axes, tuple(results)) if is_read else None
