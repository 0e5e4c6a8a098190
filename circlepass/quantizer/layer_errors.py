"""Follows the error along a quantized graph, by pairing its tensors with the float model's.

A quantizer may rename, fuse or rescale tensors. So names and neighbours only suggest a pair, and
the numbers that both models compute decide.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from circlepass.formats import tensor_numbers
from circlepass.ir import Array, Model, Node, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ops import LAYERS, VIEWS, data
from circlepass.ops.quantization import quant_params
from circlepass.quantizer.layers import FILL
from circlepass.quantizer.measuring import decibels, fed_inputs, noise_of
from circlepass.report.comparison import LayerError
from circlepass.runtime.child import Child
from circlepass.runtime.given import Given
from circlepass.runtime.inputs import Entry, entries
from circlepass.runtime.sampling import sample
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify.metrics.comparable import as_stored
from circlepass.verify.metrics.comparison import work_of

_ELEMENTS, _SAMPLES, _HEAVY_SAMPLES, _HEAVY = 2048, 8, 2, 1 << 27
_CONVERSIONS = "QUANTIZE", "DEQUANTIZE"
_EQUALIZED, _LEAST_PER_CHANNEL = "/equalized", 2
"""`quantize` adds this to the name of a tensor whose channels it has rescaled."""
_RECOGNIZABLE = 0.25
"""With more noise, its numbers alone do not show which tensor it is."""
_NOTABLE, _RECOVERY = 0.03, 20
"""Notable noise of which so little reaches the next layers is a rescaling, or a harmless clamp."""
_SLIGHT_RECOVERY = 2
"""The same for a pair that only its numbers suggest, a float operator, or an average."""
_ROUNDING = 1e-10
_AVERAGES = "MEAN", "SUM", "AVERAGE_POOL_2D"


class _Match(NamedTuple):
    value: Value
    noise: float
    is_guess: bool = False
    """Neither a name nor a neighbour suggested it."""


def layer_errors(
    child: Child, reference: Model, other: Model, samples: Sequence[Given]
) -> list[LayerError]:
    """`other` is called like `reference`. Empty if the interpreter cannot show inner tensors."""
    models = [as_stored(each, child.runtime) for each in (reference, other)]
    count = _HEAVY_SAMPLES if work_of(reference) > _HEAVY else _SAMPLES
    found: list[LayerError] = []
    for ours, theirs in zip(*map(entries, models), strict=True):
        feeding = [each for each in samples if ours.signature in each][:count]
        expected = _observed(child, models[0], ours, feeding)
        actual = _observed(child, models[1], theirs, feeding) if expected else {}
        found += _errors(theirs, _Matcher(expected, actual).matches(ours, theirs))
    return found


def precision_of(node: Node) -> str:
    """The type of its data, and that of its weights where that is another."""
    value = node.output if node.op == "QUANTIZE" else data(node)
    weights = node.input(1) if node.op in LAYERS or node.op == "EMBEDDING_LOOKUP" else None
    if node.op == "EMBEDDING_LOOKUP":
        value = node.output
    if weights and is_unpacked(weights) and weights.producer:
        weights = weights.producer.inputs[0]
    name = value.dtype.name.lower()
    if not weights or weights.dtype is value.dtype:
        return name
    return f"{name} with {weights.dtype.name.lower()} weights"


def _observed(
    child: Child, model: Model, entry: Entry, samples: Sequence[Given]
) -> dict[Value, Array]:
    """Some real numbers of each tensor, at places that depend only on its size."""
    numbers = tensor_numbers(entry.graph)
    values = [*entry.graph.inputs, *(v for node in entry.graph.nodes for v in node.outputs if v)]
    values = [v for v in values if (v.dtype.is_float or quant_params(v)) and not is_unpacked(v)]
    wanted = {Trial(0, fed_inputs(entry, each)): [numbers[v] for v in values] for each in samples}
    seen = Runner(child, model, [entry]).observe(wanted, _ELEMENTS) if wanted else []
    found = {}
    for value in values:
        if seen and all(numbers[value] in each for each in seen):
            array = np.concatenate([each[numbers[value]].reshape(-1) for each in seen])
            params = quant_params(value)
            found[value] = np.asarray(params.numbers(array) if params else array, np.float32)
    return found


class _Matcher:
    def __init__(self, expected: dict[Value, Array], actual: dict[Value, Array]) -> None:
        self._expected = {
            value: array
            for value, array in expected.items()
            if array.size and np.abs(array).max() < FILL and array.var() > 0
        }
        self._actual = actual
        self._named = {value.name: value for value in expected if value.name}
        self._by_length: dict[int, list[Value]] = defaultdict(list)
        for value, array in self._expected.items():
            self._by_length[array.size].append(value)
        self._units = cache(self._unit_vectors)

    def matches(self, ours: Entry, theirs: Entry) -> dict[Value, _Match]:
        """Find the float tensor for each tensor of `theirs` that has one."""
        known = dict(zip(theirs.inputs.values(), ours.inputs.values(), strict=True))
        found = {v: _Match(e, self._noise(e, v)) for v, e in known.items() if v.is_quantized}
        outputs = dict(zip(theirs.outputs.values(), ours.outputs.values(), strict=True))
        for node in theirs.graph.nodes:
            for value in filter(self._actual.__contains__, node.outputs):
                hints = [*self._hints(node, value, known)]
                if (match := outputs.get(value) or self._best(value, hints)) is not None:
                    known[value] = match
                    found[value] = _Match(match, self._noise(match, value), match not in hints)
        return {value: each for value, each in found.items() if each.noise < np.inf}

    def _hints(self, node: Node, value: Value, known: dict[Value, Value]) -> Iterator[Value]:
        name = value.name or ""
        yield from filter(None, map(self._named.get, (name, name.replace(_EQUALIZED, ""))))
        for source in filter(None, map(known.get, node.inputs)):
            if node.op in _CONVERSIONS:
                yield source
            yield from (v for user in source.users if user.op == node.op for v in user.outputs)

    def _best(self, value: Value, hints: Sequence[Value]) -> Value | None:
        noises = {each: self._noise(each, value) for each in hints if _is_alike(each, value)}
        least = min(noises.values(), default=np.inf)
        array = np.nan_to_num(self._actual[value]).clip(-FILL, FILL)
        if candidates := self._by_length.get(array.size):
            likeness = self._units(array.size) @ (array - array.mean())
            # A tensor and its multiples are equally alike, so the noise chooses among the best.
            for each in (candidates[n] for n in np.argsort(-likeness, kind="stable")[:6]):
                if (noise := self._noise(each, value)) < min(least / 2, _RECOGNIZABLE):
                    noises[each] = noise
        return min(noises, key=noises.__getitem__, default=None)

    def _unit_vectors(self, length: int) -> Array:
        rows = np.stack([self._expected[each] for each in self._by_length[length]])
        rows -= rows.mean(1, keepdims=True)
        return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30))

    def _noise(self, ours: Value, theirs: Value) -> float:
        wanted, got = self._expected.get(ours), self._actual.get(theirs)
        if wanted is None or got is None or wanted.size != got.size:
            return np.inf
        if _EQUALIZED in (theirs.name or "") and _EQUALIZED not in (ours.name or ""):
            return _noise_past_gains(wanted, got, theirs)
        return noise_of([(wanted, got)])


def _noise_past_gains(wanted: Array, got: Array, value: Value) -> float:
    """The noise that is left once each channel has the factor that fits it best."""
    if not value.size or not value.shape or got.size < _LEAST_PER_CHANNEL * value.shape[-1]:
        return np.inf
    channels = np.resize(sample(np.arange(value.size), _ELEMENTS) % value.shape[-1], got.size)
    gains = np.bincount(channels, wanted * got) / np.bincount(channels, got * got).clip(1e-30)
    # Each factor also absorbs the noise of one element.
    return noise_of([(wanted, got * gains[channels])]) * len(got) / (len(got) - len(gains))


def _is_alike(ours: Value, theirs: Value) -> bool:
    """Whether both have the same layout, as far as their shapes tell."""
    shapes = [[size for size in each.dims if size != 1] for each in (ours, theirs)]
    return ours.size is None or theirs.size is None or shapes[0] == shapes[1]


def _is_reduced(node: Node) -> bool:
    """Whether it averages many elements, which changes the SNR although nothing is lost."""
    sizes = data(node).size, node.output.size
    return node.op in _AVERAGES or bool(sizes[0] and sizes[1] and sizes[0] >= 8 * sizes[1])


def _credible(nodes: Sequence[Node], matches: dict[Value, _Match]) -> dict[Value, float]:
    """The noises, without those that show two different tensors and no loss."""
    least: dict[Value, float] = {}
    for each in matches.values():
        least[each.value] = min(each.noise, least.get(each.value, np.inf))
    noises = {value: each.noise for value, each in matches.items()}
    onward: dict[Value, float] = {}
    for node in reversed(nodes):
        for value in node.outputs:
            users = [user for user in value.users if user.outputs and not _is_reduced(user)]
            later = [onward[v] for user in users for v in user.outputs if v in onward]
            if (match := matches.get(value)) and not value.is_output:
                reached, best = max(later, default=np.inf), least[match.value]
                if match.is_guess:
                    limit = _SLIGHT_RECOVERY * min(reached, best)
                elif precision_of(node) == "float32" or _is_reduced(node):
                    limit = _SLIGHT_RECOVERY * reached
                else:
                    limit = max(_NOTABLE, _RECOVERY * reached)
                if match.noise > max(limit, _ROUNDING):
                    del noises[value]
            # A conversion or a view only hands the same noise on.
            is_layer = value in noises and not (later and node.op in (*_CONVERSIONS, *VIEWS))
            if is_layer or later:
                onward[value] = noises[value] if is_layer else max(later)
    return noises


def _errors(entry: Entry, matches: dict[Value, _Match]) -> Iterator[LayerError]:
    nodes = entry.graph.nodes
    noises = _credible(nodes, matches)
    carried = {value: noises.get(value, 0) for value in entry.graph.inputs}
    for value in filter(noises.__contains__, entry.graph.inputs):
        name, precision = matches[value].value.name or "", value.dtype.name.lower()
        yield LayerError(name, "input", precision, decibels(0), decibels(noises[value]))
    for node in nodes:
        before = max((carried.get(value, 0) for value in node.inputs), default=0)
        for value in node.outputs:
            carried[value] = before
            if value in noises and node.op != "DEQUANTIZE" and node.op not in VIEWS:
                carried[value], name = noises[value], matches[value].value.name or ""
                snrs = decibels(before), decibels(noises[value])
                yield LayerError(name, node.kind, precision_of(node), *snrs)
