import numpy as np
import pytest

import circlepass
from circlepass.formats import load, pack
from circlepass.ir.copying import Copier, model_of
from circlepass.quantizer import equalization, preparation
from circlepass.quantizer.calibration import Channels
from circlepass.quantizer.equalization import Outlook, equalize
from circlepass.quantizer.layers import find_layers
from tests.support import assert_same_values, build, ops_of, run, weights
from tests.support.quantizing import RELU, conv, depthwise, drawn, snr

GAINS = np.float32([40, 1, 1, 1, 0.5, 1, 1, 20])
IMAGE = (1, 8, 8, 4)
MARGINS = [[0, 0], [1, 1], [1, 1], [0, 0]]


def reader(op, x):
    """It weighs the loud channels down, as a trained layer would."""
    kernel = weights(8, 3, 3, 8) / GAINS / 8
    return op.CONV_2D(x, kernel, weights(8), stride_h=1, stride_w=1)


def between(middle, **options):
    def body(op, x):
        return reader(op, middle(op, conv(op, x, 8, gains=GAINS, **options)))

    return build(body, IMAGE)


def equalized(data, is_static=True):
    model = load(data)
    values = [node.output for node in model.main.nodes]
    opened = pack(model_of(Copier().part(model.main.inputs, values, model.main.nodes))).to_bytes()
    channels, rng = {value: Channels() for value in values}, np.random.default_rng(0)
    for sample in drawn(data, 8):
        for value, array in zip(values, run(opened, [*sample.values()]), strict=True):
            channels[value].add(array, 32, rng)
    count = equalize(find_layers(model.graphs), channels, Outlook(is_static, 127, lambda *_: 0.01))
    result = pack(model).to_bytes()
    assert_same_values(data, result, tolerance=1e-4)
    return count, result


def pooled(op, x):
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1}
    return op.MAX_POOL_2D(op.PADV2(x, MARGINS, np.float32(-np.inf)), padding=1, **window)


@pytest.mark.parametrize(
    "middle",
    [
        lambda op, x: op.RELU(x),
        lambda op, x: op.PRELU(x, weights(8)),
        lambda op, x: op.MAXIMUM(op.ADD(x, weights(8)), 0.5),
        lambda op, x: op.MUL(x, np.abs(weights(8)) + 1),
        lambda op, x: op.ADD(x, depthwise(op, op.RELU(x)), **RELU),
        lambda op, x: op.TRANSPOSE(op.RESHAPE(x, [1, 4, 16, 8]), [0, 2, 1, 3]),
        pooled,
    ],
)
def test_factors_pass_into_the_layer_before_with_no_new_operator(middle):
    data = between(middle)
    count, result = equalized(data)
    assert count and ops_of(result) == ops_of(data)
    last = load(result).main.nodes[-1].inputs[1].const
    assert np.ptp(np.log(np.abs(last).mean((0, 1, 2)))) < np.ptp(np.log(GAINS)) / 2


@pytest.mark.parametrize(
    "data",
    [
        between(lambda op, x: x, fused_activation_function=3),
        between(lambda op, x: op.GELU(x)),
        between(lambda op, x: op.TRANSPOSE(x, [0, 1, 3, 2])),
        between(lambda op, x: op.SUB(x, op.MEAN(x, [3], keep_dims=True))),
        between(lambda op, x: op.PADV2(x, MARGINS, np.float32(2))),
        build(lambda op, x: [y := conv(op, x, 8, gains=GAINS), reader(op, y)], IMAGE),
    ],
    ids=["RELU6", "GELU", "moved channels", "mixed channels", "a fill", "an output"],
)
def test_factors_stop_at_what_does_not_commute_with_them(data):
    assert equalized(data)[0] == 0


def outliers(op, x):
    gains = np.where(np.arange(64) % 16, 1, 60).astype(np.float32)
    x = op.FULLY_CONNECTED(x, weights(64, 64) * gains[:, None] / 8, 3 * gains)
    return op.FULLY_CONNECTED(op.GELU(x), weights(64, 64) / gains, None)


OUTLIERS = build(outliers, (32, 64))


def test_outliers_behind_a_gelu_move_into_the_weights(monkeypatch):
    count, result = equalized(OUTLIERS, is_static=False)
    assert count == 1 and ops_of(result)["MUL"] == 1

    def reached():
        result = circlepass.quantize(OUTLIERS, inputs=drawn(OUTLIERS), min_snr=5, verify=False)
        return max(each.snr for each in result.report.quantization.candidates)

    with_moves = reached()
    monkeypatch.setattr(preparation, "equalize", lambda *_: 0)
    assert with_moves > reached() + 10
    assert snr(OUTLIERS, result) > 100


def test_a_wrong_equalization_is_caught_by_verification(monkeypatch):
    widen = equalization._Edits._widen
    monkeypatch.setattr(equalization._Edits, "_widen", lambda e, r, by: widen(e, r, 1.002 * by))
    with pytest.raises(circlepass.MismatchError) as error:
        circlepass.quantize(OUTLIERS, inputs=drawn(OUTLIERS), min_snr=5)
    assert not isinstance(error.value, circlepass.BudgetError)
