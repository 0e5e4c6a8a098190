"""A product of several matrices can be bracketed in any way, and the ways differ in cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import inf, prod

from circlepass.ir import DYNAMIC, DType, Node, Shape, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ops import PRODUCTS, broadcast, padded
from circlepass.passes.common.views import reshaped
from circlepass.rewrite import Patch, Rule, Stage

_MAX_DEPTH = 5
_MAX_FACTORS = 8


@dataclass(frozen=True)
class Factor:
    value: Value
    is_transposed: bool = False

    @property
    def transposed(self) -> Factor:
        return Factor(self.value, not self.is_transposed)


def _operands(node: Node) -> tuple[Factor, Factor] | None:
    """The two factors of a float product that keeps its batch axes."""
    left, right = node.inputs[:2]
    if any(each.dtype is not DType.FLOAT32 or (each.rank or 0) < 2 for each in (left, right)):
        return None
    if node.op == "BATCH_MATMUL":
        return Factor(left, bool(node.option("adj_x"))), Factor(right, bool(node.option("adj_y")))
    depth, rows = right.dims[-1], node.output.dims[:-1]
    batch = left.dims[:-1]
    is_plain = left.dims[-1] == depth and batch == padded(rows, len(batch))
    return (Factor(left), Factor(right, True)) if is_plain and right.rank == 2 else None


def _factors(factor: Factor, depth: int) -> list[Factor]:
    node = factor.value.made_by(*PRODUCTS)
    if node is None or not depth or not factor.value.sole_user or node.activation or node.input(2):
        return [factor]
    if (operands := _operands(node)) is None:
        return [factor]
    if factor.is_transposed:
        operands = operands[1].transposed, operands[0].transposed
    return [each for operand in operands for each in _factors(operand, depth - 1)]


def _cheapest_cuts(shapes: Sequence[Shape], fixed: Sequence[bool]) -> dict[tuple[int, int], int]:
    """For each run of factors, from one to before another, where its last product cuts it."""
    cuts: dict[tuple[int, int], int] = {}

    @cache
    def cost(first: int, end: int) -> float:
        if end - first == 1:
            return 0
        if all(fixed[first:end]):  # That is a new constant, for the rules that merge layers.
            return inf
        batch: Shape = ()
        for shape in shapes[first:end]:
            batch = broadcast(batch, shape[:-2])
        results = abs(prod(batch)) * shapes[first][-2] * shapes[end - 1][-1]
        least, cuts[first, end] = min(
            (cost(first, n) + cost(n, end) + results * shapes[n][-2], n)
            for n in range(first + 1, end)
        )
        return least

    return cuts if cost(0, len(shapes)) < inf else {}


class CheapestOrder(Rule):
    """Multiply a chain of matrices in its cheapest order."""

    name = "order_matrix_products"
    roots = PRODUCTS
    stage = Stage.POLISH
    is_speculative = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if not any(each.made_by(*PRODUCTS) for each in node.inputs[:2]):
            return None
        sides = [_factors(side, _MAX_DEPTH) for side in _operands(node) or ()]
        factors = [each for side in sides for each in side]
        shapes = [_matrix_shape(op, each) for each in factors]
        # At a size that is not known, either order may be the slow one.
        if not 2 < len(factors) <= _MAX_FACTORS or any(DYNAMIC in each[-2:] for each in shapes):
            return None
        cuts = _cheapest_cuts(shapes, [is_unpacked(each.value) for each in factors])
        if not cuts or cuts[0, len(factors)] == len(sides[0]):  # Each side has its own turn.
            return None

        def product(first: int, end: int) -> Factor:
            if end - first == 1:
                return factors[first]
            left, right = product(first, cuts[first, end]), product(cuts[first, end], end)
            return Factor(_multiplied(op, left, right))

        result = product(0, len(factors)).value
        if node.input(2):
            result = op.ADD(result, node.inputs[2])
        return reshaped(op, op.activated(result), node.output.shape)


def _matrix_shape(op: Patch, factor: Factor) -> Shape:
    *batch, rows, columns = factor.value.declared_shape or ()
    return (*batch, columns, rows) if factor.is_transposed else (*batch, rows, columns)


def _multiplied(op: Patch, left: Factor, right: Factor) -> Value:
    is_layer = right.is_transposed and right.value.rank == 2 and is_unpacked(right.value)
    if is_layer and not left.is_transposed:
        return op.FULLY_CONNECTED(left.value, right.value, None, keep_num_dims=left.value.rank != 2)
    return op.BATCH_MATMUL(
        left.value, right.value, adj_x=left.is_transposed, adj_y=right.is_transposed
    )
