"""Changes the shapes of a model's inputs and outputs.

Each stays the same Value, so its name and its place in signatures and metadata are kept.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Literal

from circlepass.errors import ModelError
from circlepass.ir import DYNAMIC, Graph, Model, Shape, Value
from circlepass.ops import Builder, ShapeError, commit_shapes, settle_shapes
from circlepass.passes.layout.convert_nchw_to_nhwc import TO_NCHW, TO_NHWC
from circlepass.passes.layout.layouts import Transposed
from circlepass.passes.layout.rebuilding import has_plain_type
from circlepass.rewrite import ModelPass, Pass
from circlepass.rewrite.surgery import Namer


def _outermost(model: Model) -> list[Graph]:
    """The graphs that users call and no operator does."""
    called = {graph for node in model.nodes() for graph in node.subgraphs}
    return [graph for graph in model.entry_graphs if graph not in called]


class ChannelsLast(ModelPass):
    once = True

    def __init__(self, side: Literal["inputs", "outputs"]) -> None:
        self._side = side
        self.lossy = f"{side} of rank 4 change from [N, C, H, W] to [N, H, W, C]"

    def apply(self, model: Model) -> bool:
        changed = False
        for graph in _outermost(model):
            with suppress(ShapeError):
                settle_shapes(graph)
            namer = Namer(graph)
            for value in dict.fromkeys(graph.inputs if self._side == "inputs" else graph.outputs):
                is_passed_through = value.is_input and value.is_output
                if value.rank == 4 and has_plain_type(value) and not is_passed_through:
                    _turn(graph, value, namer)
                    changed = True
        return changed


def _turn(graph: Graph, outer: Value, namer: Namer) -> None:
    """Give the graph's operators a value of their own in the place of `outer`, and link the two."""
    inner = Value(outer.dtype, outer.shape, None, outer.quantization, outer.buffer, outer.sparsity)
    namer.name(inner, f"{outer.name}/nchw")
    neighbour = outer.producer or next(iter(outer.users), None)
    graph.redirect(outer, inner)
    if outer.producer is not None:
        graph.swap_output(outer.producer, outer, inner)
    outer.buffer = outer.sparsity = None
    outer.resize(Transposed(TO_NHWC).shape_of(outer))
    if outer.is_input and neighbour is None:
        return
    source, result, axes = (outer, inner, TO_NCHW) if outer.is_input else (inner, outer, TO_NHWC)
    link = Builder().node("TRANSPOSE", [source, axes])
    namer.name(link.inputs[1], f"{outer.name}/permutation")
    link.outputs, link.lineage = [result], neighbour.lineage if neighbour else ()
    graph.add(link, neighbour.position if neighbour else 0)


class SingleBatch(ModelPass):
    lossy = "an input whose first dimension was dynamic takes only a batch of 1"

    def apply(self, model: Model) -> bool:
        changed = False
        for graph in _outermost(model):
            batched: dict[Value, Shape] = {
                v: v.shape for v in graph.inputs if v.shape and v.shape[0] == DYNAMIC
            }
            if not batched:
                continue
            for value, shape in batched.items():
                value.resize((1, *shape[1:]))
            try:
                settle_shapes(graph)
            except ShapeError as error:
                raise ModelError(f"the model cannot run on a batch of 1: {error}") from None
            commit_shapes(graph)
            changed = True
        return changed


_INPUTS, _OUTPUTS = ChannelsLast("inputs"), ChannelsLast("outputs")

PASSES = [
    Pass(name, summary, edit, changes_interface=True)
    for name, summary, edit in (
        ("dynamic_batch_to_single_batch", "Fix a dynamic first dimension at 1.", SingleBatch()),
        (
            "nchw_to_nhwc_input_shape",
            "Make the inputs of rank 4 channels-last.",
            _INPUTS,
        ),
        (
            "nchw_to_nhwc_output_shape",
            "Make the outputs of rank 4 channels-last.",
            _OUTPUTS,
        ),
    )
]
