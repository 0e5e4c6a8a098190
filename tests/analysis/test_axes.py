"""Axes through chains of RESHAPEs and TRANSPOSEs."""

import numpy as np
import pytest

from circlepass.analysis.axes import moved, order_after, own_layout
from circlepass.analysis.symbols import Symbols
from circlepass.ops import Builder, passed_axes
from tests.support import tensor


def moves(shape, *steps):
    """A tuple is a permutation, a list a shape."""
    op, value = Builder(), tensor(shape)
    for step in steps:
        value = op.TRANSPOSE(value, step) if isinstance(step, tuple) else op.RESHAPE(value, step)
    return op.nodes


@pytest.mark.parametrize(
    "steps",
    [[[24]], [(2, 0, 1)], [[3, 2, 4], (1, 0, 2)], [(0, 2, 1), [2, 2, 2, 3], (0, -1, 1, 2)]],
)
def test_the_order_is_that_of_the_elements(steps):
    wanted, found = np.arange(24).reshape(2, 3, 4), np.zeros((), int)
    for step in steps:
        wanted = wanted.transpose(step) if isinstance(step, tuple) else wanted.reshape(step)
    for size, stride in order_after(moves((2, 3, 4), *steps), Symbols()):
        found = np.add.outer(found, stride * np.arange(size))
    np.testing.assert_array_equal(found.ravel(), wanted.ravel())


def test_some_orders_are_no_loops():
    assert order_after(moves((2, 3), (1, 0), [2, 3], (1, 0)), Symbols()) is None


@pytest.mark.parametrize(
    ("shape", "steps", "wanted"),
    [
        ((2, 3, 4), [(2, 0, 1), [4, 1, 6]], ((2,), (), (0, 1))),
        ((-1, 3, 4), [[-1, 4]], ((0, 1), (2,))),
        ((-1, -1, 4), [(2, 0, 1), [4, -1]], ((2,), (0, 1))),
        ((2, 3, 4), [[2, 6, 2]], None),
        ((2, 3), [[3, 2]], None),
        ((-1, 4), [[-1, 2]], None),
        ((2, -1), [[-1, 2]], None),
    ],
)
def test_whole_axes(shape, steps, wanted):
    nodes, layout = moves(shape, *steps), own_layout(shape)
    for node in nodes:
        layout = moved(node, layout, nodes[0].inputs[0])
    assert layout == wanted


@pytest.mark.parametrize(
    ("shape", "step", "axis", "wanted"),
    [
        ((2, 3, 4), (2, 0, 1), -1, -3),
        ((-1, 4), [-1, 3, 4, 1], -1, -2),
        ((4, 3, 4), [4, 12], -3, -2),
        ((4, 3, 4), [4, 12], -1, None),
        ((4, -1), [-1, 4], -2, None),
    ],
)
def test_one_axis(shape, step, axis, wanted):
    assert passed_axes(*moves(shape, step)).get(axis) == wanted
