"""Turns a float graph into an integer one, as a careless converter would, and builds its twin.

The twin is made here, beside each integer operator, and so owes nothing to the verifier's.
"""

from typing import NamedTuple

import numpy as np

from circlepass.ir import ABSENT, DType, Graph, Node, Quantization, Value
from circlepass.ops import LAYERS, MOVEMENT, data, names
from circlepass.targets import find_target

_KEEP_SCALE = MOVEMENT | names(
    "AVERAGE_POOL_2D BATCH_TO_SPACE_ND MAXIMUM MAX_POOL_2D MINIMUM REDUCE_MAX REDUCE_MIN "
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SELECT SELECT_V2 SPACE_TO_BATCH_ND"
)
_FIXED_RANGES = {"LOGISTIC": (0, 1), "SOFTMAX": (0, 1), "TANH": (-1, 1)}
_STAY_FLOAT = names("ADD_N CAST DIV ELU FLOOR NEG POW ROUND SIN COS SQRT SQUARE")
_WIDEST = 100


class Both(NamedTuple):
    value: Value
    twin: Value


class Quantizer:
    def __init__(self, g, dtype, ranges):
        """`g` is the Draft, for its chances. `ranges` has each float value's least and largest."""
        self._g, self._dtype, self._ranges = g, dtype, ranges
        self._oddness, self._islands = g.pick(0, 0.2, 0.6), g.pick(0, 0, 0.05, 0.2)
        self._known, self._forms = {ABSENT: Both(ABSENT, ABSENT)}, {}
        self._nodes, self._twin_nodes = [], []

    def convert(self, graph):
        """The integer graph, and its twin, which takes and gives the real numbers."""
        g, has_float_ends = self._g, self._g.chance(0.2)
        for value in graph.inputs:
            stays = has_float_ends or not value.dtype.is_float
            scheme = None if stays else self._scheme(*self._ranges[value])
            self._known[value] = self._fresh(value, scheme)
        for node in graph.nodes:
            is_island = node.op not in LAYERS and g.chance(self._islands)
            if is_island or node.op in _STAY_FLOAT or not self._on_codes(node):
                self._on_floats(node)
        inputs = [self._known[value] for value in graph.inputs]
        end = self._floats if has_float_ends else self._codes
        outputs = [end(value) for value in graph.outputs]
        return [
            Graph([v[side] for v in inputs], [v[side] for v in outputs], nodes)
            for side, nodes in enumerate((self._nodes, self._twin_nodes))
        ]

    def _scheme(self, low, high, dtype=None):
        g, dtype = self._g, dtype or self._dtype
        low, high = (
            float(np.clip(each, -_WIDEST, _WIDEST)) for each in (min(low, 0), max(high, 0))
        )
        high = max(high, low + 0.05)
        if g.chance(self._oddness):
            low, high = (each * g.pick(0.4, 0.8, 1, 1.5, 3) for each in (low, high))
        if dtype is DType.INT16:
            return Quantization.of(max(-low, high) / 32767)
        scale = (high - low) / 255
        if g.chance(self._oddness / 4):
            scale = 2.0 ** np.ceil(np.log2(scale))
        return Quantization.of(scale, np.iinfo(dtype.numpy).min + round(-low / scale))

    def _fresh(self, value, scheme=None):
        dtype = value.dtype if scheme is None else self._dtype
        return Both(Value(dtype, value.shape, None, scheme), Value(value.dtype, value.shape))

    def _clamped(self, both):
        scheme, limits = both.value.quantization, np.iinfo(self._dtype.numpy)
        twin = both.twin
        for op, code in (("MAXIMUM", limits.min), ("MINIMUM", limits.max)):
            end = Value.constant(np.float32((code - scheme.zero_point[0]) * scheme.scale[0]))
            self._twin_nodes.append(Node(op, [twin, end], [twin := Value(twin.dtype, twin.shape)]))
        return Both(both.value, twin)

    def _floats(self, value):
        if value.buffer is not None:
            return self._known.setdefault(value, Both(value.detached(), value.detached()))
        both = self._known[value]
        if not both.value.is_quantized:
            return both
        if (value, None) not in self._forms:
            self._forms[value, None] = Both(Value(value.dtype, value.shape), both.twin)
            self._nodes.append(Node("DEQUANTIZE", [both.value], [self._forms[value, None].value]))
        return self._forms[value, None]

    def _codes(self, value, scheme=None):
        """With `scheme`, or else with any."""
        if not value or not value.dtype.is_float:
            return self._floats(value)
        if value.buffer is not None:
            scheme = scheme or self._scheme(value.array.min(), value.array.max())
            return _rounded(value.array, self._dtype, scheme)
        both = self._known[value]
        if both.value.is_quantized and scheme in (None, both.value.quantization):
            return both
        if (value, scheme or "any") not in self._forms:
            result = self._fresh(value, scheme or self._scheme(*self._ranges[value])).value
            self._nodes.append(Node("QUANTIZE", [both.value], [result]))
            self._forms[value, scheme or "any"] = self._clamped(Both(result, both.twin))
        return self._forms[value, scheme or "any"]

    def _on_floats(self, node):
        results = [self._fresh(value) for value in node.outputs]
        self._add(node, [*map(self._floats, node.inputs)], results)

    def _on_codes(self, node):
        """False if LiteRT has no right kernel for that."""
        computed = [v for v in node.inputs if v and v.dtype.is_float and v.buffer is None]
        if not computed:
            return False
        scheme = self._result_scheme(node, computed)
        if node.op in LAYERS and node.op != "BATCH_MATMUL":
            operands = self._layer_operands(node)
        else:
            operands = [
                self._codes(v, scheme if node.op in _KEEP_SCALE else None) for v in node.inputs
            ]
        if operands is None:
            return False
        results = [self._fresh(v, scheme if v.dtype.is_float else None) for v in node.outputs]
        probe = Node(
            node.op, *([v.value for v in each] for each in (operands, results)), node.options
        )
        if find_target("litert", "tflite").unsupported(probe):
            return False
        self._add(node, operands, results)
        if node.op not in _KEEP_SCALE and scheme is not None:
            self._known[node.output] = self._clamped(results[0])
        if scheme is not None and self._g.chance(self._oddness / 10):  # A needless QUANTIZE.
            other = self._scheme(*self._ranges[node.output])
            self._known[node.output] = self._codes(node.output, other)
        return True

    def _result_scheme(self, node, computed):
        if not node.output.dtype.is_float:
            return None
        if node.op in _FIXED_RANGES:
            low, high = _FIXED_RANGES[node.op]
            if self._dtype is DType.INT16:
                return Quantization.of(2**-15)
            return Quantization.of((high - low) / 256, np.iinfo(self._dtype.numpy).min - 128 * low)
        is_alone = len(computed) == 1 and node.op != "PADV2" and not node.op.startswith("SELECT")
        if (node.op in _KEEP_SCALE and is_alone) or (
            node.op.startswith("RELU") and self._g.chance(0.3)
        ):
            return self._codes(computed[0]).value.quantization
        return self._scheme(*self._ranges[node.output])

    def _layer_operands(self, node):
        kernel, bias = node.inputs[1], node.input(3 if node.op == "TRANSPOSE_CONV" else 2)
        if kernel.buffer is None or (bias and bias.buffer is None):
            return None
        source, numbers = self._codes(data(node)), kernel.array
        if self._dtype is DType.UINT8:
            weights = _rounded(numbers, DType.UINT8, self._scheme(numbers.min(), numbers.max()))
        else:
            axis = 3 * (node.op == "DEPTHWISE_CONV_2D")
            across = (
                tuple(n for n in range(numbers.ndim) if n != axis) if self._g.chance(0.7) else None
            )
            scales = np.maximum(np.abs(numbers).max(across), 1e-3) / 127
            weights = _rounded(numbers, DType.INT8, Quantization.of(scales, axis=axis))
        made = {data(node): source, kernel: weights}
        if bias:
            scheme = Quantization.of(
                source.value.quantization.scale * weights.value.quantization.scale
            )
            wide = DType.INT64 if self._dtype is DType.INT16 else DType.INT32
            made[bias] = _rounded(bias.array, wide, scheme)
        return [made.get(value) or self._floats(value) for value in node.inputs]

    def _add(self, node, operands, results):
        options = node.options | ({"pot_scale_int16": False} if node.op in ("ADD", "SUB") else {})
        for side, nodes in enumerate((self._nodes, self._twin_nodes)):
            nodes.append(
                Node(node.op, [v[side] for v in operands], [v[side] for v in results], options)
            )
        self._known.update(zip(node.outputs, results, strict=True))


def _rounded(numbers, dtype, scheme):
    shape = [-1 if axis == scheme.axis else 1 for axis in range(numbers.ndim)]
    scale, zero = (
        each.reshape(shape if each.size > 1 else ()) for each in (scheme.scale, scheme.zero_point)
    )
    limits = np.iinfo(dtype.numpy)
    codes = np.clip(np.rint(numbers / scale.astype(float)) + zero, limits.min, limits.max)
    return Both(
        Value.constant(np.asarray(codes, dtype.numpy), quantization=scheme),
        Value.constant(np.asarray((codes - zero) * scale, np.float32)),
    )
