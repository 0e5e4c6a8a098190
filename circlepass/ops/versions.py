"""The version that an operator needs, and the first TensorFlow Lite that has that version."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from circlepass.ir.node import Node
from circlepass.ops.conditions import Condition, rows

# Operators: VERSION@RUNTIME CONDITION; ...   The first entry whose condition holds is the stamp.
# Those after an entry with no condition are only met in files.
_TABLE = """
ABS: 5@2.12 int32; 3@2.5 int16 quantized; 4@2.6 int16 !quantized;
    2@2.4 int8|uint8; 1@1.13
ADD: 6@2.23 float16; 5@2.13 int16 !quantized; 4@2.6 int64; 3@2.4 int16 !pot_scale_int16;
    2@1.14 int8; 1@1.5
ARG_MAX ARG_MIN: 3@2.9 bool; 2@1.14 int8; 1@1.9
AVERAGE_POOL_2D MAX_POOL_2D: 3@2.3 int16; 2@1.14 int8; 1@1.5
BATCH_MATMUL: 3@2.4 int16; 2@2.3 int8; 4@2.5 hybrid asymmetric_quantize_inputs; 1@2.3
BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND: 4@2.12 int16; 3@2.3 rank<4|rank>4; 2@1.14 int8; 1@1.6
BIDIRECTIONAL_SEQUENCE_LSTM: 3@1.14 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid; 1@1.14
BIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_RNN:
    3@2.3 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid; 1@1.14
BROADCAST_TO: 4@2.23 float8; 3@2.5 int8|int16; 2@2.5
CAST: 9@2.23 float8|out:float8;
    8@2.21 int2|out:int2|uint4|out:uint4; 7@2.17 bfloat16|out:bfloat16; 6@2.15 int4;
    5@2.12 float16|out:float16|float64|out:float64; 4@2.9 uint16|out:uint16;
    3@2.8 int8|out:int8; 2@2.7 uint32|out:uint32; 1@1.5
CONCATENATION: 7@2.23 float8; 6@2.23 float16; 5@2.21 int4;
    4@2.14 uint32; 3@2.3 int16; 2@1.14 int8; 1@1.5
CONV_2D: 8@2.15 int16 quantized_bias_type; 6@2.9 grouped; 4@2.3 int16; 7@2.11 int8 1:int4;
    3@1.14 int8; 5@2.4 hybrid per_channel; 2@1.14 hybrid; 1@1.5
DEPTHWISE_CONV_2D: 5@2.3 int16; 6@2.3 hybrid per_channel; 4@2.2 hybrid; 7@2.11 int8 1:int4;
    3@1.14 int8; 2@1.12 dilated; 1@1.5
DEPTH_TO_SPACE: 2@2.5 int8; 1@2.1
DEQUANTIZE: 9@2.23 float8; 8@2.22 uint4; 7@2.21 int2; 6@2.18 int4; 3@1.15 int16|float16;
    5@2.7 int8 per_channel; 2@1.14 int8; 1@1.13.1; 4@2.2
DIV: 2@2.3 broadcasts rank>4; 1@1.6
DYNAMIC_UPDATE_SLICE: 6@2.22 bfloat16; 5@2.21 int4; 4@2.20 int16; 3@2.19 float16; 2@2.17 2:int64;
    1@2.9
EMBEDDING_LOOKUP: 5@2.21 1:int2; 4@2.18 1:int4|per_channel; 1@1.13; 2@1.14; 3@1.14
EQUAL: 5@2.21 int16; 3@2.3 string; 2@1.14 int8; 1@1.14; 4@2.13
EXP: 2@2.12 int8|int16; 1@1.7
FAKE_QUANT: 2@1.10 narrow_range; 1@1.5
FILL: 5@2.23 float8; 4@2.12 float16; 3@2.5 int8|int16; 2@2.3 bool|string; 1@1.13
FLOOR_DIV: 3@2.13 int8|int16; 2@1.14 float32; 1@1.14
FLOOR_MOD: 2@2.13 int8|int16; 1@1.13
FULLY_CONNECTED: 14@2.21 1:int2; 13@2.18 int16 1:int4; 12@2.17 hybrid per_channel;
    11@2.15 int16 quantized_bias_type; 8@2.3 sparse; 7@2.3 int16 1:int16; 6@2.1 inputs<3;
    5@2.0 keep_num_dims; 10@2.11 int8 1:int4; 4@1.14 int8;
    9@2.3 hybrid 1:int8 asymmetric_quantize_inputs; 3@1.14 hybrid 1:int8;
    2@1.10 weights_format=1; 1@1.5
GATHER: 8@2.23 float8; 7@2.15 int4;
    6@2.13 1:int16; 5@2.5 batch_dims; 4@2.4 int16; 3@1.15 bool; 2@1.14 int8; 1@1.6
GATHER_ND: 6@2.23 float8; 5@2.16 bool; 4@2.13 1:int16; 3@2.5 int16; 2@2.3 string; 1@1.14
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
PACK: 5@2.23 float8; 4@2.13 uint32; 3@2.3 int16; 2@1.14 int8; 1@1.11
PAD: 6@2.23 float8; 5@2.20 bool; 4@2.6 rank>4; 3@2.4 int16; 2@1.14 int8; 1@1.5
PADV2: 6@2.23 float8; 5@2.20 bool; 4@2.6 rank>4; 3@2.4 int16; 2@1.14 int8; 1@1.9
QUANTIZE: 5@2.21 uint4|out:uint4; 4@2.21 int4|out:int4; 3@2.7 per_channel; 2@1.15 out:int16;
    1@1.14; 6@2.21
RANGE: 2@2.14 int64; 1@1.13
REDUCE_MAX REDUCE_MIN: 3@2.5 int16; 2@1.14 int8; 1@1.11
REDUCE_PROD: 2@2.6 int8|int16; 1@1.11
RELU: 3@2.5 int16; 2@2.1 int8|uint8; 1@1.5
RELU6: 3@2.5 int16; 2@1.14 int8; 1@1.5
RESIZE_BILINEAR: 4@2.5 int16; 3@2.2 half_pixel_centers; 2@1.14 int8; 1@1.7
RESIZE_NEAREST_NEIGHBOR: 4@2.4 int16; 3@2.3 half_pixel_centers|align_corners; 2@1.14 int8; 1@1.13.1
REVERSE_V2: 4@2.23 float8; 3@2.5 int8; 2@2.2 bool; 1@1.14
RNN: 3@2.3 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid; 1@1.5
RSQRT: 3@2.15 int16; 2@2.5 int8; 1@1.10
SELECT: 4@2.12 uint32; 3@2.12 rank>4; 2@1.14 int8; 1@1.14
SELECT_V2: 2@2.12 uint32; 1@2.2
SIGN: 2@2.12 int32; 1@2.11
SLICE: 8@2.23 float16; 7@2.21 int4; 6@2.14 uint32; 5@2.5 rank>4; 4@2.4 int16; 3@1.14 string;
    2@1.14 int8; 1@1.14
SOFTMAX: 4@2.23 float16; 3@2.3 int16; 2@1.14 int8; 1@1.5
SPARSE_TO_DENSE: 3@1.15 2:int8|2:uint8; 2@1.14 2:int64; 1@1.9
SPLIT: 5@2.23 float8; 4@2.3 int16; 3@1.14 int32; 2@1.14 int8; 1@1.5
SPLIT_V: 3@2.23 float8; 2@2.3 int8; 1@1.13.1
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
TRANSPOSE: 9@2.23 float16; 8@2.22 rank>6|bfloat16; 7@2.14.4 int4; 6@2.12 rank>5; 5@2.4 int16;
    4@2.3 rank>4; 3@1.15 bool; 2@1.14 int8; 1@1.6
TRANSPOSE_CONV: 5@2.15 int16 quantized_bias_type; 4@2.13 fused_activation_function; 3@2.3 has:3;
    2@2.2 1:int8; 1@1.9
UNIDIRECTIONAL_SEQUENCE_LSTM: 4@2.12 diagonal_recurrent_tensors;
    3@2.3 float32 2:int8 asymmetric_quantize_inputs; 2@1.14 float32 2:int8; 1@1.13.1
UNPACK: 6@2.23 float8; 5@2.22 float16|bfloat16; 4@2.3 int16; 3@2.2 bool;
    2@1.14 int8|uint8; 1@1.11
WHERE: 2@2.8 !bool; 1@1.14
COS: 2@2.23 float16; 1@1.14
SIN: 2@2.23 float16; 1@1.9
L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION RELU_N1_TO_1 RESHAPE: 1@1.5
EMBEDDING_LOOKUP_SPARSE HASHTABLE_LOOKUP LSH_PROJECTION SKIP_GRAM: 1@1.5
PRELU: 1@1.8
FLOOR NEG: 1@1.9
EXPAND_DIMS POW SHAPE: 1@1.10
LOGICAL_AND LOGICAL_NOT LOGICAL_OR ONE_HOT REDUCE_ANY: 1@1.11
SQUARE ZEROS_LIKE: 1@1.12
ADD_N CEIL ELU MATRIX_DIAG MATRIX_SET_DIAG RANK REVERSE_SEQUENCE ROUND UNIQUE: 1@1.14
HARD_SWISH IF WHILE: 1@1.15
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND: 1@2.1
DENSIFY SEGMENT_SUM: 1@2.2
CUMSUM: 1@2.4
CALL_ONCE COMPLEX_ABS CONV_3D IMAG REAL RFFT2D: 1@2.5
HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE: 1@2.5
ASSIGN_VARIABLE BROADCAST_ARGS CONV_3D_TRANSPOSE READ_VARIABLE REDUCE_ALL VAR_HANDLE: 1@2.6
BUCKETIZE MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM: 1@2.8
ATAN2 RELU_0_TO_1 UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM: 1@2.10
UNSORTED_SEGMENT_MIN: 1@2.11
BITCAST BITWISE_XOR RIGHT_SHIFT: 1@2.13
DILATE REDUCE_WINDOW STABLEHLO_RNG_BIT_GENERATOR STABLEHLO_SCATTER: 1@2.15
STABLEHLO_ADD STABLEHLO_GATHER STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY STABLEHLO_PAD
    STABLEHLO_REDUCE_WINDOW: 1@2.16
STABLEHLO_AND STABLEHLO_CASE STABLEHLO_CBRT STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT: 1@2.17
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


def _fitting(node: Node) -> Iterator[_Entry]:
    for entry in _entries().get(node.op, ()):
        if not entry.condition.text:
            yield entry
            return
        if entry.condition.holds(node):
            yield entry


def operator_version(node: Node) -> int:
    return next((each.version for each in _fitting(node)), 1)


def understated_versions(nodes: Iterable[Node]) -> dict[tuple[str, int], int]:
    """For each operator and version, the lower stamp that a file puts on all that need it."""
    highest: dict[tuple[str, int], int] = {}
    for node in nodes:
        key = node.op, operator_version(node)
        highest[key] = max(highest.get(key, 1), node.version or key[1])
    return {key: stamp for key, stamp in highest.items() if stamp < key[1]}


@cache
def first_runtime(op: str, version: int) -> tuple[int, ...]:
    """Empty for an operator that TensorFlow Lite does not have."""
    runtimes = {each.version: each.runtime for each in _entries().get(op, ())}
    if runtimes and version > max(runtimes):  # Newer than the table, so at least its last release.
        return max(each.runtime for entries in _entries().values() for each in entries)
    return runtimes.get(version, ())


def oldest_runtime(node: Node) -> tuple[int, ...]:
    """The first that accepts its stamp, and has a kernel for all that it holds."""
    stamped = () if node.version is None else first_runtime(node.op, node.version)
    return max([stamped, *(each.runtime for each in _fitting(node))])
