"""One input for a model, and the outputs that a board must give for it."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from circlepass.errors import ModelError, UsageError
from circlepass.formats import stored_sizes
from circlepass.ir import Array, Model, Node, Value
from circlepass.ir.copying import copy_model
from circlepass.ops import MOVEMENT
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.destination import deploy, fix_sizes
from circlepass.runtime.inputs import entries, generated
from circlepass.runtime.samples import InputSource, Samples
from circlepass.targets.micro.builds import setting

_RUNS_WITH_STATE = 4
_MOST_RUNS = 1024
_COPIES = MOVEMENT | {"QUANTIZE", "DEQUANTIZE"}

# Tolerances, as shares of an output's range. Integer kernels alone need none.
_IN_FLOATS = 1e-4
"""Boards fuse multiplications with additions, and have their own libm."""
_ROUNDED_FLOATS = 1 / 128
"""That small difference can tip a value over to the next quantized one."""
_BY_LITERT = 1 / 16
"""Its integer kernels round differently, which moved one recurrent model by 12 steps of 256."""


@dataclass(frozen=True)
class Expected:
    value: Value
    numbers: Array
    """The elements that the model writes, from the first on."""
    tolerance: float


@dataclass(frozen=True)
class SelfTest:
    inputs: list[tuple[Value, Array]]
    runs: int
    """A model with state gets its input several times, so that the state counts."""
    outputs: list[Expected]
    source: str | None
    """What computed the outputs. None if only the board can run the model."""
    warnings: list[str] = field(default_factory=list)


def self_test(model: Model, given: InputSource | None) -> SelfTest:
    main, runs = model.main, _runs(model)
    candidates = _generated(model) if given is None else _given(model, given)
    if any(node.kind == "ethos-u" for node in model.nodes()):
        return SelfTest([*zip(main.inputs, next(candidates), strict=True)], 1, [], None)
    has_wheel = importlib.util.find_spec("tflite_micro") is not None
    source = "tflite-micro" if has_wheel else "LiteRT's reference kernels"
    try:
        with Child("micro" if has_wheel else "litert") as child:
            tried = _tried(child, model, candidates, runs)
    except RunFailure as failure:
        hint = "" if has_wheel else " (the extra [micro] installs tflite-micro)"
        raise ModelError(f"the model does not run in {source}: {failure}{hint}") from None
    # Saturated outputs would hide a fault.
    arrays, results = max(tried, key=lambda pair: sum(map(_distinct_count, pair[1])))
    warnings = []
    if len(tried) > 1 and all(all(map(np.array_equal, each, results)) for _, each in tried):
        warnings.append("all generated inputs give the same outputs: give a sample with --inputs.")
    if not has_wheel and any(value.is_quantized for value in main.values):
        warnings.append("the self-test is loose without tflite-micro: install the extra [micro].")
    found = dict(zip(main.outputs, results, strict=True))
    outputs = [
        Expected(value, _written(value, found), _tolerance(value, found[value], not has_wheel))
        for value in main.outputs
    ]
    return SelfTest([*zip(main.inputs, arrays, strict=True)], runs, outputs, source, warnings)


def _runs(model: Model) -> int:
    runs = 1 if model.main.is_pure else _RUNS_WITH_STATE
    for node in model.nodes():
        if node.kind == "CIRCULAR_BUFFER":  # It ends a run early, until it has enough frames.
            cycles = 2
            with suppress(ModelError):
                cycles = setting(node, "cycles_max") or cycles
            runs = min(runs * cycles, _MOST_RUNS)
    return runs


def _shapes(model: Model) -> list[tuple[int, ...]]:
    stored = stored_sizes(model.main)
    return [stored.get(value, value.dims) for value in model.main.inputs]


def _generated(model: Model) -> Iterator[list[Array]]:
    fixed = copy_model(model)
    fix_sizes(fixed.main, _shapes(model))
    return ([*inputs.values()] for inputs in generated(entries(fixed)[0]))


def _given(model: Model, source: InputSource) -> Iterator[list[Array]]:
    sample = next((each[None] for each in Samples(source, model) if None in each), None)
    if sample is None:
        raise UsageError("no sample is for the main graph, which alone runs in tflite-micro")
    arrays = [sample[place] for place in range(len(model.main.inputs))]
    for value, array, shape in zip(model.main.inputs, arrays, _shapes(model), strict=True):
        if array.shape != shape:
            raise UsageError(
                f"tflite-micro cannot resize input {value.name!r} "
                f"from {list(shape)} to {list(array.shape)}"
            )
    return iter([arrays])


def _tried(
    child: Child, model: Model, candidates: Iterator[list[Array]], runs: int
) -> list[tuple[list[Array], list[Array]]]:
    """The inputs that the model can run, each with its results."""
    tried, failure = [], None
    for arrays in candidates:
        try:
            tried.append((arrays, deploy(child, model, [arrays] * runs).results[-1]))
        except RunFailure as error:  # Generated numbers may be no valid indices.
            failure = failure or error
    if failure and not tried:
        raise failure
    return tried


def _distinct_count(array: Array) -> int:
    return np.unique(array[np.isfinite(array)]).size


def _written(value: Value, found: dict[Value, Array]) -> Array:
    """Past the number of detections, a detector's outputs hold what the arena held."""
    node = value.made_by("CUSTOM:TFLite_Detection_PostProcess")
    if node is None or node.outputs[-1] is value or node.outputs[-1] not in found:
        return found[value]
    return found[value][:, : int(found[node.outputs[-1]].item(0))]


def _tolerance(value: Value, numbers: Array, is_by_litert: bool) -> float:
    nodes = _upstream(value)
    is_quantized = any(each.is_quantized for node in nodes for each in node.outputs)
    computed = (node for node in nodes if node.op not in _COPIES)
    has_floats = any(each.dtype.is_float for node in computed for each in node.outputs)
    share = (_ROUNDED_FLOATS if is_quantized else _IN_FLOATS) if has_floats else 0
    share = _BY_LITERT if is_quantized and is_by_litert else share
    if value.is_quantized:
        return math.ceil(share * _levels(value))
    if (node := value.made_by("DEQUANTIZE")) and (scheme := node.inputs[0].quantization):
        return max(share * _levels(node.inputs[0]), 0.5) * float(scheme.scale.max(initial=0))
    largest = float(np.abs(numbers[np.isfinite(numbers)]).max(initial=0))
    return share * largest if value.dtype.is_float else 0


def _levels(value: Value) -> int:
    return 1 << min(value.dtype.bits or 8, 16)


def _upstream(value: Value) -> list[Node]:
    """The operators that `value` depends on, with all of those in the graphs that they call."""
    found = [value.producer] if value.producer else []
    seen = set(found)
    for node in found:
        inner = [each for graph in node.subgraphs for each in graph.nodes]
        for other in (*inner, *(each.producer for each in node.inputs)):
            if other is not None and other not in seen:
                seen.add(other)
                found.append(other)
    return found
