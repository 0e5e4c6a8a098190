"""Makes other tensors the model's outputs."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.errors import UsageError
from circlepass.ir import Model
from circlepass.ir.extraction import find_tensor
from circlepass.rewrite import ModelPass
from circlepass.rewrite.surgery import remove_dead


class ChangeOutputs(ModelPass):
    lossy = "other tensors become the outputs"

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def apply(self, model: Model) -> bool:
        graph = model.main
        if [value.name for value in graph.outputs] == self.names:
            return False
        if len(self.names) != len(graph.outputs):
            raise UsageError(
                f"the model has {len(graph.outputs)} outputs, and {len(self.names)} names are given"
            )
        old, new = graph.outputs, [find_tensor([graph], name)[1] for name in self.names]
        successors = dict(zip(old, new, strict=True))
        for signature in model.signatures:
            signature.outputs = [(key, successors.get(v, v)) for key, v in signature.outputs]
        graph.set_interface(graph.inputs, new)
        remove_dead(graph, [value.producer for value in old if value.producer])
        return True
