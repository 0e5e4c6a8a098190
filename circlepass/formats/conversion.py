"""Converts a model from one dialect to the other."""

from __future__ import annotations

from circlepass.errors import ModelError
from circlepass.ir import Model
from circlepass.ops.lowering import CIRCLE_LOWERINGS, is_circle_only, lower


def convert(model: Model) -> None:
    """Change the format in place. The writer refuses by name a type or field that it lacks."""
    if model.format == "tflite":
        model.format = "circle"
        return
    if not model.frozen:
        lower(model, CIRCLE_LOWERINGS)
    if left := sorted({node.kind for node in model.nodes() if is_circle_only(node)}):
        raise ModelError(f"these Circle operators have no form in TFLite: {', '.join(left)}")
    model.format = "tflite"
