"""A chain that depends on one quantized tensor is a table of its values."""

from circlepass.passes.common.function_rule import Requantized, SameIntegers
from circlepass.passes.quantized.ramps import Ramps
from circlepass.rewrite import Pass

PASSES = [
    Pass(
        "fuse_integer_functions",
        "Give each function of one quantized tensor its cheapest form: a builtin, a short chain "
        "or a look-up. It requantizes only when named, or for a target that needs it.",
        *(SameIntegers(), Requantized(requested=True), Requantized(), Ramps()),
    )
]
