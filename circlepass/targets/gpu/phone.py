"""LiteRT's GPU accelerator, in float32 or float16, and the older delegate in Android apps."""

from dataclasses import replace

from circlepass.analysis.litert_lm import is_for_litert_lm, updates_cache_in_place
from circlepass.ir import DType, Model, Node
from circlepass.ir.wiring import Wiring
from circlepass.ops import ELEMENTWISE, names
from circlepass.targets.cost_model import CostModel
from circlepass.targets.gpu.accelerator import GPU, GPU_FLOAT16, KERNELS, TYPES
from circlepass.targets.gpu.android import ADJOINTS, ANDROID
from circlepass.targets.gpu.delegate import Delegate
from circlepass.targets.litert.cpu import TARGET as LITERT
from circlepass.targets.litert.kernels import CPU_KERNELS
from circlepass.targets.tables import Faults, Slowdowns, Types
from circlepass.targets.target import Backend, InputSizes, Target

TABLES = Faults("""
GATHER: float32 !computed:0 computed:1 1:rank=1 1:int32 -> from a constant table, on Android
""")
"""Android's delegate accepts this, then fails to start. As a limit, it can be a lowering's step."""

SOMETIMES = Faults()
"""These are wrong in some graphs only: worth avoiding here, but not in a model for the CPU."""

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


def _for_litert_lm(target: Target, model: Model) -> Target:
    """LiteRT-LM runs its models in the accelerator, with kernels for the `odml.*` composites."""
    if not is_for_litert_lm(model):
        return target
    # Android's older delegate never meets such a model.
    miscompiles = GPU.miscompiles.joined(SOMETIMES)
    target = replace(target, limits=GPU.limits, miscompiles=miscompiles, secondary_targets=())
    if not updates_cache_in_place(model):
        return target
    # Without those kernels, a run in LiteRT's own accelerator says nothing about the result.
    return replace(target, types=TYPES, backend=Backend())


PRECISIONS = Slowdowns("""
CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED: hybrid 1:int8 -> 1
FULLY_CONNECTED: hybrid 1:int4 -> 1
DEQUANTIZE: float16 -> 1
EMBEDDING_LOOKUP: out:float32 -> 1
*: float32 !hybrid -> 1
""")
"""The GPU computes in floats whatever the file holds, so only size is to gain."""

TARGET = Delegate(
    "gpu",
    Types(KERNELS),  # Without composites, some of which crash it.
    limits=GPU.limits.joined(TABLES),
    miscompiles=GPU.miscompiles.joined(SOMETIMES).joined(ADJOINTS),
    cost=CostModel(
        slowdowns=Slowdowns("GATHER: int8|uint8 computed:1 -> 1"), precisions=PRECISIONS
    ),
    backend=Backend("gpu"),
    input_sizes=InputSizes.COMPILED,
    precision=DType.FLOAT16,
    passes=names(
        """correct_stored_sizes keep_masks_in_float16 keep_norms_in_float16 keep_sums_in_float16
        lower_operator_versions read_variables_first reorder_attention_projections"""
    ),
    verified_in=(CPU_KERNELS, GPU_FLOAT16),
    secondary_targets=(ANDROID,),
    host=LITERT,
    older=(),
    adapt=_for_litert_lm,
)
