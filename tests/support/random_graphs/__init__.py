"""Builds a random model from a seed, out of motifs that the passes look for.

Each motif is sometimes spoilt: by a fused activation, a constant that broadcasts, or an inner value
that is used again or is an output.
"""

from typing import NamedTuple

from flatbuffers import flexbuffers

from circlepass.formats import pack
from circlepass.ir import CUSTOM, DYNAMIC, Graph
from circlepass.ir.copying import model_of
from tests.support.random_graphs import (
    arithmetic,
    embedded,
    layers,
    movement,
    transformers,
    typed,
    waste,
)
from tests.support.random_graphs.draft import Draft, needed, planted

__all__ = [
    "arithmetic",
    "embedded",
    "layers",
    "movement",
    "random_model",
    "transformers",
    "typed",
    "waste",
]


class RandomModel(NamedTuple):
    data: bytes
    reference: bytes
    """`data`, with builtins for the custom operators that LiteRT cannot run."""


def random_model(seed):
    g = Draft(seed)
    shape = [g.pick(1, 2, 3, 4, 4) for _ in range(g.pick(0, 1, 1, 2, 2, 3, 3, 3))]
    if shape and g.chance(0.25):
        shape[0] = DYNAMIC
    if shape and g.chance(0.08):
        shape[-1] = DYNAMIC
    x = g.input([*shape, g.pick(2, 3, 4, 4, 6)])
    g.tame.append(x)
    for _ in range(g.pick(1, 2, 3, 3, 4, 5)):
        if g.chance(0.15):
            g.outputs.append(x)
            x = g.pick(*g.tame)
        if g.chance(0.08):
            folded = planted(g, g.floats(*[g.pick(2, 4) for _ in range(g.pick(2, 3, 4))]))
            g.outputs.append(g.ADD(folded, g.input(folded.shape)) if g.chance(0.8) else folded)
        x = planted(g, x)
    g.outputs.append(x)
    inner = [node.output for node in g.nodes if node.op != "DEQUANTIZE"]
    g.outputs += [g.pick(x, *inner) for _ in range(g.pick(0, 0, 0, 1, 2))]
    outputs = [each for each in dict.fromkeys(g.outputs) if each.producer] or [g.TANH(x)]
    graph = Graph(g.inputs, outputs, needed(g.nodes, outputs) if g.chance(0.9) else g.nodes)
    for number, value in enumerate(graph.values):
        value.name = f"t{number}"
    model = model_of(graph, g.pick("tflite", "tflite", "circle"))
    reference = pack(model).to_bytes()
    for node, (name, attributes) in g.disguises.items():
        node.op, node.options = CUSTOM + name, {}
        node.custom_options = bytes(flexbuffers.Dumps(attributes))
    return RandomModel(pack(model).to_bytes() if g.disguises else reference, reference)
