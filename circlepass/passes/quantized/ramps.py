"""Computes any function of int8 values on an NPU that has no look-up for it.

One 1x1 convolution cuts the range into ramps, each of which saturates outside its stretch. A second
adds them up, each times what the function gains there.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from circlepass.analysis.accuracy import CLOSE
from circlepass.analysis.functions import Curve
from circlepass.ir import DYNAMIC, Array, DType, Padding, Quantization, Value
from circlepass.ops import product
from circlepass.ops.quantization import QuantParams
from circlepass.passes.common.function_rule import FunctionRule, Search
from circlepass.passes.common.integer_forms import template
from circlepass.rewrite import Numbers, Patch
from circlepass.rewrite.region import Region

_WIDTHS = (51, 17, 15, 5, 3)
"""A ramp spans this many steps. Each divides 255, so that a ramp loses nothing."""
_LARGEST_WEIGHT = 126
_SURE = 0.95
"""Only this share of a bound is used, since the kernels round a little differently."""


class _Ramps(NamedTuple):
    """At evenly spaced quantized values, the function is `levels` times `unit`."""

    levels: Array
    unit: float

    def gains(self) -> tuple[Array, Array]:
        """Each ramp's stretch and weight. A flat stretch has no ramp, and a steep one several."""
        rises = np.diff(self.levels)
        counts = np.ceil(np.abs(rises) / 127).astype(int)
        counts[0] += not counts.any()
        stretches = np.repeat(np.arange(rises.size), counts)
        turns = np.concatenate([np.arange(count) for count in counts])
        return stretches, (rises[stretches] + turns) // counts[stretches]


class Ramps(FunctionRule):
    numbers = Numbers.REQUANTIZED

    def offers(self, search: Search) -> Iterator[Patch]:
        function = search.function
        x, is_int8 = function.source, {each.dtype for each in function.params_pair} == {DType.INT8}
        if not (search.must_go and is_int8 and not search.may_look_up):
            return
        curve = function.sampled
        if not x.shape or DYNAMIC in x.shape[1:] or not curve.x.size:
            return
        accuracy, domain = function.accuracy(curve), function.domain
        # Ramps of one step each give any table exactly.
        heights = np.interp(domain, curve.x, accuracy.original)
        forms = [_Ramps(curve.result.nearest(heights) - curve.result.zero, curve.result.scale)]
        for width in _WIDTHS:
            knots = domain[::width]
            heights = np.interp(knots, curve.x, curve.y)
            unit = max(np.abs(np.diff(heights)).max() / _LARGEST_WEIGHT, curve.result.scale / 64)
            unit = float(f"{unit:.6g}")
            levels = np.rint(heights / unit)
            numbers = curve.result.numbers(
                curve.result.nearest(np.interp(curve.x, knots, unit * levels))
            )
            if accuracy.used(numbers, CLOSE) <= _SURE:
                forms.append(_Ramps(levels, unit))
        fewest = min(forms, key=lambda each: each.gains()[0].size)
        offer = search.offer(partial(_by_ramps, x=x, curve=curve, form=fewest))
        # The CPU may well be faster than so many ramps.
        if offer and offer.time < Region(offer.patch).times()[0]:
            yield offer.patch


def _by_ramps(op: Patch, x: Value, curve: Curve, form: _Ramps) -> Value:
    shape, width = x.dims, 255 // (form.levels.size - 1)
    length = width * curve.source.scale
    stretches, gains = form.gains()
    starts = width * stretches - 128 - curve.source.zero
    batch = DYNAMIC if shape[0] == DYNAMIC else 1
    sizes = [1 if size == DYNAMIC else size for size in shape]
    image = op.RESHAPE(x, [batch, product(sizes[:-1]), sizes[-1], 1])
    ramp = QuantParams(DType.INT8, length / 255, -128)
    ramps = _layer(op, image, np.full((gains.size, 1), 127), 1 / 127, -127 * starts, ramp)
    total = _layer(op, ramps, gains[None], form.unit / length, 255 * form.levels[:1], curve.result)
    return op.RESHAPE(total, shape, like=Value(DType.INT8, shape, None, total.quantization))


def _layer(
    op: Patch, x: Value, weights: Array, scale: float, bias: Array, result: QuantParams
) -> Value:
    assert x.quantization is not None
    kernel = op.constant(weights[:, None, None], DType.INT8, Quantization.of(scale))
    offsets = op.constant(
        bias, DType.INT32, Quantization.of(x.quantization.scale * np.float32(scale))
    )
    return op.CONV_2D(
        x, kernel, offsets, like=template(result), padding=Padding.VALID, stride_h=1, stride_w=1
    )
