"""Float operators between a DEQUANTIZE and a QUANTIZE."""

from circlepass.rewrite import Pass
from circlepass.rewrite.function_rule import RoundedAnew, SameIntegers

PASSES = [
    Pass(
        "remove_float_islands",
        "Turn DEQUANTIZE, float operators and QUANTIZE into integer operators. It rounds anew "
        "only when named, or for a target that needs it.",
        *(SameIntegers(islands=True, named=True), SameIntegers(islands=True)),
        *(RoundedAnew(islands=True, named=True), RoundedAnew(islands=True)),
    )
]
