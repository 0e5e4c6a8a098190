"""Builds a small integer model from a seed: float motifs, calibrated and then quantized."""

from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from circlepass.formats import pack, tensor_numbers
from circlepass.ir import DYNAMIC, DType, Graph
from circlepass.ir.copying import model_of
from tests.support.random_graphs import arithmetic, embedded, layers, movement, transformers, waste
from tests.support.random_graphs.draft import Draft, needed, planted
from tests.support.random_graphs.quantizer import Quantizer

_MOTIFS = (
    *[layers.layer] * 8,
    *[embedded.chain] * 6,
    *[movement.moves, embedded.dilated, embedded.padded_convolution] * 3,
    *[arithmetic.steps, arithmetic.unary, arithmetic.join, movement.reductions] * 2,
    *(arithmetic.clamp, arithmetic.gelu, arithmetic.hard_swish, arithmetic.identity),
    *(arithmetic.division, arithmetic.prelu, arithmetic.repeated, embedded.self_gated),
    *(layers.flattened_dense, layers.padded_pool, layers.parallel_layers, layers.residual_block),
    *(transformers.attention, transformers.layer_norm, transformers.matrix_product),
    *(transformers.rms_norm, waste.averaged_after_layer, waste.enlarged_before_layer),
    *(waste.layers_in_a_row, waste.read_in_part, waste.summed_branches),
)
_CALIBRATIONS = 4
DYNAMIC_SIZE = 2


class QuantizedModel(NamedTuple):
    data: bytes
    twin: bytes
    """It takes and gives the real numbers that the codes stand for."""


def random_quantized(seed):
    g = Draft(seed)
    g.storage = "float32"
    while (ranges := _calibrated(g, graph := _float_graph(g))) is None:
        pass
    dtype = g.pick(*[DType.INT8] * 4, DType.INT16, DType.INT16, DType.UINT8)
    graphs = Quantizer(g, dtype, ranges).convert(graph)
    return QuantizedModel(*(_packed(each) for each in graphs))


def _float_graph(g):
    g.restart()
    sides = [g.pick(1, 2, 3, 4, 5, 6) for _ in range(g.pick(0, 1, 2, 2, 2))]
    x = g.input([DYNAMIC if g.chance(0.1) else g.pick(1, 1, 1, 2), *sides, g.pick(2, 3, 4, 8)])
    g.tame.append(x)
    for _ in range(g.pick(1, 1, 1, 1, 2, 2)):
        x = planted(g, x, _MOTIFS)
    g.outputs += [x, g.pick(*g.nodes).output] if g.chance(0.15) else [x]
    outputs = [each for each in dict.fromkeys(g.outputs) if each.producer]
    return Graph(g.inputs, outputs, needed(g.nodes, outputs))


def _packed(graph):
    graph = Graph(graph.inputs, graph.outputs, needed(graph.nodes, graph.outputs))
    for number, value in enumerate(graph.values):
        value.name = f"t{number}"
    return pack(model_of(graph)).to_bytes()


def _calibrated(g, graph):
    """The least and the largest number of each float tensor. None if the graph is of no use."""
    if not graph.outputs or any(node.is_custom for node in graph.nodes):
        return None
    numbers = tensor_numbers(graph)
    seen = {v: [] for v in graph.values if v.dtype.is_float and v.buffer is None}
    try:
        interpreter = Interpreter(
            model_content=pack(model_of(graph)).to_bytes(),
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        for value in graph.inputs:
            interpreter.resize_tensor_input(numbers[value], sized(value))
        interpreter.allocate_tensors()
        for _ in range(_CALIBRATIONS):
            for value in graph.inputs:
                drawn = g.rng.normal(0, 2, sized(value)) if value in seen else np.ones(sized(value))
                interpreter.set_tensor(numbers[value], drawn.astype(value.dtype.numpy))
            interpreter.invoke()
            for value, arrays in seen.items():
                arrays.append(interpreter.get_tensor(numbers[value]))
    except (RuntimeError, ValueError):
        return None
    if not all(arrays[0].size for arrays in seen.values()):
        return None
    ranges = {value: (np.min(arrays), np.max(arrays)) for value, arrays in seen.items()}
    return ranges if np.isfinite([*ranges.values()]).all() else None


def sized(value):
    return [DYNAMIC_SIZE if size == DYNAMIC else size for size in value.shape]
