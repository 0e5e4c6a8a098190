"""Runs passes, and compares before and after in LiteRT, apart from circlepass's own check."""

import atexit
from functools import cache

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from circlepass.formats import load, pack
from circlepass.rewrite import Rule
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.rewrite.registry import select
from circlepass.runtime.child import Child
from circlepass.runtime.inputs import entries
from circlepass.runtime.reference import runnable
from circlepass.targets import find_target
from circlepass.verify.quantized.distance import ReferenceRun, varied
from tests.support.models import ops_of

SILENT = "no reason"
"""For `assert_stays`: the pattern is not there at all, so `--explain` must give no reason."""


def run_passes(data, passes=None, target=None):
    """The new bytes and the engine's Outcome. `passes` is a name, a list, or None: the default."""
    model = load(data)
    runtime = find_target(target, model.format)
    chosen = select([passes] if isinstance(passes, str) else passes, runtime)
    for step in chosen[0].steps if isinstance(passes, str) else ():
        _check_definition(step)
    outcome = rewrite(model, chosen, Settings(runtime, target is None, explain=True))
    return pack(model).to_bytes(), outcome


@cache
def _check_definition(step):
    if isinstance(step, Rule):
        step.check_definition()


def random_inputs(data, dynamic_size=3):
    rng, arrays = np.random.default_rng(0), []
    for value in load(data).main.inputs:
        shape = [dynamic_size if size < 0 else size for size in value.shape]
        dtype = value.dtype.numpy
        if dtype.kind == "f":
            arrays.append((2 * rng.standard_normal(shape)).astype(dtype))
        elif value.quantization is not None:
            arrays.append(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))
        else:
            arrays.append(rng.integers(0, 2, shape).astype(dtype))
    return arrays


def run(data, inputs, xnnpack=True, interpreter_class=Interpreter):
    """The main graph's outputs. Erf and Circle's own operators are lowered first."""
    plain = {"experimental_op_resolver_type": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}
    content = pack(runnable(load(data))).to_bytes()
    interpreter = interpreter_class(model_content=content, **({} if xnnpack else plain))
    details = interpreter.get_input_details()
    for detail, array in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != np.shape(array):
            interpreter.resize_tensor_input(detail["index"], np.shape(array))
    interpreter.allocate_tensors()
    for detail, array in zip(details, inputs, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def assert_same_values(before, after, inputs=None, tolerance=1e-5):
    """Floats within `tolerance` of each output's largest magnitude; integers exactly."""
    inputs = random_inputs(before) if inputs is None else inputs
    for xnnpack in (False, True):
        for old, new in zip(run(before, inputs, xnnpack), run(after, inputs, xnnpack), strict=True):
            assert (new.shape, new.dtype) == (old.shape, old.dtype)
            if old.dtype.kind == "f":
                size = np.abs(old[np.isfinite(old)]).max(initial=0)
                np.testing.assert_allclose(new, old, rtol=0, atol=tolerance * size)
            else:
                np.testing.assert_array_equal(new, old)


def assert_as_near_to_twin(before, after, inputs=None):
    """At most a quarter further from the float reference of `before` than that is, plus 0.005."""
    models = [runnable(load(each)) for each in (before, after)]
    entry_points = [entries(each) for each in models]
    run = ReferenceRun(_child(), models, entry_points, lambda entry: varied(entry, inputs))
    assert run.distances, "no output varies with the input"
    for each in run.distances.values():
        assert each.is_conclusive and not each.is_too_far, f"the result {each}"


@cache
def _child():
    child = Child()
    atexit.register(child.__exit__, None, None, None)
    return child


def interface(data):
    model = load(data)
    return [
        [(v.name, v.dtype, v.carried["stored_shape"], v.quantization) for v in values]
        for graph in model.entry_graphs
        for values in (graph.inputs, graph.outputs)
    ]


def assert_fires(data, passes, leaves=None, *, target=None, inputs=None, tolerance=1e-5):
    """The passes change the model, leave exactly the operators `leaves`, and keep all else.

    If a rule that requantizes fired, the values are held against the float reference.
    """
    after, outcome = run_passes(data, passes, target)
    reasons = [each.miss.reason for each in outcome.misses] + outcome.notes
    assert outcome.rewrites, reasons or "no pattern matched, and the target needs no decomposition"
    if leaves is not None:
        assert dict(ops_of(after)) == leaves
    assert interface(after) == interface(data)
    if any(each.requantizes for each in outcome.rewrites):
        assert_as_near_to_twin(data, after, inputs)
    else:
        assert_same_values(data, after, inputs, tolerance)
    assert run_passes(after, passes, target)[0] == after, "a second run changes the model"
    return after


def assert_stays(data, passes, because, *, target=None):
    """Nothing is rewritten. `because` is a part of the reason that `--explain` gives."""
    _, outcome = run_passes(data, passes, target)
    assert not outcome.rewrites
    assert not outcome.notes
    reasons = "\n".join(each.miss.reason for each in outcome.misses)
    if because == SILENT:
        assert not reasons
    else:
        assert because and because in reasons
