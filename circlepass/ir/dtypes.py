"""Element types and quantization."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

DYNAMIC = -1
"""A dimension that is known only at run time."""


class DType(IntEnum):
    """Numbered as in TFLite, so that a member can stand in an operator's options."""

    FLOAT32 = 0
    FLOAT16 = 1
    INT32 = 2
    UINT8 = 3
    INT64 = 4
    STRING = 5
    BOOL = 6
    INT16 = 7
    COMPLEX64 = 8
    INT8 = 9
    FLOAT64 = 10
    COMPLEX128 = 11
    UINT64 = 12
    RESOURCE = 13
    VARIANT = 14
    UINT32 = 15
    UINT16 = 16
    INT4 = 17
    BFLOAT16 = 18
    INT2 = 19
    UINT4 = 20
    FLOAT8_E4M3FN = 21
    FLOAT8_E5M2 = 22
    GGML_Q4_0 = -2
    GGML_Q4_1 = -3
    GGML_Q8_0 = -4
    GGML_Q8_1 = -5
    MXFP4 = -6
    MXINT8 = -7

    @property
    def numpy(self) -> np.dtype[Any] | None:
        """The numpy type with the same bytes, where there is one."""
        return _NUMPY.get(self)

    @property
    def bits(self) -> int | None:
        """The width of one element, where it is fixed."""
        return _BITS.get(self)

    @property
    def is_float(self) -> bool:
        return self in (DType.FLOAT32, DType.FLOAT16, DType.FLOAT64)

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        return _FROM_NUMPY[np.dtype(dtype)]


_NUMPY: dict[DType, np.dtype[Any]] = {
    DType[name.upper()]: np.dtype(name)
    for name in (
        *("float16", "float32", "float64", "complex64", "complex128", "bool"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
}
_FROM_NUMPY = {numpy: dtype for dtype, numpy in _NUMPY.items()}
_BITS = {dtype: 8 * numpy.itemsize for dtype, numpy in _NUMPY.items()} | {
    DType.INT2: 2,
    DType.INT4: 4,
    DType.UINT4: 4,
    DType.FLOAT8_E4M3FN: 8,
    DType.FLOAT8_E5M2: 8,
    DType.BFLOAT16: 16,
}


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (quantized - zero_point) * scale, for the tensor or for each slice along `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0
    details: tuple[str, dict[str, Any]] | None = None
    """Any other scheme (blockwise, say): its name and fields. Fields may hold Values."""
    carried: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(scale: ArrayLike, zero_point: ArrayLike = 0, axis: int = 0) -> Quantization:
        scales = np.asarray(scale, np.float32).reshape(-1)
        return Quantization(scales, np.full(scales.shape, zero_point, np.int64), axis)

    @property
    def per_tensor(self) -> bool:
        return self.details is None and self.scale.size == 1

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Quantization)
            and self.details == other.details
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
            and (self.axis == other.axis or self.scale.size <= 1)
        )

    def __hash__(self) -> int:
        return hash(self.scale[:4].tobytes())
