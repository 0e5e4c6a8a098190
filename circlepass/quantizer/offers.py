"""Lists for each layer the precisions that the target runs well, with their weights and prices."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from circlepass.ir import Array, DType, Format, Node, Value
from circlepass.ops import VIEWS, data
from circlepass.quantizer.calibration import Calibration, Histogram
from circlepass.quantizer.conversion import Converter
from circlepass.quantizer.layers import Layer, Role, bias_of
from circlepass.quantizer.precisions import (
    FLOAT16,
    FLOAT32,
    PRECISIONS,
    Option,
    Precision,
    estimated_time,
    has_kernel,
    needs_integers,
    on_integers,
    runs_well,
    slowdown,
)
from circlepass.quantizer.ranges import Ranges
from circlepass.quantizer.rounding import Rounded, Rounder
from circlepass.targets.target import Target

Menu = dict[Layer, list[Option]]

_NODE_BYTES = 120
_CHANNEL_BYTES = 12
"""A float32 scale and an int64 zero point."""
_LARGEST_HALF = float(np.finfo(np.float16).max)
_LARGEST_BIAS = 2.0**28
"""In steps of the sum. That leaves room for a clipped range, and for the products."""


@dataclass(frozen=True)
class Offers:
    target: Target
    format: Format
    calibrated: Collection[Node]
    offers_int4: bool

    def precisions(self, layer: Layer) -> Iterator[tuple[Precision, float]]:
        """Each with its estimated time."""
        for precision in filter(lambda each: self._suits(layer, each), PRECISIONS):
            grids = [precision.grid]
            if precision.grid.bits == 8:  # Older runtimes take some weights only with one scale.
                plain = precision.grid._replace(has_one_scale=True)
                grids = [plain] if layer.role is Role.CONSTANT else [*grids, plain]
            for grid in grids:
                each = precision if grid == precision.grid else replace(precision, grid=grid)
                if (time := self._time(layer, each)) is not None:
                    yield each, time
                    break

    def menu(
        self, layers: Sequence[Layer], calibration: Calibration, progress: Callable[[str], None]
    ) -> Menu:
        """This uses up the calibration's patches. A layer with nothing to offer is left out."""
        found = {}
        for number, layer in enumerate(layers, 1):
            progress(f"Rounding weights: layer {number} of {len(layers)}")
            if offered := [*self.precisions(layer)]:
                found[layer] = _options(layer, offered, calibration)
        return found

    def _suits(self, layer: Layer, precision: Precision) -> bool:
        grid, is_product = precision.grid, layer.role is Role.PRODUCT
        if precision.activations is not None:
            is_known = all(node in self.calibrated for node in layer.nodes)
            biases = [*filter(None, map(bias_of, layer.nodes))]
            if not (is_product and is_known and all(each.is_const for each in biases)):
                return False
        elif needs_integers(self.target) or (precision.is_dynamic and layer.role is Role.CONSTANT):
            return False
        if precision is FLOAT16:
            return bool(np.abs(np.asarray(layer.weights.const)).max() <= _LARGEST_HALF)
        if grid.bits == 4:
            depth = layer.weights.dims[-1]
            fits = layer.weights.rank == 2 and depth > grid.block and self.format == "tflite"
            return self.offers_int4 and depth % (grid.block or 2) == 0 and (fits or not grid.block)
        return True

    def _time(self, layer: Layer, precision: Precision) -> float | None:
        """None if the target does not run it well."""
        target, nodes = self.target, _trial(layer, precision)
        own = [node for node in nodes if node.op not in ("DEQUANTIZE", "QUANTIZE", *VIEWS)]
        if needs_integers(target):
            # What else it refuses in a layer, the pipeline can lower, or no precision would mend.
            dtype = precision.activations or DType.FLOAT32
            is_plain = precision.grid.bits == 8 and has_kernel(target, layer.node.op, dtype)
            if not all(runs_well(target, n) and (is_plain or not target.fault(n)) for n in own):
                return None
        elif precision is not FLOAT32:
            excused = {target.fault(node) for node in layer.nodes} | {None}
            if not all(runs_well(target, n) and target.fault(n) in excused for n in nodes):
                return None
        time = estimated_time(target, own)
        if precision.is_dynamic and (slowdown(target, own[-1]) or 1) < 1:  # It runs on integers.
            time += sum(self._quantizing(node) for node in layer.nodes)
        return time

    def _quantizing(self, node: Node) -> float:
        """A dynamic layer finds its input's range, and quantizes it."""
        step = Node("QUANTIZE", [data(node)], on_integers(node, DType.INT8).inputs[:1])
        return estimated_time(self.target, [step])


def _trial(layer: Layer, precision: Precision) -> list[Node]:
    """The operators that `layer` becomes, with weights of zeros."""
    grid, shape = precision.grid, layer.weights.dims
    dtype = {32: np.float32, 16: np.float16}.get(grid.bits, np.int8)
    blocks = shape[-1] // grid.block if grid.block else 1
    scales = np.ones((1, shape[layer.axis], blocks), np.float32) if grid.bits < 16 else None
    plan = {layer: Option(precision, Rounded(np.zeros(shape, dtype), scales))}
    clone = cache(lambda value: value and value.detached())
    converter = Converter(plan, {}, Ranges((), {}, np.inf), clone)
    for node in layer.nodes:
        converter.convert(node, replace(node, outputs=[*map(clone, node.outputs)], graph=None))
        converter.floats(node.output)
    return converter.nodes


def _options(
    layer: Layer, offered: Sequence[tuple[Precision, float]], calibration: Calibration
) -> list[Option]:
    pieces, matrix = calibration.patches.pop(layer, None), layer.matrix()
    patches = np.concatenate(pieces, 1) if pieces else None
    del pieces
    seen = calibration.histograms.get(data(layer.node)) if layer.role is Role.PRODUCT else None
    input_error = _input_error(layer, matrix, patches, seen)
    is_static = any(precision.activations for precision, _ in offered)
    least = _least_scales(layer, matrix, calibration) if is_static else 0.0
    rounder = Rounder(matrix, patches, layer.is_private, least)
    rounded, options = {}, []
    for precision, time in offered:
        if (grid := precision.grid) not in rounded:
            result = rounder.rounded(grid)
            rounded[grid] = replace(
                result, values=np.ascontiguousarray(layer.stored(result.values))
            )
        has_8_bits = precision.is_dynamic or precision.activations is DType.INT8
        error = rounded[grid].error + input_error * has_8_bits
        options.append(Option(precision, rounded[grid], time, _size(layer, precision), error))
    return options


def _input_error(
    layer: Layer, matrix: Array, patches: Array | None, seen: Histogram | None
) -> float:
    """What an input of 8 bits adds to the squared errors of the results."""
    if seen is None:
        return 0
    spans = np.array(seen.high - seen.low)
    if patches is not None and layer.node.op == "FULLY_CONNECTED":
        spans = patches.max(2, initial=0) - patches.min(2, initial=0)
    step = np.square(spans / 255, dtype=np.float64).mean()
    return float(step / 12 * np.vdot(matrix, matrix))


def _least_scales(layer: Layer, matrix: Array, calibration: Calibration) -> Array:
    """For each result, the finest scale of its weights with which its bias fits into 32 bits."""
    least = np.zeros((*matrix.shape[:2], 1), np.float32)
    for node in layer.nodes:
        seen, bias = calibration.histograms.get(data(node)), bias_of(node).const
        if seen is not None and bias is not None:
            step = (seen.high - seen.low) / 255 or 1
            least = np.maximum(least, np.abs(bias).reshape(least.shape) / step / _LARGEST_BIAS)
    return least


def _size(layer: Layer, precision: Precision) -> int:
    grid, weights = precision.grid, layer.weights
    size = _elements(weights) * grid.bits // 8
    if grid.block:
        size += 2 * _elements(weights) // grid.block + _NODE_BYTES
    elif grid.bits < 16 and not grid.has_one_scale:
        copies = {None: 1, DType.INT8: 2, DType.INT16: 2.3}[precision.activations]  # The bias's.
        size += int(_CHANNEL_BYTES * copies * weights.dims[layer.axis])
    is_widened = grid.bits < 32 and not precision.is_dynamic and precision.activations is None
    return size + _NODE_BYTES * is_widened


def _elements(value: Value) -> int:
    return value.size or 0
