"""A clamp becomes the fused activation of the operator before it."""

import math

from circlepass.analysis.ranges import real_bounds
from circlepass.ir import Activation, DType, Node, Value
from circlepass.ops import CLAMPING, CLAMPS, names
from circlepass.ops.quantization import quant_params
from circlepass.passes.common.route import Route
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage, require

_QUANTIZED_HOSTS = CLAMPING - names("BCQ_FULLY_CONNECTED DIV INSTANCE_NORM L2_POOL_2D")
_RESCALING_HOSTS = names("ADD CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED MUL SUB")
_MAX_RESCALING = 64
"""Kernels take only some ratios of scales."""
_BY_RANGE = {limits: activation for activation, limits in CLAMPS.items()}


def _combined(host: Node, clamp: Node) -> Activation | None:
    outer = Activation[clamp.op]
    if not host.activation:
        return outer
    if host.activation not in CLAMPS:
        return None
    lows, highs = zip(CLAMPS[Activation(host.activation)], CLAMPS[outer], strict=True)
    return _BY_RANGE.get((max(lows), min(highs)))


def _clamps_same_integers(values: list[Value], activation: Activation) -> bool:
    """Whether nothing is rescaled, and all kernels round the limits to the same integers."""
    quantization, dtype = values[0].quantization, values[0].dtype
    if quantization is None or not quantization.per_tensor or not quantization.scale[0] > 0:
        return False
    if any(value.quantization != quantization or value.dtype is not dtype for value in values):
        return False
    highest = {DType.INT8: 127, DType.UINT8: 255, DType.INT16: 32767}.get(dtype)
    scale, zero_point = float(quantization.scale[0]), int(quantization.zero_point[0])
    is_tie = any(abs(limit / scale % 1 - 0.5) < 1e-3 for limit in CLAMPS[activation])
    return highest is not None and zero_point < highest and scale < 1 and not is_tie


class FuseClamp(Rule):
    roots = tuple(activation.name for activation in CLAMPS)
    stage = Stage.POLISH
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        route = Route.of_moves(node.inputs[0])
        host = route.start.producer
        if host is None or not self.can_host(host):
            is_near = route.start.made_by("TRANSPOSE_CONV")
            require(not is_near, "older kernels ignore a fused activation on TRANSPOSE_CONV")
            return None
        activation = require(_combined(host, node), "no fused activation does the work of both")
        if node.output.dtype is not DType.FLOAT32:
            is_exact = _clamps_same_integers([*route.values, node.output], activation)
            require(is_exact and host.op in _QUANTIZED_HOSTS, "fused, it could give other integers")
        op.take_activation(host)
        if host.op == "SVDF":
            op.take_state(host)
        fused = op.clone(host, like=host.output, fused_activation_function=int(activation))
        return route.followed(op, fused)

    def can_host(self, node: Node) -> bool:
        if node.op == "SVDF":  # The new one may run later, so nothing else may see its state.
            return node.input(4).sole_user is node
        return node.op in CLAMPING and not node.option("weights_format")


class FuseRescalingClamp(Rule):
    """The operator before it writes in the clamp's own scale, and so rounds only once."""

    roots = FuseClamp.roots
    stage = Stage.POLISH
    numbers = Numbers.REQUANTIZED

    def __init__(self, *, requested: bool = False) -> None:
        self.only_on_request = requested

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if op.context.target.fault(node) and not self.only_on_request:
            return None  # A clamp has bit-exact forms, so no target needs this one.
        route, new = Route.of_moves(node.inputs[0]), quant_params(node.output)
        host = route.start.made_by(*_RESCALING_HOSTS)
        all_params = {*map(quant_params, route.values)}
        if new is None or host is None or len(all_params) > 1 or (old := all_params.pop()) is None:
            return None
        activation = _combined(host, node)
        if activation is None or old.dtype is not new.dtype or old == new:
            return None
        (low, high), (first, last) = real_bounds(new, activation), old.range
        is_covered = first - old.scale <= low and high <= last + old.scale
        require(is_covered, "the range before the clamp is narrower", route.start)
        is_near = 1 / _MAX_RESCALING < old.scale / new.scale < _MAX_RESCALING
        # The int16 kernels for powers of two shift only one operand.
        is_shifted = new.is_wide and host.op in ("ADD", "SUB") and math.log2(new.scale) % 1 == 0
        require(is_near and not is_shifted, "the kernel may not take the clamp's scale")
        op.take_activation(host)
        like = Value(new.dtype, host.output.shape, None, node.output.quantization)
        return route.followed(
            op, op.clone(host, like=like, fused_activation_function=int(activation))
        )


PASSES = [
    Pass(
        "fuse_activation_function",
        "Make a RELU, RELU6 or RELU_N1_TO_1 the fused activation of the operator before it.",
        *(FuseRescalingClamp(requested=True), FuseRescalingClamp(), FuseClamp),
    )
]
