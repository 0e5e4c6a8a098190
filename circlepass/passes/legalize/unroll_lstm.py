"""UNIDIRECTIONAL_SEQUENCE_LSTM, step by step."""

import numpy as np

from circlepass.ir import ABSENT, Activation, DType
from circlepass.ops import CLAMPS
from circlepass.passes.common.views import joined, sliced
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, MatchFailure
from circlepass.rewrite.weights import stored_like

_MAX_STEPS = 2048
_EPSILON = 1e-8
"""The kernel uses this epsilon in layer normalization."""

# Where each gate's tensors lie among the inputs, in the order input, forget, cell, output.
_INPUT_WEIGHTS = range(1, 5)
_STATE_WEIGHTS = range(5, 9)
_PEEPHOLES = (9, 10, None, 11)
_BIASES = range(12, 16)
_PROJECTION = (16, 17)
_STATES = (18, 19)
_NORM_WEIGHTS = range(20, 24)
_INPUT, _FORGET, _CELL, _OUTPUT = range(4)


class _Cell:
    """Builds the steps. They share the weights, and ABSENT stands for a state of zeros.

    Each step keeps rank 3, below which Android's GPU delegate takes no SLICE.
    """

    def __init__(self, op: Patch, node: Node) -> None:
        self.op, self.node = op, node
        self.activation = op.take_activation(node)
        # Without weights of its own (CIFG), the input gate is 1 minus the forget gate.
        has_input_gate = bool(node.input(_INPUT_WEIGHTS[_INPUT]))
        self.gates = range(_INPUT if has_input_gate else _FORGET, _OUTPUT + 1)
        self.is_normalised = bool(node.input(_NORM_WEIGHTS[_FORGET]))
        self.state_weights = self.stacked(_STATE_WEIGHTS)
        self.output = self.memory = ABSENT

    def stacked(self, positions: range) -> Value:
        parts = [self.node.input(positions[gate]) for gate in self.gates]
        for part in parts:
            require(part.is_const, "the weights are not float constants", part or None)
        numbers = np.concatenate([np.asarray(part.const) for part in parts])
        all_half = all(part.producer for part in parts)
        return stored_like(self.op, numbers, parts[0]) if all_half else self.op.constant(numbers)

    def from_inputs(self, x: Value) -> Value:
        """What the input adds to the gates, for all steps in one product."""
        bias = None if self.is_normalised else self.stacked(_BIASES)
        return self._dense(x, self.stacked(_INPUT_WEIGHTS), bias)

    def _dense(self, x: Value, weights: Value, bias: Value | None = None) -> Value:
        return self.op.FULLY_CONNECTED(x, weights, bias, keep_num_dims=True)

    def step(self, sums: Value) -> Value:
        op = self.op
        if self.output:
            sums = op.ADD(sums, self._dense(self.output, self.state_weights))
        # The GPU confuses the pieces of a SPLIT that meet again.
        width = sums.dims[2] // len(self.gates)
        raw = {gate: sliced(op, sums, 2, n * width, width) for n, gate in enumerate(self.gates)}
        forget = op.LOGISTIC(self._gate(_FORGET, raw))
        admit = op.LOGISTIC(self._gate(_INPUT, raw)) if _INPUT in raw else op.SUB(1, forget)
        memory = op.MUL(admit, self._activated(self._gate(_CELL, raw)))
        if self.memory:
            memory = op.ADD(memory, op.MUL(forget, self.memory))
        self.memory = self._clipped(memory, "cell_clip")
        self.output = op.MUL(op.LOGISTIC(self._gate(_OUTPUT, raw)), self._activated(self.memory))
        weights, bias = map(self.node.input, _PROJECTION)
        if weights:
            self.output = self._clipped(self._dense(self.output, weights, bias), "proj_clip")
        return self.output

    def _gate(self, gate: int, raw: dict[int, Value]) -> Value:
        op, total, position = self.op, raw[gate], _PEEPHOLES[gate]
        if position and self.memory and (peephole := self.node.input(position)):
            total = op.ADD(total, op.MUL(self.memory, peephole))
        if not self.is_normalised:
            return total
        centred = op.SUB(total, op.MEAN(total, [2], keep_dims=True))
        variance = op.MEAN(op.MUL(centred, centred), [2], keep_dims=True)
        normal = op.MUL(centred, op.RSQRT(op.ADD(variance, _EPSILON)))
        scale, bias = (self.node.input(each[gate]) for each in (_NORM_WEIGHTS, _BIASES))
        return op.ADD(op.MUL(normal, scale), bias)

    def _activated(self, x: Value) -> Value:
        return self.op.call(Activation(self.activation).name, x)

    def _clipped(self, x: Value, option: str) -> Value:
        limit = self.node.option(option)
        return self.op.MAXIMUM(self.op.MINIMUM(x, limit), -limit) if limit > 0 else x


class UnrolledLstm(Lowering):
    """Unroll a float UNIDIRECTIONAL_SEQUENCE_LSTM into FULLY_CONNECTED and elementwise steps."""

    name = "unroll_unidirseqlstm"
    lossy = "the state starts at zero on every run, where it was kept from one run to the next"

    def pattern(self, x: Expr) -> Expr:
        return ops.UNIDIRECTIONAL_SEQUENCE_LSTM(x, ...).named("node")

    def replacement(self, op: Patch, x: Value, node: Node) -> Value:
        require(x.dtype is DType.FLOAT32, "the cell is not float32", x)
        if x.shape is None or len(x.shape) != 3 or node.output.shape is None:
            raise MatchFailure("the input is not of rank 3", x)
        axis = 0 if node.option("time_major") else 1
        steps = x.shape[axis]
        require(0 < steps <= _MAX_STEPS, f"it takes a fixed number of steps up to {_MAX_STEPS}", x)
        self._check_cell(node)
        op.take_state(node)
        op.stop_at(*node.inputs)
        cell = _Cell(op, node)
        sums = cell.from_inputs(x)
        outputs = [cell.step(sliced(op, sums, axis, step, 1)) for step in range(steps)]
        return joined(op, outputs, axis)

    def _check_cell(self, node: Node) -> None:
        # Given no activation, LiteRT's kernel skips the cell state altogether.
        known = (Activation.TANH, *CLAMPS)
        require(node.activation in known, "the cell's activation is neither TANH nor a RELU")
        require(not node.option("diagonal_recurrent_tensors"), "the state weights are diagonal")
        for state in map(node.input, _STATES):
            is_own = state.is_variable and state.sole_user is node and not state.is_input
            require(is_own and state.buffer is None, "the state is not the cell's alone", state)
        for value in filter(None, node.inputs):
            require(value.dtype is DType.FLOAT32, "the weights are quantized", value)
