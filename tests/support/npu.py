"""Small integer models, and what Vela makes of them."""

import atexit
from functools import cache

import numpy as np
import pytest

from circlepass.formats import load, pack
from circlepass.ir import DType, Quantization, Value
from circlepass.ir.copying import model_of
from circlepass.runtime.child import Child
from circlepass.runtime.footprint import compiled
from circlepass.targets import named_target
from tests.support.models import graph_of, tensor, weights

IMAGE = (1, 12, 12, 8)

_SCHEMES = {DType.INT8: (0.0625, -3), DType.UINT8: (0.0625, 120), DType.INT16: (2.0**-12, 0)}
_FIXED = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "BATCH_MATMUL")


def codes(shape, dtype=DType.INT8):
    return tensor(shape, dtype, *_SCHEMES[dtype])


def coded(body, *inputs, dtype=DType.INT8):
    """As `build`, on quantized inputs. A result that has no scale is given a fitting one."""
    graph = graph_of(body, *(v if isinstance(v, Value) else codes(v, dtype) for v in inputs))
    for node in graph.nodes:
        for value in node.outputs:
            if value.dtype in _SCHEMES and value.quantization is None:
                value.quantization = Quantization.of(*_scheme(node.op, value.dtype))
    return pack(model_of(graph)).to_bytes()


def _scheme(op, dtype):
    if op in _FIXED:
        return _FIXED[op] if dtype is DType.INT8 else (2.0**-15, 0)
    scale, zero = _SCHEMES[dtype]
    return scale * (4 if op in _LAYERS else 1), zero


def filters(*shape, axis=None):
    """With a scale for each place along `axis`, if that is given."""
    scale = 1 / 256 if axis is None else np.linspace(1, 2, shape[axis]) / 256
    array = np.clip(40 * weights(*shape), -127, 127).astype(np.int8)
    return Value.constant(array, quantization=Quantization.of(scale, 0, axis or 0))


def bias(x, kernel, size):
    scale = x.quantization.scale[0] * kernel.quantization.scale
    array = (300 * weights(size)).astype(np.int64 if x.dtype is DType.INT16 else np.int32)
    return Value.constant(array, quantization=Quantization.of(scale, 0))


def window(stride=1, padding=0, **options):
    height, width = stride if isinstance(stride, tuple) else (stride, stride)
    return {"padding": padding, "stride_h": height, "stride_w": width, **options}


def conv(op, x, size=(3, 3), depth=8, groups=1, **options):
    kernel = filters(depth, *size, x.shape[-1] // groups, axis=0)
    return op.CONV_2D(x, kernel, bias(x, kernel, depth), **window(**options))


def depthwise(op, x, size=(3, 3), times=1, **options):
    depth = x.shape[-1] * times
    kernel = filters(1, *size, depth, axis=3)
    options = window(depth_multiplier=times, **options)
    return op.DEPTHWISE_CONV_2D(x, kernel, bias(x, kernel, depth), **options)


def deconv(op, x, size=(3, 3), depth=8, **options):
    kernel, options = filters(depth, *size, x.shape[-1], axis=0), window(**options)
    steps = options["stride_h"], options["stride_w"]
    sides = zip(x.shape[1:3], steps, size, strict=True)
    shape = (x.shape[0], *(n * s + max(k - s, 0) * options["padding"] for n, s, k in sides), depth)
    like = tensor(shape, x.dtype)
    return op.TRANSPOSE_CONV(list(shape), kernel, x, bias(x, kernel, depth), like=like, **options)


def dense(op, x, depth=8, **options):
    kernel = filters(depth, x.shape[-1])
    return op.FULLY_CONNECTED(x, kernel, bias(x, kernel, depth), **options)


def pool(kind, size, **options):
    options = window(filter_height=size, filter_width=size, **options)
    return lambda op, x: op.call(f"{kind}_POOL_2D", x, **options)


def mean(axes, keep_dims=True):
    return lambda op, x: op.MEAN(x, axes, keep_dims=keep_dims)


def resize(kind, size, **options):
    return lambda op, x: op.call(kind, x, list(size), **options)


def stepped(steps):
    ends, every = [0] * len(steps), 2 ** len(steps) - 1
    return lambda op, x: op.STRIDED_SLICE(x, ends, ends, steps, begin_mask=every, end_mask=every)


@cache
def _vela():
    child = Child("vela")
    atexit.register(child.__exit__)
    return child


def in_vela(data, target="ethos-u55"):
    """The operators that are left to the CPU, and the cycles. Skips the test without Vela."""
    pytest.importorskip("ethosu")
    left, cycles, _ = compiled(_vela(), load(data), named_target(target).backend.accelerator)
    return [node.kind for node in left], cycles
