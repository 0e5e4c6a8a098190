"""TFLite_Detection_PostProcess as tflite-micro needs it: on floats, with the sizes in the file."""

from circlepass.analysis.detection import DETECTION, detection_shapes
from circlepass.formats import declared_shape
from circlepass.ir import Model, Node, Value
from circlepass.ir.constants import dequantized
from circlepass.ops.quantization import quant_params
from circlepass.rewrite import ModelPass, Numbers, Pass, Patch, Rule, Stage


class OnFloats(Rule):
    roots = (DETECTION,)
    stage = Stage.LEGALIZE
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> None:
        quantized = [each for each in node.inputs if each.is_quantized]
        if not quantized or not all(map(quant_params, quantized)):
            return

        def real(value: Value) -> Value:
            numbers = dequantized(value.array, value.quantization)
            return op.DEQUANTIZE(value) if numbers is None else op.constant(numbers)

        floats = [real(each) if each in quantized else each for each in node.inputs]
        clone = op.node(node.op, floats, node.options, node.outputs)
        clone.custom_options, clone.version = node.custom_options, node.version
        for old, new in zip(node.outputs, clone.outputs, strict=True):
            op.replace(old, new)


class StoredSizes(ModelPass):
    def apply(self, model: Model) -> bool:
        is_changed = False
        for graph in model.graphs:
            for node in graph.nodes:
                shapes = detection_shapes(node) if node.op == DETECTION else None
                for value, shape in zip(node.outputs, shapes or (), strict=False):
                    if declared_shape(value) != shape:
                        value.resize(shape)
                        is_changed = graph.changed = True
        return is_changed


PASSES = [
    Pass(
        "dequantize_detection_inputs",
        "Give TFLite_Detection_PostProcess its boxes, scores and anchors as floats.",
        OnFloats,
    ),
    Pass(
        "store_detection_sizes",
        "Store the sizes of TFLite_Detection_PostProcess's results, which converters leave out.",
        StoredSizes,
    ),
]
