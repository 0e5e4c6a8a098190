"""Runs the passes on one random model, and judges the result in LiteRT."""

import random
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from circlepass.formats import load, pack
from circlepass.ir import DType
from circlepass.ir.copying import copy_model
from circlepass.ops import ERF
from circlepass.rewrite import Pass
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.rewrite.registry import builtin_passes, select
from circlepass.runtime.reference import has_erf, runnable
from circlepass.targets import find_target
from circlepass.targets.luci import ANY_TARGET
from circlepass.verify.metrics.comparable import with_float_weights
from circlepass.verify.quantized.float_reference import float_reference, integer_values
from tests.support.jitter import jittered_model
from tests.support.random_graphs import random_model

_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-3
"""Of an output's largest magnitude, or of 1. In float16 a formula's constants have 3 digits."""
_ATTEMPTS = 4
_REFERENCE_TRIALS = 12, 300
_PLAIN = {"experimental_op_resolver_type": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}


@dataclass
class Verdict:
    seed: int
    faults: list[str] = field(default_factory=list)
    rewrites: Counter = field(default_factory=Counter)
    is_compared: bool = False
    """False if LiteRT cannot run the model as it was built."""


@cache
def sound_passes():
    """Every pass that keeps the interface, without its lossy forms."""
    return {
        name: Pass(name, each.summary, *(step for step in each.steps if not step.lossy))
        for name, each in builtin_passes().items()
        if not each.is_lossy and not each.changes_interface
    }


def pipelines(seed, format):
    """The default pipeline and a random set of passes, each as (label, passes, settings)."""
    rng = random.Random(seed)
    target = find_target(rng.choice([None, None, None, "litert", "micro", "gpu"]), format)
    yield f"the default for {target.name}", default_passes(target), Settings(target)
    yield named_pipeline(rng, format)


def named_pipeline(rng, format):
    known = sound_passes()
    share = rng.choice([0.05, 0.2, 0.5, 1])
    names = [name for name in known if rng.random() < share or name.startswith("resolve_")]
    if "outline_composites" in names and "inline_composites" in names:
        names.remove(rng.choice(["outline_composites", "inline_composites"]))
    explain = rng.random() < 0.2
    settings = Settings(find_target(None, format), True, explain=explain)
    return f"{len(names)} named passes", [known[name] for name in names], settings


@cache
def default_passes(target):
    return select(None, target)


def judge(seed, on_reference_run=lambda: None):
    """`on_reference_run` tells a watcher that a crash from then on is the passes' fault."""
    data, reference = random_model(seed)
    before, verdict = load(data), Verdict(seed)
    original = _Original(before if reference is data else load(reference), reference, seed)
    verdict.is_compared = bool(original.expected)
    on_reference_run()
    for label, passes, settings in pipelines(seed, before.format):
        names = []
        try:
            model = copy_model(before)
            rewrites = rewrite(model, passes, settings).rewrites
            names = [each.pass_name for each in rewrites]
            verdict.rewrites.update(names)
            if names:
                requantizes = any(each.requantizes for each in rewrites)
                judged = original.widened() if requantizes else original
                content = pack(model).to_bytes()
                after = load(content)
                judged.compare(_content(after, content), requantizes)
                check_form(before, after, passes, settings, names)
        except Exception as error:
            fired = ", ".join(dict.fromkeys(names))
            verdict.faults.append(f"{label} ({fired}): {type(error).__name__}: {error}")
    return verdict


def check_form(before, after, passes, settings, fired):
    """The interface is kept, and a second run changes nothing. It uses `after` up."""
    corrects = "correct_stored_sizes" in fired
    assert _interface(after, corrects) == _interface(before, corrects), "the interface changed"
    if corrects:
        _check_stored_sizes(before, after)
    are_named = any(each.is_requested for each in passes)
    if not are_named and settings.target.name == "litert":
        is_larger = sum(map(len, after.graphs)) > sum(map(len, before.graphs))
        steps = [step for each in passes if each.name in fired for step in each.steps]
        may_add = has_erf(before) or any(getattr(step, "is_speculative", False) for step in steps)
        assert not is_larger or may_add, "there are more operators than before"
    # Named passes may undo each other, as fuse_gelu and decompose_gelu do.
    steps = [step for each in passes for step in each.steps] if are_named else []
    if not any(getattr(step, "once", False) for step in steps):
        operators = _census(after)
        again = [each.pass_name for each in rewrite(after, passes, settings).rewrites]
        assert not again or (steps and _census(after) == operators), f"a second run fires {again}"


def _census(model):
    return Counter(node.op for node in model.nodes())


def _interface(model, corrects):
    """Where a pass `corrects` the sizes stored beside dynamic ones, an output may get others."""

    def shape(value):
        stored = value.carried["stored_shape"]
        return (corrects and not value.is_input and stored.get("shape_signature")) or stored

    return [
        [(v.name, v.dtype, shape(v), v.quantization) for v in values]
        for values in (model.main.inputs, model.main.outputs)
    ]


def _check_stored_sizes(before, after):
    """An output's may change only to what it really is, at the inputs' stored sizes."""
    old, new, inputs = (
        [tuple(each.carried["stored_shape"]["shape"]) for each in values]
        for values in (before.main.outputs, after.main.outputs, after.main.inputs)
    )
    if old != new:
        zeros = [np.zeros(n, v.dtype.numpy) for n, v in zip(inputs, after.main.inputs, strict=True)]
        results = _run(_content(after, pack(after).to_bytes()), zeros, False)
        for was, now, real in zip(old, new, results, strict=True):
            assert now in (was, real.shape), "an output's stored sizes are wrong"


class _Original:
    """What the model computes untouched, with plain kernels and with XNNPACK."""

    def __init__(self, model, data, seed, widens=False):
        self._seed, self._widens = seed, widens
        self._model, self._rng = runnable(model), np.random.default_rng(seed)
        self._content = data if self._model is model else pack(self._model).to_bytes()
        self._size = (1, 2, 3, 3)[seed % 4]  # Of each dynamic dimension.
        self._inputs, self.expected = self._random_inputs(), {}
        is_half = any(value.dtype is DType.FLOAT16 for value in model.main.values)
        self._tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
        for xnnpack in (False, True):
            try:
                self.expected[xnnpack] = _run(self._content, self._inputs, xnnpack)
            except (RuntimeError, ValueError):
                break

    def widened(self):
        """With dynamic-range weights as floats on both sides, so that neither rounds its data."""
        twin = with_float_weights(self._model, {})
        return _Original(twin, pack(twin).to_bytes(), self._seed, widens=True)

    def compare(self, content, requantizes=False):
        """If it `requantizes`, the float reference judges the outputs that integers feed."""
        if self._widens:
            content = pack(with_float_weights(load(content), {})).to_bytes()
        for xnnpack, expected in self.expected.items():
            found = _run(content, self._inputs, xnnpack)
            errors = _errors(expected, found)
            if not xnnpack and True in self.expected:
                # Without XNNPACK, LiteRT can overwrite a reshaped tensor that is still needed.
                errors = np.minimum(errors, _errors(self.expected[True], found))
            is_strict = np.ones(len(errors), bool)
            if requantizes:
                rounded = integer_values(self._model.main)
                is_strict = np.array([each not in rounded for each in self._model.main.outputs])
                for output in np.flatnonzero(~is_strict & (errors > self._tolerance)):
                    self._hold_to_reference(content, xnnpack, output)
            errors = np.where(is_strict, errors, 0)
            if errors.max() > self._tolerance and self._recurs(content, xnnpack, is_strict):
                kernels = "XNNPACK" if xnnpack else "plain kernels"
                raise AssertionError(
                    f"output {errors.argmax()} is off by {errors.max():.2g} with {kernels}"
                )

    def _hold_to_reference(self, content, xnnpack, output):
        """At most a quarter further from it than the original is, plus 0.005 of its spread."""
        value, reference = (
            self._model.main.outputs[output],
            pack(float_reference(self._model)).to_bytes(),
        )
        sides = [*((self._content, each) for each in self.expected), (content, xnnpack)]
        exact, found = [], []
        for count in _REFERENCE_TRIALS:
            for inputs in (self._random_inputs() for _ in range(count)):
                exact.append(_run(reference, inputs, True)[output].astype(float))
                found.append([_real_numbers(value, _run(m, inputs, k)[output]) for m, k in sides])
            ideal = np.stack(exact)
            is_finite = np.abs(ideal) < 1e8
            *olds, new = (
                np.sqrt(np.mean((np.stack(side) - ideal)[is_finite] ** 2))
                for side in zip(*found, strict=True)
            )
            spread = np.sqrt(np.where(is_finite, ideal, 0).var(0, ddof=1).mean())
            if new <= 1.25 * max(olds) + 0.005 * spread + 1e-6:
                return
        raise AssertionError(
            f"output {output} goes from {max(olds):.2g} to {new:.2g} away from the float reference"
        )

    def _recurs(self, content, xnnpack, is_strict):
        """Where a model rounds or quantizes, the last bit can flip a code. So a difference counts
        if it shows on other inputs too, and is beyond what nudging the model's numbers brings.
        """
        count, amount = 0, self._tolerance / 16
        for _ in range(_ATTEMPTS):
            inputs = self._random_inputs()
            expected = _run(self._content, inputs, xnnpack)
            nudged = [
                (x * self._rng.uniform(1 - amount, 1 + amount, x.shape)).astype(x.dtype)
                if x.dtype.kind == "f"
                else x
                for x in inputs
            ]
            twin = pack(jittered_model(self._model, amount, self._rng)).to_bytes()
            noise = _errors(expected, _run(twin, nudged, xnnpack))
            errors = _errors(expected, _run(content, inputs, xnnpack))
            count += (errors > self._tolerance + 4 * np.nan_to_num(noise, posinf=0))[
                is_strict
            ].any()
        return count >= 2

    def _random_inputs(self):
        arrays = []
        for value in self._model.main.inputs:
            shape, dtype = [self._size if n < 0 else n for n in value.shape], value.dtype.numpy
            if dtype.kind == "f":
                arrays.append((2 * self._rng.standard_normal(shape)).astype(dtype))
            else:
                limits = np.iinfo(dtype) if value.quantization else None
                low, high = (limits.min, limits.max) if limits else (0, 2)
                arrays.append(self._rng.integers(low, high, shape).astype(dtype))
        return arrays


def _content(model, data):
    if any(node.is_custom and node.op not in ERF for node in model.nodes()):
        # The target lacks the builtin, so the default pipeline left the custom operator.
        resolving = [each for name, each in sound_passes().items() if name.startswith("resolve_")]
        model = copy_model(model)
        rewrite(model, resolving, Settings(ANY_TARGET))
        return pack(runnable(model)).to_bytes()
    lowered = runnable(model)
    return data if lowered is model else pack(lowered).to_bytes()


def _run(content, inputs, xnnpack):
    interpreter = Interpreter(model_content=content, num_threads=1, **({} if xnnpack else _PLAIN))
    details = interpreter.get_input_details()
    for detail, array in zip(details, inputs, strict=True):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    for detail, array in zip(details, inputs, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def _real_numbers(value, array):
    if not value.is_quantized:
        return array.astype(float)
    return (array.astype(float) - value.quantization.zero_point[0]) * value.quantization.scale[0]


def _errors(expected, found):
    return np.array([_error(old, new) for old, new in zip(expected, found, strict=True)])


def _error(old, new):
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return np.inf
    if old.dtype.kind != "f":
        return float(not np.array_equal(old, new))
    # Plain kernels clamp infinities and XNNPACK does not, so all masks count as one value.
    old, new = (np.clip(each.astype(np.float64), -1e8, 1e8) for each in (old, new))
    gaps = np.where(np.isnan(old), 0, np.nan_to_num(np.abs(new - old), nan=np.inf))
    return gaps.max(initial=0) / np.abs(old[np.abs(old) < 1e8]).max(initial=1)
