"""The check in the runtime that a model is shipped to."""

import os

import numpy as np
import pytest

import circlepass
from circlepass import MismatchError, UsageError, assert_parity
from circlepass.formats import load
from circlepass.ir import DType, Quantization
from circlepass.rewrite import Numbers, Rule
from circlepass.runtime import destination
from circlepass.runtime.child import Child
from circlepass.verify.device.culprit import Bench
from circlepass.verify.models import verify_models
from tests.support import build, tensor
from tests.support.command import invoke, refusal
from tests.support.models import graph_of
from tests.support.samples import SHAPE, blocks, gelu_model, with_signatures


def use_driver(monkeypatch, variable):
    monkeypatch.setenv("VK_ICD_FILENAMES", os.environ.get(variable) or pytest.skip("no driver"))


@pytest.fixture
def gpu(monkeypatch):
    use_driver(monkeypatch, "CIRCLEPASS_TEST_VULKAN")


@pytest.fixture
def micro():
    pytest.importorskip("tflite_micro")


def swapped_halves(op, x):
    halves = op.node("SPLIT", [1, op.SIN(op.TANH(x))], {"num_splits": 2}).outputs
    joined = op.CONCATENATION(*halves[::-1], axis=1)
    joined.name = "joined"
    return op.TANH(op.MUL(joined, 3))


def padded_with_zero_codes(op, x):
    like = tensor([4, 3, 3, 1], DType.INT8, 0.1, -100)
    spread = op.SPACE_TO_BATCH_ND(op.RELU(x, like=x), [2, 2], [[1, 1], [1, 1]], like=like)
    return op.RESHAPE(spread, [-1])


MISPADDED = build(padded_with_zero_codes, tensor([1, 4, 4, 1], DType.INT8, 0.1, -100))


def test_every_signature_runs_on_the_gpu(gpu):
    data = with_signatures(graph_of(blocks, SHAPE), graph_of(blocks, (-1, 8)))
    result = circlepass.optimize(data, runtime="gpu", strict=True).report.verification
    assert (result.status, result.runtime) == ("verified", "gpu")
    assert ["key1" in note for note in result.notes if note.startswith("In gpu")] == [False, True]


def test_the_operator_that_the_gpu_miscomputes_is_requested(gpu, tmp_path):
    (path := tmp_path / "in").write_bytes(build(swapped_halves, SHAPE))
    said = refusal("verify", path, path, "--runtime", "gpu", status=1)
    assert "known to miscompute CONCATENATION" in said and "gives 'joined'" in said


def test_an_overflow_in_float16_is_found_on_the_inputs_that_show_it(monkeypatch):
    use_driver(monkeypatch, "CIRCLEPASS_TEST_VULKAN16")
    data = build(lambda op, x: op.MUL(op.SUM(op.ABS(x), [1], keep_dims=True), 1e-3), (1, 512))
    assert_parity(data, data, runtime="gpu-float16")
    with pytest.raises(MismatchError, match="in gpu-float16"):
        assert_parity(data, data, runtime="gpu-float16", inputs={"x0": np.full((1, 512), 300)})


def test_a_device_without_float16_does_not_pass_for_one(gpu, monkeypatch):
    monkeypatch.setattr(destination, "_SOFTWARE_DRIVERS", ())
    with pytest.raises(UsageError, match="computes in float16"):
        circlepass.optimize(gelu_model(), runtime="gpu-float16")


def test_a_target_is_checked_in_its_own_runtime(micro):
    assert circlepass.optimize(gelu_model(), target="micro").report.verification.runtime == "micro"
    result = circlepass.optimize(gelu_model(), target="micro", runtime="litert")
    assert result.report.verification.runtime == "litert"


def test_a_target_whose_runtime_is_absent_says_so(monkeypatch):
    monkeypatch.setitem(destination._MODULES, "micro", "absent_module")
    result = circlepass.optimize(gelu_model(), target="micro", strict=True).report.verification
    assert "Not run in micro: micro is not installed" in result.notes[-1]
    with pytest.raises(UsageError, match="not installed"):
        circlepass.optimize(gelu_model(), runtime="micro")


def test_a_fault_of_the_input_stops_a_run_only_if_the_runtime_or_strict_is_asked(micro, tmp_path):
    (path := tmp_path / "in").write_bytes(MISPADDED)
    words = "run", path, "-o", tmp_path / "out", "--pass", "fuse_gelu"
    assert "is the SPACE_TO_BATCH_ND" in refusal(*words, "--runtime", "micro", status=1)
    refusal(*words, "--target", "micro", "--strict", status=1)
    assert not (tmp_path / "out").exists()
    said = invoke(*words, "--target", "micro").stdout
    assert "Warning: The original is wrong" in said
    assert said.splitlines()[-1].startswith("The result is wrong in micro. ")


@pytest.mark.parametrize("zero_point", [0, -4])
def test_integers_in_micro_are_held_against_the_float_twin(micro, zero_point):
    def body(op, x):
        like = tensor([4, 3, 3, 1], DType.INT8, 0.1, zero_point)
        spread = op.SPACE_TO_BATCH_ND(x, [2, 2], [[1, 1], [1, 1]], like=like)
        return op.RELU(spread, like=tensor(like.shape, DType.INT8, 1.0))

    model = circlepass.load(build(body, tensor([1, 4, 4, 1], DType.INT8, 0.1, zero_point)))
    if zero_point:  # The padding is off by 4 steps, which the coarse output hides.
        with pytest.raises(MismatchError, match="is the SPACE_TO_BATCH_ND"):
            verify_models(model, model, "micro")
    else:
        assert "away from the float reference" in verify_models(model, model, "micro").notes[-1]


def test_a_model_that_the_runtime_refuses_is_not_called_verified(micro):
    report = circlepass.optimize(gelu_model(), runtime="micro").report
    assert report.verification.status == "partly_verified"
    assert "GELU" in report.verification.warnings[0]
    assert str(report).splitlines()[-1].startswith("The result does not run in micro. ")


def test_one_step_before_a_steep_function_is_no_fault_of_micro(micro):
    def body(op, x):
        kernel = op.constant(np.int8([[[[1]]]]), quantization=Quantization.of(0.3, 0))
        bias = op.constant(np.int32([0]), quantization=Quantization.of(0.3, 0))
        y = op.CONV_2D(x, kernel, bias, like=x, stride_h=1, stride_w=1)
        return op.LOGISTIC(y, like=tensor(x.shape, DType.INT8, 1 / 256, -128))

    model = load(build(body, tensor((1, 4, 4, 1), DType.INT8, 1.0)))
    inputs = [np.arange(-8, 8, dtype=np.int8).reshape(1, 4, 4, 1)]
    with Child("litert") as cpu, Child("micro") as board:
        bench = Bench(cpu, board, "tflite")
        [expected] = bench.expected(model, [inputs])
        [found] = destination.deploy(board, model, [inputs]).results
        assert bench.distance(model.main.outputs, expected, found).absolute > 30
        assert bench.first_fault(model.main, inputs) is None


def as_old_converters_wrote_it(op, x):
    """The bias names the axis of its weights, which LiteRT refuses and tflite-micro ignores."""
    scales = [0.01, 0.02]
    kernel = op.constant(np.int8([[[[90, -70]]]]), quantization=Quantization.of(scales, axis=3))
    bias = op.constant(np.int32([5, 9]), quantization=Quantization.of([0.001, 0.002], axis=3))
    y = op.DEPTHWISE_CONV_2D(x, kernel, bias, stride_h=1, stride_w=1, depth_multiplier=1, like=x)
    return op.RELU(y, like=y)


class DropRelu(Rule):
    roots, numbers = ("RELU",), Numbers.QUANTIZED

    def rewrite(self, op, node):
        return op.clone(node.inputs[0].producer)


def test_a_file_that_only_tflite_micro_runs_is_checked_there(micro):
    data = build(as_old_converters_wrote_it, tensor([1, 4, 4, 2], DType.INT8, 0.1))
    result = circlepass.optimize(data, target="micro", strict=True)
    check = result.report.verification
    assert (check.status, check.runtime, check.output_change) == ("verified", "micro", 0)
    assert_parity(data, result.data, runtime="micro", strict=True)
    assert circlepass.optimize(result.data, target="micro", strict=True).data == result.data
    with pytest.raises(MismatchError, match="by drop_relu"):
        circlepass.optimize(data, [DropRelu], target="micro")
