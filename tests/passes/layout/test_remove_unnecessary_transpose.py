import math
import random

import pytest

import circlepass
from circlepass.ir import DType
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run_passes,
    tensor,
)

PASS = "remove_unnecessary_transpose"


def chain(*steps):
    """A tuple is a permutation, a list a shape."""

    def body(op, x):
        for step in steps:
            x = op.TRANSPOSE(x, step) if isinstance(step, tuple) else op.RESHAPE(x, step)
        return x

    return body


@pytest.mark.parametrize(
    ("shape", "steps", "transposes", "reshapes"),
    [
        ((1, 3, 3, 4), [(0, 3, 1, 2), [1, 4, 9], (0, 2, 1)], 0, 1),
        ((-1, 3, 3, 4), [(0, 3, 1, 2), [-1, 4, 9], (0, 2, 1)], 0, 1),
        ((2, 6, 4), [(0, 2, 1), [2, 4, 2, 3], (0, 2, 3, 1)], 0, 1),
        ((2, 3, 4), [[1, 2, 3, 4], (0, 2, 1, 3), [3, 2, 4]], 1, 0),
        ((1, 5, 2, 3), [(0, 2, 1, 3), [2, 5, 3], (0, 2, 1)], 1, 1),
        ((5, 6), [(1, 0), [2, 3, 5], (1, 0, 2)], 1, 1),
    ],
)
@pytest.mark.parametrize("kind", [{}, {"dtype": DType.INT8, "scale": 0.5}])
def test_chain_shortens(shape, steps, transposes, reshapes, kind):
    left = ops_of(assert_fires(build(chain(*steps), tensor(shape, **kind)), PASS))
    assert (left["TRANSPOSE"], left["RESHAPE"]) == (transposes, reshapes)


@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        ((2, 3), [(1, 0), [2, 3], (1, 0)]),
        ((-1, 4), [(1, 0), [-1, 4], (1, 0)]),
        ((1, 5, 6), [[1, 5, 2, 3], (0, 2, 1, 3)]),
    ],
)
def test_chain_stays(shape, steps):
    assert_stays(build(chain(*steps), shape), PASS, SILENT)


def test_random_chains_keep_their_values():
    rng, fired = random.Random(0), 0

    def some_shape():
        sizes = [1] * rng.randint(1, 4)
        for factor in (2, 2, 2, 3, 3):
            sizes[rng.randrange(len(sizes))] *= factor
        return sizes

    for _ in range(150):
        first = some_shape()
        steps, rank = [], len(first)
        for _ in range(rng.randint(2, 5)):
            is_transpose = rng.random() < 0.5
            steps.append(tuple(rng.sample(range(rank), rank)) if is_transpose else some_shape())
            rank = len(steps[-1])
        assert math.prod(first) == 72
        data = build(chain(*steps), first)
        after, outcome = run_passes(data, PASS)
        fired += bool(outcome.rewrites)
        assert ops_of(after).total() <= len(steps)
        assert_same_values(data, after)
    assert fired > 50


def test_by_default_three_wide_transposes_do_not_become_a_narrow_one():
    def shuffle(op, x):
        groups = op.RESHAPE(op.TRANSPOSE(x, [0, 3, 1, 2]), [1, 2, 16, 16, 16])
        mixed = op.RESHAPE(op.TRANSPOSE(groups, [0, 2, 1, 3, 4]), [1, 32, 16, 16])
        return op.TRANSPOSE(mixed, [0, 2, 3, 1])

    model = build(shuffle, (1, 16, 16, 32))
    assert ops_of(assert_fires(model, "remove_unnecessary_transpose"))["TRANSPOSE"] == 1
    assert ops_of(circlepass.optimize(model, verify=False).data)["TRANSPOSE"] > 1
