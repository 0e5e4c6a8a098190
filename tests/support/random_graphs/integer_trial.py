"""Runs the passes on one random integer model, and judges the result against it and its twin."""

import random

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from circlepass.formats import load, pack
from circlepass.ir.copying import copy_model
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.targets import find_target
from tests.support.random_graphs.quantized import random_quantized, sized
from tests.support.random_graphs.trial import (
    Verdict,
    check_form,
    default_passes,
    named_pipeline,
)

_TARGETS = (
    None,
    "litert",
    "micro",
    "micro",
    "ethos-u55",
    "ethos-u55",
    "ethos-u65",
    "ethos-u85",
    "gpu",
)
_TRIALS, _MORE_TRIALS = 12, 400
_RESOLVERS = {
    "plain kernels": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "XNNPACK": OpResolverType.BUILTIN,
}


def pipelines(seed, format="tflite"):
    """A target's default pipeline, and for some seeds a random set of passes."""
    rng = random.Random(seed)
    name = rng.choice(_TARGETS)
    target = find_target(name, format)
    yield f"the default for {target.name}", default_passes(target), Settings(target, name is None)
    if rng.random() < 0.05:
        yield named_pipeline(rng, format)


def judge(seed, on_reference_run=lambda: None):
    data, twin = random_quantized(seed)
    before, verdict = load(data), Verdict(seed)
    original = _Original(before, data, twin, seed)
    verdict.is_compared = bool(original.expected)
    on_reference_run()
    for label, passes, settings in pipelines(seed):
        names = []
        try:
            model = copy_model(before)
            rewrites = rewrite(model, passes, settings).rewrites
            names = [each.pass_name for each in rewrites]
            verdict.rewrites.update(names)
            if names:
                content = pack(model).to_bytes()
                original.compare(content, any(each.requantizes for each in rewrites))
            if names and seed % 4 == 0:  # A second run takes as long as the first.
                check_form(before, load(content), passes, settings, names)
        except Exception as error:
            fired = ", ".join(dict.fromkeys(names))
            verdict.faults.append(f"{label} ({fired}): {type(error).__name__}: {error}")
    return verdict


class _Original:
    def __init__(self, model, data, twin, seed):
        self._graph, self._data, self._twin = model.main, data, twin
        self._rng = np.random.default_rng(seed)
        self._trials, self.expected = self._drawn(_TRIALS), {}
        for kernels in _RESOLVERS:
            try:
                self.expected[kernels] = _run(data, self._trials, kernels)
            except (RuntimeError, ValueError):
                break

    def compare(self, content, requantizes):
        """The plain kernels must give the same integers, unless a rule said otherwise.

        The last bit of a float can flip a code. XNNPACK rounds in its own way, and a rewrite can
        move an operator into it or out of it. There the twin decides.
        """
        has_floats = any(
            node.op != "DEQUANTIZE" and node.output.dtype.is_float for node in self._graph.nodes
        )
        for kernels in self.expected:
            found = _run(content, self._trials, kernels)
            for output, new in enumerate(found):
                olds = [each[output] for each in self.expected.values()]
                assert (new.shape, new.dtype) in [(v.shape, v.dtype) for v in olds], "another type"
                if any(np.array_equal(*self._codes(output, new, old)) for old in olds):
                    continue
                assert requantizes or has_floats or kernels == "XNNPACK", (
                    f"output {output} has other integers"
                )
                self._hold_against_twin(content, kernels, output)

    def _codes(self, output, *arrays):
        """The last bit of what DEQUANTIZE gives depends on where in the tensor it lies."""
        node = self._graph.outputs[output].made_by("DEQUANTIZE")
        scheme = node and node.inputs[0].quantization
        return [np.rint(each / scheme.scale[0]) if scheme else each for each in arrays]

    def _step(self, output):
        value = self._graph.outputs[output]
        source = node.inputs[0] if (node := value.made_by("DEQUANTIZE")) else value
        return source.quantization.scale[0] if source.is_quantized else 0

    def _hold_against_twin(self, content, kernels, output):
        value, trials = self._graph.outputs[output], self._trials
        for more in (0, _MORE_TRIALS):
            trials = trials + self._drawn(more)
            reals = [[*map(_real, self._graph.inputs, each)] for each in trials]
            exact = (
                _run(self._twin, reals, "XNNPACK")[output].astype(float).reshape(len(trials), -1)
            )
            *olds, after = (
                _rms(_real(value, _run(model, trials, each)[output]).ravel() - exact.ravel())
                for model, each in (*((self._data, k) for k in self.expected), (content, kernels))
            )
            unit = np.sqrt(exact.var(0, ddof=1).mean())
            # An output that never varies is a few numbers, which may each round the other way.
            slack = 0.005 * unit if np.ptp(exact, axis=0).any() else self._step(output)
            if after <= 1.25 * max(olds) + slack + 1e-6:
                return
        raise AssertionError(
            f"output {output}, which varies by {unit:.2g}, goes from {max(olds):.2g} to "
            f"{after:.2g} away from the twin with {kernels}"
        )

    def _drawn(self, count):
        """Two in three as in the calibration, and the third over all codes."""
        return [[self._input(v, n % 3 == 2) for v in self._graph.inputs] for n in range(count)]

    def _input(self, value, is_wide):
        shape, dtype = sized(value), value.dtype.numpy
        if dtype.kind == "f":
            return self._rng.normal(0, 4 if is_wide else 2, shape).astype(dtype)
        if not value.is_quantized:
            return self._rng.integers(0, 2, shape).astype(dtype)
        limits, scheme = np.iinfo(dtype), value.quantization
        if is_wide:
            return self._rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        codes = np.rint(self._rng.normal(scheme.zero_point[0], 2 / scheme.scale[0], shape))
        return codes.clip(limits.min, limits.max).astype(dtype)


def _rms(errors):
    return np.sqrt(np.mean(errors**2))


def _real(value, array):
    if not value.is_quantized:
        return array
    scheme = value.quantization
    return ((array.astype(float) - scheme.zero_point[0]) * scheme.scale[0]).astype(np.float32)


def _run(content, trials, kernels):
    """Each output, with the trials along a new first axis."""
    interpreter = Interpreter(
        model_content=content, num_threads=1, experimental_op_resolver_type=_RESOLVERS[kernels]
    )
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    for detail, array in zip(inputs, trials[0], strict=True):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    results = []
    for arrays in trials:
        for detail, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        results.append([interpreter.get_tensor(each["index"]) for each in outputs])
    return [np.stack(each) for each in zip(*results, strict=True)]
