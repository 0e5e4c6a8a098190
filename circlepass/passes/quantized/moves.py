"""Operators that only move or pick elements do so on quantized values as well as on floats."""

from circlepass.analysis.islands import island_above
from circlepass.analysis.simulation import POINTWISE
from circlepass.analysis.work import elements
from circlepass.ir import DType, Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ops import MOVEMENT, names
from circlepass.ops.quantization import quant_params
from circlepass.passes.common.integer_forms import padded_first, quantized_constant
from circlepass.rewrite import Numbers, Patch, Rule, Stage, require

_BLOCKS = names("BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND")
_PICKING = MOVEMENT | _BLOCKS | names("MAX_POOL_2D REDUCE_MAX REDUCE_MIN RESIZE_NEAREST_NEIGHBOR")
_MAX_NODES = 32


def _floats(node: Node) -> list[Value]:
    return [each for each in dict.fromkeys(node.inputs) if each and each.dtype is DType.FLOAT32]


def _on_integers(op: Patch, node: Node, integers: dict[Value, Value]) -> list[Value] | None:
    """Rebuild `node` on quantized operands. Return None if the target has no such kernel."""
    first = next(iter(integers.values()))
    if node.op == "RESIZE_NEAREST_NEIGHBOR" and first.dtype is DType.UINT8:
        return None  # That kernel finds its pixels in fixed point, and so takes others.
    like = [Value(first.dtype, each.shape, None, first.quantization) for each in node.outputs]
    new = op.node(node.op, [integers.get(each, each) for each in node.inputs], node.options, like)
    target = op.context.target
    if node.op == "SPACE_TO_BATCH_ND" and (target.miscompiles.of(new) or target.stops_at(new)):
        spread = padded_first(op, node, first)
        new = (spread and spread.producer) or new
    # On the CPU beside an NPU, it still saves two conversions.
    is_no_worse = target.unsupported(node) and target.falls_back(new)
    return new.outputs if is_no_worse or not target.fault(new) else None


def _is_requantized_soon(node: Node) -> bool:
    """Whether all that it gives is soon quantized again."""
    seen = [node]
    for each in seen:
        if each.op != "QUANTIZE":
            if len(seen) > _MAX_NODES or (each.op not in _PICKING and each.op not in POINTWISE):
                return False
            if any(value.is_visible for value in each.outputs):
                return False
            users = dict.fromkeys(user for value in each.outputs for user in value.users)
            seen += [user for user in users if user not in seen]
    return True


class MoveBeforeDequantizing(Rule):
    roots = _PICKING
    stage = Stage.POLISH
    numbers = Numbers.QUANTIZED
    shares = True

    def rewrite(self, op: Patch, node: Node) -> None:
        floats = _floats(node)
        integers = {v: source.inputs[0] for v in floats if (source := v.made_by("DEQUANTIZE"))}
        params = {*map(quant_params, integers.values())}
        if len(integers) < len(floats) or len(params) != 1 or None in params or node.activation:
            return
        is_copy = node.op == "RESHAPE" and node.output.shape == node.inputs[0].shape
        if is_copy or any(map(is_stored, integers.values())):
            return
        grows = sum(map(elements, node.outputs)) > sum(map(elements, floats))
        users = {user.op for value in node.outputs for user in value.users}
        is_inside = (not grows or users == {"QUANTIZE"}) and _is_requantized_soon(node)
        if (is_inside or op.context.target.unsupported(node)) and (
            moved := _on_integers(op, node, integers)
        ):
            for old, new in zip(node.outputs, moved, strict=True):
                # Where both conversions go in this one step, the guards can see what it gains.
                user = old.sole_user
                back = user if user and user.op == "QUANTIZE" else None
                if back and quant_params(back.output) == quant_params(new):
                    op.replace(back.output, new)
                else:
                    op.replace(old, op.DEQUANTIZE(new, like=old))


class MoveAfterQuantizing(Rule):
    """QUANTIZE rounds a tie by where it lies, so the result need not be bit-exact."""

    roots = ("QUANTIZE",)
    stage = Stage.POLISH
    numbers = Numbers.REQUANTIZED

    def __init__(self, *, requested: bool = False) -> None:
        self.only_on_request = requested

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x, params = node.inputs[0], quant_params(node.output)
        move = x.made_by(*_PICKING)
        if move is None or params is None or x.dtype is not DType.FLOAT32 or len(move.outputs) > 1:
            return None
        if not (self.only_on_request or op.context.target.unsupported(move)):
            return None
        read = sum(elements(each) for each in _floats(move) if not each.is_const)
        if read > 2 * elements(x) and island_above(node) is None:
            return None  # Far more would have to be quantized.
        like = Value(params.dtype, None, None, params.quantization)
        integers = {
            each: op.QUANTIZE(each, like=like)
            if each.const is None
            else quantized_constant(op, each.const, params)
            for each in _floats(move)
        }
        moved = _on_integers(op, move, integers)
        return require(moved, f"the target has no integer {move.kind} like this one", x)[0]
