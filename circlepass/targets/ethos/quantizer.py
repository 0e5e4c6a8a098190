"""What ai-edge-quantizer 0.10 leaves in float, of the operators that an NPU runs.

Functions of one tensor, such as LEAKY_RELU or LOG, are left in float too. They are not listed,
since they become integer operators when the quantized model is optimized.
"""

from circlepass.ir import DType, Node
from circlepass.ir.wiring import Wiring
from circlepass.targets.tables import Faults

_LEFT = "once quantized, since quantizers leave it in float"

LIMITS = Faults(f"""
ARG_MAX EXPAND_DIMS NEG PRELU REDUCE_MAX REVERSE_V2 SPLIT_V SQUEEZE TILE
    UNIDIRECTIONAL_SEQUENCE_LSTM: float32 -> {_LEFT}
""")


@LIMITS.add(["MINIMUM"], _LEFT)
def _compares_tensors(node: Node, _: Wiring) -> bool:
    return node.output.dtype is DType.FLOAT32 and all(v.scalar is None for v in node.inputs)


@LIMITS.add(["MAXIMUM"], "with a constant of lower rank, since the quantizer fails on that")
def _broadcasts_constant(node: Node, _: Wiring) -> bool:
    is_lower = any(each.is_const and each.rank not in (0, node.output.rank) for each in node.inputs)
    return is_lower and node.output.dtype is DType.FLOAT32
