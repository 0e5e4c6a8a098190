"""Operands of integer arithmetic that need no operator of their own."""

from contextlib import suppress

import numpy as np

from circlepass.ir import Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ops.evaluation import Undefined
from circlepass.ops.integer_kernels import run_kernel
from circlepass.ops.quantization import quant_params
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage

_FINER = 1e-3
"""This is a share of a step. A larger term could tip a sum in other kernels."""


class NegligibleTerm(Rule):
    """A term whose whole range changes no quantized value of the sum counts as 0."""

    roots = ("ADD", "SUB")
    stage = Stage.POLISH
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        result = quant_params(node.output)
        for place in (0, 1):
            term, other = node.inputs[place], node.inputs[1 - place]
            small, large = quant_params(term), quant_params(other)
            if not (result and small and large) or is_stored(term) or is_stored(other):
                return None
            if np.ptp(small.range) > _FINER * result.scale or other.shape != node.output.shape:
                continue
            if term.static_shape is None:  # It may yet broadcast the other.
                continue
            order, integers = (1, -1)[place], large.all_values()
            with suppress(Undefined):
                # The kernel is monotonic, so the ends of the term's range stand for all of it.
                sums = [run_kernel(node, [np.array(e), integers][::order]) for e in small.limits]
                if np.array_equal(sums[0], sums[1]):
                    op.stop_at(term)
                    zero = op.constant(small.zero, term.dtype, term.quantization)
                    return op.clone(node, [zero, other][::order])
        return None


class RequantizedOperand(Rule):
    """These kernels rescale each operand themselves."""

    roots = ("ADD", "MUL", "SUB")
    stage = Stage.POLISH
    numbers = Numbers.REQUANTIZED
    shares = True
    is_speculative = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        operands = [*map(_before_widening, node.inputs)]
        if operands == node.inputs or not quant_params(node.output):
            return None
        result = op.clone(node, operands)
        assert result.producer is not None
        with suppress(Undefined):
            ends = [np.array(params.limits) for params in map(quant_params, operands) if params]
            run_kernel(result.producer, [ends[0][:, None], ends[-1]])
            return result
        return None


def _before_widening(value: Value) -> Value:
    """What a QUANTIZE reads, if it clamps nothing and keeps the type."""
    node = value.made_by("QUANTIZE")
    before, after = node and quant_params(node.inputs[0]), quant_params(value)
    if node is None or not before or not after or before.dtype is not after.dtype:
        return value
    (low, high), (least, most) = before.range, after.range
    is_wider = least - after.scale / 2 <= low and high <= most + after.scale / 2
    return node.inputs[0] if is_wider else value


PASSES = [
    Pass(
        "simplify_integer_operands",
        "Drop a term too small to change a quantized sum and, when named or on an NPU, a needless "
        "QUANTIZE before arithmetic.",
        *(NegligibleTerm, RequantizedOperand),
    )
]
