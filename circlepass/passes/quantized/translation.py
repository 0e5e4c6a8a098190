"""Lowers a float island to integers, operator by operator, with ranges from interval arithmetic."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.analysis.formulas import HUGE, formulas
from circlepass.analysis.functions import Curve
from circlepass.analysis.islands import Island
from circlepass.analysis.simulation import (
    POINTWISE,
    Numbers,
    as_kernels,
    intended,
    sole_number,
    stored_numbers,
)
from circlepass.ir import ACTIVATION, Array, DType, Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ops import (
    EVALUABLE,
    SELECTS,
    Builder,
    reduced_count,
    worked_axes,
)
from circlepass.ops.evaluation import Undefined
from circlepass.ops.integer_kernels import fixed_params
from circlepass.ops.intervals import CHOOSING, Interval, combined, result_range, squared
from circlepass.ops.quantization import QuantParams, quant_params
from circlepass.passes.common.function_rule import has_fault
from circlepass.passes.common.integer_forms import (
    emit_formula,
    quantized_constant,
    requantized,
    roomy,
    template,
)
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.quantized.selects import extreme_of
from circlepass.rewrite import MatchFailure, Patch, require
from circlepass.targets.target import Target

_KEEPING = CHOOSING & EVALUABLE
_SAMPLES = 1024


class _Term(NamedTuple):
    """A float tensor, as a quantized tensor or, if it is a constant, as its numbers."""

    content: Value | Array
    range: Interval


def _constant(numbers: Array) -> _Term:
    return _Term(numbers, Interval(float(numbers.min()), float(numbers.max())))


def _runs(target: Target, nodes: list[Node], given: Numbers) -> bool:
    try:
        as_kernels(nodes, given)
    except Undefined:
        return False
    return not has_fault(target, nodes)


class Translation:
    def __init__(self, op: Patch, island: Island, dtype: DType) -> None:
        """The inner tensors get `dtype`."""
        self._op, self._island, self._dtype = op, island, dtype
        self._terms: dict[Value, _Term] = {}
        self._wanted: QuantParams | None = None
        """The parameters that the operator at hand must give, if it is the last."""

    def result(self) -> Value:
        *nodes, quantize = self._island.nodes
        params = quant_params(quantize.output)
        assert params is not None
        for node in nodes:
            is_last = node.output is quantize.inputs[0] and params.dtype is self._dtype
            self._wanted = params if is_last else None
            if node.output.dtype is DType.FLOAT32:
                self._terms[node.output] = self._translated(node)
        return self._quantized(self._term(quantize.inputs[0]), params)

    def _term(self, value: Value) -> _Term:
        numbers = stored_numbers(value) if is_stored(value) else None
        return self._terms[value] if numbers is None else _constant(numbers)

    def _range_of(self, node: Node) -> Interval:
        return result_range(node, lambda value: self._term(value).range)

    def _quantized(self, term: _Term, params: QuantParams | None = None) -> Value:
        if not isinstance(term.content, Value):
            require(np.isfinite(term.content).all(), "a constant is not finite")
            return quantized_constant(self._op, term.content, params or self._dtype)
        if params is None and term.content.dtype is self._dtype:
            return term.content
        params = params or QuantParams.spanning(*term.range, self._dtype)
        return requantized(self._op, term.content, params)

    def _params(self, low: float, high: float) -> QuantParams:
        require(max(-low, high) < HUGE, "a value has no bounds")
        return self._wanted or roomy(low, high, self._dtype)

    def _translated(self, node: Node) -> _Term:
        x = node.inputs[0]
        if node.op == "DEQUANTIZE":
            params = quant_params(x)
            if is_stored(x) or params is None:
                return self._term(x)
            return _Term(x, Interval(*params.range))
        varying = [v for v in dict.fromkeys(node.inputs) if sole_number(v) is None]
        if node.op in POINTWISE and len(varying) == 1 and varying[0].dtype is DType.FLOAT32:
            term = self._term(varying[0])
            if isinstance(term.content, Value) and varying[0].shape == node.output.shape:
                return self._function(term, node, varying[0])
        if node.op in _KEEPING:
            return self._chosen(node)
        if node.op in ("ADD", "DIV", "MUL", "SQUARED_DIFFERENCE", "SUB"):
            return self._arithmetic(node, *map(self._term, node.inputs))
        if node.op == "PRELU" and self._dtype is DType.INT8:
            return self._leaked(node)
        if node.op in ("MEAN", "SOFTMAX", "SUM"):
            return self._reduced(node, self._term(x))
        raise MatchFailure(f"{node.kind} has no integer form here", node.output)

    def _function(self, term: _Term, node: Node, argument: Value) -> _Term:
        """Lower a function of one value by the cheapest formula that equals it."""
        integers = self._quantized(term)
        source = quant_params(integers)
        assert source is not None
        x = source.numbers(np.unique(source.nearest(np.linspace(*term.range, _SAMPLES))))
        y = intended([node], {argument: x})[node.output]
        x, y = x[np.isfinite(y)], y[np.isfinite(y)]
        require(x.size, "a value is always NaN", node.output)
        low, high = float(y.min()), float(y.max())
        result = self._params(low, high)
        curve, best = Curve(source, result, x, np.clip(y, *result.range)), None
        target = self._op.context.target
        for formula in formulas(curve, np.inf):
            errors = np.abs(np.clip(formula.at(x), *result.range) - curve.y)
            if errors.max() <= max(1e-4 * np.ptp(curve.y), result.scale / 4):
                emit_formula(trial := Builder(), formula, integers, curve, self._dtype)
                time = sum(map(target.cost.time, trial.nodes))
                if (best is None or time < best[0]) and _runs(target, trial.nodes, {integers: x}):
                    best = time, formula
        _, formula = require(best, f"{node.kind} has no integer form here", node.output)
        emitted = emit_formula(self._op, formula, integers, curve, self._dtype)
        return _Term(emitted, Interval(low, high))

    def _chosen(self, node: Node) -> _Term:
        name, inputs = node.op, node.inputs
        floats = [each for each in inputs if each and each.dtype is DType.FLOAT32]
        is_given = inputs[0] in self._island.sources or is_stored(inputs[0])
        if node.op in SELECTS and not is_given:
            name = require(extreme_of(node), "this select is no minimum or maximum", node.output)
            inputs = floats
        require(not node.activation, f"this {node.kind} has a fused activation", node.output)
        if name == node.op:
            bounds = self._range_of(node)
        else:
            bounds = combined(name, *(self._term(each).range for each in floats))
        is_lone = len(floats) == 1 and not is_stored(floats[0])
        lone = self._quantized(self._term(floats[0])) if is_lone else None
        params = quant_params(lone) if lone else self._params(*bounds)
        assert params is not None
        operands = [self._quantized(self._term(v), params) if v in floats else v for v in inputs]
        like = Value(params.dtype, node.output.shape, None, params.quantization)
        options = node.options if name == node.op else {}
        return _Term(self._op.call(name, *operands, like=like, **options), bounds)

    def _arithmetic(self, node: Node, a: _Term, b: _Term) -> _Term:
        if node.op == "DIV":
            return self._combined("MUL", a, self._reciprocal(b), node.activation)
        if node.op != "SQUARED_DIFFERENCE":
            return self._combined(node.op, a, b, node.activation)
        wanted, self._wanted = self._wanted, None
        gap, self._wanted = self._combined("SUB", a, b), wanted
        return self._combined("MUL", gap, gap)

    def _reciprocal(self, term: _Term) -> _Term:
        if not isinstance(term.content, Value):
            with np.errstate(divide="ignore"):
                return _constant(1 / term.content)
        argument = Value(DType.FLOAT32, term.content.shape)
        node = Builder().node("DIV", [1, argument])
        wanted, self._wanted = self._wanted, None
        result, self._wanted = self._function(term, node, argument), wanted
        return result

    def _combined(self, name: str, a: _Term, b: _Term, activation: int = 0) -> _Term:
        is_square = name == "MUL" and a is b
        exact = squared(a.range) if is_square else combined(name, a.range, b.range)
        bounds, first = exact.clamped(activation), self._quantized(a)
        second, like = first if a is b else self._quantized(b), template(self._params(*bounds))
        result = self._op.call(name, first, second, like=like, **{ACTIVATION: activation})
        return _Term(result, bounds)

    def _leaked(self, node: Node) -> _Term:
        bounds = self._range_of(node)
        like = template(self._params(*bounds))
        operands = [self._quantized(self._term(each)) for each in node.inputs]
        return _Term(self._op.PRELU(*operands, like=like), bounds)

    def _reduced(self, node: Node, term: _Term) -> _Term:
        x, bounds = node.inputs[0], self._range_of(node)
        require(node.op != "SUM" or reduced_count(node) > 0, "it sums a dynamic size", x)
        params = fixed_params(node.op, self._dtype) or self._params(*bounds)
        like = Value(params.dtype, node.output.shape, None, params.quantization)
        operands = [self._quantized(term), *node.inputs[1:]]
        if node.op == "MEAN" and x.rank == node.output.rank == 4 and worked_axes(node) == [1, 2]:
            # With `keep_dims`, LiteRT takes a kernel that adds a bias of up to half a step.
            rows = self._op.clone(node, operands, like=template(params), keep_dims=False)
            return _Term(viewed(self._op, rows, node.output.dims), bounds)
        return _Term(self._op.clone(node, operands, like=like), bounds)
