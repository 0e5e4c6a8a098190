"""Evens out the channels of the tensors that layers read, and makes up for that in the weights.

All channels share one scale, so a few large ones leave the others hardly a step. Dividing each by a
factor, and multiplying the weights that read it, changes no result. Where it can, the division goes
into the layers before, through all that commutes with it (equalizing across layers). Elsewhere it
is a MUL of its own (moving outliers into the weights).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from circlepass.ir import ABSENT, Activation, Array, Node, Value
from circlepass.ops import MOVEMENT, VIEWS, Builder, axis_sources, data, names
from circlepass.quantizer.calibration import Channels
from circlepass.quantizer.layers import (
    FILL,
    Layer,
    Role,
    bias_of,
    bias_place,
    is_activation,
    is_float,
)

_HOMOGENEOUS = VIEWS | names(
    """ADD AVERAGE_POOL_2D CONCATENATION LEAKY_RELU MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD PAD
    PADV2 PRELU REDUCE_MAX REDUCE_MIN RELU RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE
    STRIDED_SLICE SUB SUM TRANSPOSE"""
)
"""f(c x) = c f(x), for c > 0."""

_STRENGTHS = [(a, b) for a in (0, 0.25, 0.5, 0.65, 0.8, 1) for b in (0, 0.25, 0.5) if a + b <= 1.3]
"""The powers of a channel's peak, and of the inverse of its weights, that are tried as factors."""
_FAINTEST = 0.1
"""Of the median peak. The samples say too little of a channel that is fainter."""
_LEAST_GAIN = 0.3
_GAIN_FOR_TIME = 12
"""In dB: what a new operator has to gain, beyond `_LEAST_GAIN`, to double the layers' time."""
_COMPENSATED = 0.5
"""The share of the weights' noise that rounding is expected to leave."""
_MOST_FILTERS = 128


@dataclass(frozen=True)
class Outlook:
    """How the model is likely to be quantized."""

    is_static: bool
    weight_steps: float
    """From 0 to the largest weight."""
    relative_time: Callable[[Node, Sequence[Layer]], float]
    """The time of a new operator, as a share of that of some layers."""


@dataclass
class _Group:
    """Tensors whose channels can only be scaled together."""

    values: list[Value]
    readers: list[Layer] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    constants: list[tuple[Node, int, int]] = field(default_factory=list)
    """Each operand that takes the factors too, and the power in which it does."""


class _Choice(NamedTuple):
    gain: float
    """In dB."""
    factors: Array


def equalize(layers: Sequence[Layer], channels: Mapping[Value, Channels], outlook: Outlook) -> int:
    """Change the graphs in place, after which `layers` are stale. Tell how many places changed."""
    private = {each.node: each for each in layers if each.role is Role.PRODUCT and each.is_private}
    inputs: dict[Value, list[Layer]] = {}
    for node, layer in private.items():
        if data(node) in channels and data(node).dims[-1] == layer.channels > 1:
            inputs.setdefault(data(node), []).append(layer)
    edits, done, count = _Edits(), set[Value](), 0
    for value, readers in inputs.items():
        if value in done:
            continue
        group = _group(value, private)
        if group is not None and all(data(each.node) in channels for each in group.readers):
            done.update(group.values)
            choice = _best(group, channels, outlook)
            if choice.gain > _LEAST_GAIN:
                edits.absorb(group, choice.factors)
                count += 1
        elif not outlook.is_static:
            count += _move_outliers(_Group([value], readers), channels, outlook, edits)
    edits.apply()
    return count


def _move_outliers(
    group: _Group, channels: Mapping[Value, Channels], outlook: Outlook, edits: _Edits
) -> bool:
    [value] = group.values
    probe = Builder().node("MUL", [value, np.ones(group.readers[0].channels)])
    price = _LEAST_GAIN + _GAIN_FOR_TIME * outlook.relative_time(probe, group.readers)
    choice, shift = _best(group, channels, outlook), None
    gain = choice.gain - price
    if all(each.node.op == "FULLY_CONNECTED" for each in group.readers):  # Padding would not shift.
        mean = np.concatenate(channels[value].rows).mean(0)
        centred = _best(group, channels, outlook, mean)
        if centred.gain - 2 * price > gain:
            choice, shift, gain = centred, mean, centred.gain - 2 * price
    if gain > 0:
        edits.insert(group, choice.factors, shift)
    return gain > 0


def _group(start: Value, private: Mapping[Node, Layer]) -> _Group | None:
    """None if the factors would reach a place where they cannot be made up for."""
    group, passed, width = _Group([start]), set[Node](), start.dims[-1:]
    for value in group.values:
        if value.producer is None or value.is_visible or value.dims[-1:] != width:
            return None
        for node, writes in ((value.producer, True), *((user, False) for user in value.users)):
            is_linear = node.activation in (Activation.NONE, Activation.RELU)
            constants = [
                n for n, each in enumerate(node.inputs) if is_float(each) and each.is_const
            ]
            if writes and not is_linear:
                return None
            if (layer := private.get(node)) is not None:
                if not writes and (layer.channels,) != width:
                    return None
                (group.writers if writes else group.readers).append(layer)
            elif node.op == "MUL" and len(constants) == 1:
                group.constants.append((node, constants[0], -1 if writes else 1))
            elif not (is_linear and _passes_factors(node)):
                return None
            elif node not in passed:
                passed.add(node)
                if node.op not in ("PADV2", "PRELU"):
                    group.constants += [(node, place, -1) for place in constants]
                linked = filter(is_activation, (*node.inputs, *node.outputs))
                group.values += [v for v in dict.fromkeys(linked) if v not in group.values]
    return group


def _passes_factors(node: Node) -> bool:
    if node.op not in _HOMOGENEOUS:
        return False
    if node.op in VIEWS:
        return True
    if node.op == "PRELU":
        return node.inputs[1].is_const
    if node.op == "PADV2":
        fill = node.input(2).scalar
        is_pooled = all(each.op == "MAX_POOL_2D" for each in node.output.users)
        if fill != 0 and not (is_pooled and fill is not None and fill < -FILL):
            return False
    last = (axis_sources(node) or [None])[-1]
    return bool(last) and all(
        axis == (node.inputs[place].rank or 0) - 1 for place, axis in (last or {}).items()
    )


class _Reader:
    """Estimates a layer's noise, as a share of its signal, if its input is divided by factors."""

    def __init__(self, layer: Layer, seen: Channels, outlook: Outlook) -> None:
        matrix = layer.matrix()
        taps = matrix.reshape(*matrix.shape[:2], -1, layer.channels // layer.groups)
        self.rows, self._steps = np.concatenate(seen.rows), outlook.weight_steps
        self._variances = self.rows.var(0)
        energies = np.einsum("grtc,grtc->gc", taps, taps).reshape(-1)
        signal = float(energies @ (self._variances + 0.1 * self.rows.mean(0) ** 2)) or 1
        self.energies = energies / signal
        self._peaks = np.abs(taps[:, :: math.ceil(taps.shape[1] / _MOST_FILTERS)]).max(2)
        self._count = _COMPENSATED * taps.shape[1] * taps.shape[2] / signal

    def weight_noise(self, factors: Array) -> float:
        grouped = factors.reshape(len(self._peaks), -1)
        steps = (self._peaks * grouped[:, None]).max(2) / self._steps
        powers = (self._variances.reshape(grouped.shape) / grouped**2).sum(1)
        return float(self._count * (steps**2).mean(1) @ powers / 12)


def _best(
    group: _Group, channels: Mapping[Value, Channels], outlook: Outlook, shift: Array | None = None
) -> _Choice:
    readers = [_Reader(each, channels[data(each.node)], outlook) for each in group.readers]
    energies = np.mean([each.energies for each in readers], 0)
    # The extremes under each scale of a quantized tensor, and what its errors are multiplied by.
    rounded: list[tuple[Array, Array, Array]] = []
    for layer, reader in zip(group.readers, readers, strict=True):
        seen = channels[data(layer.node)]
        by_row = layer.node.op == "FULLY_CONNECTED" and not outlook.is_static
        lows, highs = seen.extremes()
        if by_row:
            lows, highs = (np.vstack([reader.rows, each[-1]]) for each in (lows, highs))
        rounded.append((lows, highs, reader.energies))
    read = {data(each.node) for each in group.readers}
    for value in group.values:
        if value in channels and value not in read and not value.made_by(*MOVEMENT):
            share = 1 if outlook.is_static else 0.1
            rounded.append((*channels[value].extremes(), share * energies))

    def noise(factors: Array, shift: Array | None) -> float:
        total = sum(each.weight_noise(factors) for each in readers)
        for lows, highs, weights in rounded:
            if shift is not None:
                lows, highs = lows - shift, highs - shift
            spans = (highs / factors).max(1, initial=0) - (lows / factors).min(1, initial=0)
            # The last is what is feared of new samples. A static range has to hold that.
            weight = 0.75 if outlook.is_static else 4 / (len(spans) + 4)
            step = (1 - weight) * np.mean(spans**2) + weight * spans[-1] ** 2
            total += float(step / 255**2 / 12 * (weights @ factors**2))
        return total

    centre = 0 if shift is None else shift
    sizes = [np.maximum(highs - centre, centre - lows) for lows, highs, _ in rounded]
    if outlook.is_static:
        sizes = [each / (each.max() or 1) for each in sizes]
    stacked = np.concatenate(sizes if outlook.is_static else sizes[: len(readers)])
    measures = [stacked.max(0), np.mean(stacked.astype(np.float64) ** 4, 0) ** 0.25]
    weights, ones = _floored(np.sqrt(energies)), np.ones(len(energies), np.float32)
    # Evening out uses up the room that loud channels leave the others for what is new.
    trust = min(channels[each].trust for each in read)
    tried = [
        ((_floored(peaks) ** first / weights**second) ** trust).astype(np.float32)
        for peaks in measures
        for first, second in _STRENGTHS
    ]
    noises = [noise(each, shift) for each in tried]
    before, after = noise(ones, None), min(noises)
    gain = 10 * math.log10(before / after) if 0 < after <= before < math.inf else 0
    return _Choice(gain, tried[int(np.argmin(noises))])


def _floored(sizes: Array) -> Array:
    """`sizes` as multiples of the usual one, and none of them near 0."""
    usual = float(np.median(sizes[sizes > 0])) if (sizes > 0).any() else 1
    return np.asarray(np.maximum(sizes / usual, _FAINTEST))


class _Edits:
    """Collects the changes, since a layer may write one group and read another."""

    def __init__(self) -> None:
        self._matrices: dict[Layer, Array] = {}
        self._operands: dict[Node, dict[int, Array | Value]] = {}

    def absorb(self, group: _Group, factors: Array) -> None:
        self._widen(group.readers, factors)
        for layer in group.writers:
            matrix = self._matrix(layer)
            self._matrices[layer] = matrix / factors.reshape(*matrix.shape[:2], 1)
            if self._has_bias(layer.node):
                self._scale(layer.node, bias_place(layer.node), 1 / factors)
        for node, place, power in group.constants:
            self._scale(node, place, factors**power)
        for value in group.values:
            # These now hold other numbers, and must not be compared with their namesakes.
            value.name = f"{value.name}/equalized"

    def insert(self, group: _Group, factors: Array, shift: Array | None) -> None:
        [value], op, first = group.values, Builder(), group.readers[0].node
        result = op.MUL(value if shift is None else op.ADD(value, -shift), 1 / factors)
        assert first.graph is not None
        for node in op.nodes:
            node.output.name = f"{value.name}/{'smoothed' if node.op == 'MUL' else 'centred'}"
            node.inputs[1].name, node.lineage = f"{node.output.name}/by", first.lineage
            first.graph.add(node, first.position)
        for layer in group.readers:
            node, place = layer.node, bias_place(layer.node)
            operands = self._operands.setdefault(node, {})
            operands[node.inputs.index(value)] = result
            if shift is not None:
                moved = self._matrix(layer)[0].astype(np.float64) @ shift
                operands[place] = moved + (self._numbers(node, place) if bias_of(node) else 0)
        self._widen(group.readers, factors)

    def apply(self) -> None:
        for layer, matrix in self._matrices.items():
            self._operands.setdefault(layer.node, {})[1] = layer.stored(matrix)
        for node, operands in self._operands.items():
            graph = node.graph
            assert graph is not None
            graph.remove(node)
            node.inputs = node.inputs + [ABSENT] * (max(operands) + 1 - len(node.inputs))
            for place, new in operands.items():
                name = f"{node.inputs[place].name or node.output.name}/equalized"
                if not isinstance(new, Value):
                    new = Value.constant(new.astype(np.float32), name)
                node.inputs[place] = new
            graph.add(node, node.position)

    def _widen(self, readers: Sequence[Layer], factors: Array) -> None:
        for layer in readers:
            matrix = self._matrix(layer)
            taps = matrix.reshape(*matrix.shape[:2], -1, layer.channels // layer.groups)
            scaled = taps * factors.reshape(layer.groups, 1, 1, -1)
            self._matrices[layer] = scaled.reshape(matrix.shape)

    def _matrix(self, layer: Layer) -> Array:
        return self._matrices[layer] if layer in self._matrices else layer.matrix()

    def _has_bias(self, node: Node) -> bool:
        return bool(bias_of(node)) or bias_place(node) in self._operands.get(node, {})

    def _numbers(self, node: Node, place: int) -> Array:
        return np.asarray(self._operands.get(node, {}).get(place, node.inputs[place].const))

    def _scale(self, node: Node, place: int, factors: Array) -> None:
        self._operands.setdefault(node, {})[place] = self._numbers(node, place) * factors
