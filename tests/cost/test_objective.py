"""A default rewrite pays for its risk, and the report tells what it cost."""

import io
import zipfile

import numpy as np
import pytest

import circlepass
from circlepass.ir import DType, Quantization
from tests.support import assert_fires, assert_stays, build, ops_of, run, tensor, weights
from tests.support.samples import SHAPE, gelu_model


def halves(op, x):
    parts = op.node("SPLIT_V", [op.TANH(x), [4, 4], 1], {"num_splits": 2}).outputs
    return op.SUB(op.SIN(parts[0]), op.COS(parts[1]))


@pytest.mark.parametrize("target", [None, "micro"])
def test_an_operator_is_not_renamed_for_nothing(target):
    data = build(halves, SHAPE)
    assert circlepass.optimize(data, target=target, verify=False).data == data
    assert "SPLIT" in ops_of(assert_fires(data, "substitute_splitv_to_split", target=target))


def test_a_new_kind_needs_a_gain_and_a_known_kind_does_not():
    def body(op, x):
        return op.SIN(op.SQUEEZE(op.TANH(x), squeeze_dims=(0,)))

    assert_stays(build(body, (1, 8)), None, "to bring in RESHAPE")
    both = build(lambda op, x: op.COS(op.RESHAPE(body(op, x), [2, 4])), (1, 8))
    assert "SQUEEZE" not in ops_of(assert_fires(both, None))
    assert_stays(both, None, "it would add 24 bytes to the arena", target="micro")


def test_the_report_names_the_new_kinds():
    report = circlepass.optimize(gelu_model(), verify=False).report
    assert report.new_operators == report.to_dict()["new_operators"] == ["GELU"]
    assert "New kinds of operator: GELU" in str(report)


def layers_and_scales(count, end=lambda op, y: y):
    """To fold the MUL into the last layer requantizes."""
    image = tensor((1, 16, 16, 8), DType.INT8, 0.05)

    def body(op, x):
        for seed in range(count):
            codes = (30 * weights(8, 3, 3, 8, seed=seed)).astype(np.int8)
            kernel = op.constant(codes, quantization=Quantization.of(0.003))
            bias = op.constant(np.zeros(8, np.int32), quantization=Quantization.of(0.05 * 0.003))
            x = op.CONV_2D(x, kernel, bias, stride_h=1, stride_w=1, like=image)
        factors = op.constant(np.int8(np.arange(90, 98)), quantization=Quantization.of(0.015))
        return end(op, op.MUL(x, factors, like=image))

    return build(body, image)


def test_an_npu_requantizes_only_for_a_twentieth_of_the_whole_model():
    assert "MUL" not in ops_of(assert_fires(layers_and_scales(2), None, target="ethos-u55"))
    deep = circlepass.optimize(
        layers_and_scales(150), None, False, target="ethos-u55", explain=True
    )
    assert "MUL" in ops_of(deep.data)
    assert any("less than 5%" in each.reason for each in deep.report.near_misses)


def test_a_cast_at_a_float_output_does_not_hide_the_saving():
    data = layers_and_scales(48, lambda op, y: op.DEQUANTIZE(y))
    assert "MUL" not in ops_of(circlepass.optimize(data, None, False, target="ethos-u55").data)


def test_the_last_line_tells_how_far_the_outputs_moved():
    data, stream = layers_and_scales(1), io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("model", data)
    x = np.random.default_rng(0).integers(-128, 128, (1, 16, 16, 8), np.int8)
    result = circlepass.optimize(data, target="ethos-u55", inputs={"x0": x})
    gaps = [np.abs(run(result.data, [x], k)[0] - np.int32(run(data, [x], k)[0])) for k in (0, 1)]
    assert result.report.verification.output_change == np.max(gaps) > 0
    bundled = circlepass.optimize(stream.getvalue(), target="ethos-u55", inputs={"x0": x})
    for report in (result.report, bundled.report):
        assert f"moved by up to {np.max(gaps)} quantization step" in str(report).splitlines()[-1]
