"""Any function of int8 codes on an NPU that has no look-up for it.

One 1x1 convolution cuts the codes into ramps, each of which saturates outside its stretch. A second
adds them up, each times what the function gains there.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from circlepass.analysis.accuracy import ALLOWED, CLOSE
from circlepass.analysis.functions import Curve
from circlepass.ir import DYNAMIC, Array, DType, Padding, Quantization, Value
from circlepass.ops import product
from circlepass.ops.codes import Coding
from circlepass.rewrite import Numbers, Patch
from circlepass.rewrite.function_rule import FunctionRule, Search
from circlepass.rewrite.integer_forms import coded
from circlepass.rewrite.region import Region

_WIDTHS = (51, 17, 15, 5, 3)
"""In codes. Each divides 255, so that a ramp loses nothing."""
_LARGEST_WEIGHT = 126
_SURE = 0.95
"""Of a bound, since the kernels round a little differently."""


class Ramps(FunctionRule):
    numbers = Numbers.ROUNDED

    def offers(self, search: Search) -> Iterator[Patch]:
        function = search.function
        x, is_int8 = function.source, {each.dtype for each in function.codings} == {DType.INT8}
        if not (search.must_go and search.context.target.is_npu and is_int8):
            return
        curve = function.sampled
        if not x.shape or DYNAMIC in x.shape[1:] or not curve.x.size:
            return
        accuracy = function.accuracy(curve)
        for bound, width in itertools.product((CLOSE, ALLOWED), _WIDTHS):
            knots = function.domain[::width]
            heights = np.interp(knots, curve.x, curve.y)
            unit = max(np.abs(np.diff(heights)).max() / _LARGEST_WEIGHT, curve.result.scale / 64)
            unit = float(f"{unit:.6g}")
            levels = np.rint(heights / unit)
            numbers = curve.result.numbers(
                curve.result.nearest(np.interp(curve.x, knots, unit * levels))
            )
            if accuracy.used(numbers, bound) <= _SURE:
                offer = search.offer(partial(_by_ramps, x=x, curve=curve, levels=levels, unit=unit))
                # The CPU may well be faster than so many ramps.
                if offer and offer.time < Region(offer.patch).times()[0]:
                    yield offer.patch
                return


def _by_ramps(op: Patch, x: Value, curve: Curve, levels: Array, unit: float) -> Value:
    """At evenly spaced codes, the function is `levels` times `unit`."""
    shape, count = x.shape or (), levels.size - 1
    length = 255 // count * curve.source.scale
    starts = np.arange(-128, 127, 255 // count) - curve.source.zero
    batch = DYNAMIC if shape[0] == DYNAMIC else 1
    sizes = [1 if size == DYNAMIC else size for size in shape]
    image = op.RESHAPE(x, [batch, product(sizes[:-1]), sizes[-1], 1])
    ramp = Coding(DType.INT8, length / 255, -128)
    ramps = _layer(op, image, np.full((count, 1), 127), 1 / 127, -127 * starts, ramp)
    total = _layer(op, ramps, np.diff(levels)[None], unit / length, 255 * levels[:1], curve.result)
    return op.RESHAPE(total, shape, like=Value(DType.INT8, shape, None, total.quantization))


def _layer(op: Patch, x: Value, weights: Array, scale: float, bias: Array, result: Coding) -> Value:
    assert x.quantization is not None
    kernel = op.constant(weights[:, None, None], DType.INT8, Quantization.of(scale))
    offsets = op.constant(
        bias, DType.INT32, Quantization.of(x.quantization.scale * np.float32(scale))
    )
    return op.CONV_2D(
        x, kernel, offsets, like=coded(result), padding=Padding.VALID, stride_h=1, stride_w=1
    )
