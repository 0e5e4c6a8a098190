"""The calls that register a model's operators with a MicroMutableOpResolver."""

from __future__ import annotations

from collections import defaultdict

from circlepass.ir import CUSTOM, DType, Model, Node
from circlepass.ops import names

_IRREGULAR = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    CUSTOM + "TFLM_DECODE": "Decode",
    CUSTOM + "TFLite_Detection_PostProcess": "DetectionPostprocess",
    CUSTOM + "ethos-u": "EthosU",
}

_WITH_INT8_KERNEL = names("""
ADD AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED MAX_POOL_2D MUL SOFTMAX
""")
"""Without CMSIS-NN, their int8 registrations are the usual ones. Those of other operators are too
recent for the vendors' forks."""


def registrations(model: Model) -> list[str]:
    """One call for each kind of operator, in any subgraph. tflite-micro must have them all."""
    kinds: dict[str, list[Node]] = defaultdict(list)
    for node in model.nodes():
        kinds[node.op].append(node)
    return sorted(f"Add{_method(op)}({_kernel(op, nodes)})" for op, nodes in kinds.items())


def _method(op: str) -> str:
    if op.startswith(CUSTOM + "Signal"):
        return op.removeprefix(CUSTOM + "Signal")
    return _IRREGULAR.get(op) or op.removeprefix(CUSTOM).title().replace("_", "")


def _kernel(op: str, nodes: list[Node]) -> str:
    """An int8 kernel leaves the other types' code out, and takes any operand for int8."""
    operands = (value for node in nodes for value in (*node.inputs[:2], *node.outputs))
    is_int8 = op in _WITH_INT8_KERNEL and all(value.dtype is DType.INT8 for value in operands)
    return f"tflite::Register_{op}_INT8()" if is_int8 else ""
