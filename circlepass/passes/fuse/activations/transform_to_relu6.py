"""A clamp to [0, 6] in two operators becomes RELU6."""

from circlepass.ir import Activation
from circlepass.ops import CLAMPING
from circlepass.patterns import Expr, Patch, Pattern, Value, constant, ops
from circlepass.rewrite import Pass, Stage


def _ceiling(x: Expr) -> Expr:
    return ops.MINIMUM(x, constant().where(scalar=6)).where(dtype="float32")


class MinMax(Pattern):
    stage = Stage.SIMPLIFY

    def floor(self, x: Expr) -> Expr:
        return ops.MAXIMUM(x, constant().where(scalar=0))

    def pattern(self, x: Expr) -> Expr:
        return self.floor(_ceiling(x)) | _ceiling(self.floor(x))

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.RELU6(x)


class MinRelu(MinMax):
    def floor(self, x: Expr) -> Expr:
        return ops.RELU(x)


class MinAfterFusedRelu(MinMax):
    def pattern(self, x: Expr) -> Expr:
        return _ceiling(x.where(_has_fused_relu))


def _has_fused_relu(value: Value) -> bool:
    host = value.made_by(*CLAMPING)
    return host is not None and host.activation == Activation.RELU


PASSES = [
    Pass(
        "transform_min_max_to_relu6",
        "Turn MINIMUM with 6 and MAXIMUM with 0, in either order, into RELU6.",
        MinMax,
    ),
    Pass(
        "transform_min_relu_to_relu6",
        "Turn MINIMUM with 6 and a RELU, fused or not and in either order, into RELU6.",
        MinRelu,
        MinAfterFusedRelu,
    ),
]
