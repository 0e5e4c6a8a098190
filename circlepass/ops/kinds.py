"""Facts about operators that hold in every format and runtime."""

from circlepass.ir import Activation

CLAMPS = {
    Activation.RELU: (0.0, float("inf")),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}
"""The fused activations that every kernel honours. Some ignore the others without a word."""

SHUFFLED_FLOAT = 127
"""A `weights_format` of FULLY_CONNECTED that only Circle has."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ERF = names("CUSTOM:Erf CUSTOM:FlexErf")
ERFC = names("CUSTOM:Erfc CUSTOM:FlexErfc")

UNARY = (
    ERF
    | ERFC
    | names(
        """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LEAKY_RELU LOG LOGICAL_NOT LOGISTIC NEG RELU
        RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH"""
    )
)
"""Elementwise, with one input, and the same type in and out."""

BINARY = names("ADD ATAN2 DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL POW SQUARED_DIFFERENCE SUB")
"""Elementwise, with two inputs that broadcast, and the same type in and out."""

COMPARISONS = names("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR NOT_EQUAL")

COMMUTATIVE = names(
    "ADD EQUAL LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM MUL NOT_EQUAL SQUARED_DIFFERENCE"
)

REDUCTIONS = names("MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM")

VIEWS = names("EXPAND_DIMS RESHAPE SQUEEZE")
"""The same elements in the same order, under another shape."""

MOVEMENT = VIEWS | names(
    """BROADCAST_TO CONCATENATION DEPTH_TO_SPACE GATHER GATHER_ND MIRROR_PAD PACK PAD PADV2
    REVERSE_V2 SLICE SPACE_TO_DEPTH SPLIT SPLIT_V STRIDED_SLICE TILE TRANSPOSE UNPACK"""
)
"""They copy elements and compute nothing, so a result is quantized like its data."""

CIRCLE_ONLY = names(
    "ATTENTION BCQ_FULLY_CONNECTED BCQ_GATHER GRU INSTANCE_NORM RMS_NORM ROPE RUN_MODEL"
)


def data_position(op: str) -> int:
    """Which input gives an operator's result its type."""
    return {"SPLIT": 1, "SELECT": 1, "SELECT_V2": 1, "FILL": 1, "TRANSPOSE_CONV": 2}.get(op, 0)
