"""No rewrite leads LiteRT's memory planner to overwrite a tensor that is still needed."""

import numpy as np
import pytest

from circlepass.formats import load
from tests.support import assert_fires, assert_stays, build, run, weights


def residual(first, view):
    """`view` of a value is scaled before the value's second reader runs."""

    def body(op, x):
        shared = first(op, op.ABS(x))
        scaled = op.TANH(op.MUL(view(op, shared), weights(4)))
        return op.SUB(shared, op.MEAN(scaled, [0, 1, 2]))

    return build(body, (2, 1, 4))


def in_place(op, x):
    return op.ADD(x, 1.5)


def moved_unit_axis(op, x):
    return op.TRANSPOSE(x, [1, 0, 2])


@pytest.mark.parametrize("first", [in_place, lambda op, x: op.RESHAPE(x, [2, 1, 4])])
def test_a_copy_that_protects_a_value_stays(first):
    data = residual(first, moved_unit_axis)
    assert_stays(data, "substitute_transpose_to_reshape", "overwrite")


def test_the_fault_is_followed_through_further_views():
    data = residual(in_place, lambda op, x: op.EXPAND_DIMS(op.SQUEEZE(moved_unit_axis(op, x)), 0))
    assert_stays(data, "substitute_transpose_to_reshape", "overwrite")


def test_a_value_that_owns_its_memory_is_safe():
    data = residual(lambda op, x: op.NEG(x), moved_unit_axis)
    assert_fires(data, "substitute_transpose_to_reshape")


def test_a_reshape_keeps_the_second_reader_that_protects_it():
    def body(op, x):
        view = op.RESHAPE(in_place(op, op.ABS(x)), [2, 4])
        scaled = op.TANH(op.MUL(view, weights(4)))
        return op.SUB(op.RESHAPE(view, [8]), op.MEAN(scaled, [0, 1]))

    assert_stays(build(body, (4, 2)), "remove_redundant_reshape", "overwrite")


@pytest.mark.parametrize("target", ["gpu", "micro"])
def test_a_needed_form_reads_the_view_that_it_must_protect(target):
    def windows(op, x):
        rows = op.RESHAPE(in_place(op, op.ABS(x)), [1, 16, 3])
        parts = op.TRANSPOSE(op.RESHAPE(rows, [2, 2, 2, 2, 1, 3]), [0, 2, 1, 3, 4, 5])
        return op.TANH(op.ADD(rows, op.RESHAPE(op.TANH(op.RESHAPE(parts, [16, 3])), [1, 16, 3])))

    after = assert_fires(build(windows, (1, 4, 4, 3)), None, target=target)
    assert max(value.rank for value in load(after).main.values) <= 4


def test_a_lowered_circle_operator_keeps_memory_of_its_own():
    gamma, shift = weights(16), weights(16, seed=1)

    def body(op, x):
        normed = op.RMS_NORM(x, gamma, epsilon=0.01)
        shifted = op.TANH(op.ADD(op.RESHAPE(normed, [16]), shift))
        return op.SUB(normed, shifted)

    x = weights(1, 1, 16)
    normed = gamma * x / np.sqrt(np.mean(x**2) + 0.01)
    [found] = run(build(body, x.shape, format="circle"), [x], xnnpack=False)
    np.testing.assert_allclose(found, normed - np.tanh(normed + shift), atol=1e-5)
