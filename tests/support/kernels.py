"""One small model for each operator, type, rank and form, to hold targets against runtimes."""

from functools import partial

import numpy as np

from circlepass.ir import DType, Graph, Quantization, Value
from circlepass.ops import COMPARISONS, REDUCTIONS, Builder, names
from tests.support.models import weights

TYPES = ["float32", "float16", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]
_QUANTIZED = {"int8": 1 / 16, "uint8": 1 / 16, "int16": 1 / 4096}
_FIXED = {  # These kernels dictate the int8 result's scale and zero point.
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (1 / 16, 127),
    "LOGISTIC": (1 / 256, -128),
    "SOFTMAX": (1 / 256, -128),
    "TANH": (1 / 128, 0),
}
_UNARY = names(
    """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOG LOG_SOFTMAX
    LOGICAL_NOT LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIGN SIN SOFTMAX SQRT
    SQUARE TANH ZEROS_LIKE"""
)
_BINARY = COMPARISONS | names(
    "ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL POW PRELU SQUARED_DIFFERENCE SUB"
)
WINDOW = {"padding": 0, "stride_h": 1, "stride_w": 1}


class Probe(Builder):
    """Builds one operator whose data has a given type and rank."""

    def __init__(self, kind, rank, hides_uint8):
        super().__init__()
        self.hides_uint8 = hides_uint8
        self.kind, self.rank, self.inputs = kind, rank, []
        self.shape = (2, 2, 3, 2, 4, 3, 4)[-rank:] if rank else ()

    def typed(self, shape, kind=None):
        kind = kind or self.kind
        quantization = Quantization.of(_QUANTIZED[kind]) if kind in _QUANTIZED else None
        return Value(DType[kind.upper()], tuple(shape), quantization=quantization)

    def x(self, shape=None, kind=None):
        value = self.typed(self.shape if shape is None else shape, kind)
        if value.dtype is DType.UINT8 and self.hides_uint8:
            return self.QUANTIZE(self.x(value.shape, "float32"), like=value)
        self.inputs.append(value)
        return value

    def stored(self, *shape, kind=None, channels=None):
        kind = kind or {"int16": "int8"}.get(self.kind, self.kind)
        if kind not in _QUANTIZED:
            return Value.constant(weights(*shape).astype(kind))
        scale = [1 / 64] if channels is None else np.linspace(1, 2, shape[channels]) / 64
        codes = np.abs(20 * weights(*shape)).astype(kind)
        return Value.constant(codes, quantization=Quantization.of(scale, 0, channels or 0))

    def bias(self, size):
        if self.kind not in _QUANTIZED:
            return self.stored(size)
        codes = np.arange(size, dtype="int64" if self.kind == "int16" else "int32")
        return Value.constant(codes, quantization=Quantization.of(_QUANTIZED[self.kind] / 64))

    def finish(self):
        node = self.nodes[-1]
        for result in node.outputs:
            kind = result.dtype.name.lower()
            result.quantization = self.typed((), kind).quantization
            if node.op in _FIXED and kind in _QUANTIZED:
                scale, zero = _FIXED[node.op]
                wide = (2**-15, 0)
                fixed = {"int8": (scale, zero), "uint8": (scale, zero + 128), "int16": wide}
                result.quantization = Quantization.of(*fixed[kind])
        outputs = [
            self.DEQUANTIZE(each) if each.dtype is DType.UINT8 and self.hides_uint8 else each
            for each in node.outputs
        ]
        graph = Graph(self.inputs, outputs, self.nodes)
        for number, value in enumerate(graph.values):
            value.name = f"t{number}"
        return graph


def _unary(op, p):
    options = {"beta": 1.0} if op == "SOFTMAX" else {}
    return p.call(op, p.x(), like=p.typed(p.shape), **options)


def _binary(op, p, broadcast=False, **options):
    other = [size if axis % 2 else 1 for axis, size in enumerate(p.shape)] if broadcast else None
    like = p.typed(p.shape, "bool" if op in COMPARISONS else None)
    options |= {"pot_scale_int16": False} if op in ("ADD", "SUB") else {}
    return p.call(op, p.x(), p.x(other), like=like, **options)


def _index(kind, numbers):
    return np.array(numbers, kind)


def _layer(op, p, kind=None, channels=None, computed=False, bias=True, **options):
    shape = {"FULLY_CONNECTED": (8, 4), "DEPTHWISE_CONV_2D": (1, 2, 2, 4)}.get(op, (4, 2, 2, 4))
    if options.pop("grouped", False):
        shape = (4, 2, 2, 2)
    filters = p.x(shape) if computed else p.stored(*shape, kind=kind, channels=channels)
    offsets = p.bias(max(shape[0], 4)) if bias else None
    if op == "FULLY_CONNECTED":
        return p.call(op, p.x(), filters, offsets, **options)
    if op == "TRANSPOSE_CONV":
        operands = [list(p.shape), filters, p.x(), offsets][: 3 + bias]
        return p.call(op, *operands, like=p.typed(p.shape), **WINDOW, **options)
    options |= {"depth_multiplier": 1} if op == "DEPTHWISE_CONV_2D" else {}
    return p.call(op, p.x(), filters, offsets, **WINDOW, **options)


def _pool(op, p, **options):
    return p.call(op, p.x(), filter_height=2, filter_width=2, **WINDOW, **options)


def _reduce(op, p, axes=(-1,), keep=True):
    return p.call(op, p.x(), list(axes), keep_dims=keep)


def _slice(p, kind="int32"):
    return p.SLICE(p.x(), _index(kind, [1] * p.rank), _index(kind, [1] * p.rank))


def _pad(op, p, kind="int32"):
    filler = [Value.constant(np.zeros((), p.kind), None, p.typed(()).quantization)]
    return p.call(op, p.x(), _index(kind, [[1, 1]] * p.rank), *filler[: op == "PADV2"])


def _strided(p, **options):
    ends = [[0] * p.rank, [1] * p.rank, [1] * p.rank]
    return p.STRIDED_SLICE(p.x(), *ends, **options)


def _cast(kind, p):
    return p.CAST(p.x(), like=p.typed(p.shape, kind))


IMAGE_FORMS = {
    **{op: partial(_layer, op) for op in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")},
    **{op: partial(_pool, op) for op in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")},
    "DEPTH_TO_SPACE": lambda p: p.DEPTH_TO_SPACE(p.x(), block_size=2),
    "SPACE_TO_DEPTH": lambda p: p.SPACE_TO_DEPTH(p.x([1, 4, 2, 3]), block_size=2),
    **{
        op: lambda p, op=op: p.call(op, p.x(), [4, 4], like=p.typed((2, 4, 4, 4)))
        for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    },
}
"""Tried with each type, at rank 4."""

FORMS = {
    **{op: partial(_unary, op) for op in _UNARY},
    **{op: partial(_binary, op) for op in _BINARY},
    **{f"{op} broadcast": partial(_binary, op, broadcast=True) for op in _BINARY},
    **{op: partial(_reduce, op) for op in REDUCTIONS},
    **{f"CAST to {kind}": partial(_cast, kind) for kind in TYPES},
    **{op: partial(_pad, op) for op in ("PAD", "PADV2")},
    **{
        op: lambda p, op=op: p.call(op, p.x(kind="bool"), p.x(), p.x())
        for op in ("SELECT", "SELECT_V2")
    },
    **{
        op: lambda p, op=op: p.call(
            op, p.x(), -1, output_type=DType.INT32, like=p.typed(p.shape[:-1], "int32")
        )
        for op in ("ARG_MAX", "ARG_MIN")
    },
    "ADD_N": lambda p: p.ADD_N(p.x(), p.x(), like=p.typed(p.shape)),
    "BATCH_MATMUL": lambda p: p.BATCH_MATMUL(p.x(), p.x(), adj_y=True),
    "BROADCAST_TO": lambda p: p.BROADCAST_TO(p.x([1] * p.rank), list(p.shape)),
    "CONCATENATION": lambda p: p.CONCATENATION(p.x(), p.x(), axis=-1),
    "DEQUANTIZE": lambda p: p.DEQUANTIZE(p.x()),
    "EXPAND_DIMS": lambda p: p.EXPAND_DIMS(p.x(p.shape[1:]), 0),
    "FULLY_CONNECTED": partial(_layer, "FULLY_CONNECTED"),
    "FILL": lambda p: p.FILL(list(p.shape), p.x(()), like=p.typed(p.shape)),
    "GATHER": lambda p: p.GATHER(p.x(), [1, 0], axis=0),
    "MIRROR_PAD": partial(_pad, "MIRROR_PAD"),
    "PACK": lambda p: p.PACK(p.x(), p.x(), axis=0, values_count=2),
    "QUANTIZE": lambda p: p.QUANTIZE(p.x(), like=p.typed(p.shape, "int8")),
    "RESHAPE": lambda p: p.RESHAPE(p.x(), [-1]),
    "REVERSE_V2": lambda p: p.REVERSE_V2(p.x(), [0], like=p.typed(p.shape)),
    "SELECT_V2 broadcast": lambda p: p.SELECT_V2(p.x([4], "bool"), p.x(), p.x([4])),
    "SLICE": _slice,
    "SPLIT": lambda p: p.node("SPLIT", [p.rank - 1, p.x()], {"num_splits": 2}),
    "SPLIT_V": lambda p: p.node("SPLIT_V", [p.x(), [1, 3], p.rank - 1], {"num_splits": 2}),
    "SQUEEZE": lambda p: p.SQUEEZE(p.x([1, *p.shape[1:]]), squeeze_dims=(0,)),
    "STRIDED_SLICE": _strided,
    "TILE": lambda p: p.TILE(p.x(), [2] * p.rank),
    "TRANSPOSE": lambda p: p.TRANSPOSE(p.x(), list(range(p.rank))[::-1]),
    "UNPACK": lambda p: p.node("UNPACK", [p.x()], {"num": p.shape[0], "axis": 0}),
}
"""Tried with each type at rank 3, and with float32 at each rank."""

_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_VARIANTS = {
    "computed weights": {"computed": True},
    "no bias": {"bias": False},
    "hybrid": {"kind": "int8"},
}
_ACTIVATED = {
    **{op: partial(_binary, op) for op in ("ADD", "DIV", "MUL", "SUB")},
    **{op: partial(_layer, op) for op in _LAYERS},
    **{op: partial(_pool, op) for op in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")},
    "CONCATENATION": lambda p, **options: p.CONCATENATION(p.x(), p.x(), axis=0, **options),
    "L2_NORMALIZATION": lambda p, **options: p.L2_NORMALIZATION(
        p.x(), like=p.typed(p.shape), **options
    ),
}

FLOAT_FORMS = {
    **{f"{op} {k}": partial(_layer, op, **v) for op in _LAYERS for k, v in _VARIANTS.items()},
    **{
        f"{op} hybrid per channel": partial(_layer, op, kind="int8", channels=3 * ("DEPTH" in op))
        for op in _LAYERS
    },
    **{
        f"{op} activation {code}": partial(form, fused_activation_function=code)
        for op, form in _ACTIVATED.items()
        for code in (1, 2, 3)
    },
    **{
        f"{op} inner axes": partial(_reduce, op, axes=(1, 2), keep=False)
        for op in ("MEAN", "SUM", "REDUCE_MAX")
    },
    **{
        f"{op} three axes": partial(_reduce, op, axes=(0, 1, 3))
        for op in ("MEAN", "SUM", "REDUCE_MAX")
    },
    **{
        f"{op} one inner axis": partial(_reduce, op, axes=[1], keep=False) for op in ("MEAN", "SUM")
    },
    "BATCH_MATMUL adj_x": lambda p: p.BATCH_MATMUL(p.x(), p.x(), adj_x=True),
    "BATCH_MATMUL broadcast": lambda p: p.BATCH_MATMUL(p.x(), p.x([2, 1, 4, 5])),
    "BATCH_MATMUL mixed ranks": lambda p: p.BATCH_MATMUL(p.x(), p.x([4, 3])),
    "BATCH_MATMUL constant": lambda p: p.BATCH_MATMUL(p.x(), p.stored(4, 3)),
    "BATCH_MATMUL constant left": lambda p: p.BATCH_MATMUL(p.stored(2, 3), p.x()),
    "BATCH_MATMUL hybrid": lambda p: p.BATCH_MATMUL(p.x(), p.stored(4, 3, kind="int8")),
    "BROADCAST_TO int64": lambda p: p.BROADCAST_TO(p.x([4]), _index("int64", p.shape)),
    "CONCATENATION of 1": lambda p: p.CONCATENATION(p.x(), axis=0),
    "CONCATENATION of 11": lambda p: p.CONCATENATION(*[p.x()] * 11, axis=0),
    "CONV_2D dilated": partial(_layer, "CONV_2D", dilation_h_factor=2),
    "CONV_2D grouped": partial(_layer, "CONV_2D", grouped=True),
    "DEQUANTIZE float16": lambda p: p.ADD(p.x(), p.DEQUANTIZE(np.ones(4, np.float16))),
    "FULLY_CONNECTED keep_num_dims": partial(_layer, "FULLY_CONNECTED", keep_num_dims=True),
    "FULLY_CONNECTED two inputs": lambda p: p.FULLY_CONNECTED(p.x(), p.stored(8, 4)),
    "GATHER int64": lambda p: p.GATHER(p.x(), _index("int64", [1, 0]), axis=0),
    "GELU approximate": lambda p: p.GELU(p.x(), approximate=True),
    "PAD int64": partial(_pad, "PAD", kind="int64"),
    "PRELU by channel": lambda p: p.PRELU(p.x(), p.stored(4), like=p.typed(p.shape)),
    "RESHAPE by option": lambda p: p.RESHAPE(p.x(), new_shape=(-1,)),
    "RESHAPE to a scalar": lambda p: p.RESHAPE(p.x([1]), []),
    "SLICE int64": partial(_slice, kind="int64"),
    "SOFTMAX beta": lambda p: p.SOFTMAX(p.x(), beta=0.5),
    "SPLIT negative axis": lambda p: p.node("SPLIT", [-1, p.x()], {"num_splits": 2}),
    "STRIDED_SLICE new axis": partial(_strided, new_axis_mask=1),
    "STRIDED_SLICE ellipsis": partial(_strided, ellipsis_mask=1),
    "STRIDED_SLICE shrink": partial(_strided, shrink_axis_mask=1),
}
"""Tried with float32, at rank 4."""


def probes(hides_uint8=False):
    """Pairs of (form, type, rank) and a graph. onert's Python API takes no uint8: hide it there."""
    tried = [(form, kind, 3) for form in FORMS for kind in TYPES]
    tried += [(form, "float32", rank) for form in FORMS for rank in (2, 4, 5, 6, 7)]
    tried += [(form, kind, 4) for form in IMAGE_FORMS for kind in TYPES]
    tried += [(form, "float32", 4) for form in FLOAT_FORMS]
    builders = FORMS | IMAGE_FORMS | FLOAT_FORMS
    for form, kind, rank in sorted(tried):
        if form.startswith(("LOGICAL", "REDUCE_ALL", "REDUCE_ANY")) and rank != 3:
            kind = "bool"
        probe = Probe(kind, rank, hides_uint8)
        builders[form](probe)
        yield (form, kind, rank), probe.finish()


def inputs_of(graph):
    """Positive where they are integers, so that no division, power or root fails."""
    rng = np.random.default_rng(0)
    return [
        (2 * rng.standard_normal(v.shape)).astype(v.dtype.numpy)
        if v.dtype.is_float
        else rng.integers(
            v.dtype is not DType.BOOL, 2 if v.dtype is DType.BOOL else 9, v.shape
        ).astype(v.dtype.numpy)
        for v in graph.inputs
    ]
