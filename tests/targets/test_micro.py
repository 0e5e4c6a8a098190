"""What tflite-micro refuses or gets wrong, and that `--target micro` mends it."""

import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import DType
from circlepass.passes.common.low_rank import cast
from circlepass.targets import named_target
from tests.support import assert_fires, build, ops_of, run, run_passes, tensor, weights
from tests.support.codes import codes
from tests.support.parity import random_inputs
from tests.support.runtimes import Refused, run_all


def cases(dtype):
    """Each with the steps that its result may be off."""

    def given(*shape):
        return tensor(shape) if dtype is DType.FLOAT32 else codes(-2, 8, dtype, shape)

    def select(*shape):
        condition, branch = tensor(shape, DType.BOOL), given(4, 3, 4)
        return build(lambda op, c, a, b: op.SELECT(c, a, b, like=a), condition, branch, branch)

    def spread(op, x):
        return op.SPACE_TO_BATCH_ND(x, [2, 2], [[1, 1], [0, 2]], like=given(4, 3, 3, 3))

    def unary(name):
        return build(lambda op, x: op.call(name, x, like=codes(-3, 9, dtype)), given(4, 64))

    yield "select", select(4, 3, 4), 0
    yield "select of rows", select(4), 0
    yield "select of all", select(), 0
    for axes in ([0, 1, 3, 2, 4, 5], [5, 3, 1, 4, 2, 0]):
        yield axes, build(lambda op, x: op.TRANSPOSE(x, axes), given(2, 2, 3, 2, 3, 4)), 0  # noqa: B023
    if dtype is not DType.FLOAT32:
        yield "padded blocks", build(spread, given(1, 4, 4, 3)), 0
        yield "RELU6", unary("RELU6"), 1
        yield "EXP", unary("EXP"), 0 if dtype is DType.INT8 else 100  # LiteRT interpolates.
    if dtype is DType.INT8:
        yield from ((name, unary(name), 1) for name in ("LOG", "RELU_0_TO_1", "RELU_N1_TO_1"))


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT8, DType.INT16], ids=repr)
def test_each_fault_is_real_and_is_mended(dtype):
    found = [(*case, random_inputs(case[1])) for case in cases(dtype)]
    mended = [run_passes(data, None, "micro")[0] for _, data, _, _ in found]
    before = run_all("micro", [(data, inputs) for _, data, _, inputs in found])
    after = run_all("micro", [(data, case[3]) for data, case in zip(mended, found, strict=True)])
    for (name, data, steps, inputs), old, new in zip(found, before, after, strict=True):
        expected = run(data, inputs, xnnpack=False)[0].astype(float)
        assert any(map(named_target("micro").fault, load(data).nodes())), name
        assert isinstance(old, Refused) or np.abs(old[0] - expected).max() > steps, name
        assert not isinstance(new, Refused), name
        assert np.abs(new[0] - expected).max() <= steps, name


UNSIGNED = {
    "slice": lambda op, x: op.SLICE(x, [1, 2], [2, 60]),
    "two moves": lambda op, x: op.TRANSPOSE(op.SLICE(x, [1, 2], [2, 60]), [1, 0]),
    "padding": lambda op, x: op.PAD(x, [[1, 0], [0, 2]]),
    "pieces": lambda op, x: op.node("SPLIT", [1, x], {"num_splits": 2}).outputs,
    "joined": lambda op, x: op.CONCATENATION(x, x, axis=0),
}


def test_uint8_is_moved_as_int8_with_the_same_integers():
    x = np.arange(256, dtype=np.uint8).reshape(4, 64)
    models = [build(body, codes(dtype=DType.UINT8)) for body in UNSIGNED.values()]
    mended = [assert_fires(each, None, target="micro", inputs=[x]) for each in models]
    found = run_all("micro", [(each, [x]) for each in (*models, *mended)])
    assert all(isinstance(each, Refused) for each in found[: len(models)])
    for name, data, each in zip(UNSIGNED, models, found[len(models) :], strict=True):
        assert not isinstance(each, Refused), name
        np.testing.assert_array_equal(each, run(data, [x]), name)


def best(op, x, name="ARG_MAX"):
    return op.call(name, x, 1, output_type=DType.INT64)


SCORES = np.array([[0, 1, 5, 2], [7, -1, 0, 3], [0, 0, -2, 9]], np.float32)
TABLE = weights(5, 2)
POSITIONS = {
    "looked up": (lambda op, x: op.GATHER(TABLE, best(op, x)), TABLE[[2, 0, 3]]),
    "shifted": (lambda op, x: op.GATHER(TABLE, op.ADD(best(op, x), 1)), TABLE[[3, 1, 4]]),
    "cast": (lambda op, x: cast(op, best(op, x, "ARG_MIN"), DType.INT32), [0, 1, 2]),
    "as floats": (lambda op, x: cast(op, best(op, x), DType.FLOAT32), [2, 0, 3]),
    "compared": (lambda op, x: op.EQUAL(best(op, x), 2), [True, False, False]),
    "compared with another": (
        lambda op, x: op.LESS(op.MAXIMUM(best(op, x), 0), best(op, x, "ARG_MIN")),
        [False, True, False],
    ),
    "int64 axis": (lambda op, x: op.ARG_MAX(x, np.int64(1), output_type=DType.INT32), [2, 0, 3]),
}


def test_positions_in_int64_fail_and_are_narrowed_inside_a_model():
    models = [build(body, SCORES.shape) for body, _ in POSITIONS.values()]
    mended = [assert_fires(each, None, target="micro") for each in models]
    found = run_all("micro", [(each, [SCORES]) for each in (*models, *mended)])
    assert all(isinstance(each, Refused) for each in found[: len(models)])
    for (name, (_, expected)), each in zip(POSITIONS.items(), found[len(models) :], strict=True):
        assert not isinstance(each, Refused), name
        np.testing.assert_array_equal(each[0], expected, name)


@pytest.mark.parametrize("name", ["ARG_MAX", "ARG_MIN"])
def test_an_output_of_int64_positions_stays_and_is_reported(name):
    data = build(lambda op, x: best(op, x, name), SCORES.shape)
    result = circlepass.optimize(data, target="micro", verify=False)
    assert ops_of(result.data) == {name: 1}
    [note] = result.report.notes
    assert f"micro cannot run {name} to int64" in note and "export it as int32" in note


def test_with_no_target_a_slice_does_not_move_onto_uint8():
    def body(op, x):
        return op.SLICE(op.TANH(op.DEQUANTIZE(x)), [0, 0], [1, 64])

    data = build(body, codes(dtype=DType.UINT8, shape=(64, 64)))
    inputs = random_inputs(data)
    results = [run_passes(data, None, target)[0] for target in ("litert", None, "micro")]
    moved, *found = run_all("micro", [(each, inputs) for each in results])
    assert isinstance(moved, Refused)
    for each in found:
        np.testing.assert_allclose(each[0], run(data, inputs)[0], atol=1e-5)
