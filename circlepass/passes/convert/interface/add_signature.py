"""Quantizers and LiteRT's newer interfaces call a model by a signature."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.ir import Model, Signature, Value
from circlepass.rewrite import ModelPass


class AddSignature(ModelPass):
    """Give a model that has no signature `serving_default`, with the names of its tensors."""

    name = "add_signature"

    def apply(self, model: Model) -> bool:
        if model.signatures:
            return False
        graph = model.main
        inputs, outputs = _named(graph.inputs, "input"), _named(graph.outputs, "output")
        model.signatures = [Signature("serving_default", graph, inputs, outputs)]
        return True


def _named(values: Sequence[Value], role: str) -> list[tuple[str | None, Value]]:
    """Name the tensors by their positions, unless each has a name of its own."""
    if len({value.name for value in values if value.name}) == len(values):
        return [(value.name, value) for value in values]
    return [(f"{role}_{place}", value) for place, value in enumerate(values)]
