"""What rounding alone does to the reference. It can excuse a difference, and is never evidence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from circlepass.ir import Array, Buffer, DType, Graph, Model
from circlepass.ir.copying import copy_model
from circlepass.ops import Builder
from circlepass.runtime.child import RunFailure
from circlepass.runtime.trials import Results, Runner, Trial
from circlepass.verify.closeness import FLOAT16_TOLERANCE, TOLERANCE
from circlepass.verify.comparison import Comparison, Reading

_MARGIN = 4
_JITTERS = 4
_JITTERED_ELEMENTS = 1 << 16


def past_own_rounding(comparison: Comparison, readings: Sequence[Reading]) -> list[Reading]:
    """Those of `readings` that are further off than the reference's own rounding explains.

    The inputs move a little up, and as far down. The mean of the two results is free of the
    function's slope, and so differs from the first result only by rounding, or by a jump.
    """
    rng, left = np.random.default_rng(0), list(readings)
    for _ in range(_JITTERS):
        for kernels in dict.fromkeys(each.kernels for each in left if not each.is_biased):
            failed = {each.trial for each in left if each.kernels == kernels}
            trials = [trial for trial in comparison.expected[kernels] if trial in failed]
            pairs = [[_around(array, rng) for array in trial.inputs] for trial in trials]
            with suppress(RunFailure):
                up, down = (
                    _rerun(comparison.runner, kernels, trials, [[a[n] for a in p] for p in pairs])
                    for n in (0, 1)
                )
                left = [
                    each
                    for each in left
                    if each.kernels != kernels
                    or each.is_biased
                    or not each.gap.excess <= _roughness(comparison, each, up, down) < np.inf
                ]
    return left


def _around(array: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    up = _nudged(array, TOLERANCE / 16, rng)
    if up is array:
        return array, array
    step = np.subtract(up, array, out=np.zeros_like(array), where=np.isfinite(array))
    return up, np.asarray(array - step)


def _roughness(comparison: Comparison, reading: Reading, up: Results, down: Results) -> float:
    trial, output = reading.trial, reading.output
    old, moved = (
        comparison.expected[reading.kernels][trial][output],
        [up[trial][output], down[trial][output]],
    )
    if old.dtype.kind == "f" and all(each.shape == old.shape for each in moved):
        with np.errstate(all="ignore"):
            moved = [np.where(moved[0] == moved[1], moved[0], (moved[0] - old) + moved[1])]
    return sum(comparison.gap(trial, output, old, each, _MARGIN).excess for each in moved)


def past_magnified_rounding(comparison: Comparison, readings: Sequence[Reading]) -> list[Reading]:
    """Those of `readings` that are further off than the whole reference moves when it is nudged.

    A model that quantizes, cancels or picks a maximum turns tiny changes into large ones.
    """
    found: defaultdict[tuple[str, int, int], float] = defaultdict(float)
    for each in readings:
        found[each.kernels, each.trial.way, each.output] += each.gap.excess
    for kernels, results in _variants(comparison, {each.kernels for each in readings}):
        noise: defaultdict[tuple[str, int, int], float] = defaultdict(float)
        for trial, outputs in results.items():
            for output, old in enumerate(comparison.expected[kernels].get(trial, ())):
                gap = comparison.gap(trial, output, old, outputs[output], _MARGIN)
                noise[kernels, trial.way, output] += gap.excess
        for key in [key for key, excess in found.items() if excess < noise[key]]:
            del found[key]
        if not found:
            break
    return [each for each in readings if (each.kernels, each.trial.way, each.output) in found]


def _variants(comparison: Comparison, wanted: set[str]) -> Iterator[tuple[str, Results]]:
    """The reference's results with the other kernels, and with its numbers rounded otherwise."""
    for kernels in sorted(wanted):
        yield from (
            (kernels, each) for name, each in comparison.expected.items() if name != kernels
        )
    rng, model = np.random.default_rng(0), comparison.reference
    has_half = any(v.dtype is DType.FLOAT16 for node in model.nodes() for v in node.inputs)
    for number in range(_JITTERS):
        amount = (-1) ** number * (FLOAT16_TOLERANCE if has_half else TOLERANCE) / 8
        with suppress(RunFailure):
            runner = Runner(comparison.child, jittered_model(model, amount, rng), comparison.ways)
            for kernels in sorted(wanted):
                trials = list(comparison.expected[kernels])
                inputs = [[_nudged(a, amount, rng) for a in trial.inputs] for trial in trials]
                yield kernels, _rerun(runner, kernels, trials, inputs)


def _rerun(runner: Runner, kernels: str, trials: list[Trial], inputs: list[list[Array]]) -> Results:
    moved = [Trial(trial.way, each) for trial, each in zip(trials, inputs, strict=True)]
    return dict(zip(trials, runner.run(kernels, moved).values(), strict=True))


def _nudged(array: Array, amount: float, rng: np.random.Generator) -> Array:
    """Whole numbers stay, since they may be ids, masks or a mask's fill."""
    if array.dtype.kind != "f":
        return array
    factors = np.where(array == np.floor(array), 1, 1 + amount * rng.uniform(-1, 1, array.shape))
    return np.asarray(array * factors).astype(array.dtype)


def jittered_model(model: Model, amount: float, rng: np.random.Generator) -> Model:
    """With its smaller weights, and all that it quantizes, moved by a fraction `amount`."""
    model = copy_model(model)
    for graph in model.graphs:
        graph.changed = True
        for value in graph.values:
            small = value.dtype.is_float and (value.size or 0) <= _JITTERED_ELEMENTS
            array = value.array if small else None
            if array is not None and np.modf(64 * np.modf(array)[0])[0].any():
                value.buffer = Buffer.of(_nudged(array, amount, rng))
        _scale_before_rounding(graph, 1 + amount)
    return model


def _scale_before_rounding(graph: Graph, factor: float) -> None:
    for node in graph.nodes:
        if node.op == "QUANTIZE" and node.inputs[0].dtype is DType.FLOAT32:
            op = Builder()
            graph.remove(node)
            node.inputs = [op.MUL(node.inputs[0], factor, like=node.inputs[0])]
            for each in (*op.nodes, node):
                graph.add(each, node.position)
