"""Tensors of 8 or 16 bits with one scale, and the fixed-point steps between scales."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from circlepass.ir import Array, DType, Quantization, Value

_LIMITS = {DType.INT8: (-128, 127), DType.UINT8: (0, 255), DType.INT16: (-32768, 32767)}


class QuantParams(NamedTuple):
    """A quantized value q stands for (q - zero) * scale."""

    dtype: DType
    scale: float
    zero: int = 0

    @staticmethod
    def spanning(low: float, high: float, dtype: DType) -> QuantParams:
        """Return the finest parameters that hold these numbers and 0. Kernels want 16 bits
        symmetric."""
        (first, last), low, high = _LIMITS[dtype], min(low, 0), max(high, 0)
        if dtype is DType.INT16:
            return QuantParams(dtype, float(np.float32(max(-low, high) / last)) or 1)
        scale = float(np.float32((high - low) / (last - first))) or 1
        return QuantParams(dtype, scale, min(first + round(-low / scale), last))

    @property
    def limits(self) -> tuple[int, int]:
        return _LIMITS[self.dtype]

    @property
    def range(self) -> tuple[float, float]:
        first, last = self.limits
        return (first - self.zero) * self.scale, (last - self.zero) * self.scale

    @property
    def is_wide(self) -> bool:
        return self.dtype is DType.INT16

    @property
    def quantization(self) -> Quantization:
        return Quantization.of(self.scale, self.zero)

    def all_values(self) -> Array:
        return np.arange(self.limits[0], self.limits[1] + 1)

    def numbers(self, integers: Array) -> Array:
        return (integers.astype(np.float64) - self.zero) * self.scale

    def nearest(self, numbers: ArrayLike) -> Array:
        """A half goes away from 0, and a NaN to the lowest quantized value."""
        steps = np.asarray(numbers, np.float64) / self.scale
        integers = np.trunc(steps + np.copysign(0.5, steps)) + self.zero
        return np.asarray(np.fmin(np.fmax(integers, self.limits[0]), self.limits[1]), np.int64)


def quant_params(value: Value) -> QuantParams | None:
    """The parameters of an 8-bit or 16-bit tensor with one scale, if kernels accept them."""
    scheme, limits = value.quantization, _LIMITS.get(value.dtype)
    if limits is None or scheme is None or not scheme.per_tensor or scheme.zero_point.size != 1:
        return None
    params = QuantParams(value.dtype, float(scheme.scale[0]), int(scheme.zero_point[0]))
    fits = params.zero == 0 if params.is_wide else limits[0] <= params.zero <= limits[1]
    return params if fits and 1e-30 < params.scale < 1e30 else None


def multiplier(factor: float) -> tuple[int, int]:
    """`factor` as a fraction of 2**31, and a power of two."""
    fraction, shift = math.frexp(factor)
    whole = int(math.copysign(abs(fraction) * 2**31 + 0.5, fraction))
    if whole == 2**31:
        whole, shift = whole // 2, shift + 1
    return (whole, shift) if shift >= -31 else (0, 0)


def halved(whole: Array, times: int) -> Array:
    """Divide by 2**times. A half goes away from 0."""
    return np.asarray(np.sign(whole) * ((np.abs(whole) + (1 << times >> 1)) >> times))
