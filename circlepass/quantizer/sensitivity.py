"""Measures how much noise each layer's quantization brings to the outputs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from circlepass.ir import DType
from circlepass.quantizer.layers import Layer
from circlepass.quantizer.offers import Menu
from circlepass.quantizer.precisions import Option, Plan

_MOST_PROBES = 64
"""For each kind of option, so that the time grows with the layers, and not with their square."""
_FAINTEST = 1e-12
"""No layer counts as harmless just because the few samples of a probe did not reach it."""


def measure_noises(
    menu: Menu, noise_of: Callable[[Plan], float], progress: Callable[[str], None]
) -> None:
    """Give each option its `noise`. One of each kind is run, in a model that is otherwise float.
    The others follow from how their errors in the layer itself compare."""
    kinds: dict[tuple[bool, bool], dict[Layer, list[Option]]] = {}
    for layer, options in menu.items():
        for option in options:
            if option.noise is None:
                precision = option.precision
                kind = precision.grid.bits == 4, precision.activations is DType.INT8
                kinds.setdefault(kind, {}).setdefault(layer, []).append(option)
    for (is_int4, _), similar in sorted(kinds.items(), key=lambda each: each[0]):
        pick = min if is_int4 else max
        probed = {layer: pick(each, key=lambda o: o.error) for layer, each in similar.items()}
        noises = _noises({k: o for k, o in probed.items() if o.error}, noise_of, progress)
        for layer, options in similar.items():
            gain = max(noises[layer], _FAINTEST) / probed[layer].error if layer in noises else 0
            for option in options:
                option.noise = gain * option.error
    for options in menu.values():
        # A measurement scatters, but fewer bits are never the better ones.
        for option in options:
            finer = [each.noise or 0 for each in options if _is_finer(each, option)]
            option.noise = max([option.noise or 0, *(1.01 * each for each in finer)])


def _is_finer(first: Option, second: Option) -> bool:
    ranks = {DType.INT8: 0, DType.INT16: 2, None: 3}
    a, b = (
        (each.grid.bits, 1 if each.is_dynamic else ranks[each.activations])
        for each in (first.precision, second.precision)
    )
    return a != b and a[0] >= b[0] and a[1] >= b[1]


def _noises(
    plan: Plan, noise_of: Callable[[Plan], float], progress: Callable[[str], None]
) -> dict[Layer, float]:
    """Where there are many layers, neighbours are probed together, and the noisiest are split."""
    layers, is_few = list(plan), len(plan) <= _MOST_PROBES
    count = len(plan) if is_few else _MOST_PROBES // 2
    ends = np.linspace(0, len(layers), count + 1).round().astype(int).tolist()
    pending = [tuple(layers[ends[n] : ends[n + 1]]) for n in range(count)]
    found: dict[tuple[Layer, ...], float] = {}
    for number in range(1, (count if is_few else _MOST_PROBES) + 1):
        if not pending:
            worst = max((each for each in found if len(each) > 1), key=found.__getitem__)
            del found[worst]
            pending = [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
        group = pending.pop(0)
        progress(f"Measuring layers: {plan[group[0]].precision.name}, probe {number}")
        found[group] = noise_of({layer: plan[layer] for layer in group})
    return {layer: noise / len(group) for group, noise in found.items() for layer in group}
