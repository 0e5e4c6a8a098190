"""The last resort for an operator that a runtime has only for floats."""

from circlepass.ir import DType, Node, Value
from circlepass.ops import ELEMENTWISE, MOVEMENT, REDUCTIONS, names
from circlepass.ops.integer_kernels import ignores_scales
from circlepass.ops.quantization import quant_params
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage, require

_OTHERS = names("LOG_SOFTMAX PRELU RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SOFTMAX")


class InFloats(Rule):
    roots = ELEMENTWISE | MOVEMENT | REDUCTIONS | _OTHERS
    stage = Stage.LEGALIZE
    numbers = Numbers.REQUANTIZED

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if len(node.outputs) != 1 or not quant_params(node.output):
            return None
        integers = [each for each in dict.fromkeys(node.inputs) if each.is_quantized]
        is_quantized = bool(integers) and all(map(quant_params, integers))
        if not op.context.target.stops_at(node) or not is_quantized:
            return None
        require(not ignores_scales(node), "its kernel ignores the scales, and floats would not")
        floats = {each: op.DEQUANTIZE(each) for each in integers}
        operands = [floats.get(each, each) for each in node.inputs]
        result = op.clone(node, operands, like=Value(DType.FLOAT32, node.output.shape))
        if op.context.target.stops_at(op.nodes[-1]) and node.op in MOVEMENT:
            return None  # Its type is not what is in the way.
        return op.QUANTIZE(result, like=node.output)


PASSES = [
    Pass(
        "decompose_into_floats",
        "Compute an unsupported integer operator in floats, between DEQUANTIZE and QUANTIZE.",
        InFloats,
    )
]
