"""All that happens to the float model before it is quantized."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from circlepass.analysis.dynamic_range import quantized_weights
from circlepass.errors import ModelError
from circlepass.formats import load, pack
from circlepass.ir import DType, Graph, Model, Node, Value
from circlepass.ir.copying import copy_model
from circlepass.ops.lowering import CIRCLE_LOWERINGS, lower
from circlepass.passes.fuse.attention.shrink_fills import ShrinkFills
from circlepass.pipeline import Job, run_job
from circlepass.quantizer.calibration import Calibrator
from circlepass.quantizer.equalization import Outlook, equalize
from circlepass.quantizer.layers import Layer, Role, find_layers, is_activation
from circlepass.quantizer.measuring import Outputs, decibels, outputs_of, worst_noise
from circlepass.quantizer.operators import LOWERED_IN_16_BITS, lower_for_integers
from circlepass.quantizer.precisions import estimated_time, needs_integers, on_integers
from circlepass.quantizer.widths import Typist
from circlepass.report import Report
from circlepass.rewrite import Pass
from circlepass.targets.target import Backend, Target
from circlepass.verify.models import verify_models
from circlepass.verify.verdict import Verification

_MASK_DEPTHS = (12, 24, 48, 96)
_HARMLESS = 50
"""In dB: a mask that is so right is deep enough."""
_STEPS_OF_INT8, _STEPS_OF_INT4 = 127, 20
"""From 0 to a filter's largest weight. Blocks and clipping make 4 bits finer than 7 steps."""


@dataclass(frozen=True)
class Prepared:
    model: Model
    reports: list[Report]
    """That of the pipeline, and then those of lossy passes."""
    equalized: int
    equalizing: Verification


def require_float(model: Model) -> None:
    if model.frozen:
        raise ModelError(f"this model cannot be changed: {model.frozen}")
    for node in model.nodes():
        for value in (*quantized_weights(node), *node.inputs, *node.outputs):
            if value.is_quantized:
                raise ModelError(
                    f"the model is quantized already ({value.name!r} is "
                    f"{value.dtype.name.lower()}): give the float model, or use `circlepass run`"
                )


def prepared(
    original: Model,
    job: Job,
    target: Target,
    bench: Calibrator,
    expected: Outputs,
    max_size: int | None,
) -> Prepared:
    is_static = needs_integers(target)
    first = Job(
        skip=job.skip,
        target=_before_quantizing(target, original) if is_static else job.target,
        oldest_runtime=job.oldest_runtime,
        avoid=job.avoid,
        verify=job.verify,
        inputs=bench.split.first,
        progress=job.progress,
    )
    packed, report = run_job(original, replace(first, input_shapes=job.input_shapes))
    before, lossy = load(packed.to_bytes()), list[Report]()
    del packed
    if is_static:
        lower(before, {op: how for op, how in CIRCLE_LOWERINGS.items() if not target.has(op)})
        before, lossy = _with_shallow_masks(before, first, bench, expected)
    model = copy_model(before)
    _widen_constants(model)
    layers = find_layers(model.entry_graphs)
    wanted = observed(model, target, layers)
    calibration = bench.channels(model, wanted)
    weights = sum(layer.weights.size or 0 for layer in layers)
    steps = _STEPS_OF_INT4 if max_size is not None and max_size < weights else _STEPS_OF_INT8

    def relative_time(node: Node, readers: Sequence[Layer]) -> float:
        quantized = [on_integers(each.node, DType.INT8) for each in readers]
        return estimated_time(target, [node]) / max(estimated_time(target, quantized), 1)

    job.progress("Equalizing")
    count = equalize(layers, calibration.channels, Outlook(is_static, steps, relative_time))
    check = Verification("skipped" if count else "unchanged")
    if count and job.verify:
        check = verify_models(before, model, None, bench.split.first, job.progress)
    if is_static:
        lower_for_integers(model, calibration.histograms, target)
    model.drop_spare()
    return Prepared(load(pack(model).to_bytes()), [report, *lossy], count, check)


def calibrated_nodes(model: Model) -> list[Node]:
    return [node for graph in model.entry_graphs for node in graph.nodes]


def quantizable_graphs(model: Model) -> list[Graph]:
    """Those that a user calls, and their loops. A branch may be one that no sample takes."""
    found = model.entry_graphs
    for graph in found:
        loops = (each for node in graph.nodes if node.op == "WHILE" for each in node.subgraphs)
        found += [each for each in loops if each not in found]
    return found


def observed(model: Model, target: Target, layers: Sequence[Layer]) -> set[Value]:
    """The tensors that some plan may quantize."""
    nodes = calibrated_nodes(model)
    if not needs_integers(target):
        products = [node for each in layers if each.role is Role.PRODUCT for node in each.nodes]
        nodes = [*Typist(target, nodes).widths(dict.fromkeys(products, DType.INT8))]
    return {v for node in nodes for v in (*node.inputs, *node.outputs) if is_activation(v)}


def _with_shallow_masks(
    model: Model, job: Job, bench: Calibrator, expected: Outputs
) -> tuple[Model, list[Report]]:
    """With fills that are only as deep as the scores need. The budget covers what that loses."""
    for depth in _MASK_DEPTHS:
        rule = ShrinkFills()
        rule.shallowest = depth
        packed, report = run_job(model, replace(job, passes=[Pass.of(rule)], verify=False))
        if not report.changed:
            return model, []
        result = load(packed.to_bytes())
        outputs = outputs_of(bench.child, result, bench.split.held_out, bench.kernels)
        if decibels(worst_noise(expected, outputs)) >= _HARMLESS:
            break
    return result, [report]


def _before_quantizing(target: Target, model: Model) -> Target:
    """A target that runs floats would spell out the functions that are better lowered later."""
    if target.for_model(model) is not target:
        return target
    types = deepcopy(target.types)
    types.refused.update({op: set() for op in LOWERED_IN_16_BITS})
    passes = (*target.passes, "remove_exp_from_activations")
    return replace(target, types=types, backend=Backend(), passes=passes)


def _widen_constants(model: Model) -> None:
    """Float16 weights become float32, as which they are read."""
    for graph in model.graphs:
        for node in graph.nodes:
            numbers = node.output.const if node.op == "DEQUANTIZE" else None
            if numbers is not None and not node.output.is_visible:
                graph.redirect(node.output, Value.constant(numbers, node.output.name))
                graph.remove(node)
