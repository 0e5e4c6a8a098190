"""Follows channels from the layers that compute them to the layers that sum over them."""

from __future__ import annotations

from math import isqrt, prod
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from circlepass.analysis.cancellation import WeightedSums
from circlepass.analysis.constant_channels import Filters, passed_levels, stored_levels
from circlepass.analysis.dynamic_range import quantized_weights
from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, Array, DType, Node, Shape, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ir.model import execution_order
from circlepass.ops import (
    ELEMENTWISE,
    PADS,
    REDUCTIONS,
    RESIZES,
    VIEWS,
    Direct,
    Sliding,
    data_inputs,
    indexing_map,
    names,
    pad_widths,
)
from circlepass.passes.slice.vector_loops import vector_width
from circlepass.rewrite.weights import can_reorder

_PASSING = (ELEMENTWISE | PADS | REDUCTIONS | RESIZES | VIEWS) | names(
    "AVERAGE_POOL_2D CONCATENATION DEPTHWISE_CONV_2D DEQUANTIZE L2_POOL_2D MAX_POOL_2D PRELU "
    "QUANTIZE TRANSPOSE"
)
_FEWEST = 2
"""A single channel would broadcast, and have the kernels for a single scale."""
_BIAS_LIMITS = {DType.INT32: 2.0**31, DType.INT64: 2.0**39, DType.FLOAT32: 1e38}


class Channels(NamedTuple):
    """Each place along `axis` has the number of the filter that it comes from, and a level."""

    axis: int
    ids: Array
    levels: Array


class ChannelGroup:
    """The tensors that are joined to `start` by operators that keep channels apart."""

    def __init__(self, start: Value) -> None:
        self.channels: dict[Value, Channels] = {}
        self.sources: dict[Node, Filters] = {}
        self.sinks: dict[Node, Channels] = {}
        """The layers that sum over the channels, and what each column of their weights meets."""
        self.passing: dict[Node, Direct] = {}
        """The operators in between, and the axis of each input that is cut with their result."""
        self.obstacle: MatchFailure | None = None
        """The first reason why a dead channel has to stay."""
        self._count = 0
        self._needed: list[Array] = []
        self._ties: list[tuple[Array, Array]] = []
        self.values = _connected(start)
        around = {node: None for v in self.values for node in (v.producer, *v.users) if node}
        self.nodes = execution_order(sorted(around, key=attrgetter("position")))
        for node in self.nodes:
            self._visit(node)
        for value in self.channels:
            if value.is_visible:
                self._pin(value, "the dead channels are part of a graph output")

    def kept(self, multiple: int) -> Array:
        """Which filters stay, if each tensor is to keep a `multiple` of channels or all."""
        kept, count = np.zeros(self._count, bool), -1
        for ids in self._needed:
            kept[ids] = True
        while count < (count := int(np.count_nonzero(kept))):
            for first, second in self._ties:
                kept[first[kept[second]]] = kept[second[kept[first]]] = True
            if count == np.count_nonzero(kept):
                for value, (_, ids, _) in self.channels.items():
                    if (more := self._wanted(value, kept[ids], multiple)).size:
                        kept[ids[more]] = True
                        break
        return kept

    def _wanted(self, value: Value, kept: Array, multiple: int) -> Array:
        """The places that have to stay besides, for the kernels' sake."""
        node, spare = value.producer, np.flatnonzero(~kept)
        assert node is not None
        count = len(kept) - len(spare)
        missing = max(_FEWEST - count, -count % multiple)
        if missing or not spare.size:
            return spare[:missing]
        if filters := Filters.of(node):
            may_group = "CONV" in node.op and filters.layer.source.dims[-1:] in ((), (DYNAMIC,))
            if may_group and not _refuses_old_groups(len(kept), count):
                return spare[:1]
            # With one scale left, a kernel may take another path, and round in another way.
            first = filters.scales[kept][0]
            others = filters.scales != first
            if others.any() and not others[kept].any():
                return np.flatnonzero(others)[:1]
        if (width := vector_width(node, len(kept))) is None:
            return spare
        looped = kept[: len(kept) - len(kept) % width]
        return spare[: -np.count_nonzero(looped) % width]

    def _visit(self, node: Node) -> None:
        read = [each for each in node.inputs if each in self.channels]
        filters = Filters.of(node)
        if filters and not _passes(node):
            depth = (filters.layer.source.declared_shape or ())[-1:]
            is_whole = node.op == "FULLY_CONNECTED" or depth == filters.rows.shape[2:]
            if is_whole and read == [filters.layer.source] and self._sink(filters):
                read = []
            if is_whole and node.output in self.values and node.output.shape:
                levels = filters.levels()
                self.sources[node] = filters
                self.channels[node.output] = Channels(
                    len(node.output.shape) - 1, self._new(len(levels)), levels
                )
        elif read and _passes(node) and (found := self._through(node, filters)):
            self.channels[node.output], read = found, []
        kind = f"dynamic-range {node.kind}" if quantized_weights(node) else node.kind
        for value in read:
            self._pin(value, f"a {kind} needs the dead channels too")

    def _sink(self, filters: Filters) -> bool:
        node, source = filters.layer.node, filters.layer.source
        met = _regrouped(self.channels[source], source.dims, (DYNAMIC, filters.rows.shape[2]))
        # A dynamic-range layer scales its input by the range of all channels.
        if met is None or filters.layer.channel_axis or quantized_weights(node):
            return False
        self.sinks[node] = met
        is_read = ~filters.unread() & (met.levels != 0)
        shifting = is_read & ~np.isnan(met.levels)
        if shifting.any() and filters.pads:
            self._note("a constant channel does not fold through padding", source)
        elif shifting.any():
            with np.errstate(all="ignore"):
                shifts = np.abs(filters.factors(shifting) * met.levels[shifting]).sum(1)
            if (np.abs(filters.bias) + shifts < _BIAS_LIMITS.get(bias_type(node), 0)).all():
                is_read &= ~shifting
            else:
                self._note("the constant channels would overflow the next bias", source)
        # With fewer columns a kernel adds the same products in another order.
        if not is_read.all() and (sums := WeightedSums.of(node)) and sums.takes_differences():
            self._pin(source, "the next layer takes differences, and would lose other digits")
        self._needed.append(met.ids[is_read])
        return True

    def _through(self, node: Node, filters: Filters | None) -> Channels | None:
        source = node.inputs[0]
        if node.op in VIEWS:
            is_clear = source in self.channels and can_reshape_to(node.output.shape)
            found = is_clear and _regrouped(self.channels[source], source.dims, node.output.dims)
            if not found:
                return None
            self.passing[node] = {}
            return found._replace(levels=passed_levels(node, [found.levels]))
        if node.op == "DEPTHWISE_CONV_2D":
            return self._depthwise(filters) if filters and not quantized_weights(node) else None
        axes = {n: self.channels[v].axis for n, v in enumerate(node.inputs) if v in self.channels}
        for axis, entry in enumerate(indexing_map(node) or ()):
            if isinstance(entry, dict) and axes.items() <= entry.items():
                return self._aligned(node, axis, entry)
            if isinstance(entry, Sliding) and {entry.axis} == set(axes.values()):
                return self._joined(node, axis)
        return None

    def _depthwise(self, filters: Filters) -> Channels | None:
        axis, ids, levels = self.channels[filters.layer.source]
        multiplier, rest = divmod(len(filters.rows), len(ids))
        if axis != 3 or rest:
            return None
        self.passing[filters.layer.node] = {1: 3, 2: -1}
        return Channels(axis, ids.repeat(multiplier), filters.levels(levels.repeat(multiplier)))

    def _aligned(self, node: Node, axis: int, sources: Direct) -> Channels | None:
        size = node.output.dims[axis]
        tied = []
        for place, own in sources.items():
            value = node.inputs[place]
            if value in self.channels and value.dims[own] == size:
                tied.append(self.channels[value].ids)
            elif not can_reorder(value, own, size):
                return None
        self.passing[node] = sources
        self._ties += [(tied[0], each) for each in tied[1:]]
        operands = node.inputs if node.op in ELEMENTWISE else data_inputs(node)
        levels = [self._levels(value, sources.get(n)) for n, value in enumerate(operands)]
        return Channels(axis, tied[0], np.broadcast_to(passed_levels(node, levels), size))

    def _levels(self, value: Value, axis: int | None) -> Array:
        return self.channels[value].levels if value in self.channels else stored_levels(value, axis)

    def _joined(self, node: Node, axis: int) -> Channels | None:
        """The result of a concatenation or a PAD along the channels."""
        if node.op == "CONCATENATION":
            parts = [self.channels.get(each) or self._foreign(each, axis) for each in node.inputs]
        elif node.op == "PAD" and (widths := pad_widths(node)):
            before, after = (Channels(axis, self._new(n), np.zeros(n)) for n in widths[axis])
            parts = [before, self.channels[node.inputs[0]], after]
        else:
            return None
        self.passing[node] = {}
        ids, levels = (np.concatenate([each[field] for each in parts]) for field in (1, 2))
        if len({each.quantization for each in data_inputs(node)}) > 1:
            levels[:] = np.nan
        return Channels(axis, ids, passed_levels(node, [levels]))

    def _foreign(self, value: Value, axis: int) -> Channels:
        """The channels of a tensor that cannot be cut."""
        self._needed.append(ids := self._new(value.dims[axis]))
        return Channels(axis, ids, np.full(len(ids), np.nan))

    def _new(self, count: int) -> Array:
        self._count += count
        return np.arange(self._count - count, self._count)

    def _pin(self, value: Value, reason: str) -> None:
        self._needed.append(self.channels[value].ids)
        self._note(reason, value)

    def _note(self, reason: str, value: Value) -> None:
        self.obstacle = self.obstacle or MatchFailure(reason, value)


def bias_type(layer: Node) -> DType:
    """The type of the layer's bias, or of the one that it would get."""
    if not layer.output.is_quantized:
        return DType.FLOAT32
    if bias := layer.input(3 if layer.op == "TRANSPOSE_CONV" else 2):
        return bias.dtype
    usual = DType.INT64 if layer.output.dtype is DType.INT16 else DType.INT32
    return DType(layer.option("quantized_bias_type") or usual)


def _refuses_old_groups(old: int, new: int) -> bool:
    """Whether `new` filters fit none of the groups that `old` ones form on a deeper input.

    A prime count is never cut again, or two steps could lead back to a common factor.
    """
    was_prime, is_prime = (all(n % k for k in range(2, isqrt(n) + 1)) for n in (old, new))
    return is_prime and not was_prime and old % new != 0


def _passes(node: Node) -> bool:
    if node.op not in _PASSING or not node.is_pure or len(node.outputs) != 1:
        return False
    if node.op == "DEPTHWISE_CONV_2D" and node.inputs[0].dims[-1:] == (1,):
        return False  # On one channel it is a plain convolution.
    computed = (each for each in (*node.inputs, node.output) if each and not is_unpacked(each))
    return all(
        v.shape is not None and (not v.quantization or v.quantization.per_tensor) for v in computed
    )


def _connected(start: Value) -> dict[Value, None]:
    found, pending = {start: None}, [start]
    while pending:
        value = pending.pop()
        for node in filter(_passes, filter(None, (value.producer, *value.users))):
            for each in (*node.inputs, node.output):
                if each and each not in found and not is_unpacked(each):
                    found[each] = None
                    pending.append(each)
    return found


def _regrouped(channels: Channels, old: Shape, new: Shape) -> Channels | None:
    """The channels of the same elements in the shape `new`, if one axis still tells them apart."""
    if DYNAMIC in old[channels.axis :] or 0 in old:
        return None
    stride, count = prod(old[channels.axis + 1 :]), len(channels.ids)
    for axis in reversed(range(len(new))):
        step = prod(new[axis + 1 :])
        if new[axis] < 1 or stride % step:
            break
        if step * new[axis] % (stride * count) == 0:
            places = np.arange(new[axis]) * step // stride % count
            return Channels(axis, channels.ids[places], channels.levels[places])
    return None
