"""Forms for the int8 operators of a transformer that a target runs slowly."""

from circlepass.ir import DType, Quantization
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, Numbers, Rule, Stage

_HIGHEST = 127


def _has_one_scale(value: Value) -> bool:
    return value.dtype is DType.INT8 and bool(value.quantization and value.quantization.per_tensor)


def _terms_around_zero(op: Patch, x: Value, scheme: Quantization) -> list[Value]:
    """Tensors with the scale of `x` and the zero point 0, whose sum is exactly `x`."""
    centred = Value(x.dtype, x.shape, None, Quantization.of(scheme.scale))
    terms = [op.QUANTIZE(x, like=centred)]
    if scheme.zero_point[0] < -_HIGHEST:  # What the first term cuts off is still too much.
        x = op.SUB(x, terms[-1], like=x)
        terms.append(op.QUANTIZE(x, like=centred))
    return [*terms, op.SUB(x, terms[-1], like=centred)]


class CentredProduct(Lowering):
    """Turn an int8 BATCH_MATMUL into a deeper one whose right operand has the zero point 0.

    a @ (b + c) is [a, a] @ [b; c]. The sums are the same integers, and are rescaled alike.
    """

    name = "remove_batch_matmul_zero_point"
    numbers = Numbers.QUANTIZED

    def pattern(self, left: Expr, right: Expr) -> Expr:
        operands = left.where(_has_one_scale), right.where(_has_one_scale)
        return ops.BATCH_MATMUL(*operands, ...).named("node").where(_has_one_scale)

    def replacement(self, op: Patch, node: Node, left: Value, right: Value) -> Value | None:
        scheme = right.quantization
        if scheme is None or not scheme.zero_point.any() or not (left.rank and right.rank):
            return None
        require(right.buffer is None, "the right operand is a constant", right)
        terms = _terms_around_zero(op, right, scheme)
        across, down = left.rank - 1 - node.option("adj_x"), right.rank - 2 + node.option("adj_y")
        operands = [
            op.CONCATENATION(*[left] * len(terms), axis=across),
            op.CONCATENATION(*terms, axis=down),
        ]
        return op.clone(node, operands, like=node.output)


class InFloat(Rule):
    """Compute in float32 the int8 operators that the target runs much faster that way."""

    name = "compute_slow_integers_in_float"
    roots = ("BATCH_MATMUL", "SOFTMAX", "SQUARED_DIFFERENCE")
    stage = Stage.LOWER
    numbers = Numbers.REQUANTIZED
    only_on_request = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if not all(map(_has_one_scale, (*node.inputs, node.output))):
            return None
        if not op.context.target.cost.slowdowns.of(node):
            return None
        floats, options = [op.DEQUANTIZE(each) for each in node.inputs], node.options
        if options.get("beta", 1) != 1:  # The fast kernel has none.
            floats, options = [op.MUL(floats[0], options["beta"])], {"beta": 1.0}
        result = op.call(node.op, *floats, **options)
        return op.QUANTIZE(result, like=node.output)
