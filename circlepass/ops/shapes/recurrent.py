"""Shape rules for recurrent layers. The width of a result is that of the recurrent weights."""

from __future__ import annotations

from circlepass.ir.dtypes import Shape
from circlepass.ir.node import Node
from circlepass.ops.shapes.inference import dims, shape_rule, total, unknown

_RECURRENT_WEIGHTS = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": (8, 25),
    "BIDIRECTIONAL_SEQUENCE_RNN": (2, 6),
    "LSTM": (8,),
    "RNN": (2,),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (8,),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (2,),
}
"""Their place among the inputs, for each direction."""


@shape_rule(*_RECURRENT_WEIGHTS)
def _recurrent(node: Node) -> list[Shape]:
    if node.op == "LSTM" and (node.option("kernel_type") or len(node.outputs) > 1):
        return [unknown(None)]  # Older forms, which also give out their state and scratch space.
    widths = [dims(node.inputs[place])[1] for place in _RECURRENT_WEIGHTS[node.op]]
    if node.option("merge_outputs"):
        widths = [total(widths)]
    return [(*dims(node.inputs[0])[:-1], width) for width in widths]


@shape_rule("SVDF")
def _svdf(node: Node) -> Shape:
    return dims(node.inputs[0])[0], dims(node.inputs[1])[0] // node.option("rank")


@shape_rule("GRU")
def _gru(node: Node) -> Shape:
    if node.option("return_sequences"):
        return unknown(None)  # No runtime defines it.
    return (1, *dims(node.inputs[5]))
