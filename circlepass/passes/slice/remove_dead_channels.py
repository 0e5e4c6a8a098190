"""Removes the filters whose result is a constant, or is multiplied only by zeros."""

from __future__ import annotations

from collections.abc import Iterator
from math import fsum

import numpy as np

from circlepass.analysis.constant_channels import FILTERING, Filters
from circlepass.analysis.dynamic_range import quantized_weights
from circlepass.ir import Array, DType, Node, Quantization, Value
from circlepass.ir.constants import is_unpacked, packed_form
from circlepass.ops import ShapeError, data_position, pad_widths
from circlepass.ops.shapes import with_size
from circlepass.passes.slice.channel_groups import ChannelGroup, bias_type
from circlepass.passes.slice.taking import require_own_weights
from circlepass.rewrite import MatchFailure, Numbers, Patch, Rule, Stage
from circlepass.rewrite.patch import Context
from circlepass.rewrite.rule import as_miss
from circlepass.rewrite.weights import reordered, stored_like

_MULTIPLES = 1, 4, 8, 16
"""A target may be faster with a few dead channels that fill its vectors."""


class RemoveDeadChannels(Rule):
    """Remove filters that give a constant or that nothing reads. Constants move into the next
    bias."""

    name = "remove_dead_channels"
    roots = FILTERING
    stage = Stage.NARROW
    numbers = Numbers.QUANTIZED

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        # Whatever reads a dynamic-range layer is nearly always one too, and needs all channels.
        if quantized_weights(node) or (filters := Filters.of(node)) is None:
            return
        speakers: dict[Value, Node] = context.memory.setdefault(self, {})
        starts = [] if np.isnan(filters.levels()).all() else [node.output]
        if not filters.layer.channel_axis and filters.unread().any():
            starts.append(filters.layer.source)
        for start in starts:
            if speakers.get(start, node) is node:  # One layer speaks for a whole group.
                group = ChannelGroup(start)
                yield from _proposals(context, node, group)
                speakers.update(dict.fromkeys(group.values, node))


def _proposals(context: Context, root: Node, group: ChannelGroup) -> list[Patch | MatchFailure]:
    """Those that are no slower. The fastest comes first, and of equally fast ones the smallest."""
    choices = {kept.tobytes(): kept for kept in map(group.kept, _MULTIPLES) if not kept.all()}
    try:
        patches = [_Narrowing(Patch(context, root), group, kept).op for kept in choices.values()]
    except (MatchFailure, ShapeError) as error:
        return [as_miss(error)]
    if not patches:
        return [group.obstacle] if group.obstacle else []
    time = context.target.cost.time
    added = {op: fsum(map(time, op.nodes)) - fsum(map(time, op.handled)) for op in patches}
    return [op for op in sorted(added, key=added.__getitem__) if added[op] <= 0]


class _Narrowing:
    """Builds the operators of a group anew, with only the filters that are kept."""

    def __init__(self, op: Patch, group: ChannelGroup, kept: Array) -> None:
        self.op, self._group, self._kept = op, group, kept
        masks = {value: kept[each.ids] for value, each in group.channels.items()}
        self._masks = {value: mask for value, mask in masks.items() if not mask.all()}
        self._new: dict[Value, Value] = {}
        self._copies: list[tuple[Value, int]] = []
        for node in group.nodes:
            if any(each in self._masks for each in (*node.inputs, *node.outputs)):
                self._build(node)
        require_own_weights(op.context, self._copies)

    def _build(self, node: Node) -> None:
        op, old = self.op, node.output
        op.take_activation(node)
        op.stop_at(*(each for each in node.inputs if each not in self._new))
        inputs = [self._new.get(each, each) for each in node.inputs]
        like = Value(old.dtype, old.shape, None, old.quantization)
        mask = self._masks.get(old)
        if mask is not None:
            axis = self._group.channels[old].axis
            like.shape = with_size(old.dims, axis, int(mask.sum()))
        if node in self._group.passing:
            self._new[old] = self._passing(node, inputs, like)
        else:
            self._new[old] = self._layer(node, inputs, like)
        if mask is None:
            op.replace(old, self._new[old])

    def _passing(self, node: Node, inputs: list[Value], like: Value) -> Value:
        op, mask = self.op, self._masks[node.output]
        for place, axis in self._group.passing[node].items():
            if node.input(place) and is_unpacked(node.inputs[place]):
                inputs[place] = self._cut(node.inputs[place], mask, axis)
        if node.op == "RESHAPE":
            return op.RESHAPE(inputs[0], like.dims, like=like)
        if node.op == "PAD" and (widths := pad_widths(node)):
            axis = self._group.channels[node.output].axis
            before, after = widths[axis]
            widths[axis] = int(mask[:before].sum()), int(mask[len(mask) - after :].sum())
            inputs[1] = op.constant(widths, node.inputs[1].dtype)
        return op.clone(node, inputs, like=like)

    def _layer(self, node: Node, inputs: list[Value], like: Value) -> Value:
        filters = Filters.of(node)
        assert filters is not None
        layer, options = filters.layer, {}
        weights, bias = layer.weights, layer.bias
        if layer.source in self._masks:
            met = self._group.sinks[node]
            columns = self._kept[met.ids]
            weights = self._cut(weights, columns, -1)
            folded = ~columns & (np.nan_to_num(met.levels) != 0)
            if (shift := filters.factors(folded) @ met.levels[folded]).any():
                bias = _shifted_bias(self.op, filters, shift)
        if (mask := self._masks.get(node.output)) is not None:
            weights = self._cut(weights, mask, layer.channel_axis)
            bias = bias and self._cut(bias, mask, -1)
            if layer.is_transposed:
                inputs[0] = self._result_sizes(node, like)
            elif layer.channel_axis:
                options["depth_multiplier"] = like.dims[-1]
        place = 2 + bool(data_position(node.op))
        inputs[1] = weights
        inputs[place:] = [bias] if bias else inputs[place:]
        return self.op.clone(node, inputs, like=like, **options)

    def _result_sizes(self, node: Node, like: Value) -> Value:
        if (sizes := node.inputs[0].ints) is None:
            raise MatchFailure("the graph computes the size of this TRANSPOSE_CONV", node.output)
        return self.op.constant([*sizes[:-1], like.dims[-1]])

    def _cut(self, constant: Value, mask: Array, axis: int) -> Value:
        new = reordered(self.op, constant, np.flatnonzero(mask), axis)
        self._copies.append((constant, len(packed_form(new).buffer or ())))
        return new


def _shifted_bias(op: Patch, filters: Filters, shift: Array) -> Value:
    layer, numbers = filters.layer, filters.bias + shift
    if (dtype := bias_type(layer.node)) is DType.FLOAT32:
        return stored_like(op, numbers, layer.bias)
    source, weights = layer.source.quantization, layer.weights.quantization
    assert source is not None and weights is not None
    scheme = layer.bias.quantization or Quantization.of(source.scale * weights.scale)
    return op.constant(numbers, dtype, scheme)
