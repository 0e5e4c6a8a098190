"""Runs a model and its optimized form on inputs of other sizes than they declare."""

from collections import Counter, defaultdict
from itertools import permutations

import numpy as np

from circlepass.formats import load, pack
from circlepass.rewrite.size_checks import add_size_check
from tests.support.parity import run

_REFUSALS = (RuntimeError, ValueError)


def with_fixed_sizes(data, axes=None):
    """The model, made to refuse other sizes along these axes of its inputs, or along all."""
    model = load(data)
    for value in model.main.inputs:
        add_size_check(model.main, value, range(value.rank) if axes is None else axes)
    return pack(model).to_bytes()


def other_shapes(shapes):
    """Lists like `shapes`: each axis resized alone, and with the axes that have its size.

    Then pairs of axes that keep their product: swapped, or one halved and the other doubled.
    """
    alike = defaultdict(list)
    for number, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            for key in ((number, axis, size), (axis, size), (size,)):
                alike[key].append((number, axis))
    for group in dict.fromkeys(map(tuple, alike.values())):
        size = shapes[group[0][0]][group[0][1]]
        for other in {size + 1, size + 2 if size < 3 else size - 1, 2 * size, 1} - {size}:
            yield [
                [other if (number, axis) in group else n for axis, n in enumerate(shape)]
                for number, shape in enumerate(shapes)
            ]
    for first in dict.fromkeys(map(tuple, shapes)):
        for a, b in permutations(range(len(first)), 2):
            halved = [(first[a] // 2, first[b] * 2)] * (first[a] % 2 == 0)
            for sizes in [(first[b], first[a])] * (first[a] < first[b]) + halved:
                other = [
                    dict(zip((a, b), sizes, strict=True)).get(*each) for each in enumerate(first)
                ]
                yield [other if tuple(shape) == first else shape for shape in shapes]


def outcomes_when_resized(before, after, tolerance=1e-3):
    """Of the other shapes that `before` takes, how many `after` gets right, wrong or refuses."""
    rng, found, values = np.random.default_rng(0), Counter(), load(before).main.inputs
    for shapes in other_shapes([[3 if n < 0 else n for n in value.shape] for value in values]):
        inputs = [
            (rng.standard_normal(shape) if v.dtype.is_float else rng.integers(0, 2, shape)).astype(
                v.dtype.numpy
            )
            for v, shape in zip(values, shapes, strict=True)
        ]
        try:
            expected = run(before, inputs, xnnpack=False)
        except _REFUSALS:
            continue
        try:
            pairs = zip(expected, run(after, inputs, xnnpack=False), strict=True)
        except _REFUSALS:
            found["refused"] += 1
        else:
            found["right" if all(_is_close(*pair, tolerance) for pair in pairs) else "wrong"] += 1
    return found


def _is_close(old, new, tolerance):
    old, new = (np.clip(each.astype(float), -1e8, 1e8) for each in (old, new))
    slack = tolerance * np.abs(old[np.abs(old) < 1e8]).max(initial=1)
    return old.shape == new.shape and np.allclose(new, old, 0, slack, equal_nan=True)
