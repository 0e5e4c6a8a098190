"""Writes a chain of TRANSPOSEs and RESHAPEs with one TRANSPOSE, or with none."""

from __future__ import annotations

from collections.abc import Iterator

from circlepass.analysis.axes import MOVERS, Order, by_axis, joined, order_after, permuted
from circlepass.analysis.symbols import Symbols, plain_shape
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import Node, Shape, Value
from circlepass.ops import Loop, loops_of
from circlepass.passes.common.views import passed_on, stand_in
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage

_LONGEST_CHAIN = 6
_FAST_RANK = 4
"""Every runtime transposes up to this rank."""


class ShortenChain(Rule):
    roots = MOVERS
    stage = Stage.POLISH  # It changes ranks, which can hide a TRANSPOSE from BATCH_MATMUL.
    numbers = Numbers.EXACT
    is_speculative = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        chain = chain_to(node)
        while len({each.op for each in chain}) == 2:
            if result := _shortened(op, chain):
                op.stop_at(*(value for each in chain for value in each.inputs[1:]))
                return result
            del chain[0]
        return None


def chain_to(last: Node) -> list[Node]:
    """`last`, and before it the movers that serve only it."""
    chain = [last]
    while len(chain) < _LONGEST_CHAIN:
        value = chain[0].inputs[0]
        if not value.sole_user or not (above := value.made_by(*MOVERS)):
            break
        chain.insert(0, above)
    return chain


def _shortened(op: Patch, chain: list[Node]) -> Value | None:
    source, old, symbols = chain[0].inputs[0], chain[-1].output, Symbols()
    order = order_after(chain, symbols)
    first, last = symbols.shape(source), symbols.shape(old)
    if first is None or order is None or last is None:
        return None
    if len(order) <= 1:
        return passed_on(op, source, old) if first == last else stand_in(op, source, old)
    transposes = [node for node in chain if node.op == "TRANSPOSE"]
    highest_rank = max(_FAST_RANK, *(node.output.rank or 0 for node in transposes))
    for shape, axes in _single_transposes(order, first, last):
        before, after = shape != first, permuted(shape, axes) != last
        is_shorter = 1 + before + after < len(chain) + (len(transposes) > 1)
        needed = [each for each, is_needed in ((shape, before), (last, after)) if is_needed]
        if is_shorter and len(shape) <= highest_rank and all(map(_can_reshape_to, needed)):
            value = op.RESHAPE(source, plain_shape(shape)) if before else source
            if after:
                return stand_in(op, op.TRANSPOSE(value, axes), old)
            return op.TRANSPOSE(value, axes, like=old)
    return None


def _can_reshape_to(sizes: Shape) -> bool:
    return can_reshape_to(plain_shape(sizes))


def _single_transposes(order: Order, first: Shape, last: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Shapes with permutations that give `order`: those that save a RESHAPE come first."""
    if (axes := _permutation_of(first, order, last)) is not None:
        yield first, axes
    groups = by_axis(order, last)
    if groups is not None and all(len(group) <= 1 for group in groups):
        yield gathering([group[0] if group else Loop(1, 0) for group in groups])
    yield gathering(order)


def gathering(loops: Order) -> tuple[Shape, Shape]:
    """The shape and permutation whose result has one axis for each of `loops`."""
    stored = sorted(range(len(loops)), key=lambda i: (loops[i].size > 1, -loops[i].stride))
    return tuple(loops[i].size for i in stored), tuple(map(stored.index, range(len(loops))))


def _permutation_of(shape: Shape, order: Order, wanted: Shape) -> Shape | None:
    """A permutation that puts `shape` in `order`, with axes of size 1 where `wanted` has them."""
    loops = loops_of(shape)
    axes = [
        axis
        for size, stride in order
        for axis, loop in enumerate(loops)
        if loop.size > 1 and stride <= loop.stride < stride * size
    ]
    if joined(loops[axis] for axis in axes) != order:
        return None
    places = [place for place, size in enumerate(wanted) if size == 1]
    for axis, size in enumerate(shape):
        if size == 1:
            axes.insert(places.pop(0) if places else 0, axis)
    return tuple(axes)


PASSES = [
    Pass(
        "remove_unnecessary_transpose",
        "Write a chain of TRANSPOSEs and RESHAPEs with one TRANSPOSE, or with none.",
        ShortenChain,
        ShortenChain().at_any_cost(),
    )
]
