"""The few facts about operators that a Node needs to read its own fields."""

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

CUSTOM = "CUSTOM:"
"""This prefixes a custom operator's name, so that one called ADD is never taken for the builtin."""

FLEX = CUSTOM + "Flex"
"""This prefixes the name of an operator that only TensorFlow runs."""

# The entries of circlepass.ops fill these two in.
OPTION_DEFAULTS: dict[str, Any] = {}
STATEFUL: set[str] = set()
