"""`--avoid`, and a target of the user's own."""

import numpy as np
import pytest

import circlepass
from circlepass import UsageError
from circlepass.ir import DType, Padding
from circlepass.targets import define_target
from tests.support import assert_same_values, build, ops_of, tensor, weights
from tests.support.command import ROOT, invoke, refusal
from tests.support.samples import SHAPE, gelu_chain

IMAGE = (1, 4, 6, 8)
TOY = ROOT / "examples/toy_npu.py"
BODIES = {
    "DEPTH_TO_SPACE": lambda op, x: op.DEPTH_TO_SPACE(x, block_size=2),
    "REVERSE_V2": lambda op, x: op.REVERSE_V2(x, [2]),
    "GATHER": lambda op, x: op.GATHER(x, [3, 0, 1], axis=3),
    "RESIZE_NEAREST_NEIGHBOR": lambda op, x: op.RESIZE_NEAREST_NEIGHBOR(x, [8, 18]),
    "HARD_SWISH": lambda op, x: op.HARD_SWISH(x),
    "GELU": lambda op, x: op.GELU(x),
    "SOFTMAX": lambda op, x: op.SOFTMAX(x, beta=1.0),
    "PRELU": lambda op, x: op.PRELU(x, weights(1, 1, 8)),
    "TILE": lambda op, x: op.TILE(x, [1, 2, 1, 3]),
}


def between_layers(kind):
    return build(lambda op, x: op.TANH(BODIES[kind](op, op.SIN(x))), IMAGE)


@pytest.mark.parametrize("target", [None, "litert", "gpu", "micro", "onert"])
@pytest.mark.parametrize("kind", BODIES)
def test_the_result_holds_no_avoided_operator(kind, target):
    data = between_layers(kind)
    result = circlepass.optimize(data, verify=target is None, target=target, avoid=[kind])
    assert kind not in ops_of(result.data), result.report.obstacles
    assert not result.report.verification.left_out
    assert_same_values(data, result.data)


@pytest.mark.parametrize("target", [None, "micro", "ethos-u55"])
@pytest.mark.parametrize("kind", BODIES)
def test_the_same_on_integers(kind, target):
    def body(op, x):
        if kind == "PRELU":
            slopes = op.constant(np.int8([[range(8)]]), quantization=x.quantization)
            return op.PRELU(x, slopes, like=x)
        y = BODIES[kind](op, x)
        y.quantization = (
            tensor((), DType.INT8, 1 / 256, -128) if kind == "SOFTMAX" else x
        ).quantization
        return y

    data = build(body, tensor(IMAGE, DType.INT8, 0.05))
    result = circlepass.optimize(data, verify=target is None, target=target, avoid=kind)
    assert kind not in ops_of(result.data), result.report.obstacles
    assert not result.report.verification.left_out


def test_no_rewrite_brings_one_in(tmp_path):
    (path := tmp_path / "model").write_bytes(build(gelu_chain, SHAPE))
    invoke("run", path, "-o", path, "--avoid", "gelu", "--avoid", "SOFTMAX, tile")
    assert not {"GELU", "Erf"} & ops_of(path.read_bytes()).keys()


def test_the_report_says_why_one_must_stay():
    data = build(lambda op, x, at: op.GATHER(x, at), SHAPE, tensor([3], DType.INT32))
    [obstacle] = circlepass.optimize(data, avoid=["GATHER"]).report.obstacles
    assert "you asked to avoid GATHER" in obstacle
    with pytest.raises(circlepass.MismatchError, match="avoid GATHER"):
        circlepass.optimize(data, avoid=["GATHER"], strict=True)


def test_a_misspelt_operator_is_an_error():
    with pytest.raises(UsageError, match="did you mean GELU"):
        circlepass.optimize(between_layers("GELU"), avoid=["GELLU"])


@pytest.mark.parametrize("stride", [3, 4, 6])
def test_the_toy_npu_gets_its_own_longest_stride(stride):
    def body(op, x):
        options = {"stride_h": stride, "stride_w": stride, "padding": Padding.SAME}
        return op.CONV_2D(x, weights(4, 3, 3, 2), weights(4), **options)

    result = circlepass.optimize(build(body, (1, 13, 12, 2)), target=TOY, strict=True)
    [layer] = (node for node in circlepass.load(result.data).nodes() if node.op == "CONV_2D")
    assert layer.option("stride_h") == layer.option("stride_w") == 2 - stride % 2


@pytest.mark.parametrize("kind", sorted(BODIES.keys() - {"SOFTMAX", "PRELU", "HARD_SWISH"}))
def test_the_toy_npu_gets_every_lowering(kind, tmp_path):
    (path := tmp_path / "model").write_bytes(data := build(BODIES[kind], IMAGE))
    invoke("run", path, "-o", path, "--target", TOY, "--no-verify")
    assert not circlepass.optimize(path, target=TOY, verify=False).report.obstacles
    assert_same_values(data, path.read_bytes())


def test_a_target_can_be_given_as_an_object():
    target = define_target("mine", "ADD LOGISTIC MUL: float32")
    report = circlepass.optimize(build(BODIES["GELU"], IMAGE), target=target, strict=True).report
    assert (report.target, report.new_operators) == ("mine", ["ADD", "LOGISTIC", "MUL"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("TARGET = 3", "does not set TARGET"),
        ("TARGET = (", "SyntaxError"),
        ("TARGET = define_target('a', 'ADDD: int8')", "did you mean ADD"),
        ("TARGET = define_target('a', 'ADD: int8', slow='ADD: int8 -> much')", "not well defined"),
    ],
)
def test_a_bad_target_file_is_told_in_one_line(text, cause, tmp_path):
    (path := tmp_path / "t.py").write_text(f"from circlepass.targets import define_target\n{text}")
    assert cause in refusal("run", ROOT / "examples/bert.tflite", "--check", "--target", path)


def test_micro_gets_a_gather_with_constant_int64_indices_unasked():
    data = build(lambda op, x: op.GATHER(x, op.constant(np.int64([5, 1, 1])), axis=1), SHAPE)
    assert not circlepass.optimize(data, target="micro", strict=True).report.obstacles
