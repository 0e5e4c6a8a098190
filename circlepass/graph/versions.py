"""The version that an operator needs, and the first TensorFlow Lite that has that version."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from circlepass.graph.conditions import Condition, rows
from circlepass.graph.node import Node

# Operators: VERSION@RUNTIME CONDITION; ...   The first entry whose condition holds counts.
_TABLE = """
ABS: 5@2.12 int32; 3@2.5 int16 quantized; 4@2.6 int16; 2@2.4 int8|uint8; 1@1.13
ADD: 6@2.23 float16; 5@2.13 int16 !quantized; 4@2.6 int64; 3@2.4 int16 !pot_scale_int16;
    2@1.14 int8; 1@1.5
ARG_MAX ARG_MIN: 3@2.9 bool; 2@1.14 int8; 1@1.9
AVERAGE_POOL_2D MAX_POOL_2D: 3@2.3 int16; 2@1.14 int8; 1@1.5
BATCH_MATMUL: 3@2.4 int16; 2@2.3 int8; 4@2.5 hybrid asymmetric_quantize_inputs; 1@2.3
BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND: 4@2.12 int16; 3@2.3 rank<4|rank>4; 2@1.14 int8; 1@1.6
BIDIRECTIONAL_SEQUENCE_LSTM: 3@1.14 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid; 1@1.14
BIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_RNN:
    3@2.3 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid; 1@1.14
BROADCAST_TO: 3@2.5 int8|int16; 2@2.5
CAST: 8@2.21 int2|out:int2|uint4|out:uint4; 7@2.17 bfloat16|out:bfloat16; 6@2.15 int4;
    5@2.12 float16|out:float16|float64|out:float64; 4@2.9 uint16|out:uint16;
    3@2.8 int8|out:int8; 2@2.7 uint32|out:uint32; 1@1.5
CONCATENATION: 5@2.21 int4; 4@2.14 uint32; 3@2.3 int16; 2@1.14 int8; 1@1.5
CONV_2D: 8@2.15 int16 quantized_bias_type; 6@2.9 grouped; 4@2.3 int16; 7@2.11 int8 1:int4;
    3@1.14 int8; 5@2.4 hybrid per_channel; 2@1.14 hybrid; 1@1.5
DEPTHWISE_CONV_2D: 5@2.3 int16; 6@2.3 hybrid per_channel; 4@2.2 hybrid; 7@2.11 int8 1:int4;
    3@1.14 int8; 2@1.12 dilated; 1@1.5
DEPTH_TO_SPACE: 2@2.5 int8; 1@2.1
DEQUANTIZE: 8@2.22 uint4; 7@2.21 int2; 6@2.18 int4; 3@1.15 int16|float16; 5@2.7 int8 per_channel;
    2@1.14 int8; 1@1.13.1
DIV: 2@2.3 broadcasts rank>4; 1@1.6
DYNAMIC_UPDATE_SLICE: 6@2.22 bfloat16; 5@2.21 int4; 4@2.20 int16; 3@2.19 float16; 2@2.17 2:int64;
    1@2.9
EMBEDDING_LOOKUP: 5@2.21 1:int2; 4@2.18 1:int4|per_channel; 1@1.13
EQUAL: 5@2.21 int16; 3@2.3 string; 2@1.14 int8; 1@1.14
EXP: 2@2.12 int8|int16; 1@1.7
FAKE_QUANT: 2@1.10 narrow_range; 1@1.5
FILL: 4@2.12 float16; 3@2.5 int8|int16; 2@2.3 bool|string; 1@1.13
FLOOR_DIV: 3@2.13 int8|int16; 2@1.14 float32; 1@1.14
FLOOR_MOD: 2@2.13 int8|int16; 1@1.13
FULLY_CONNECTED: 14@2.21 1:int2; 13@2.18 int16 1:int4; 12@2.17 hybrid 1:int8 per_channel;
    11@2.15 int16 quantized_bias_type; 8@2.3 sparse; 7@2.3 int16 1:int16; 6@2.1 inputs<3;
    5@2.0 keep_num_dims; 10@2.11 int8 1:int4; 4@1.14 int8;
    9@2.3 hybrid 1:int8 asymmetric_quantize_inputs; 3@1.14 hybrid 1:int8;
    2@1.10 weights_format=1; 1@1.5
GATHER: 7@2.15 int4; 6@2.13 1:int16; 5@2.5 batch_dims; 4@2.4 int16; 3@1.15 bool; 2@1.14 int8; 1@1.6
GATHER_ND: 5@2.16 bool; 4@2.13 1:int16; 3@2.5 int16; 2@2.3 string; 1@1.14
GELU: 3@2.23 float16; 2@2.9 int8|uint8; 1@2.9
GREATER LESS_EQUAL LOG_SOFTMAX: 2@1.14 int8; 1@1.14
GREATER_EQUAL LESS: 3@2.13 int16; 2@1.14 int8; 1@1.14
L2_NORMALIZATION SPACE_TO_DEPTH: 2@1.14 int8; 1@1.5
LEAKY_RELU: 2@2.3 int16; 1@1.13.1
LOG: 2@2.15 int8|int16; 1@1.14
LOGISTIC TANH: 3@2.3 int16; 2@1.14 int8; 1@1.14
LSTM: 2@1.10 kernel_type; 4@2.3 float32 2:int8 asymmetric_quantize_inputs; 3@1.14 float32 2:int8;
    1@1.7
MAXIMUM MINIMUM: 4@2.3 int16; 3@2.3 broadcasts rank>4; 2@1.14 int8; 1@1.14
MEAN: 3@2.4 int16; 2@1.14 int8; 1@1.6
MIRROR_PAD: 3@2.12 int16; 2@2.3 int8; 1@1.13.1
MUL: 8@2.23 float16; 7@2.13 int16|uint32 !quantized; 6@2.11 complex64; 5@2.6 int64; 4@2.3 int16;
    3@1.15 magnifies; 2@1.14 int8; 1@1.5
NOT_EQUAL: 4@2.21 int16; 3@2.3 string; 2@1.14 int8; 1@1.14
PACK: 4@2.13 uint32; 3@2.3 int16; 2@1.14 int8; 1@1.11
PAD: 5@2.20 bool; 4@2.6 rank>4; 3@2.4 int16; 2@1.14 int8; 1@1.5
PADV2: 5@2.20 bool; 4@2.6 rank>4; 3@2.4 int16; 2@1.14 int8; 1@1.9
QUANTIZE: 5@2.21 uint4|out:uint4; 4@2.21 int4|out:int4; 3@2.7 per_channel; 2@1.15 out:int16; 1@1.14
RANGE: 2@2.14 int64; 1@1.13
REDUCE_MAX REDUCE_MIN: 3@2.5 int16; 2@1.14 int8; 1@1.11
REDUCE_PROD: 2@2.6 int8|int16; 1@1.11
RELU: 3@2.5 int16; 2@2.1 int8|uint8; 1@1.5
RELU6: 3@2.5 int16; 2@1.14 int8; 1@1.5
RESIZE_BILINEAR: 4@2.5 int16; 3@2.2 half_pixel_centers; 2@1.14 int8; 1@1.7
RESIZE_NEAREST_NEIGHBOR: 4@2.4 int16; 3@2.3 half_pixel_centers|align_corners; 2@1.14 int8; 1@1.13.1
REVERSE_V2: 3@2.5 int8; 2@2.2 bool; 1@1.14
RNN: 3@2.3 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid; 1@1.5
RSQRT: 3@2.15 int16; 2@2.5 int8; 1@1.10
SELECT: 4@2.12 uint32; 3@2.12 rank>4; 2@1.14 int8; 1@1.14
SELECT_V2: 2@2.12 uint32; 1@2.2
SIGN: 2@2.12 int32; 1@2.11
SLICE: 7@2.21 int4; 6@2.14 uint32; 5@2.5 rank>4; 4@2.4 int16; 3@1.14 string; 2@1.14 int8; 1@1.14
SOFTMAX: 3@2.3 int16; 2@1.14 int8; 1@1.5
SPARSE_TO_DENSE: 3@1.15 2:int8|2:uint8; 2@1.14 2:int64; 1@1.9
SPLIT: 4@2.3 int16; 3@1.14 int32; 2@1.14 int8; 1@1.5
SPLIT_V: 2@2.3 int8; 1@1.13.1
SQRT: 2@2.21 int8|int16; 1@1.10
SQUARED_DIFFERENCE: 2@2.5 int8; 1@1.13.1
SQUEEZE: 2@2.5 string; 1@1.6
STRIDED_SLICE: 8@2.14 offset; 7@2.14 uint32; 6@2.6 ellipsis_mask|new_axis_mask; 5@2.5 string;
    4@2.2 rank>4; 3@2.1 bool; 2@1.14 int8; 1@1.6
SUB: 5@2.4 int16 !pot_scale_int16; 4@2.4 int64; 3@2.3 broadcasts rank>4; 2@1.14 int8; 1@1.6
SUM: 2@1.15 int8; 1@1.10
SVDF: 3@2.2 int8; 4@2.3 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid; 1@1.5
TILE: 3@2.8 int8; 2@2.2 string; 1@1.10.1
TOPK_V2: 3@2.13 int16|1:int16; 2@1.14 int8; 1@1.7
TRANSPOSE: 8@2.22 rank>6|bfloat16; 7@2.14.4 int4; 6@2.12 rank>5; 5@2.4 int16; 4@2.3 rank>4;
    3@1.15 bool; 2@1.14 int8; 1@1.6
TRANSPOSE_CONV: 5@2.15 int16 quantized_bias_type; 4@2.13 fused_activation_function; 3@2.3 has:3;
    2@2.2 1:int8; 1@1.9
UNIDIRECTIONAL_SEQUENCE_LSTM: 4@2.12 diagonal_recurrent_tensors;
    3@2.3 float32 2:int8 asymmetric_quantize_inputs; 2@1.14 float32 2:int8; 1@1.13.1
UNPACK: 5@2.22 float16|bfloat16; 4@2.3 int16; 3@2.2 bool; 2@1.14 int8|uint8; 1@1.11
WHERE: 1@1.14 bool; 2@2.8
L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION RELU_N1_TO_1 RESHAPE: 1@1.5
PRELU: 1@1.8
FLOOR NEG SIN: 1@1.9
EXPAND_DIMS POW SHAPE: 1@1.10
LOGICAL_AND LOGICAL_NOT LOGICAL_OR ONE_HOT REDUCE_ANY: 1@1.11
SQUARE ZEROS_LIKE: 1@1.12
ADD_N CEIL COS ELU MATRIX_DIAG MATRIX_SET_DIAG RANK REVERSE_SEQUENCE ROUND UNIQUE: 1@1.14
HARD_SWISH IF WHILE: 1@1.15
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND: 1@2.1
DENSIFY SEGMENT_SUM: 1@2.2
CUMSUM: 1@2.4
CALL_ONCE COMPLEX_ABS CONV_3D IMAG REAL RFFT2D: 1@2.5
ASSIGN_VARIABLE BROADCAST_ARGS CONV_3D_TRANSPOSE READ_VARIABLE REDUCE_ALL VAR_HANDLE: 1@2.6
BUCKETIZE: 1@2.8
ATAN2 RELU_0_TO_1: 1@2.10
BITCAST BITWISE_XOR RIGHT_SHIFT: 1@2.13
STABLEHLO_COMPOSITE: 1@2.17
"""


class _Entry(NamedTuple):
    version: int
    runtime: tuple[int, ...]
    condition: Condition


@cache
def _entries() -> dict[str, list[_Entry]]:
    table: dict[str, list[_Entry]] = {}
    for ops, listed in rows(_TABLE):
        entries = []
        for entry in listed.split("; "):
            head, _, condition = entry.partition(" ")
            version, _, runtime = head.partition("@")
            release = (*map(int, runtime.split(".")), 0)[:3]
            entries.append(_Entry(int(version), release, Condition(condition)))
        table |= dict.fromkeys(ops, entries)
    return table


def operator_version(node: Node) -> int:
    entries = _entries().get(node.op, ())
    return next((each.version for each in entries if each.condition.holds(node)), 1)


def first_runtime(op: str, version: int) -> tuple[int, ...]:
    """Empty for an operator that TensorFlow Lite does not have."""
    return next((each.runtime for each in _entries().get(op, ()) if each.version == version), ())
