"""A clamp to [0, 6] in two operators becomes RELU6."""

from circlepass.analysis.ranges import CLAMPING
from circlepass.ir import Activation, DType, Node, Value
from circlepass.rewrite import Pass, Patch, Rule

_LIMITS = {"MAXIMUM": 0.0, "MINIMUM": 6.0}


def _clamped(node: Node | None) -> Value | None:
    """x, if `node` is RELU(x), MAXIMUM(x, 0) or MINIMUM(x, 6) in float32 and in the shape of x."""
    if node is None or node.output.dtype is not DType.FLOAT32:
        return None
    if node.op == "RELU":
        return node.inputs[0]
    for x, limit in (node.inputs, node.inputs[::-1]) if node.op in _LIMITS else ():
        keeps_shape = x.shape == node.output.shape and (x.shape is not None or not limit.shape)
        if limit.scalar == _LIMITS[node.op] and keeps_shape:
            return x
    return None


class TwoLimits(Rule):
    """MINIMUM and `floor`, in either order."""

    def __init__(self, floor: str) -> None:
        self.roots = {"MINIMUM", floor}

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        inner = _clamped(node)
        first = inner.producer if inner and inner.sole_user else None
        x = _clamped(first) if first and {first.op, node.op} == self.roots else None
        return x and op.RELU6(x)


class CeilingAfterFusedRelu(Rule):
    roots = ("MINIMUM",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x = _clamped(node)
        host = x.made_by(*CLAMPING) if x else None
        return op.RELU6(x) if host and host.activation == Activation.RELU else None


PASSES = [
    Pass(
        "transform_min_max_to_relu6",
        "Turn MINIMUM with 6 and MAXIMUM with 0, in either order, into RELU6.",
        TwoLimits("MAXIMUM"),
    ),
    Pass(
        "transform_min_relu_to_relu6",
        "Turn MINIMUM with 6 and a RELU, fused or not and in either order, into RELU6.",
        TwoLimits("RELU"),
        CeilingAfterFusedRelu,
    ),
]
