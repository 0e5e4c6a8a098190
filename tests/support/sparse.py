"""Layers with sparse weights, for inputs of the shape `SHAPE`."""

import numpy as np

from circlepass.ir import Quantization, Value
from circlepass.ir.sparsity import Tiling, to_sparse
from tests.support.models import weights

SHAPE = 1, 2, 2, 32
WINDOW = {"padding": 0, "stride_h": 1, "stride_w": 1}
BIAS = weights(8)


def sparse(*shape, dtype=np.float32, block=None):
    """Eight rows, of which each has zeros in one half."""
    dense = weights(*shape) * (
        np.arange(shape[-1]) // 16 != np.arange(8).reshape(8, *[1] * (len(shape) - 1)) % 2
    )
    dense = (dense * 30 if dtype == np.int8 else dense).astype(dtype)
    blocks = ((len(shape) - 1,), (block,)) if block else ((), ())
    tiling = Tiling(shape, tuple(range(len(shape) + bool(block))), *blocks)
    kept, table = to_sparse(dense, tiling, [len(shape) - 1])
    value = Value.constant(kept, quantization=Quantization.of(0.02) if dtype == np.int8 else None)
    value.shape, value.sparsity = shape, table
    return value


def densified(op, dtype):
    stored = sparse(8, 1, 1, 32, dtype=dtype)
    return op.DENSIFY(stored, like=Value(stored.dtype, stored.shape, None, stored.quantization))


def behind_densify(op, x):
    layer = op.CONV_2D(x, op.DEQUANTIZE(densified(op, np.float16)), BIAS, **WINDOW)
    return op.ABS(op.TANH(op.ABS(layer)))  # The GPU takes only the longest stretch.


def read_directly(op, x):
    return op.FULLY_CONNECTED(op.RESHAPE(x, [4, 32]), sparse(8, 32), BIAS)
