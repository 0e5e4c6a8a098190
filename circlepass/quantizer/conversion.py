"""Builds the quantized model from the float one, a plan and the ranges."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from circlepass.ir import ABSENT, DYNAMIC, Array, Buffer, DType, Model, Node, Quantization, Value
from circlepass.ir.copying import copy_model
from circlepass.ops import COMPARISONS, data, data_position, product
from circlepass.ops.quantization import QuantParams, quant_params
from circlepass.quantizer.layers import FILL, Layer, Role, bias_of, bias_place, is_float
from circlepass.quantizer.operators import ONE_SCALE, required_coding
from circlepass.quantizer.precisions import FLOAT32, Option, Plan
from circlepass.quantizer.ranges import Ranges
from circlepass.quantizer.widths import Widths

_LARGEST_MULTIPLIER = 128
"""From a product's sum, or a term of an ADD, to its result. XNNPACK takes less than 256."""
_BIAS_TYPES = {DType.INT8: (np.int32, 2**31 - 1), DType.INT16: (np.int64, 2**39 - 1)}
_FILL_DEPTH = 32
"""An infinite constant is stored as at least twice this."""
_TINY = 2.0**-12
"""The range of a constant of zeros, which is not to widen any other."""


def converted(model: Model, plan: Plan, widths: Widths, ranges: Ranges, emulates: bool) -> Model:
    """With `emulates`, 16-bit layers compute in floats, which a CPU does 40 times as fast."""
    result = copy_model(model)
    changed = {node.graph for layer in plan for node in layer.nodes} | {n.graph for n in widths}
    for graph, copy in zip(model.graphs, result.graphs, strict=True):
        if graph not in changed:
            continue
        clones, copies = dict(zip(graph.values, copy.values, strict=True)), copy.nodes
        for node in copies:
            copy.remove(node)
        converter = Converter(plan, widths, ranges, clones.__getitem__, emulates)
        for node, clone in zip(graph.nodes, copies, strict=True):
            converter.convert(node, clone)
        for value in graph.values:
            if value.is_visible and value.producer is not None:
                converter.floats(value)
        _name(converter.nodes, clones.values())
        for position, node in enumerate(converter.nodes):
            copy.add(node, position)
    result.drop_spare()
    return result


class Converter:
    """Collects the nodes of one graph. It takes the float graph's values, and gives new ones."""

    def __init__(
        self,
        plan: Plan,
        widths: Widths,
        ranges: Ranges,
        clone: Callable[[Value], Value],
        emulates: bool = False,
    ) -> None:
        self.nodes: list[Node] = []
        self._widths, self._ranges, self._clone, self._emulates = widths, ranges, clone, emulates
        self._choices: dict[Node, list[tuple[Layer, Option]]] = {}
        for layer, option in plan.items():
            for node in layer.nodes if option.precision is not FLOAT32 else ():
                self._choices.setdefault(node, []).append((layer, option))
        self._made: dict[Value, Value] = {}
        """The results that are computed as integers."""
        self._forms: dict[object, Value] = {}
        self._origin: Node | None = None

    def convert(self, node: Node, clone: Node) -> None:
        self._origin, choices = clone, self._choices.get(node, [])
        layer, option = choices[0] if choices else (None, None)
        if layer and option and layer.role is Role.PRODUCT:
            self._product(node, layer, option)
        elif node in self._widths and not self._is_too_coarse(node):
            self._on_integers(node, self._widths[node])
        elif layer and option and option.precision.is_dynamic:
            self._look_up(node, self._weights(layer, option))
        else:
            narrowed = {each.weights.buffer: self._widened(each, way) for each, way in choices}
            inputs = [narrowed.get(each.buffer) or self.floats(each) for each in node.inputs]
            self._append(replace(clone, inputs=inputs))

    def floats(self, value: Value) -> Value:
        """`value` in the type that it had."""
        if value not in self._made:
            return value and self._clone(value)
        if (value, None) not in self._forms:
            result = self._clone(value) if value.is_visible else _like(value, "float")
            self._forms[value, None] = self._add("DEQUANTIZE", [self._made[value]], result)
        return self._forms[value, None]

    def _integers(self, value: Value, dtype: DType, coding: QuantParams | None = None) -> Value:
        """`value` in `dtype`: with `coding`, or else with the one that suits it."""
        if (numbers := value.const) is not None:
            coding = coding or _spanning(numbers, dtype)
            if (value, coding) not in self._forms:
                values = coding.nearest(numbers).astype(dtype.numpy)
                self._forms[value, coding] = Value.constant(values, value.name, coding.quantization)
            return self._forms[value, coding]
        made = self._made.get(value)
        if made is not None and made.dtype is dtype and coding in (None, quant_params(made)):
            return made
        coding = coding or self._ranges.coding(value, dtype)
        if (value, coding) not in self._forms:
            result = _like(value, dtype.name.lower(), coding)
            self._forms[value, coding] = self._add("QUANTIZE", [made or self._clone(value)], result)
        return self._forms[value, coding]

    def _result(self, value: Value, coding: QuantParams) -> Value:
        if not is_float(value):
            return self._clone(value)
        self._made[value] = _like(value, "quantized" if value.is_visible else None, coding)
        return self._made[value]

    def _on_integers(self, node: Node, dtype: DType) -> None:
        op, options, floats = node.op, node.options, [*filter(is_float, node.inputs)]
        if op in ONE_SCALE:
            coding = self._shared_coding(node, floats, dtype)
            inputs = [
                self._integers(v, dtype, coding) if v in floats else self.floats(v)
                for v in node.inputs
            ]
            if op == "EMBEDDING_LOOKUP":  # Few runtimes have it for integer results.
                op, inputs, options = "GATHER", inputs[::-1], {}
        elif op == "FULLY_CONNECTED":
            coding = self._ranges.coding(node.output, dtype)
            x, weights = self._integers(node.inputs[0], dtype), self._symmetric(node.inputs[1])
            bias = bias_of(node).const
            inputs = [x, weights, ABSENT if bias is None else _quantized_bias(bias, x, weights)]
        else:
            coding = required_coding(op, dtype) or self._ranges.coding(node.output, dtype)
            inputs = [self._operand(node, each, coding) for each in node.inputs]
            if op in ("ADD", "SUB"):
                coding = _no_finer(coding, max(_scales(each).max() for each in inputs) / 2**6)
                options = options | {"pot_scale_int16": False} if coding.is_wide else options
        self._add(op, inputs, [self._result(each, coding) for each in node.outputs], options)

    def _is_too_coarse(self, node: Node) -> bool:
        """The kernels of comparisons abort on a scale of 1 or more."""
        if node.op not in COMPARISONS:
            return False
        return self._shared_coding(node, node.inputs, self._widths[node]).scale >= 1

    def _shared_coding(self, node: Node, floats: Sequence[Value], dtype: DType) -> QuantParams:
        if len(floats) == 1 and (numbers := floats[0].const) is not None:
            return _spanning(numbers, dtype)
        if len(floats) == 1 and (made := quant_params(self._made.get(floats[0], ABSENT))):
            return made if made.dtype is dtype else self._ranges.coding(floats[0], dtype)
        if len(floats) > 1 and is_float(node.output):
            return self._ranges.coding(node.output, dtype)
        ranges = [_spanning(np.asarray(each.const), dtype) for each in floats if each.is_const]
        ranges += [self._ranges.coding(each, dtype) for each in floats if not each.is_const]
        lows, highs = zip(*(each.range for each in ranges), strict=True)
        return ranges[0] if len(ranges) == 1 else QuantParams.spanning(min(lows), max(highs), dtype)

    def _operand(self, node: Node, value: Value, result: QuantParams) -> Value:
        if not is_float(value):
            return self.floats(value)
        if node.op in ("ADD", "SUB") and (numbers := value.const) is not None:
            # An epsilon's own scale would be too fine for the kernels.
            coding = _no_finer(_spanning(numbers, result.dtype), result.scale / 256)
            return self._integers(value, result.dtype, coding)
        return self._integers(value, result.dtype)

    def _symmetric(self, value: Value) -> Value:
        """As weights have to be: in 8 bits, with the zero point 0."""
        numbers, calibrated = value.const, self._ranges.coding(value, DType.INT8)
        low, high = (calibrated if numbers is None else _spanning(numbers, DType.INT8)).range
        scale = float(np.float32(max(-low, high) / 127))
        return self._integers(value, DType.INT8, QuantParams(DType.INT8, scale))

    def _product(self, node: Node, layer: Layer, option: Option) -> None:
        precision, dtype = option.precision, option.precision.activations
        inputs = [each if is_float(each) else self.floats(each) for each in node.inputs]
        inputs += [ABSENT] * (bias_place(node) + 1 - len(inputs))
        place, options, numbers = data_position(node.op), node.options, bias_of(node).const
        if (correction := option.rounded.correction) is not None:
            numbers = (correction + (0 if numbers is None else numbers.reshape(-1))).astype(
                np.float32
            )
        if dtype is DType.INT8 or (dtype is DType.INT16 and not self._emulates):
            x = inputs[place] = self._integers(data(node), dtype)
            weights = inputs[1] = self._weights(layer, option)
            zeros = np.zeros(weights.dims[layer.axis])
            inputs[bias_place(node)] = _quantized_bias(
                zeros if numbers is None else numbers, x, weights
            )
            finest = _scales(x)[0] * _scales(weights).max() / _LARGEST_MULTIPLIER
            coding = _no_finer(self._ranges.coding(node.output, dtype), finest)
            self._add(node.op, inputs, self._result(node.output, coding), options)
            return
        inputs[place] = self.floats(data(node))
        inputs[1] = (self._weights if precision.is_dynamic else self._widened)(layer, option)
        is_corrected = correction is not None and numbers is not None
        bias = Value.constant(np.asarray(numbers)) if is_corrected else self.floats(bias_of(node))
        inputs[bias_place(node)] = bias
        if precision.is_dynamic and node.op == "FULLY_CONNECTED":
            options = options | {"asymmetric_quantize_inputs": True}
            if (data(node).rank or 0) > 2 and not node.option("keep_num_dims"):
                # GPUs miscompute such a layer where it drops axes itself.
                rows = (*(node.output.shape or (DYNAMIC,))[:1], layer.channels)
                inputs[0] = self._reshaped(inputs[0], rows, (-1, layer.channels))
        if dtype is None:
            self._add(node.op, inputs, self._clone(node.output), options)
            return
        sums = self._add(node.op, inputs, _like(node.output, "sums"), options)
        self._add(
            "QUANTIZE", [sums], self._result(node.output, self._ranges.coding(node.output, dtype))
        )

    def _look_up(self, node: Node, table: Value) -> None:
        """A GATHER of rows becomes an EMBEDDING_LOOKUP, which alone takes a scale for each."""
        is_gather, result = node.op == "GATHER", self._clone(node.output)
        ids = self.floats(node.inputs[is_gather])
        if ids.dtype is not DType.INT32:
            ids = self._add("CAST", [ids], Value(DType.INT32, ids.shape))
        if not is_gather or ids.rank == 1:
            self._add("EMBEDDING_LOOKUP", [ids, table], result)
            return
        count = DYNAMIC if ids.shape is None else product(ids.shape)
        width = table.dims[1]
        flat = self._reshaped(ids, (count,), (-1,))
        rows = self._add("EMBEDDING_LOOKUP", [flat, table], Value(result.dtype, (count, width)))
        if result.shape is not None and result.shape.count(DYNAMIC) < 2:
            sizes = Value.constant(np.array(result.shape, np.int32))
        else:
            lengths = Value(DType.INT32, (DYNAMIC if ids.rank is None else ids.rank,))
            self._add("SHAPE", [ids], lengths, {"out_type": DType.INT32})
            whole = Value(DType.INT32, (DYNAMIC if ids.rank is None else ids.rank + 1,))
            sizes = self._add(
                "CONCATENATION", [lengths, Value.constant(np.array([width], np.int32))], whole
            )
        self._add("RESHAPE", [rows, sizes], result)

    def _reshaped(self, x: Value, shape: tuple[int, ...], sizes: tuple[int, ...]) -> Value:
        wanted = Value.constant(np.array(sizes if DYNAMIC in shape else shape, np.int32))
        return self._add("RESHAPE", [x, wanted], Value(x.dtype, shape))

    def _weights(self, layer: Layer, option: Option) -> Value:
        if option not in self._forms:
            self._forms[option] = _stored(layer, option)
        return self._forms[option]

    def _widened(self, layer: Layer, option: Option) -> Value:
        if (option, None) not in self._forms:
            stored, result = self._weights(layer, option), _like(layer.weights, "float")
            self._forms[option, None] = self._add("DEQUANTIZE", [stored], result)
        return self._forms[option, None]

    def _add(
        self,
        op: str,
        inputs: list[Value],
        results: Value | list[Value],
        options: dict[str, Any] | None = None,
    ) -> Value:
        outputs = [results] if isinstance(results, Value) else results
        lineage = self._origin.lineage if self._origin else ()
        self._append(Node(op, inputs, outputs, options or {}, lineage=lineage))
        return outputs[0]

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        for value in filter(None, node.outputs):
            value.producer = node


def _like(value: Value, suffix: str | None, coding: QuantParams | None = None) -> Value:
    name = value.name and (f"{value.name}/{suffix}" if suffix else value.name)
    result = Value(coding.dtype if coding else value.dtype, value.shape, name)
    result.quantization = coding and coding.quantization
    result.carried = {key: item for key, item in value.carried.items() if key == "stored_shape"}
    return result


def _spanning(numbers: Array, dtype: DType) -> QuantParams:
    usual = numbers[np.abs(numbers) < FILL]
    low, high = float(usual.min(initial=0)), float(usual.max(initial=0))
    reach = 2 * max(-low, high, _FILL_DEPTH)
    low, high = (
        (-reach if numbers.min(initial=0) < low else low),
        (reach if numbers.max(initial=0) > high else high),
    )
    return QuantParams.spanning(low, high if low < high else _TINY, dtype)


def _no_finer(coding: QuantParams, finest: float) -> QuantParams:
    return coding if coding.scale >= finest else coding._replace(scale=float(np.float32(finest)))


def _scales(value: Value) -> Array:
    assert value.quantization is not None
    return value.quantization.scale.astype(np.float64)


def _quantized_bias(numbers: Array, x: Value, weights: Value) -> Value:
    (dtype, largest), scales = _BIAS_TYPES[x.dtype], _scales(x) * _scales(weights)
    values = np.clip(np.rint(numbers.reshape(-1) / scales), -largest, largest).astype(dtype)
    return Value.constant(values, quantization=Quantization.of(scales))


def _stored(layer: Layer, option: Option) -> Value:
    grid, values, scales = option.precision.grid, option.rounded.values, option.rounded.scales
    result = Value.constant(values, layer.weights.name)
    if scales is None:
        return result
    if grid.bits == 4:
        halves = np.append(values, np.zeros(values.size % 2, np.int8)).view(np.uint8) & 15
        result.dtype, result.buffer = DType.INT4, Buffer.of(halves[::2] | halves[1::2] << 4)
    if grid.block:
        fields = {"scales": Value.constant(scales[0].astype(np.float16)), "zero_points": ABSENT}
        details = "BlockwiseQuantization", fields | {"block_size": grid.block}
        result.quantization = replace(Quantization.of([]), details=details)
    elif grid.has_one_scale:
        result.quantization = Quantization.of(scales.flat[0])
    else:
        result.quantization = Quantization.of(scales, axis=layer.axis)
    return result


def _name(nodes: Sequence[Node], clones: Iterable[Value]) -> None:
    """Give each new tensor a name of its own, which onert and Vela need."""
    old = set(clones)
    used: Mapping[Value, None] = dict.fromkeys(
        v for n in nodes for v in (*n.outputs, *n.inputs) if v
    )
    taken = Counter(each.name for each in used if each in old)
    for value in used:
        if value not in old:
            stem = value.name or "q"
            value.name = f"{stem}_{taken[stem]}" if taken[stem] else stem
            taken[stem] += 1
