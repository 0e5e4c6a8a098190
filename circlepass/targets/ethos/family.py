"""What Arm's Ethos-U NPUs share. Vela 5.2 compiles for them, and tflite-micro runs the rest."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace

from circlepass.ir import DType, Node
from circlepass.targets.cost_model import CostModel
from circlepass.targets.ethos import limits as ethos_limits
from circlepass.targets.ethos import quantizer
from circlepass.targets.ethos.cycles import Chip, cpu_cycles, npu_cycles
from circlepass.targets.litert.cpu import TARGET as LITERT
from circlepass.targets.micro import kernels as micro
from circlepass.targets.tables import Faults, Slowdowns, Types
from circlepass.targets.target import Backend, InputSizes, Target

_SHARED = """
ELU: int8
ARG_MAX GELU HARD_SWISH: int8 uint8
LOG RSQRT UNIDIRECTIONAL_SEQUENCE_LSTM: int8 int16
AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D EXP FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN
    PRELU QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    SOFTMAX SQUARED_DIFFERENCE TANH TRANSPOSE_CONV: int8 uint8 int16
CUSTOM:ethos-u: *
"""

_SMALL_TYPES = Types(f"""{_SHARED}
BATCH_MATMUL: int8
ABS CONCATENATION MAXIMUM MINIMUM PACK PAD PADV2 REDUCE_MAX REDUCE_MIN SLICE SPLIT SPLIT_V
    STRIDED_SLICE TILE TRANSPOSE UNPACK: int8 uint8 int16
ADD EXPAND_DIMS MIRROR_PAD MUL NEG RESHAPE SQUEEZE SUB SUM: int8 uint8 int16 int32
""")
"""The types that the U55 and the U65 take."""

_LARGE_TYPES = Types(f"""{_SHARED}
BATCH_MATMUL: int8 uint8 int16
SELECT SELECT_V2: int8 int16 int32 bool
ABS ADD DIV GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MINIMUM MUL NEG REDUCE_MAX REDUCE_MIN SUB
    SUM: int8 uint8 int16 int32
CAST CONCATENATION EQUAL EXPAND_DIMS GATHER MIRROR_PAD NOT_EQUAL PACK PAD PADV2 RESHAPE REVERSE_V2
    SLICE SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK: int8 uint8 int16 int32 bool
LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY: bool
ASSIGN_VARIABLE READ_VARIABLE VAR_HANDLE: *
""")
"""The types that the U85 takes."""

_PRECISIONS = Slowdowns("*: int8|int16 !1:int4 -> 1")
"""The cycles tell 16 bits from 8 already."""


@dataclass(frozen=True)
class Family:
    types: Types
    limits: Faults
    fatal: Faults
    """The forms that make Vela give up the whole file."""


SMALL = Family(
    _SMALL_TYPES, ethos_limits.SMALL, ethos_limits.FATAL.joined(ethos_limits.SMALL_FATAL)
)
LARGE = Family(_LARGE_TYPES, ethos_limits.LARGE, ethos_limits.FATAL)


def ethos(name: str, family: Family, chip: Chip) -> Target:
    limits = ethos_limits.SHARED.joined(family.limits)
    cpu_limits = micro.TARGET.limits.joined(family.fatal, " behind Vela, which rejects the file")
    cpu = replace(micro.TARGET, limits=cpu_limits)
    floats = Target(name, _with_floats(family.types), limits=limits.joined(quantizer.LIMITS))
    integers = Target(name, family.types, limits=limits.joined(ethos_limits.QUANTIZATION))
    return replace(
        _npu(integers, chip, cpu),
        before_quantizing=_npu(floats, chip, cpu),
        backend=Backend(accelerator=f"{name}-{chip.macs}"),
    )


def _npu(kernels: Target, chip: Chip, cpu: Target) -> Target:
    def time(node: Node) -> float:
        return cpu_cycles(node) if kernels.unsupported(node) else npu_cycles(node, chip)

    return replace(
        kernels,
        cost=CostModel(time, counts_cycles=True, precisions=_PRECISIONS),
        fallback=cpu,
        input_sizes=InputSizes.FIXED,
        passes=("correct_stored_sizes", "remove_exp_from_activations", "store_detection_sizes"),
        verified_in=(LITERT,),  # It lacks some of the NPU's integer kernels.
    )


def _with_floats(types: Types) -> Types:
    """A float operator counts as the int8 one that a quantizer will make of it."""
    widened = deepcopy(types)
    for refused in widened.refused.values():
        if DType.INT8 not in refused:
            refused.discard(DType.FLOAT32)
    return widened
