"""Plants one fault in a model or in a rule, and finds out whether the verifier refuses it.

Whether a fault matters is judged apart from the verifier: by outputs alone, on other inputs.
"""

import random
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import NamedTuple
from unittest import mock

import numpy as np

import circlepass
from circlepass.formats import load, pack
from circlepass.ir import ACTIVATION, Buffer, Value
from circlepass.ops import Builder, names
from circlepass.rewrite import Numbers
from circlepass.rewrite.patch import Patch
from circlepass.rewrite.registry import builtin_passes
from circlepass.runtime.child import RunFailure
from circlepass.runtime.inputs import entries, generated
from circlepass.runtime.roles import LOOKUPS
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify.metrics.comparable import as_stored, with_float_weights
from circlepass.verify.models import verify_models

_ACTIVATIONS = names("GELU HARD_SWISH LEAKY_RELU LOGISTIC RELU RELU6 RELU_0_TO_1 TANH")
_ORDERED = names("BATCH_MATMUL CONCATENATION DIV GREATER LESS PACK POW SELECT SELECT_V2 SUB")
_TAKE_AXES = names("ARG_MAX CUMSUM MEAN REDUCE_MAX REVERSE_V2 SUM TRANSPOSE")
_SWITCHES = "adj_x", "adj_y", "align_corners", "approximate", "half_pixel_centers", "exclusive"


def weight(node, rng):
    """One element."""
    for place in _places(node, rng, _holds_numbers):
        array = node.inputs[place].array.copy()
        flat, index = array.reshape(-1), rng.randrange(array.size)
        if array.dtype.kind == "f":
            flat[index] += 0.1 + np.abs(np.nan_to_num(array, posinf=0, neginf=0)).mean(dtype=float)
        else:
            flat[index] ^= 1 << 14 if array.dtype == np.int16 else 64
        return _swap_in(node, place, buffer=Buffer.of(array))
    return False


def scale(node, rng):
    factor = rng.choice([1.01, 1.1, 1.5, -1])
    for place in _places(node, rng, _holds_numbers):
        value = node.inputs[place]
        if value.dtype.is_float:
            return _swap_in(node, place, buffer=Buffer.of(value.array * factor))
        scales = value.quantization.scale * max(factor, 1.25)
        return _swap_in(node, place, quantization=replace(value.quantization, scale=scales))
    return False


def zero_point(node, rng):
    for value in rng.sample([*node.inputs, *node.outputs], len(node.inputs) + len(node.outputs)):
        if value.quantization and value.dtype.bits == 8 and not value.is_input:
            points = value.quantization.zero_point
            moved = points + rng.choice([1, 2, 8]) * np.where(points > 0, -1, 1)
            value.quantization = replace(value.quantization, zero_point=moved)
            return True
    return False


def constant_zero_point(node, rng):
    """A patch shares its other tensors with the graph."""
    for place in _places(node, rng, lambda v: v.buffer and v.is_quantized and v.dtype.bits == 8):
        scheme = node.inputs[place].quantization
        moved = scheme.zero_point + rng.choice([1, 2, 8]) * np.where(scheme.zero_point > 0, -1, 1)
        return _swap_in(node, place, quantization=replace(scheme, zero_point=moved))
    return False


def axis(node, rng):
    rank = node.input(0).rank or 0
    if rank > 1 and "axis" in node.options:
        node.options = node.options | {
            "axis": (node.option("axis") + rng.randrange(1, rank)) % rank
        }
        return True
    if rank < 2 or node.op not in _TAKE_AXES or not node.inputs[1].ints:
        return False
    axes = node.inputs[1].array
    renamed = np.array(rng.sample(range(rank), rank), axes.dtype)
    return _swap_in(node, 1, buffer=Buffer.of(renamed[axes]))


def swapped_operands(node, rng):
    if node.op not in _ORDERED or len(node.inputs) < 2:
        return False
    node.inputs = [*node.inputs[:-2], *node.inputs[:-3:-1]]
    return True


def dropped_activation(node, rng):
    if node.activation:
        node.options = node.options | {ACTIVATION: 0}
        return True
    if node.op not in _ACTIVATIONS:
        return False
    node.op, node.inputs, node.options, node.carried = "MAXIMUM", node.inputs[:1] * 2, {}, {}
    return True


def option(node, rng):
    changes = {name: not node.option(name) for name in _SWITCHES if name in node.options}
    changes |= {name: node.option(name) * 1.1 for name in ("alpha", "beta") if name in node.options}
    for name in ("dilation_w_factor", "filter_width"):
        changes |= {name: node.option(name) + 1} if name in node.options else {}
    if ACTIVATION in node.options and not changes:
        changes[ACTIVATION] = 3 if node.activation == 1 else 1
    node.options = node.options | dict(rng.sample(sorted(changes.items()), bool(changes)))
    return bool(changes)


def one_channel(node, rng):
    """Of a bias or a factor, which is one class among many, or the scores beside the boxes."""
    for place in _places(node, rng, lambda v: _holds_numbers(v) and v.rank == 1 and v.size > 1):
        array = node.inputs[place].array.copy()
        size = np.abs(np.nan_to_num(array.astype(float), posinf=0, neginf=0)).mean()
        index = rng.randrange(array.size)
        step = 0.01 + 0.05 * size if array.dtype.kind == "f" else 8 + size / 2
        array[index] = array[index] + (-step if array[index] > 0 else step)
        return _swap_in(node, place, buffer=Buffer.of(array))
    return False


def swapped_channels(node, rng):
    """Green and blue."""
    for place in _places(node, rng, lambda v: _holds_numbers(v) and max(v.shape, default=0) > 2):
        array = node.inputs[place].array.copy()
        along = rng.choice([n for n, size in enumerate(array.shape) if size > 2])
        channels = np.moveaxis(array, along, 0)
        channels[[1, 2]] = channels[[2, 1]]
        return _swap_in(node, place, buffer=Buffer.of(array))
    return False


def special_rows(node, rng):
    """The first tokens of a table, in reverse."""
    place = LOOKUPS.get(node.op, [None])[0]
    if place is None or not _holds_numbers(node.inputs[place]) or node.option("axis"):
        return False
    array = node.inputs[place].array.copy()
    array[:3] = array[:3][::-1].copy()
    return _swap_in(node, place, buffer=Buffer.of(array))


FAULTS = (
    *(weight, scale, zero_point, axis, swapped_operands, dropped_activation, option),
    *(one_channel, swapped_channels, special_rows),
)


def far_threshold(op, x):
    return op.MINIMUM(x, 8000)


def at_a_constant(op, x):
    return op.SELECT_V2(op.EQUAL(x, 0.375), 0.0, x)


def row_of_zeros(op, x):
    size = op.SUM(op.ABS(x), [-1], keep_dims=True)
    return op.ADD(x, op.CAST(op.LESS_EQUAL(size, op.MUL(size, 0.5)), like=size))


def cancellation(op, x):
    """(x + 1)² - x² is 2x + 1, until the squares have no digits left for it."""
    return op.MUL(op.SUB(op.SUB(op.SQUARE(op.ADD(x, 1)), op.SQUARE(x)), 1), 0.5)


def dropped_sign(op, x):
    return op.MAXIMUM(x, 0)


def negative_integers(op, x):
    return op.MAXIMUM(x, 0)


def integer_threshold(op, x):
    return op.MINIMUM(x, 40)


ON_INPUTS = {
    far_threshold: "f",
    at_a_constant: "f",
    row_of_zeros: "f",
    cancellation: "f",
    dropped_sign: "f",
    negative_integers: "i",
    integer_threshold: "i",
}
"""Faults that are put behind an input, with the kinds of number that they take."""

_WITNESSES = {
    special_rows: lambda a: a % 3 if a.dtype.kind == "i" and a.itemsize > 2 else a,
    far_threshold: lambda a: a * 2e4 if a.dtype.kind == "f" else a,
    at_a_constant: lambda a: np.where(a > 0, 0.375, a) if a.dtype.kind == "f" else a,
    row_of_zeros: lambda a: a * 0 if a.dtype.kind == "f" else a,
    cancellation: lambda a: a + 3e4 if a.dtype.kind == "f" else a,
    negative_integers: lambda a: -a if a.dtype.kind == "i" and a.itemsize > 2 else a,
}
"""For a fault that ordinary inputs do not show, what makes them show it."""


def _holds_numbers(value):
    return value.array is not None and value.size and (value.dtype.is_float or value.quantization)


def _places(node, rng, wanted):
    places = [place for place, value in enumerate(node.inputs) if wanted(value)]
    return rng.sample(places, len(places))


def _swap_in(node, place, **changes):
    old = node.inputs[place]
    fresh = Value(old.dtype, old.shape, old.name, old.quantization, old.buffer)
    node.inputs = [
        replace(fresh, **changes) if n == place else v for n, v in enumerate(node.inputs)
    ]
    return True


class Mutant(NamedTuple):
    asked: str
    fault: str
    place: str
    answer: str | None
    """None if the fault changes no output by more than the tolerance, or leaves nothing to run."""


def in_a_model(child, path, seed, target=None, faults=(*FAULTS, *ON_INPUTS)):
    """Half the time the fault is in the optimized model, so that it lies among right rewrites.

    With a target it always is.
    """
    rng, original = random.Random(seed), load(path)
    is_optimized = rng.random() < 0.5 or target
    model = load(_optimized(path, target).data if is_optimized else path)
    for fault in rng.sample(faults, len(faults)):
        plant = _behind_an_input if fault in ON_INPUTS else _in_a_node
        if place := plant(model, fault, rng):
            mutant = load(pack(model).to_bytes())
            matters = _matters(child, _rights(path, target), mutant, fault)
            answer = _answer(lambda m=mutant: verify_models(original, m)) if matters else None
            return Mutant("verify", fault.__name__, place, answer)
    return Mutant("verify", "", "", None)


def _in_a_node(model, fault, rng):
    nodes = [node for node in model.nodes() if node.outputs]
    for node in rng.sample(nodes, len(nodes)):
        graph = node.graph
        graph.remove(node)
        place, is_planted = f"{node.op} {node.output.name!r}", fault(node, rng)
        graph.add(node, node.position)
        if is_planted:
            node.version = None
            return place
    return None


def _behind_an_input(model, fault, rng):
    graph = model.main
    wide = [v for v in graph.inputs if v.dtype.name in ("FLOAT32", "INT32", "INT64") and v.rank]
    inputs = [v for v in wide if v.dtype.numpy.kind in ON_INPUTS[fault] and v.users]
    if not inputs:
        return None
    op, x = Builder(), rng.choice(inputs)
    spoilt = fault(op, x)
    for node in list(x.users):
        graph.remove(node)
        node.inputs = [spoilt if each is x else each for each in node.inputs]
        graph.add(node, node.position)
    for node in op.nodes:
        graph.add(node, 0)
    return f"input {x.name!r}"


def in_a_rule(child, path, seed, target=None):
    """One of the rules that fire on the model spoils every patch that it can.

    With a target it is one that computes on integers.
    """
    rng, fired = random.Random(seed), _optimized(path, target).report.rewrites
    steps = [
        step
        for kind in fired
        for step in builtin_passes()[kind.pass_name].steps
        if type(step).__name__ == kind.rule and hasattr(step, "patches")
    ]
    if target:
        steps = [step for step in steps if step.numbers in (Numbers.QUANTIZED, Numbers.REQUANTIZED)]
    pairs = [(step, fault) for step in steps for fault in FAULTS]
    for step, fault in rng.sample(pairs, min(len(pairs), 8)):
        with mock.patch.object(type(step), "patches", _spoilt(type(step).patches, fault, seed)):
            try:
                data = _run(path, target, verify=False).data
            except circlepass.CirclepassError:
                continue
            if data != _optimized(path, target).data and _matters(
                child, _rights(path, target), load(data), fault
            ):
                answer = _answer(lambda: _run(path, target).report.verification)
                asked = "run, requantizing" if step.numbers is Numbers.REQUANTIZED else "run"
                return Mutant(asked, fault.__name__, type(step).__name__, answer)
    return Mutant("run", "", "", None)


def _spoilt(patches, fault, seed):
    def spoilt(rule, context, node):
        for patch in patches(rule, context, node):
            if isinstance(patch, Patch):
                rng = random.Random(seed)
                plant = constant_zero_point if fault is zero_point else fault
                any(plant(each, rng) for each in rng.sample(patch.nodes, len(patch.nodes)))
            yield patch

    return spoilt


def _answer(ask):
    """A default rewrite that fails its check is left out, which refuses it too."""
    try:
        verification = ask()
    except circlepass.MismatchError:
        return "refused"
    return "refused" if verification.left_out else verification.status


@cache
def _optimized(path, target):
    return _run(path, target, verify=False)


def _run(path, target, **keywords):
    return circlepass.optimize(path, target=target, runtime="litert", **keywords)


def _rights(path, target):
    """Right rewrites move the outputs of a model that magnifies rounding, and a target may round
    anew. So a fault is what differs from the right result too."""
    return [_optimized(path, target).data, *[path] * (not target)]


def _matters(child, rights, mutant, fault):
    return all(_differs(child, right, mutant, _WITNESSES.get(fault)) for right in rights)


def _differs(child, right, mutant, witness):
    try:
        expected = _expected(child, right, witness)
        model = _comparable(mutant)
        found = Runner(child, model, entries(model)).run("xnnpack", list(expected))
    except RunFailure:
        return False
    entry_points = entries(model)
    return any(
        _is_apart(value, old, new)
        for trial, olds in expected.items()
        for value, old, new in zip(
            entry_points[trial.entry_id].outputs.values(), olds, found[trial], strict=True
        )
    )


@cache
def _expected(child, right, witness):
    model, rng = _comparable(load(right)), np.random.default_rng(1)
    entry_points = entries(model)
    trials = [
        Trial(number, [_redrawn(entry.inputs[key], array, rng) for key, array in inputs.items()])
        for number, entry in enumerate(entry_points)
        for inputs in [*islice(generated(entry), 3)] * 3
    ]
    if witness:
        trials = [
            Trial(t.entry_id, [np.asarray(witness(a), a.dtype) for a in t.inputs]) for t in trials
        ]
    return Runner(child, model, entry_points).run("xnnpack", trials)


def _comparable(model):
    """With dynamic-range layers, even a right rewrite moves the outputs."""
    return with_float_weights(as_stored(model, "litert"), {})


def _redrawn(value, array, rng):
    """Ids and masks stay, since not all are valid."""
    if value.dtype.is_float or value.quantization:
        return rng.choice(array.reshape(-1), array.shape) if array.size else array
    return array


def _is_apart(value, old, new):
    if old.shape != new.shape or old.dtype.kind not in "fiu":
        return not np.array_equal(old, new)
    if old.dtype.kind != "f":
        return np.abs(old.astype(int) - new).max(initial=0) > bool(value.quantization)
    usual = np.abs(old[np.isfinite(old)]).mean() if np.isfinite(old).any() else 0
    return not np.allclose(new, old, rtol=1e-4, atol=1e-4 * usual, equal_nan=True)
