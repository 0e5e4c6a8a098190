"""A chain that depends on one quantized tensor is a table of its codes."""

from circlepass.passes.integer.ramps import Ramps
from circlepass.rewrite import Pass
from circlepass.rewrite.function_rule import RoundedAnew, SameIntegers

PASSES = [
    Pass(
        "fuse_integer_functions",
        "Give each function of one quantized tensor its cheapest form: a builtin, a short chain "
        "or a look-up. It rounds anew only when named, or for a target that needs it.",
        *(SameIntegers(), RoundedAnew(named=True), RoundedAnew(), Ramps()),
    )
]
