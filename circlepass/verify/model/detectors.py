"""Detections jump with the smallest change in a score, so a detector is compared before them."""

from __future__ import annotations

from circlepass.analysis.detection import DETECTION
from circlepass.ir import Graph, Model, Node
from circlepass.ir.copying import copy_model
from circlepass.ops import Builder

DETECTOR_NOTE = (
    "The boxes and scores that go into TFLite_Detection_PostProcess stand for its outputs."
)


def _final_detections(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.nodes
        if node.op == DETECTION and len(node.inputs) == 3 and len(node.outputs) == 4
        if all(each.is_output and not each.users for each in node.outputs)
    ]


def is_detector(model: Model) -> bool:
    return bool(_final_detections(model.main))


def before_detection(model: Model) -> Model:
    """Return `model` with the boxes and the scores, as floats, in place of the detections."""
    model = copy_model(model)
    graph = model.main
    for node in _final_detections(graph):
        op, (*kept, dropped, count) = Builder(), node.outputs
        graph.remove(node)
        for source, result in zip(node.inputs, kept, strict=False):
            real = op.DEQUANTIZE(source) if source.is_quantized else op.MUL(source, 1)
            graph.add(op.nodes[-1], node.position)
            graph.swap_output(op.nodes[-1], real, result)
            result.resize(source.shape)
        gone = dropped, count
        graph.set_interface(graph.inputs, [each for each in graph.outputs if each not in gone])
        for signature in model.signatures:
            signature.outputs = [(key, each) for key, each in signature.outputs if each not in gone]
    model.spare, model.metadata = [], []
    return model
