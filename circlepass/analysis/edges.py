"""The operators between an integer model and its caller, who has floats and ids."""

from circlepass.ir import Node, Value
from circlepass.ops import VIEWS

_LONGEST_CHAIN = 8
_ENTRIES = frozenset({"CAST", "QUANTIZE", "GATHER", "EMBEDDING_LOOKUP"}) | VIEWS


def is_edge(node: Node) -> bool:
    """Whether `node` quantizes what the caller gives, or de-quantizes a result."""
    if node.op == "DEQUANTIZE":
        return not node.output.users
    return _enters(node, _LONGEST_CHAIN)


def _enters(node: Node, steps: int) -> bool:
    computed = [value for value in node.inputs if value and value.buffer is None]
    return node.op in _ENTRIES and all(_is_given(value, steps) for value in computed)


def _is_given(value: Value, steps: int) -> bool:
    if value.is_quantized:
        return False
    return value.is_input or bool(steps and value.producer and _enters(value.producer, steps - 1))
