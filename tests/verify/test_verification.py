import math
import os
import re
import tempfile
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import circlepass
from circlepass import MismatchError, limits, load
from circlepass.ir import DType, Quantization
from circlepass.patterns import Pattern, ops
from circlepass.runtime import child
from circlepass.runtime.inputs import entries, generated
from circlepass.verify.metrics.closeness import gap_between, typical_size
from circlepass.verify.model.whole import Pair, WholeRun
from tests.support import build, run, samples, tensor, weights
from tests.support.models import graph_of
from tests.support.samples import SHAPE, blocks, gelu_chain, gelu_model


class SlightlyWrong(Pattern):
    def pattern(self, x):
        return ops.SIN(x)

    def replacement(self, op, x):
        return op.COS(op.SUB(x, 1.569))


def checked(data, passes=("fuse_gelu",), **keywords):
    return circlepass.optimize(data, passes, **keywords).report.verification


def opaque(op, x):
    return op.call("CUSTOM:Unknown", x, like=x)


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_both_kinds_of_kernels_are_run(format):
    result = checked(gelu_model(format))
    assert (result.status, result.method) == ("verified", "whole_model")
    assert (result.kernels, result.trials) == (["plain", "xnnpack"], 6)
    assert 0 < result.max_abs_error < 1e-5


@pytest.mark.parametrize(("runtime", "format"), [("tensorflow", "tflite"), ("onert", "circle")])
def test_other_runtimes(runtime, format):
    pytest.importorskip(runtime)
    result = checked(gelu_model(format), runtime=runtime)
    assert (result.status, result.method, result.runtime) == ("verified", "whole_model", runtime)


@pytest.mark.parametrize(("kind", "function"), [("Erf", math.erf), ("Erfc", math.erfc)])
def test_the_references_erf_is_accurate(kind, function):
    x = np.concatenate([np.linspace(-9, 9, 4001), [1e-20, -1e-6, 1e30, -1e30]]).astype(np.float32)
    for xnnpack in (False, True):
        (y,) = run(build(lambda op, x: op.call(f"CUSTOM:{kind}", x), x.shape), [x], xnnpack)
        wanted = [function(each) for each in x]
        np.testing.assert_allclose(y, wanted, rtol=0, atol=4e-7)
        np.testing.assert_allclose(y, wanted, rtol=1e-5, atol=1e-30)


def buried(op, x):
    """What follows the SIN shrinks its share of the output to nothing."""
    return blocks(op, op.ADD(op.MUL(op.SIN(blocks(op, x, 3)), 1e-4), x), 3)


def test_a_slightly_wrong_rule_deep_in_a_model_is_caught_and_named():
    data, passes = build(buried, SHAPE), [SlightlyWrong, "fuse_gelu"]
    kinds = circlepass.optimize(data, passes, verify=False).report.rewrites
    (place,) = next(kind.places for kind in kinds if kind.pass_name == "slightly_wrong")
    assert place.number == 4
    with pytest.raises(
        MismatchError, match=f"rewrite 4, by slightly_wrong at tensor '{place.tensor}'"
    ):
        checked(data, passes)


def in_a_branch_never_taken(op, x):
    taken, other = (
        graph_of(lambda op, x: op.ABS(x), SHAPE),
        graph_of(lambda op, x: op.SIN(x), SHAPE),
    )
    return op.IF(np.array([True]), x, then_subgraph=taken, else_subgraph=other, like=x)


def before_int8_layers(op, x):
    x = op.SIN(x)
    for seed in range(4):
        codes = np.clip(40 * weights(8, 8, seed=seed), -127, 127).astype(np.int8)
        x = op.FULLY_CONNECTED(x, op.constant(codes, quantization=Quantization.of(0.01)), None)
        x = gelu_chain(op, x)
    return x


@pytest.mark.parametrize(
    "data",
    [
        build(in_a_branch_never_taken, SHAPE),
        build(lambda op, x: opaque(op, op.SIN(x)), SHAPE),
        build(before_int8_layers, (256, 8)),
        samples.with_signatures(
            graph_of(blocks, SHAPE), graph_of(lambda op, x: op.SIN(x), (-1, 3))
        ),
    ],
    ids=["branch", "unknown operator", "int8 weights", "second signature"],
)
def test_a_wrong_rule_cannot_hide(data):
    with pytest.raises(MismatchError, match="slightly_wrong"):
        checked(data, [SlightlyWrong, "fuse_gelu"])


def test_dynamic_range_layers_are_compared_without_their_rounding():
    result = checked(build(before_int8_layers, (20_000, 8)))
    assert (result.status, result.method) == ("verified", "whole_model")
    assert result.max_rel_error < result.tolerance
    assert "dequantized" in result.notes[0]


def test_rounding_that_a_model_magnifies_is_no_mismatch():
    data = build(lambda op, x: op.FLOOR(op.MUL(blocks(op, x), 1000)), (20_000, 8))
    result = circlepass.optimize(data, "fuse_gelu")
    verification = result.report.verification
    assert (verification.status, verification.method) == ("verified", "regions")
    assert verification.max_rel_error < verification.tolerance
    assert "amplifies rounding" in verification.notes[0]
    circlepass.assert_parity(data, result.data, strict=True)


def test_two_models_may_read_one_value_at_different_depths():
    def layers(op, x):
        for seed in range(2):
            x = op.FULLY_CONNECTED(x, weights(8, 8, seed=seed), None, keep_num_dims=True)
        return x

    def long_way(op, x):
        return reduce(lambda value, _: op.SIN(value), range(300), x)

    def flat(op, x):
        near = layers(op, x)
        return op.ADD(long_way(op, near), near)

    def stacked(op, x):
        near = layers(op, op.RESHAPE(x, [2, 3, 8]))
        far = long_way(op, op.RESHAPE(near, [6, 8]))
        return op.RESHAPE(op.ADD(op.RESHAPE(far, [2, 3, 8]), near), [6, 8])

    circlepass.assert_parity(build(flat, (6, 8)), build(stacked, (6, 8)), strict=True)


def test_a_folded_float16_constant_is_checked():
    half = weights(16).astype(np.float16)
    data = build(lambda op, x: op.ADD(x, op.RESHAPE(op.DEQUANTIZE(half), SHAPE)), SHAPE)
    assert checked(data, ["fold_constants"], target="litert").status == "verified"


def test_a_folded_constant_that_is_nothing_but_rounding_is_no_mismatch():
    centred = weights(8, 64) - weights(8, 64).mean(1, keepdims=True)
    data = build(lambda op, x: op.ADD(x, op.MEAN(centred, [1])), SHAPE)
    assert checked(data, ["fold_constants"]).status == "verified"


def test_no_temporary_folder_is_needed(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert checked(gelu_model()).status == "verified"
    with pytest.raises(circlepass.OutputError, match="cannot write a temporary file"):
        checked(gelu_model("circle"), runtime="onert")


def test_a_result_may_be_right_where_the_plain_kernels_got_the_original_wrong():
    def body(op, x):
        shared = op.MUL(op.ABS(x), 3)
        return op.SIN(op.MUL(op.RESHAPE(shared, SHAPE), 5)), op.ADD(shared, shared)

    data, x = build(body, SHAPE), [weights(*SHAPE)]
    assert not np.allclose(run(data, x, xnnpack=False)[1], run(data, x)[1])
    assert checked(data, ["remove_unnecessary_reshape"]).status == "verified"


def test_loop_bodies_and_all_signatures_are_checked():
    assert checked(samples.looping_model()).regions_checked == 1
    data = samples.with_signatures(graph_of(blocks, SHAPE), graph_of(gelu_chain, (-1, -1)))
    assert checked(data).signatures == ["key0", "key1"]


def test_regions_are_checked_where_the_whole_cannot_run():
    result = checked(build(lambda op, x: blocks(op, opaque(op, x)), SHAPE))
    assert (result.status, result.method, result.regions_checked) == ("verified", "regions", 2)
    assert "Unknown" in result.notes[0]


def test_a_check_that_did_not_run_is_not_reported():
    class Resolve(Pattern):
        def pattern(self, x):
            return ops("CUSTOM:Unknown")(x)

        def replacement(self, op, x):
            return op.ABS(x)

    result = checked(build(opaque, SHAPE), [Resolve])
    assert (result.status, result.max_abs_error, result.kernels) == ("not_verified", None, [])
    assert "resolve is not verified" in result.notes[-1]
    assert checked(gelu_model(), verify=False).status == "skipped"


def test_nothing_runs_where_nothing_changed(monkeypatch):
    monkeypatch.setattr(child.Child, "start", lambda _: pytest.fail("an interpreter started"))
    assert checked(gelu_model(), []).status == "unchanged"


def test_a_small_file_that_declares_a_huge_tensor_is_not_run():
    result = checked(build(gelu_chain, (1 << 20, 1 << 20)))
    assert result.status == "not_verified"
    assert "the limit is" in result.notes[0]


@pytest.mark.parametrize(
    ("fault", "note"),
    [("os.abort()", "aborted with signal 6"), ("time.sleep(60)", "did not finish")],
)
def test_an_interpreter_that_aborts_or_hangs_is_reported(fault, note, tmp_path, monkeypatch):
    worker, pids = tmp_path / "worker.py", tmp_path / "pids"
    worker.write_text(
        f"import os, time\nprint(os.getpid(), file=open({str(pids)!r}, 'a'), flush=True)\n{fault}"
    )
    monkeypatch.setattr(child, "WORKER", worker)
    monkeypatch.setattr(limits, "MAX_RUN_SECONDS", 2 if "sleep" in fault else 60)
    result = checked(gelu_model(count=1))
    assert result.status == "not_verified"
    assert note in result.notes[0]
    for pid in pids.read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_generated_inputs_are_valid_seeded_and_of_several_sizes():
    def body(op, ids, mask):
        fill = op.MUL(op.SUB(1, op.RESHAPE(mask, [-1])), -1e9)
        return op.ADD(op.GATHER(weights(11), op.RESHAPE(ids, [-1])), fill)

    (entry,) = entries(load(build(body, tensor([-1, -1], DType.INT32), (-1, -1))))
    trials = list(generated(entry))
    np.testing.assert_equal(trials, list(generated(entry)))
    assert [trial[0].shape for trial in trials[:2]] == [(2, 7), (3, 4)]
    assert set(np.concatenate([trial[0].ravel() for trial in trials])) == set(range(11))
    assert all(set(trial[1].ravel()) <= {0, 1} and trial[1].any(axis=1).all() for trial in trials)


def test_given_inputs_are_used(tmp_path):
    data = build(lambda op, x: op.ABS(x), SHAPE)
    other = build(lambda op, x: op.RELU(x), SHAPE)
    np.savez(tmp_path / "positive.npz", x0=np.abs(weights(*SHAPE)))
    with pytest.warns(UserWarning, match="On other inputs than those given"):
        circlepass.assert_parity(data, other, inputs=tmp_path / "positive.npz")
    with pytest.raises(MismatchError):
        circlepass.assert_parity(data, other, inputs={"x0": weights(*SHAPE)})


def test_given_inputs_do_not_excuse_a_wrong_rule():
    data = build(lambda op, x: op.SIN(x), SHAPE)
    with pytest.raises(MismatchError, match="slightly_wrong"):
        checked(data, [SlightlyWrong], inputs={"x0": np.full(SHAPE, math.pi / 2)})


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_bad_inputs_are_refused_and_never_unpickled(tmp_path):
    path, mark = tmp_path / "inputs.npz", tmp_path / "unpickled"
    for cause, arrays in {
        "lack 'x0'": {"other": np.zeros(SHAPE)},
        "shape [3], not [2, 8]": {"x0": np.zeros(3)},
        "does not fit float32": {"x0": np.full(SHAPE, "text")},
        "plain arrays": {"x0": np.array([Payload(mark)])},
    }.items():
        np.savez(path, **arrays)
        with pytest.raises(circlepass.UsageError, match=re.escape(cause)):
            checked(gelu_model(), inputs=path)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("old", "new", "is_close"),
    [
        ([1.0, np.nan, np.inf], [1.0, np.nan, np.inf], True),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.0, np.inf], [1.0, -np.inf], False),
        ([1.0, -1e9, -1e9, 2.0], [1.5, -1e9, -1e9, 2.0], False),
        ([1e-9, 2e-9], [2e-9, 2e-9], False),
        ([1, 2], [1, 3], False),
        ([1.0], [[1.0]], False),
    ],
)
def test_what_counts_as_close(old, new, is_close):
    old, new = np.array(old), np.array(new)
    assert (gap_between(old, new, typical_size(old)).error.relative < 1e-4) == is_close


def test_the_outputs_movement_counts_single_steps():
    def shifted(steps):
        def body(op, x):
            shift = op.constant(np.int8([steps, 0, 0, 0]), quantization=x.quantization)
            return op.ADD(op.RELU_N1_TO_1(x, like=x), shift, like=x)

        return load(build(body, tensor([8, 4], DType.INT8, 0.05)))

    with child.Child() as process:
        movement = WholeRun(process, Pair(shifted(0), shifted(1), "litert"), {}).movement
    assert movement == (1, 0.25, 1, 0)


def test_two_models_are_compared_in_tflite_micro_alone():
    pytest.importorskip("tflite_micro")
    first, second = (load(build(lambda op, x, n=n: op.MUL(x, n), SHAPE)) for n in (2, 3))
    with child.Child("micro") as process:
        same, other = (WholeRun(process, Pair(first, m, "micro"), {}) for m in (first, second))
    assert (same.summary(()).kernels, same.apart) == (["micro"], [])
    assert other.apart
