"""LiteRT's GPU accelerator, in float32 or float16, and the older delegate in Android apps."""

from circlepass.ir import Node
from circlepass.ir.wiring import Wiring
from circlepass.ops import ELEMENTWISE
from circlepass.targets.gpu.accelerator import GPU, GPU_FLOAT16, KERNELS
from circlepass.targets.gpu.android import ADJOINTS, ANDROID
from circlepass.targets.litert.kernels import CPU_KERNELS
from circlepass.targets.target import Faults, Target, Types

TABLES = Faults("""
GATHER: float32 !computed:0 computed:1 1:rank=1 1:int32 -> from a constant table, on Android
""")
"""That delegate accepts it and then fails to start. As a limit, it can be a step of a lowering."""

SOMETIMES = Faults()
"""Wrong in some graphs only. That is worth avoiding here, but not in a model for the CPU."""

_LONGEST_CHAIN = 8


@SOMETIMES.add(["PACK"], "of a computed scalar")
def _packs_a_scalar(node: Node, _: Wiring) -> bool:
    return any(value.rank == 0 and not value.is_const for value in node.inputs)


@SOMETIMES.add(["SPLIT", "SPLIT_V"], "whose pieces meet again in elementwise operators")
def _meets_again(node: Node, wiring: Wiring) -> bool:
    """It merges those operators into the SPLIT, and then takes one piece for another."""
    seen: set[Node] = set()
    for piece in node.outputs:
        below, reached = [piece], set[Node]()
        for _ in range(_LONGEST_CHAIN):
            readers = {each for value in below for each in wiring.readers(value)} - reached
            reached |= {each for each in readers if each.op in ELEMENTWISE | {"CONCATENATION"}}
            below = [wiring.result(each) for each in readers if each.op in ELEMENTWISE]
        if seen & reached:
            return True
        seen |= reached
    return False


TARGET = Target(
    "gpu",
    Types(KERNELS),  # Without composites, some of which crash it.
    limits=GPU.limits.joined(TABLES),
    miscompiles=GPU.miscompiles.joined(SOMETIMES).joined(ADJOINTS),
    resizes_inputs=False,
    takes_one_partition=True,
    computes_in_float16=True,
    runtime="gpu",
    verified_in=(CPU_KERNELS, GPU_FLOAT16),
    secondary_targets=(ANDROID,),
)
