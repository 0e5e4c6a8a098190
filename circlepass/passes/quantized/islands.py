"""Float operators between a DEQUANTIZE and a QUANTIZE."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from circlepass.analysis.accuracy import CLOSE, Accuracy
from circlepass.analysis.islands import Island, island_above
from circlepass.analysis.simulation import Numbers as Tensors
from circlepass.analysis.simulation import as_kernels, intended, unrounded
from circlepass.ir import Array, DType, Node, Value
from circlepass.ops import ShapeError
from circlepass.ops.evaluation import Undefined
from circlepass.passes.common.function_rule import Requantized, SameIntegers, has_fault
from circlepass.passes.common.views import passed_on
from circlepass.passes.quantized.moves import MoveAfterQuantizing, MoveBeforeDequantizing
from circlepass.passes.quantized.selects import RoundedExtreme, SameExtreme
from circlepass.passes.quantized.translation import Translation
from circlepass.rewrite import MatchFailure, Numbers, Pass, Patch, Rule, Stage, require
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import as_miss


class WholeIsland(Rule):
    """Computes in the result's own type if that is accurate enough, and else in 16 bits."""

    roots = ("QUANTIZE",)
    stage = Stage.POLISH
    numbers = Numbers.REQUANTIZED
    shares = True

    def __init__(self, *, requested: bool = False) -> None:
        self.only_on_request = requested

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        island = island_above(node)
        if island is None or not (self.only_on_request or has_fault(context.target, island.nodes)):
            return
        miss = MatchFailure("no integer form is close enough to these floats", node.output)
        for dtype in dict.fromkeys([node.output.dtype, DType.INT16]):
            try:
                op = _translated(context, island, dtype)
            except (MatchFailure, ShapeError) as error:
                miss = as_miss(error) if dtype is node.output.dtype else miss
                continue
            with suppress(Undefined, MatchFailure):
                accuracy, numbers = _tried(island, op)
                if accuracy.used(numbers, CLOSE) <= 1:
                    yield op
        yield miss


def _translated(context: Context, island: Island, dtype: DType) -> Patch:
    op = Patch(context, island.nodes[-1])
    old, new = op.root.output, Translation(op, island, dtype).result()
    op.handled.update(island.nodes)
    op.stop_at(*island.sources)
    op.replace(old, passed_on(op, new, old) if new in island.sources else new)
    for node in Region(op).new_nodes:
        fault = context.target.fault(node)
        require(fault is None, str(fault), old)
    return op


def _tried(island: Island, op: Patch) -> tuple[Accuracy, Array]:
    def run(
        how: Callable[[Sequence[Node], Tensors], Tensors], nodes: Sequence[Node], result: Value
    ) -> Callable[[Tensors], Array]:
        return lambda given: how(nodes, given)[result]

    [(old, new)] = op.replacements.items()
    runs = [run(how, island.nodes, old) for how in (intended, unrounded, as_kernels)]
    results, weights = island.measured([*runs, run(as_kernels, Region(op).new_nodes, new)])
    is_number = ~np.isnan(results[0])
    require(weights[:, is_number].any(1).all(), "its result is always NaN", old)
    meant, reference, original, numbers = (each[is_number] for each in results)
    weights = weights[:, is_number] / weights[:, is_number].sum(1, keepdims=True)
    return Accuracy(meant, reference, original, weights), numbers


PASSES = [
    Pass(
        "remove_float_islands",
        "Turn DEQUANTIZE, float operators and QUANTIZE into integer operators. It requantizes "
        "only when named, or for a target that needs it.",
        *(MoveBeforeDequantizing, SameExtreme, RoundedExtreme),
        *(SameIntegers(islands=True, requested=True), SameIntegers(islands=True)),
        *(Requantized(islands=True, requested=True), Requantized(islands=True)),
        *(MoveAfterQuantizing(requested=True), MoveAfterQuantizing()),
        *(WholeIsland(requested=True), WholeIsland()),
    )
]
