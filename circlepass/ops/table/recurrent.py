"""Recurrent layers."""

from collections.abc import Sequence

from circlepass.ir import Node, Shape
from circlepass.ops.entry import Operator, entry
from circlepass.ops.shapes import dims, total, unknown


class Recurrent(Operator):
    weights: Sequence[int] = ()
    """The place of the recurrent weights, for each direction. They give a result its width."""

    def shape(self, node: Node) -> list[Shape]:
        if node.op == "LSTM" and (node.option("kernel_type") or len(node.outputs) > 1):
            return [unknown(None)]  # Older forms, which also give out state and scratch space.
        widths = [dims(node.inputs[place])[1] for place in self.weights]
        if node.option("merge_outputs"):
            widths = [total(widths)]
        return [(*dims(node.inputs[0])[:-1], width) for width in widths]


_HYBRID = "3@2.3 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid"

Recurrent("RNN", f"{_HYBRID}; 1@1.5", weights=[2])
Recurrent("UNIDIRECTIONAL_SEQUENCE_RNN", f"{_HYBRID}; 1@1.14", weights=[2], options="SequenceRNN")
Recurrent("BIDIRECTIONAL_SEQUENCE_RNN", f"{_HYBRID}; 1@1.14", weights=[2, 6], required=1)
Recurrent(
    "LSTM",
    """2@1.10 kernel_type; 4@2.3 float32 2:int8 asymmetric_quantize_inputs;
    3@1.14 float32 2:int8; 1@1.7""",
    weights=[8],
    required=1,
)
Recurrent(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    """4@2.12 diagonal_recurrent_tensors; 3@2.3 float32 2:int8 asymmetric_quantize_inputs;
    2@1.14 float32 2:int8; 1@1.13.1""",
    weights=[8],
    required=1,
)
Recurrent(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    "3@1.14 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid; 1@1.14",
    weights=[8, 25],
    required=1,
)


@entry("SVDF", required=2)
class Svdf(Recurrent):
    versions = "3@2.2 int8; 4@2.3 hybrid asymmetric_quantize_inputs; 2@1.14 hybrid; 1@1.5"

    def shape(self, node: Node) -> list[Shape]:
        return [(dims(node.inputs[0])[0], dims(node.inputs[1])[0] // node.option("rank"))]
