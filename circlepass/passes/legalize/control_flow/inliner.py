"""Copies a called graph into a patch, and works out on the way what its arguments settle.

A loop's counters are then constants in each step. So are the places at which the step reads and
writes its lists, and a list that is written step by step becomes one CONCATENATION of the items.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from circlepass.analysis.slices import read_block
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, Array, DType, Graph, Node, Value
from circlepass.ir.constants import dequantized, is_stored
from circlepass.limits import MAX_FOLDED_BYTES, MAX_UNROLLED_OPERATORS
from circlepass.ops import BINARY, VIEWS, Tracer, data, evaluate, infer
from circlepass.ops.shapes import with_size
from circlepass.passes.common.custom import take_over
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.common.views import can_stand_for, sliced
from circlepass.rewrite import Patch, require

_TOO_LONG = f"it would take more than {MAX_UNROLLED_OPERATORS:,} operators"
_UNPACKING = ("DENSIFY", "DEQUANTIZE")


class _Span(NamedTuple):
    source: Value
    start: int
    stop: int


class _Joined(NamedTuple):
    """Spans of other tensors, one after the other along an axis."""

    axis: int
    spans: list[_Span]


class Inliner:
    def __init__(self, op: Patch) -> None:
        self._op = op
        self._constants: dict[Hashable, Value] = {}
        self._results: dict[Hashable, Sequence[Value]] = {}
        """What an operator gave for its operands, so that steps share all that does not change."""
        self._joined: dict[Value, _Joined] = {}
        """These values have no operator until one is needed. Most states of a list never do."""
        self._built: dict[Value, Value] = {}
        self._deferred: dict[Value, Node] = {}
        """The DEQUANTIZE of such a value waits too, since the next step quantizes it again."""
        self._steps = self._folded_bytes = 0

    def call(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        require(graph and len(graph.inputs) == len(arguments), "its subgraphs do not fit it")
        copies = dict(zip(graph.inputs, arguments, strict=True))
        for parameter, argument in copies.items():
            require(_is_alike(parameter, argument), "its subgraph declares other types", argument)

        def copy_of(value: Value) -> Value:
            return copies[value] if value in copies else self._stored(value)

        for node in graph.nodes:
            operands = [copy_of(each) for each in node.inputs]
            if (key := (node, *operands)) not in self._results:
                self._results[key] = self._inlined(node, operands)
            require(len(self._results[key]) == len(node.outputs), "its subgraphs do not fit it")
            copies.update(zip(node.outputs, self._results[key], strict=True))
        require(len(self._op.nodes) <= MAX_UNROLLED_OPERATORS, _TOO_LONG)
        return [copy_of(each) for each in graph.outputs]

    def unrolled(self, loop: Node, state: Sequence[Value]) -> Sequence[Value]:
        while True:
            flags = self.call(loop.option("cond_subgraph"), state)
            goes_on = self._flag(flags[0]) if len(flags) == 1 else None
            require(goes_on is not None, "the number of steps is not constant")
            if not goes_on:
                return state
            self._steps += 1
            require(self._steps <= MAX_UNROLLED_OPERATORS, _TOO_LONG)
            state = self.call(loop.option("body_subgraph"), state)

    def built(self, value: Value) -> Value:
        """`value` as an operand for a new operator."""
        if (unpacking := self._deferred.pop(value, None)) is not None:
            self._emit(unpacking)
        if value not in self._joined:
            return value
        if value not in self._built:
            axis, spans = self._joined[value]
            parts = [self._part(span, axis) for span in spans]
            self._built[value] = parts[0] if len(parts) == 1 else self._join(parts, axis)
        return self._built[value]

    def replace_results(self, call: Node, results: Sequence[Value]) -> None:
        op, news = self._op, dict[Value, Value]()
        require(len(results) == len(call.outputs), "its subgraphs do not fit it")
        for old, result in zip(call.outputs, results, strict=True):
            if not (old.users or old.is_visible):
                continue
            require(_is_alike(old, result), "its subgraph declares other types", old)
            new = self.built(result)
            # Less may be known of a call's result. A copy keeps that from the operators above.
            is_apart = new.shape != old.shape or new in news.values()
            news[old] = self._copy(new) if is_apart or not can_stand_for(new, old) else new
        op.stop_at(*call.inputs)
        take_over(op, news)

    def _copy(self, value: Value) -> Value:
        is_plain = can_reshape_to(value.shape)
        target = value.shape if is_plain else self._op.SHAPE(value, out_type=DType.INT32)
        return self._op.RESHAPE(value, target, like=value)

    def _inlined(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.op == "WHILE":
            return self.unrolled(node, operands)
        if node.op == "IF":
            flag = self._flag(operands[0])
            require(flag is not None, "it holds an IF that has to stay")
            return self.call(
                node.option("then_subgraph" if flag else "else_subgraph"), operands[1:]
            )
        require(not node.intermediates, "it holds what cannot be copied")
        draft = _draft(node, operands)
        if shortcut := self._folded(draft) or self._forwarded(draft) or self._moved(draft):
            return shortcut
        if draft.op == "DEQUANTIZE" and operands[0] in self._joined:
            self._deferred[draft.output] = draft
        else:
            self._emit(draft)
        return draft.outputs

    def _emit(self, node: Node) -> None:
        node.inputs = [self.built(each) for each in node.inputs]
        if node.op in BINARY or node.op == "SELECT_V2":
            self._narrow_constants(node)
        self._op.nodes.append(node)

    def _flag(self, value: Value) -> bool | None:
        number = self.built(value).scalar if value.size == 1 else None
        return None if number is None else bool(number)

    def _stored(self, value: Value) -> Value:
        """One copy of a called graph's constant serves all steps."""
        if value and value not in self._constants:
            details = value.quantization and value.quantization.details
            is_plain = value.buffer is not None or value.size == 0
            require(is_plain and not (value.pinned or details), "it holds what cannot be copied")
            fields = value.quantization, value.buffer, value.sparsity
            self._constants[value] = Value(value.dtype, value.shape, None, *fields)
        return self._constants.get(value, value)

    def _constant(self, numbers: Array, like: Value) -> Value:
        self._folded_bytes += numbers.nbytes
        require(self._folded_bytes <= MAX_FOLDED_BYTES, "its constants would be too large")
        key = like.dtype, like.quantization, numbers.shape, numbers.tobytes()
        if key not in self._constants:
            self._constants[key] = self._op.constant(numbers, like.dtype, like.quantization)
        return self._constants[key]

    def _folded(self, node: Node) -> list[Value] | None:
        """The results as constants, if the operands or their sizes settle them."""
        if node.op in _UNPACKING or not all(each.size for each in node.outputs):
            return None
        operands = [self.built(v) if self._is_constant(v) else v for v in node.inputs]
        if node.op in VIEWS and is_stored(operands[0]) and _keeps_scale(node):
            return [viewed(self._op, operands[0], node.output.dims)]
        arrays = None
        if all(v.is_const for v in operands if v) and not node.output.is_quantized:
            arrays = evaluate(node, [each.const for each in operands])
        elif node.output.dtype in (DType.INT32, DType.INT64) and len(node.outputs) == 1:
            sizes = Tracer().known(node.output)
            arrays = [np.reshape(sizes, node.output.dims)] if sizes else None
        if not arrays and node.op in _ON_FIRST_STATE and is_stored(operands[0]):
            arrays = _ON_FIRST_STATE[node.op](node, operands[0])
        return [*map(self._constant, arrays, node.outputs)] if arrays else None

    def _is_constant(self, value: Value) -> bool:
        joined = self._joined.get(value)
        return joined is not None and all(each.source.is_const for each in joined.spans)

    def _forwarded(self, node: Node) -> list[Value] | None:
        """An operand that is the result already. Converters hand a quantized state on as floats."""
        source = node.input(0)
        if node.op == "QUANTIZE" and (unpacking := source.made_by("DEQUANTIZE")):
            source = unpacking.inputs[0]
        elif node.op not in (*VIEWS, "BROADCAST_TO"):
            return None
        is_same = source.static_shape == node.output.shape and _is_alike(source, node.output)
        return [source] if is_same and source.shape is not None else None

    def _moved(self, node: Node) -> list[Value] | None:
        """The results of an operator that cuts or joins tensors along one axis."""
        if node.op == "CONCATENATION":
            return self._concatenated(node)
        if node.op == "DYNAMIC_UPDATE_SLICE":
            return self._updated(node)
        pieces = [self._cut(each) for each in node.outputs if _keeps_scale(node)]
        return [each for each in pieces if each] if pieces and all(pieces) else None

    def _cut(self, result: Value) -> Value | None:
        if (block := read_block(result)) is None or result.dims.count(DYNAMIC) > 1:
            return None
        whole = block.source
        axes = [n for n, size in enumerate(whole.dims) if size != block.size[n]]
        if len(axes) > 1:
            return None
        for axis in axes:
            start = block.begin[axis]
            whole = self._lazy(
                whole, axis, self._spans(whole, axis, start, start + block.size[axis])
            )
        if whole.shape == result.shape:
            return whole
        return viewed(self._op, self.built(whole), result.dims)

    def _concatenated(self, node: Node) -> list[Value] | None:
        axis = node.option("axis") % (node.output.rank or 1)
        is_plain = all(each.shape and _is_alike(each, node.output) for each in node.inputs)
        if node.activation or not is_plain or node.output.dims[axis] <= 0:
            return None
        spans = [span for v in node.inputs for span in self._spans(v, axis, 0, v.dims[axis])]
        return [self._lazy(node.output, axis, spans)]

    def _updated(self, node: Node) -> list[Value] | None:
        whole, part, starts = node.inputs
        starts = self.built(starts)
        if not (whole.size and part.size and starts.ints and part.rank == whole.rank):
            return None
        axes = [n for n, size in enumerate(whole.dims) if size != part.dims[n]] or [0]
        if len(axes) > 1 or not (_is_alike(whole, part) and _is_alike(whole, node.output)):
            return None
        length, count = whole.dims[axis := axes[0]], part.dims[axis]
        start = max(min(starts.ints[axis], length - count), 0)  # The kernel clamps it.
        cuts = (whole, 0, start), (part, 0, count), (whole, start + count, length)
        spans = [span for v, a, b in cuts for span in self._spans(v, axis, a, b)]
        return [self._lazy(whole, axis, spans)]

    def _spans(self, value: Value, axis: int, start: int, stop: int) -> list[_Span]:
        """Where the elements from `start` to `stop` come from."""
        joined = self._joined.get(value)
        if joined is None or joined.axis != axis:
            return [_Span(self.built(value), start, stop)] if start < stop else []
        found, place = [], 0
        for source, first, last in joined.spans:
            low, high = max(first, first + start - place), min(last, first + stop - place)
            if low < high:
                found.append(_Span(source, low, high))
            place += last - first
        return found

    def _lazy(self, like: Value, axis: int, spans: list[_Span]) -> Value:
        shape = with_size(like.dims, axis, sum(each.stop - each.start for each in spans))
        value = Value(like.dtype, shape, quantization=like.quantization)
        self._joined[value] = _Joined(axis, spans)
        return value

    def _part(self, span: _Span, axis: int) -> Value:
        source, start, stop = span
        if stop - start == source.dims[axis]:
            return source
        if (numbers := source.const if source.producer else source.array) is not None:
            return self._constant(numbers.take(range(start, stop), axis), source)
        return sliced(self._op, source, axis, start, stop - start)

    def _join(self, parts: list[Value], axis: int) -> Value:
        if all(each.is_const for each in parts):
            return self._constant(
                np.concatenate([np.asarray(v.const) for v in parts], axis), parts[0]
            )
        return self._op.CONCATENATION(*parts, axis=axis)

    def _narrow_constants(self, node: Node) -> None:
        """Let broadcasting repeat a first state, since GPUs mistake a constant that has a batch."""
        if not any(v.shape == node.output.shape and not is_stored(v) for v in node.inputs):
            return
        for place, value in enumerate(node.inputs):
            numbers = value.const
            if numbers is None or value.size == 1 or value.dtype is DType.BOOL:
                continue
            if value.scalar is not None:
                node.inputs[place] = self._constant(np.asarray(numbers.flat[0]), value)
            elif node.op in BINARY and numbers.ndim == 2 and (numbers == numbers[0]).all():
                node.inputs[place] = self._constant(numbers[0], value)


def _draft(node: Node, operands: list[Value]) -> Node:
    """A copy of `node` on `operands`, whose shapes may say more than the called graph's do."""
    results = [Value(each.dtype, None, None, each.quantization) for each in node.outputs]
    draft = Node(node.op, operands, results, node.options, version=node.version)
    inferred = infer(draft)
    require(not inferred or len(inferred) == len(results), f"its {node.kind} is malformed")
    for place, result in enumerate(results):
        result.shape = inferred[place].shape if inferred else node.outputs[place].shape
        result.producer = draft
    return draft


def _is_alike(first: Value, second: Value) -> bool:
    """Whether the same bytes mean the same numbers in both."""
    is_scaled_alike = first.dtype.is_float or first.quantization == second.quantization
    return first.dtype is second.dtype and is_scaled_alike


def _keeps_scale(node: Node) -> bool:
    scheme = data(node).quantization
    is_alike = all(_is_alike(data(node), each) for each in node.outputs)
    return is_alike and not (scheme and not scheme.per_tensor)


def _quantized(node: Node, x: Value) -> list[Array] | None:
    """Kernels divide and break ties in different ways, so no element may be near a tie."""
    scheme, dtype = node.output.quantization, node.output.dtype.numpy
    if scheme is None or dtype is None or not (scheme.per_tensor and x.is_const):
        return None
    steps, limits = np.asarray(x.const, np.float64) / scheme.scale[0], np.iinfo(dtype.name)
    if not (np.abs(steps % 1 - 0.5) > 2**-21 * np.abs(steps)).all():
        return None
    return [np.clip(np.round(steps) + scheme.zero_point[0], limits.min, limits.max)]


def _bias_alone(node: Node, x: Value) -> list[Array] | None:
    """Whatever its weights are, a layer makes its bias of zeros."""
    bias, scheme = node.input(2), node.output.quantization
    numbers = x.const if x.is_const else dequantized(x.array, x.quantization)
    if numbers is None or numbers.any() or node.activation or not node.inputs[1].is_quantized:
        return None
    if node.output.is_quantized:  # Kernels differ in how they round a bias.
        is_zero = not bias or (bias.array is not None and not bias.array.any())
        return [np.full(node.output.dims, scheme.zero_point[0])] if scheme and is_zero else None
    result = bias.const if bias else np.zeros(())
    return None if result is None else [np.broadcast_to(result, node.output.dims)]


_ON_FIRST_STATE = {"QUANTIZE": _quantized, "FULLY_CONNECTED": _bias_alone}
"""Constant folding does not evaluate these, and a GPU leaves them to the CPU."""
