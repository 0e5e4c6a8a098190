"""TFLite_Detection_PostProcess, the custom operator that ends TensorFlow's detectors."""

from contextlib import suppress

from circlepass.analysis.attributes import attributes
from circlepass.analysis.failure import MatchFailure
from circlepass.ir import Node, Shape

DETECTION = "CUSTOM:TFLite_Detection_PostProcess"


def detection_shapes(node: Node) -> list[Shape] | None:
    """The shapes that LiteRT gives the boxes, the classes, the scores and their count."""
    with suppress(MatchFailure):
        given = attributes(node)
        boxes, classes = given.get(b"max_detections"), given.get(b"max_classes_per_detection")
        if isinstance(boxes, int) and isinstance(classes, int) and len(node.outputs) == 4:
            count = boxes * classes
            return [(1, count, 4), (1, count), (1, count), (1,)] if 0 < count < 2**28 else None
    return None
