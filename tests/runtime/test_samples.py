import itertools
import tracemalloc

import numpy as np
import pytest

import circlepass
from circlepass import MismatchError, UsageError, load
from circlepass.runtime.samples import Samples, picked_samples
from tests.support import build, weights
from tests.support.command import invoke

ONE = load(build(lambda op, x: op.ABS(x), (1, 4)))
TWO = load(build(lambda op, x, y: op.ADD(x, y), (1, 4), (4,)))
X, Y = weights(12, 1, 4), weights(12, 4, seed=1)


def assert_gives(source, model=TWO, stacks=(X, Y)):
    samples = Samples(source, model)
    for _ in range(2):
        for place, stack in enumerate(stacks):
            np.testing.assert_array_equal([each[None][place] for each in samples], stack)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_stack_in_a_file(tmp_path, write):
    write(tmp_path / "s.npz", x0=np.float64(X), x1=np.asfortranarray(Y), labels=np.arange(5))
    assert_gives(tmp_path / "s.npz")


def test_folders(tmp_path):
    for name in ("npz", "npy", "by_input"):
        (tmp_path / name).mkdir()
    for number in range(12):
        np.savez(tmp_path / "npz" / f"{number}.npz", x0=X[number], x1=Y[number])
        np.save(tmp_path / "npy" / f"{number}.npy", X[number])
    (tmp_path / "npz" / "README.txt").touch()
    np.save(tmp_path / "by_input" / "x0.npy", X)
    np.save(tmp_path / "by_input" / "x1.npy", Y)
    assert_gives(tmp_path / "npz")
    assert_gives(tmp_path / "by_input")
    assert_gives(tmp_path / "npy", ONE, [X])
    assert_gives(tmp_path / "by_input" / "x0.npy", ONE, [X])
    with pytest.raises(UsageError, match=r"each of \['x0', 'x1'\], and .*0.npy has 1"):
        Samples(tmp_path / "npy", TWO)
    with pytest.raises(UsageError, match=r"holds no \.npz"):
        Samples(tmp_path, TWO)


def test_the_forms_of_python():
    def reusing_one_buffer():
        buffer = np.empty_like(X[0])
        for x, y in zip(X, Y, strict=True):
            buffer[:] = x
            yield [buffer, y]

    assert_gives({"x0": X, "x1": Y})
    assert_gives([{"x1": y, "x0": x} for x, y in zip(X, Y, strict=True)])
    assert_gives(reusing_one_buffer)
    assert_gives(reusing_one_buffer())
    assert_gives(iter(X), ONE, [X])
    assert_gives({"x0": X[0], "x1": Y[0]}, stacks=(X[:1], Y[:1]))


def test_a_function_that_draws_anew_is_called_once():
    rng = np.random.default_rng(0)
    samples = Samples(lambda: ([rng.random((1, 4))] for _ in range(3)), ONE)
    np.testing.assert_equal([*samples], [*samples])


def test_a_stack_streams(tmp_path, monkeypatch):
    model = load(build(lambda op, x: op.ABS(x), (1, 1 << 14)))
    np.savez(tmp_path / "s.npz", x0=np.ones((100, 1, 1 << 14), np.float32))
    monkeypatch.setattr("circlepass.runtime.sample_files.MAX_INPUT_BYTES", 1 << 16)
    tracemalloc.start()
    count = sum(1 for _ in Samples(tmp_path / "s.npz", model))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 100 and peak < 20 << 16


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "hold no samples"),
        ({"x0": X[:0], "x1": Y[:0]}, "hold no samples"),
        ({"x0": X, "x1": Y[:5]}, "'x0' has 12, 'x1' has 5"),
        ({"x0": X[..., :3], "x1": Y}, r"sample 0: input 'x0' has the shape \[1, 3\], not \[1, 4\]"),
        ({"x0": X[:, 0], "x1": Y[0]}, r"new first axis, as \[12, 1, 4\]"),
        ({"x0": X, "y": Y}, "lack 'x1'; they hold 'x0', 'y'"),
        ([[X[0], Y[0]], [X[0], Y[0] * np.nan]], "'x1' of sample 1 is not finite"),
        ([[X[0], np.full(4, 1e300)]], "'x1' of sample 0 is not finite"),
        ([[X[0]]], "sample 0 has 1"),
        (["x0"], "sample 0 is no mapping"),
        ({"x0": [[1], [1, 2]]}, "is no array"),
        (5, "not int"),
        (itertools.repeat([X[0], Y[0]]), "more than 50 samples"),
    ],
)
def test_bad_samples(source, cause, monkeypatch):
    monkeypatch.setattr("circlepass.runtime.samples.MAX_SAMPLES", 50)
    with pytest.raises(UsageError, match=cause):
        picked_samples(source, TWO)


def test_a_lone_sample_may_hold_an_infinite_mask():
    assert len(picked_samples({"x0": np.full((1, 4), -np.inf)}, ONE)[None]) == 1


def test_a_check_runs_on_several_samples_up_to_the_last(tmp_path):
    other, stack = build(lambda op, x: op.RELU(x), (1, 4)), np.abs(weights(40, 1, 4))
    stack[-1] *= -1
    with pytest.raises(MismatchError):
        circlepass.assert_parity(ONE, other, inputs=({"x0": each} for each in stack))
    np.savez(tmp_path / "s.npz", x0=stack[:5])
    (tmp_path / "m.tflite").write_bytes(build(lambda op, x: op.ABS(op.MUL(x, 1.0)), (1, 4)))
    words = tmp_path / "m.tflite", "-o", tmp_path / "o.tflite", "--inputs", tmp_path / "s.npz"
    assert "10 runs" in invoke("run", *words).output
