"""Faults of LiteRT on the CPU, in which the results for every target are verified."""

from circlepass.ir import DType, Node, Value
from circlepass.ir.wiring import Wiring
from circlepass.ops import ELEMENTWISE, VIEWS, names
from circlepass.targets.tables import Aliasing, Faults
from circlepass.targets.target import Target

_OVERWRITE = names("ADD DIV MUL SOFTMAX SUB")
_TABULATED = (ELEMENTWISE | {"QUANTIZE"}) - names("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
_NARROW = DType.INT8, DType.UINT8
_LONGEST_CHAIN = 16

MISCOMPILES = Faults()


@MISCOMPILES.add(names("ADD MUL SUB"), "on 8 bits with an activation, where one number adds axes")
def _drops_axes(node: Node, _: Wiring) -> bool:
    """XNNPACK then gives the result the rank of the other operand."""
    return bool(node.activation) and _adds_axes(node)


@MISCOMPILES.add(_TABULATED, "on 8 bits after another function, where one number adds axes")
def _drops_axes_of_a_chain(node: Node, _: Wiring) -> bool:
    """XNNPACK makes one look-up of both, which has the rank of its input."""
    if not _is_function(node):
        return False
    first = next(each for each in node.inputs if each.buffer is None).made_by(*_TABULATED)
    return first is not None and _is_function(first) and (_adds_axes(first) or _adds_axes(node))


def _is_function(node: Node) -> bool:
    """Whether it reads one 8-bit tensor, and no other operand but single numbers."""
    computed = {each for each in node.inputs if each.buffer is None}
    is_narrow = all(each.dtype in _NARROW for each in (*node.inputs, node.output))
    return (
        is_narrow and len(computed) == 1 and all(v in computed or v.size == 1 for v in node.inputs)
    )


def _adds_axes(node: Node) -> bool:
    if len(node.inputs) != 2 or node.output.dtype not in _NARROW:
        return False
    lower, higher = sorted(node.inputs, key=lambda each: each.rank or 0)
    return higher.size == 1 and higher.buffer is not None and lower.rank != higher.rank


@MISCOMPILES.add(["DEQUANTIZE"], "of a constant, where the result is an output")
def _is_never_written(node: Node, wiring: Wiring) -> bool:
    """XNNPACK takes it for weights to unpack, and then fails or leaves the output as it was."""
    stored = node.input(0)
    is_unpacked = stored.buffer is not None and stored.dtype in (DType.INT8, DType.FLOAT16)
    return is_unpacked and wiring.is_output(node.output)


@MISCOMPILES.add(_OVERWRITE, Aliasing("on a reshaped tensor, and overwrites what others need"))
def _spoils_a_view(node: Node, wiring: Wiring) -> bool:
    """Without XNNPACK a RESHAPE shares its input's memory, and arithmetic overwrites an input that
    nothing else reads. The planner counts the readers of that input and of the memory's first
    owner, but not those of the tensors in between. They then read overwritten numbers."""
    views = (value for value in node.inputs if value.made_by(*VIEWS))
    return any(_overwrites(node, each, wiring) and _is_missed(each, wiring) for each in views)


def _is_read_once(value: Value, wiring: Wiring) -> bool:
    readers = wiring.readers(value)
    if len(readers) != 1 or wiring.is_output(value):
        return False
    return wiring.inputs(readers[0]).count(value) == 1


def _may_share(node: Node, value: Value, wiring: Wiring) -> bool:
    return value.producer is not None and not wiring.is_output(node.output)


def _overwrites(node: Node, value: Value, wiring: Wiring) -> bool:
    if node.op not in _OVERWRITE or not _may_share(node, value, wiring):
        return False
    return value.size == node.output.size != 1 and _is_read_once(value, wiring)


def _is_missed(value: Value, wiring: Wiring) -> bool:
    """Whether a tensor between the view `value` and its memory's owner has another reader."""
    is_shared = False
    for _ in range(_LONGEST_CHAIN):
        view = value.made_by(*VIEWS)
        if view is None or not _may_share(view, wiring.inputs(view)[0], wiring):
            break
        is_shared = is_shared or not _is_read_once(value, wiring)
        value = wiring.inputs(view)[0]
    node = value.producer
    if node is not None and any(_overwrites(node, each, wiring) for each in wiring.inputs(node)):
        return is_shared or not _is_read_once(value, wiring)
    return is_shared and _is_read_once(value, wiring)


CPU_KERNELS = Target(
    "LiteRT", missing=(), miscompiles=MISCOMPILES, miscompiles_travel=VIEWS | _OVERWRITE
)
