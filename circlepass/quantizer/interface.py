"""The ranges in which an integer interface holds the floats that the model does not quantize."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np

from circlepass.ir import Array, Model, Value
from circlepass.passes.convert.interface.types import Ranges, Role
from circlepass.quantizer.layers import FILL
from circlepass.quantizer.measuring import outputs_of
from circlepass.quantizer.samples import Split
from circlepass.runtime.child import Child
from circlepass.runtime.inputs import entries
from circlepass.runtime.roles import is_mask

_BATCH, _MOST_RUNS = 16, 128
_HEADROOM = {"input": 1.0, "output": 1.1}
"""Inputs often have hard limits, as pixels do. Other samples give somewhat larger outputs."""


def interface_ranges(child: Child, model: Model, split: Split, kernels: str) -> Ranges:
    """The ranges come from the samples that calibrate. Masks and ids get none."""
    spans: dict[Value, tuple[float, float]] = {}
    graded: set[Value] = set()
    for value, array in _seen(child, model, split, kernels):
        if value.dtype.is_float and array.size:
            low, high = spans.get(value, (0, 0))
            spans[value] = float(np.min(array, initial=low)), float(np.max(array, initial=high))
            if not ((array == 0) | (array == 1)).all():
                graded.add(value)
    ranges: dict[tuple[int, Role, int], tuple[float, float]] = {}
    for number, graph in enumerate(model.entry_graphs):
        sides: dict[Role, tuple[Value, ...]] = {"input": graph.inputs, "output": graph.outputs}
        for role, values in sides.items():
            for place, value in enumerate(values):
                if value in graded and np.abs(spans[value]).max() < FILL and _is_signal(value):
                    low, high = spans[value]
                    ranges[number, role, place] = _HEADROOM[role] * low, _HEADROOM[role] * high
    return ranges


def _seen(child: Child, model: Model, split: Split, kernels: str) -> Iterator[tuple[Value, Array]]:
    points, stream, runs = entries(model), split.calibration(), 0
    while batch := list(islice(stream, _BATCH)):
        outputs = outputs_of(child, model, batch, kernels) if runs < _MOST_RUNS else []
        runs += len(batch)
        for number, sample in enumerate(batch):
            fed = [each for each in points if each.signature in sample]
            yield from ((v, sample[e.signature][key]) for e in fed for key, v in e.inputs.items())
            if outputs:
                results = [value for each in fed for value in each.outputs.values()]
                yield from zip(results, outputs[number].values(), strict=True)


def _is_signal(value: Value) -> bool:
    """Floats that hold ids, classes or counts would no longer be whole once they are rounded."""
    if value.producer is not None:
        return value.producer.op != "CAST" and not value.producer.is_custom
    return not is_mask(value) and not all(node.op == "CAST" for node in value.users)
