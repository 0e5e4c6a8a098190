"""Gives a quantized model inputs and outputs of int8 or uint8.

Each stays the same Value, so its name and its place in signatures and metadata are kept.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np

from circlepass.errors import ModelError, UsageError
from circlepass.ir import DType, Graph, Model, Node, Value
from circlepass.ops import VIEWS
from circlepass.ops.quantization import QuantParams, quant_params
from circlepass.rewrite import ModelPass
from circlepass.rewrite.surgery import Namer

Role: TypeAlias = Literal["input", "output"]
Ranges: TypeAlias = Mapping[tuple[int, Role, int], tuple[float, float]]
"""The lowest and the highest number of a float tensor, by its entry graph, role and position."""

_TYPES = {"int8": DType.INT8, "uint8": DType.UINT8}
_MOVES = VIEWS | {"TRANSPOSE"}


def interface_type(name: object, role: Role) -> DType | None:
    if name is not None and not (isinstance(name, str) and name in _TYPES):
        raise UsageError(f"the {role} type has to be 'int8' or 'uint8', not {name!r}")
    return None if name is None else _TYPES[str(name)]


class ConvertInterface(ModelPass):
    """Make the inputs or outputs that stand for quantized floats int8 or uint8."""

    once = True

    def __init__(
        self, input_type: str | None, output_type: str | None, ranges: Ranges | None
    ) -> None:
        """A float that the model does not quantize is converted only if it has a range."""
        self._types: dict[Role, DType | None] = {
            "input": interface_type(input_type, "input"),
            "output": interface_type(output_type, "output"),
        }
        self._ranges = ranges
        self.notes: list[str] = []

    def require_quantized(self, model: Model) -> None:
        if model.frozen:
            raise ModelError(f"this model's interface cannot be changed: {model.frozen}")
        values = (value for graph in model.graphs for value in graph.values)
        if self._ranges is None and not any(v.is_quantized and v.buffer is None for v in values):
            raise UsageError(
                "an integer interface needs quantized activations, and this model computes in "
                "floats: give the float model to `circlepass quantize`, with the same option"
            )

    def apply(self, model: Model) -> bool:
        called = {graph for node in model.nodes() for graph in node.subgraphs}
        changed = False
        for number, graph in enumerate(model.entry_graphs):
            for role, dtype in self._types.items():
                values = graph.inputs if role == "input" else graph.outputs
                for place, value in enumerate(values if dtype else ()):
                    is_real = value.dtype.is_float or value.is_quantized
                    if not dtype or not is_real or value.dtype is dtype or value in values[:place]:
                        continue
                    span = (self._ranges or {}).get((number, role, place))
                    why = "an operator calls its graph" if graph in called else _obstacle(value)
                    if why := why or self._convert(graph, value, role, dtype, span):
                        stays = f"{role} {value.name!r} stays {value.dtype.name.lower()}"
                        self.notes.append(f"The {stays}: {why}.")
                    else:
                        changed = True
        return changed

    def _convert(
        self, graph: Graph, outer: Value, role: Role, dtype: DType, span: tuple[float, float] | None
    ) -> str | None:
        """Return why not, if `outer` stays as it is."""
        (_absorb_quantize if outer.is_input else _absorb_dequantize)(graph, outer, dtype)
        inner = quant_params(outer)
        if inner is None or inner.is_wide:
            if inner is not None:
                _link(graph, outer, _narrowed(inner, span or inner.range))
            elif span is not None:
                _link(graph, outer, QuantParams.spanning(*span, dtype))
            else:
                return f"the model {'reads' if outer.is_input else 'computes'} it as floats"
            self.lossy = "inputs or outputs that had more than 8 bits are rounded to 8"
        if (params := quant_params(outer)) and params.dtype is not dtype:
            _link(graph, outer, _shifted(params, dtype))
        return None


def _obstacle(outer: Value) -> str | None:
    if outer.is_input and outer.is_output:
        return "it is both an input and an output"
    if outer.pinned or outer.is_variable or not (outer.is_input or outer.producer):
        return "it is stored in the model, or its metadata refers to it"
    if outer.dtype is not DType.FLOAT32 and quant_params(outer) is None:
        return "it is neither float32 nor quantized with one scale"
    return None


def _shifted(params: QuantParams, dtype: DType) -> QuantParams:
    """The same 256 numbers in the other 8-bit type."""
    other = QuantParams(dtype, params.scale)
    return other._replace(zero=params.zero + other.limits[0] - params.limits[0])


def _narrowed(wide: QuantParams, span: tuple[float, float]) -> QuantParams:
    """Each step is a whole number of the 16-bit steps, so that an input is rounded only once."""
    (least, most), (low, high) = wide.range, span
    low, high = max(min(low, 0), least), min(max(high, 0), most)
    steps = min(max(math.ceil((high - low) / 255 / wide.scale), 1), 256)
    scale = float(np.float32(steps * wide.scale))
    return QuantParams(DType.INT8, scale, min(round(-low / scale) - 128, 127))


def _retype(value: Value, params: QuantParams) -> None:
    value.dtype, value.quantization = params.dtype, params.quantization
    for node in filter(None, (value.producer, *value.users)):
        node.version = None


def _is_same_numbers(outer: Value, inner: QuantParams, dtype: DType) -> bool:
    """Whether `outer` is float, or `inner` is just what it would become in `dtype`."""
    params = quant_params(outer)
    return params is None or (not params.is_wide and _shifted(params, dtype) == inner)


def _absorb_quantize(graph: Graph, outer: Value, dtype: DType) -> None:
    """Give an input the type of the QUANTIZE that reads it, also through a reshape."""
    path = [outer]
    while (node := path[-1].sole_user) and node.op in _MOVES and node.inputs[0] is path[-1]:
        path.append(node.output)
    readers = [node for node in path[-1].users if node.op != "SHAPE"]
    found = {quant_params(node.output) if node.op == "QUANTIZE" else None for node in readers}
    if len(found) != 1 or (params := found.pop()) is None or path[-1].is_visible:
        return
    if not _is_same_numbers(outer, params, dtype):
        return
    for value in path:
        _retype(value, params)
    for node in readers:
        if not node.output.is_visible:
            graph.redirect(node.output, path[-1])
            graph.remove(node)
    graph.changed = True


def _absorb_dequantize(graph: Graph, outer: Value, dtype: DType) -> None:
    """Give an output the type that its DEQUANTIZE reads, also through a reshape."""
    path = [outer]
    while (move := path[-1].made_by(*_MOVES)) and move.inputs[0].sole_user and not outer.users:
        path.append(move.inputs[0])
    node = path[-1].made_by("DEQUANTIZE", *["QUANTIZE"] * outer.is_quantized)
    params = quant_params(node.inputs[0]) if node else None
    if node is None or params is None or not _is_same_numbers(outer, params, dtype):
        return
    source, result = node.inputs[0], path[-1]
    if outer.users:  # The operators that read it go on reading the old type.
        _detach(graph, outer)
    else:
        graph.remove(node)
    if source.producer is None or source.is_visible:
        graph.add(Node("QUANTIZE", [source], [result], lineage=node.lineage), node.position)
    else:
        graph.swap_output(source.producer, source, result)
        graph.redirect(source, result)
    for value in path:
        _retype(value, params)


def _detach(graph: Graph, outer: Value) -> Value:
    """Give the graph's operators a value of their own in the place of `outer`."""
    inner = Value(outer.dtype, outer.shape, None, outer.quantization)
    Namer(graph).name(inner, f"{outer.name}/{outer.dtype.name.lower()}")
    graph.redirect(outer, inner)
    if outer.producer is not None:
        graph.swap_output(outer.producer, outer, inner)
    return inner


def _link(graph: Graph, outer: Value, params: QuantParams) -> None:
    """Give `outer` these parameters, with an operator that converts to or from its old type."""
    neighbour = outer.producer or min(outer.users, key=lambda node: node.position, default=None)
    inner = _detach(graph, outer)
    _retype(outer, params)
    if neighbour is not None:
        source, result = (outer, inner) if outer.is_input else (inner, outer)
        op = "DEQUANTIZE" if result.dtype.is_float else "QUANTIZE"
        graph.add(Node(op, [source], [result], lineage=neighbour.lineage), neighbour.position)
