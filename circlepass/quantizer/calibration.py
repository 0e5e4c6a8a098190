"""Runs the float model on the samples, and keeps a summary of fixed size of each tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from circlepass.analysis.work import elements
from circlepass.ir import Array, Model, Value
from circlepass.ir.copying import Copier, model_of
from circlepass.ops import data
from circlepass.quantizer.layers import FILL, Layer, Role, chosen
from circlepass.quantizer.samples import Split
from circlepass.quantizer.saturation import saturated
from circlepass.runtime.child import Child
from circlepass.runtime.inputs import Entry, entries
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify.metrics.comparable import as_stored

_BATCH_BYTES, _LARGEST_BATCH = 96 << 20, 64
_PATCH_BYTES = 512 << 20
"""For all layers together."""
_PATCHES_PER_TERM, _FEWEST_PATCHES, _MOST_PATCHES = 8, 2048, 8192
_ROWS, _EXTREMES = 384, 64
_WIDEST_SPREAD = 0.7
_STEADY = 0.5
"""A channel's peak is trusted if a usual sample reaches this share of it."""
_MOST_COUNTED = 1 << 19
"""Of the elements of one tensor in one sample."""
_DROPPED_BITS = 18
"""A number's bin is its sign, its exponent and five more bits, so no range is needed in advance."""

BIN_CENTRES = (
    (np.arange(1 << 32 - _DROPPED_BITS, dtype=np.uint32) << _DROPPED_BITS) | 1 << _DROPPED_BITS - 1
).view(np.float32)


@dataclass
class Histogram:
    """The numbers of one tensor, but for infinities and what stands in for them."""

    low: float = 0
    high: float = 0
    least: float = math.inf
    most: float = -math.inf
    """The true extremes. Unlike `low` and `high`, they may be infinite, and need not span 0."""
    is_whole: bool = True
    counts: Array = field(default_factory=lambda: np.zeros(len(BIN_CENTRES), np.float32))
    _peaks: Array = field(default_factory=lambda: np.zeros(3))
    """The logarithm of each sample's largest magnitude: their count, sum and sum of squares."""
    _channel_peaks: tuple[Array, Array] | None = None
    """The sum and the largest of each sample's peak, for each place along the last axis."""

    @property
    def spread(self) -> float:
        """How much larger a new sample's numbers may be, as the deviation of a logarithm.

        That is more if the samples differ, or if each excites channels of its own, since
        a new one then excites some that none has.
        """
        count, total, squares = self._peaks
        deviation = math.sqrt(max(squares / count - (total / count) ** 2, 0)) if count else 0
        novelty = 0.0
        if self._channel_peaks is not None and count:
            sums, peaks = self._channel_peaks
            steadiness = float(np.mean(sums / count / np.maximum(peaks, 1e-30)))
            novelty = _WIDEST_SPREAD * (1 - (steadiness / _STEADY) ** 2)
        return min(max(deviation, novelty), _WIDEST_SPREAD)

    def add(self, x: Array) -> None:
        rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
        lows, highs = rows.min(0), rows.max(0)
        self.least = min(self.least, float(lows.min()))
        self.most = max(self.most, float(highs.max()))
        if not -FILL < lows.min() <= highs.max() < FILL:
            rows = np.where(np.abs(rows) < FILL, rows, np.float32(0))
            lows, highs = rows.min(0), rows.max(0)
        x, low, high = rows.reshape(-1), float(lows.min()), float(highs.max())
        self.is_whole = self.is_whole and bool((np.rint(x) == x).all())
        sizes = np.maximum(highs, -lows)
        sums, peaks = self._channel_peaks or (0 * sizes, sizes)
        if len(rows) > 1 and sums.shape == sizes.shape:
            self._channel_peaks = sums + sizes, np.maximum(peaks, sizes)
        self.low, self.high = min(self.low, low), max(self.high, high)
        if peak := max(-low, high):
            self._peaks += math.log(peak) ** np.arange(3)
        # An odd stride meets every channel, unless their number is a multiple of it.
        stride = 1 if x.size <= _MOST_COUNTED else 11 if x.size < 32 * _MOST_COUNTED else 101
        bins = np.ascontiguousarray(x[::stride]).view(np.uint32) >> _DROPPED_BITS
        self.counts += stride * np.bincount(bins, minlength=len(BIN_CENTRES))


@dataclass
class Channels:
    """One tensor, for each place along its last axis."""

    rows: list[Array] = field(default_factory=list)
    lows: list[Array] = field(default_factory=list)
    highs: list[Array] = field(default_factory=list)
    """The extremes of each sample. Beyond `_EXTREMES` of those, several share an entry."""
    _seen: int = 0

    def add(self, x: Array, count: int, rng: np.random.Generator) -> None:
        rows = x.reshape(-1, x.shape[-1])
        if not (np.abs(low := rows.min(0)) < FILL).all():
            rows = np.where(np.abs(rows) < FILL, rows, 0)
            low = rows.min(0)
        high, place = rows.max(0), self._seen % _EXTREMES
        if len(self.rows) < _ROWS:
            self.rows.append(rows[chosen(len(rows), count, rng)])
        if self._seen < _EXTREMES:
            self.lows.append(low)
            self.highs.append(high)
        else:
            self.lows[place] = np.minimum(self.lows[place], low)
            self.highs[place] = np.maximum(self.highs[place], high)
        self._seen += 1

    @property
    def trust(self) -> float:
        """How well the samples tell the channels' sizes, from 0 to 1."""
        sizes = np.maximum(np.stack(self.highs), -np.stack(self.lows))
        steadiness = float(np.mean(sizes.mean(0) / np.maximum(sizes.max(0), 1e-30)))
        return min(max(2 * steadiness / _STEADY - 1, 0), 1)

    def extremes(self) -> tuple[Array, Array]:
        """Those of each sample, and last those to be feared. A channel that only few samples
        excite may yet grow as large as the large ones."""
        lows, highs = np.stack(self.lows), np.stack(self.highs)
        sizes = np.maximum(highs, -lows)
        peaks = sizes.max(0)
        steadiness = np.median(sizes, 0) / np.maximum(peaks, 1e-30)
        feared = np.quantile(peaks, 0.9) * np.maximum(1 - steadiness / _STEADY, 0)
        is_signed = lows.min() < -0.1 * highs.max()
        last = np.minimum(lows.min(0), -feared * is_signed), np.maximum(highs.max(0), feared)
        return np.vstack([lows, last[0]]), np.vstack([highs, last[1]])


@dataclass
class Calibration:
    histograms: dict[Value, Histogram] = field(default_factory=dict)
    channels: dict[Value, Channels] = field(default_factory=dict)
    patches: dict[Layer, list[Array]] = field(default_factory=dict)


@dataclass(frozen=True)
class Calibrator:
    child: Child
    kernels: str
    split: Split
    progress: Callable[[str], None]

    def channels(self, model: Model, wanted: Collection[Value]) -> Calibration:
        """What equalizing needs."""
        found, rng = Calibration(), np.random.default_rng(0)
        count = math.ceil(_ROWS / self.split.calibration_count)
        for tensors in self._tensors(model, wanted, "Looking for outliers"):
            for value, x in tensors.items():
                found.histograms.setdefault(value, Histogram()).add(x)
                if x.ndim and x.shape[-1:] == value.dims[-1:]:
                    found.channels.setdefault(value, Channels()).add(x, count, rng)
        return found

    def ranges(
        self, model: Model, wanted: Collection[Value], layers: Sequence[Layer]
    ) -> Calibration:
        """What rounding needs: the numbers of each tensor, and inputs of each layer."""
        found, rng = Calibration(), np.random.default_rng(0)
        quotas = _quotas(layers)
        for number, tensors in enumerate(self._tensors(model, wanted, "Calibrating")):
            for value, x in tensors.items():
                found.histograms.setdefault(value, Histogram()).add(x)
            for layer, quota in quotas.items():
                share = quota / self.split.calibration_count / len(layer.nodes)
                count = math.ceil(share * (number + 1)) - math.ceil(share * number)
                for node in layer.nodes if count else ():
                    if (seen := tensors.get(data(node))) is not None:
                        patches = layer.patches(node, seen, count, rng)
                        found.patches.setdefault(layer, []).append(patches)
        return found

    def _tensors(
        self, model: Model, wanted: Collection[Value], task: str
    ) -> Iterator[dict[Value, Array]]:
        for entry in entries(model):
            values = [v for v in entry.graph.values if v in wanted and v.producer is not None]
            runner = self._runner(model, entry, values)
            size = 4 * sum(map(elements, values)) or 1
            samples = (s[entry.signature] for s in self.split.calibration() if entry.signature in s)
            done = 0
            while batch := [*islice(samples, min(max(_BATCH_BYTES // size, 1), _LARGEST_BATCH))]:
                self.progress(f"{task}: sample {done + 1} of {self.split.calibration_count}")
                trials = [Trial(0, [each[place] for place in entry.inputs]) for each in batch]
                results = runner.run(self.kernels, trials)
                for trial in trials:
                    found = dict(zip(entry.inputs.values(), trial.inputs, strict=True))
                    found.update(zip(values, results.pop(trial), strict=False))
                    yield {
                        v: saturated(v, found) for v, x in found.items() if v in wanted and x.size
                    }
                done += len(batch)

    def _runner(self, model: Model, entry: Entry, values: Sequence[Value]) -> Runner:
        """Of a model that gives out `values` first. XNNPACK shows no other inner tensors."""
        outputs = dict.fromkeys([*values, *entry.graph.outputs])
        graph = Copier().part(entry.inputs.values(), outputs, entry.graph.nodes)
        opened = as_stored(model_of(graph, model.format), self.child.runtime)
        return Runner(self.child, opened, entries(opened))


def _quotas(layers: Sequence[Layer]) -> dict[Layer, float]:
    """How many patches to keep for each layer that can use them."""
    wanted, size = {}, 0
    for layer in layers:
        if layer.role is Role.PRODUCT and layer.node.op != "TRANSPOSE_CONV" and not layer.is_tied:
            terms = (layer.weights.size or 0) // layer.weights.dims[layer.axis]
            wanted[layer] = min(max(_PATCHES_PER_TERM * terms, _FEWEST_PATCHES), _MOST_PATCHES)
            size += 4 * wanted[layer] * terms * layer.groups
    # Many layers meet fewer patches than they could use.
    share = min(1.5 * _PATCH_BYTES / max(size, 1), 1)
    return {layer: count * share for layer, count in wanted.items()}
