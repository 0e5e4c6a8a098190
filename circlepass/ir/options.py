"""The little that a Node must know of operators to read its own fields."""

from enum import IntEnum
from typing import Any


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


class Padding(IntEnum):
    SAME = 0
    VALID = 1


ACTIVATION = "fused_activation_function"

OPTION_DEFAULTS: dict[str, Any] = {
    "dilation_d_factor": 1,
    "dilation_h_factor": 1,
    "dilation_w_factor": 1,
    "pot_scale_int16": True,
}
"""Any other option that is not set counts as 0."""

CUSTOM = "CUSTOM:"
"""Goes before a custom operator's name, so that one called ADD is never taken for the builtin."""


STATEFUL = frozenset(
    [
        "ASSIGN_VARIABLE",
        "CALL_ONCE",
        "HASHTABLE",
        "HASHTABLE_FIND",
        "HASHTABLE_IMPORT",
        "HASHTABLE_SIZE",
        "MULTINOMIAL",
        "RANDOM_STANDARD_NORMAL",
        "RANDOM_UNIFORM",
        "READ_VARIABLE",
        "STABLEHLO_CUSTOM_CALL",
        "VAR_HANDLE",
    ]
)
