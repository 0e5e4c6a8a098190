"""Each TensorFlow operator that builtins can stand in for.

tests/passes/flex/test_table.py holds every entry against TensorFlow, in each of its types.
AddV2, MatMul and the few others that luci knows too are in `passes.custom`.
"""

import math

from circlepass.ir import DType
from circlepass.limits import MAX_RANK
from circlepass.passes.flex import formulas, moves, windows
from circlepass.passes.flex.einsum import einsum
from circlepass.passes.flex.forms import (
    BOOL,
    COMPLEX,
    FLOAT,
    INT32,
    INTEGERS,
    NARROW,
    NUMBERS,
    PLAIN,
    STORED,
    Attribute,
    Form,
    ResultType,
    Spelt,
    Twin,
)

_ANY_RANK, _IMAGE, _VOLUME = range(MAX_RANK + 1), range(4, 5), range(5, 6)
_OFF = Attribute(False)
_KEEP_DIMS = {"keep_dims": _OFF}
_CORNERS = {"align_corners": _OFF, "half_pixel_centers": _OFF}
_LRN = {
    "radius": Attribute(5, "depth_radius"),
    "bias": Attribute(1.0),
    "alpha": Attribute(1.0),
    "beta": Attribute(0.5),
}

HARMLESS = frozenset(
    {"N", "incompatible_shape_error", "sorted", "use_cudnn_on_gpu", "validate_indices"}
)
"""Attributes that count the operands, choose a kernel, or allow what a builtin does not do."""

# fmt: off
FORMS: dict[str, Form] = {
    # Of each element
    "Abs": Twin(NARROW, "ABS"),
    "Ceil": Twin(FLOAT, "CEIL"),
    "ComplexAbs": Twin(COMPLEX, "COMPLEX_ABS"),
    "Cos": Twin(FLOAT, "COS"),
    "Elu": Twin(FLOAT, "ELU"),
    "Exp": Twin(FLOAT, "EXP"),
    "Floor": Twin(FLOAT, "FLOOR"),
    "Imag": Twin(COMPLEX, "IMAG"),
    "LeakyRelu": Twin(FLOAT, "LEAKY_RELU", 1, {"alpha": Attribute(0.2)}),
    "Log": Twin(FLOAT, "LOG"),
    "LogicalNot": Twin(BOOL, "LOGICAL_NOT"),
    "Neg": Twin(NUMBERS, "NEG"),
    "Real": Twin(COMPLEX, "REAL"),
    "Relu": Twin(FLOAT, "RELU"),
    "Relu6": Twin(FLOAT, "RELU6"),
    "Rint": Twin(FLOAT, "ROUND"),
    "Round": Twin(FLOAT, "ROUND"),
    "Sigmoid": Twin(FLOAT, "LOGISTIC"),
    "Sign": Twin(NARROW, "SIGN"),
    "Sin": Twin(FLOAT, "SIN"),
    "Sqrt": Twin(FLOAT, "SQRT"),
    "Tanh": Twin(FLOAT, "TANH"),
    "Bucketize": Twin(FLOAT, "BUCKETIZE", 1, {"boundaries": Attribute(())}),
    "Cast": Spelt(STORED, moves.convert, ranks=_ANY_RANK),
    "Atan": Spelt(FLOAT, lambda op, x: op.ATAN2(x, formulas.ones_like(op, x))),
    "Expm1": Spelt(FLOAT, formulas.expm1),
    "Inv": Spelt(FLOAT, lambda op, x: op.DIV(1, x)),
    "IsFinite": Spelt(FLOAT, lambda op, x: op.LESS(op.ABS(x), math.inf)),
    "IsInf": Spelt(FLOAT, lambda op, x: op.EQUAL(op.ABS(x), math.inf)),
    "IsNan": Spelt(FLOAT, lambda op, x: op.NOT_EQUAL(x, x)),
    "Log1p": Spelt(FLOAT, formulas.log1p),
    "Reciprocal": Spelt(FLOAT, lambda op, x: op.DIV(1, x)),
    # XNNPACK's RSQRT of 0 is NaN. fuse_rsqrt brings it in where an epsilon rules that out.
    "Rsqrt": Spelt(FLOAT, lambda op, x: op.DIV(1, op.SQRT(x))),
    "Selu": Spelt(FLOAT, formulas.selu),
    "Softplus": Spelt(FLOAT, formulas.softplus),
    "Softsign": Spelt(FLOAT, lambda op, x: op.DIV(x, op.ADD(op.ABS(x), 1))),
    "Square": Spelt(NUMBERS, lambda op, x: op.SQUARE(x) if x.dtype.is_float else op.MUL(x, x)),
    "Tan": Spelt(FLOAT, lambda op, x: op.DIV(op.SIN(x), op.COS(x))),
    # Of each pair
    "Add": Twin(NUMBERS, "ADD", 2),
    "BitwiseXor": Twin(INT32, "BITWISE_XOR", 2),
    "Div": Twin(NARROW, "DIV", 2),
    "Equal": Twin(PLAIN, "EQUAL", 2),
    "FloorMod": Twin(NUMBERS, "FLOOR_MOD", 2),
    "Greater": Twin(NUMBERS, "GREATER", 2),
    "GreaterEqual": Twin(NUMBERS, "GREATER_EQUAL", 2),
    "Less": Twin(NUMBERS, "LESS", 2),
    "LessEqual": Twin(NUMBERS, "LESS_EQUAL", 2),
    "LogicalAnd": Twin(BOOL, "LOGICAL_AND", 2),
    "LogicalOr": Twin(BOOL, "LOGICAL_OR", 2),
    "Maximum": Twin(NUMBERS, "MAXIMUM", 2),
    "Minimum": Twin(NUMBERS, "MINIMUM", 2),
    "Mul": Twin(NUMBERS, "MUL", 2),
    "NotEqual": Twin(PLAIN, "NOT_EQUAL", 2),
    "Pow": Twin(FLOAT, "POW", 2),
    "RealDiv": Twin(FLOAT, "DIV", 2),
    "SquaredDifference": Twin(NARROW, "SQUARED_DIFFERENCE", 2),
    "Sub": Twin(NUMBERS, "SUB", 2),
    "Select": Twin(PLAIN, "SELECT", 3, data=1),
    "SelectV2": Twin(PLAIN, "SELECT_V2", 3, data=1),
    "AddN": Spelt(NARROW, formulas.add_all),
    "Atan2": Spelt(FLOAT, formulas.angle),
    "BiasAdd": Spelt(NUMBERS, formulas.bias_add),
    "ClipByValue": Spelt(NUMBERS, lambda op, x, low, high: op.MAXIMUM(op.MINIMUM(x, high), low)),
    "DivNoNan": Spelt(FLOAT, lambda op, x, y: op.SELECT_V2(op.EQUAL(y, 0), 0.0, op.DIV(x, y))),
    "FloorDiv": Spelt(NARROW, formulas.floor_divide),
    "MulNoNan": Spelt(FLOAT, lambda op, x, y: op.SELECT_V2(op.EQUAL(y, 0), 0.0, op.MUL(x, y))),
    "RightShift": Spelt(INT32, formulas.right_shift),
    # Along axes
    "All": Twin(BOOL, "REDUCE_ALL", 2, _KEEP_DIMS, sizes=[1]),
    "Any": Twin(BOOL, "REDUCE_ANY", 2, _KEEP_DIMS, sizes=[1]),
    "Max": Twin(NUMBERS, "REDUCE_MAX", 2, _KEEP_DIMS, sizes=[1]),
    "Mean": Twin(FLOAT, "MEAN", 2, _KEEP_DIMS, sizes=[1]),
    "Min": Twin(NUMBERS, "REDUCE_MIN", 2, _KEEP_DIMS, sizes=[1]),
    "Prod": Twin(NUMBERS, "REDUCE_PROD", 2, _KEEP_DIMS, sizes=[1]),
    "Sum": Twin(NUMBERS, "SUM", 2, _KEEP_DIMS, sizes=[1]),
    "ArgMax": Twin(NARROW, "ARG_MAX", 2, {"output_type": ResultType()}, sizes=[1]),
    "ArgMin": Twin(NARROW, "ARG_MIN", 2, {"output_type": ResultType()}, sizes=[1]),
    "Cumsum": Twin(NUMBERS, "CUMSUM", 2, {"exclusive": _OFF, "reverse": _OFF}, sizes=[1]),
    "LogSoftmax": Twin(FLOAT, "LOG_SOFTMAX"),
    "LRN": Twin(FLOAT, "LOCAL_RESPONSE_NORMALIZATION", 1, _LRN, ranks=_IMAGE),
    "Softmax": Twin(FLOAT, "SOFTMAX", 1, {"beta": 1.0}),
    "TopKV2": Twin(NUMBERS, "TOPK_V2", 2, sizes=[1]),
    "UnsortedSegmentMax": Twin(NARROW, "UNSORTED_SEGMENT_MAX", 3, sizes=[1, 2]),
    "UnsortedSegmentMin": Twin(NARROW, "UNSORTED_SEGMENT_MIN", 3, sizes=[1, 2]),
    "UnsortedSegmentProd": Twin(NARROW, "UNSORTED_SEGMENT_PROD", 3, sizes=[1, 2]),
    "UnsortedSegmentSum": Twin(NARROW, "UNSORTED_SEGMENT_SUM", 3, sizes=[1, 2]),
    "Einsum": Spelt(FLOAT, einsum, ranks=range(9)),
    "FusedBatchNorm": Spelt(FLOAT, formulas.batch_norm),
    "FusedBatchNormV2": Spelt(FLOAT, formulas.batch_norm),
    "FusedBatchNormV3": Spelt(FLOAT, formulas.batch_norm),
    "RFFT": Spelt(FLOAT, formulas.real_fft),
    "RFFT2D": Spelt(FLOAT, formulas.real_fft_2d),
    # Shapes
    "BroadcastArgs": Twin(INTEGERS, "BROADCAST_ARGS", 2),
    "ExpandDims": Twin(STORED, "EXPAND_DIMS", 2, sizes=[1], ranks=_ANY_RANK),
    "Fill": Twin(PLAIN, "FILL", 2, data=1, sizes=[0]),
    "Range": Twin(NUMBERS, "RANGE", 3),
    "Rank": Twin(STORED, "RANK", ranks=_ANY_RANK),
    "Reshape": Twin(STORED, "RESHAPE", 2, sizes=[1], ranks=_ANY_RANK),
    "Shape": Twin(STORED, "SHAPE", 1, {"out_type": ResultType()}, ranks=_ANY_RANK),
    "Squeeze": Twin(STORED, "SQUEEZE", 1, {"squeeze_dims": Attribute(())}),
    "ZerosLike": Twin(NUMBERS, "ZEROS_LIKE"),
    "OnesLike": Spelt(PLAIN, formulas.ones_like),
    "Size": Spelt(STORED, formulas.size, ranks=_ANY_RANK),
    # Moves
    "BatchToSpaceND": Twin(NUMBERS, "BATCH_TO_SPACE_ND", 3, sizes=[1, 2], ranks=range(3, 5)),
    "GatherNd": Twin(PLAIN, "GATHER_ND", 2),
    "MatrixDiag": Twin(NUMBERS, "MATRIX_DIAG"),
    "MatrixSetDiag": Twin(NUMBERS, "MATRIX_SET_DIAG", 2),
    "OneHot": Twin(PLAIN, "ONE_HOT", 4, {"axis": Attribute(-1)}, data=2),
    "Pad": Twin(PLAIN, "PAD", 2, sizes=[1]),
    "PadV2": Twin(PLAIN, "PADV2", 3, sizes=[1]),
    "ReverseSequence": Twin(
        NUMBERS, "REVERSE_SEQUENCE", 2, {"seq_dim": Attribute(0), "batch_dim": Attribute(0)}
    ),
    "ScatterNd": Twin(NUMBERS, "SCATTER_ND", 3, data=1, sizes=[0, 2]),
    "Slice": Twin(PLAIN, "SLICE", 3, sizes=[1, 2], ranks=range(9)),
    "SpaceToBatchND": Twin(NUMBERS, "SPACE_TO_BATCH_ND", 3, sizes=[1, 2], ranks=range(3, 5)),
    "SparseToDense": Twin(NUMBERS, "SPARSE_TO_DENSE", 4, data=2, sizes=[0, 1]),
    "Split": Twin(NUMBERS, "SPLIT", 2, {"num_splits": Attribute(0, "num_split")}, data=1),
    "Tile": Twin(PLAIN, "TILE", 2, sizes=[1]),
    "Unique": Twin(NUMBERS, "UNIQUE", 1, {"idx_out_type": ResultType(1)}),
    "Unpack": Twin((*NARROW, *BOOL), "UNPACK", 1, {"num": Attribute(0), "axis": Attribute(0)}),
    "Where": Twin(PLAIN, "WHERE", ranks=range(1, 7)),
    "ConcatV2": Spelt(PLAIN, moves.concatenate),
    "Gather": Spelt(PLAIN, moves.gather),
    "GatherV2": Spelt(PLAIN, moves.gather),
    "Identity": Spelt(STORED, moves.copies, ranks=_ANY_RANK),
    "IdentityN": Spelt(STORED, moves.copies, ranks=_ANY_RANK),
    "MirrorPad": Spelt(NUMBERS, moves.mirror_pad, sizes=[1]),
    "Pack": Spelt(NUMBERS, moves.pack),
    "ReverseV2": Spelt(PLAIN, moves.reverse, sizes=[1]),
    "Roll": Spelt(PLAIN, moves.roll),
    "Snapshot": Spelt(STORED, moves.copies, ranks=_ANY_RANK),
    "StopGradient": Spelt(STORED, moves.copies, ranks=_ANY_RANK),
    "StridedSlice": Spelt(PLAIN, moves.strided_slice, sizes=[1, 2, 3], ranks=range(9)),
    "Transpose": Spelt((*PLAIN, DType.UINT8), moves.transpose, sizes=[1], ranks=_ANY_RANK),
    # Images and volumes
    "ResizeBilinear": Twin(FLOAT, "RESIZE_BILINEAR", 2, _CORNERS, ranks=_IMAGE),
    "ResizeNearestNeighbor": Twin(NARROW, "RESIZE_NEAREST_NEIGHBOR", 2, _CORNERS, ranks=_IMAGE),
    "AvgPool": Spelt(FLOAT, windows.pool("AVERAGE_POOL_2D", 4), ranks=_IMAGE),
    "AvgPool3D": Spelt(FLOAT, windows.pool("AVERAGE_POOL_2D", 5), ranks=_VOLUME),
    "Conv2D": Spelt(FLOAT, windows.convolution, ranks=_IMAGE),
    "Conv2DBackpropInput": Spelt(FLOAT, windows.transposed_convolution, data=2, ranks=_IMAGE),
    "Conv3D": Spelt(FLOAT, windows.convolution_3d, ranks=_VOLUME),
    "Conv3DBackpropInputV2": Spelt(
        FLOAT, windows.transposed_convolution, data=2, sizes=[0], ranks=_VOLUME
    ),
    "DepthToSpace": Spelt(NUMBERS, windows.depth_blocks("DEPTH_TO_SPACE"), ranks=_IMAGE),
    "DepthwiseConv2dNative": Spelt(FLOAT, windows.convolution, ranks=_IMAGE),
    "ExtractImagePatches": Spelt(NUMBERS, windows.patches, ranks=_IMAGE),
    "ExtractVolumePatches": Spelt(NUMBERS, windows.patches, ranks=_VOLUME),
    "MaxPool": Spelt(FLOAT, windows.pool("MAX_POOL_2D", 4), ranks=_IMAGE),
    "MaxPool3D": Spelt(FLOAT, windows.pool("MAX_POOL_2D", 5), ranks=_VOLUME),
    "MaxPoolV2": Spelt(FLOAT, windows.pool("MAX_POOL_2D", 4), ranks=_IMAGE),
    "SpaceToDepth": Spelt(NUMBERS, windows.depth_blocks("SPACE_TO_DEPTH"), ranks=_IMAGE),
}
# fmt: on
