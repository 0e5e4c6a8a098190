import pytest

import circlepass
from tests.passes.legalize.test_unroll_lstm import lstm
from tests.support import build, weights
from tests.support.models import SHARED, needs_shared


def warnings(model, passes):
    report = circlepass.optimize(model, passes, verify=False).report
    assert report.changed
    return [note for note in report.notes if "slower" in note]


def test_named_passes_that_raise_the_estimate_draw_a_warning():
    (warning,) = warnings(build(lambda op, x: op.GELU(x), (64, 64)), ["decompose_gelu"])
    assert "after decompose_gelu the model is an estimated" in warning


def test_a_rise_that_the_rest_of_the_model_hides_draws_none():
    def body(op, x):
        return op.GELU(op.FULLY_CONNECTED(x, weights(16, 4096)))

    assert not warnings(build(body, (64, 4096)), ["decompose_gelu"])


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_an_unrolled_lstm_is_about_as_fast(target):
    data = lstm(batch=4, steps=6)
    report = circlepass.optimize(data, "unroll_unidirseqlstm", target=target, verify=False).report
    (speedup,) = report.estimated_speedups
    assert 0.5 < speedup < 2


@needs_shared
def test_a_decoder_without_its_composites_is_slower():
    decoder = SHARED / "models/phone/lt_kv_decoder_f32_ekv256.tflite"
    assert warnings(decoder, ["inline_composites"])
    assert not warnings(decoder, None)
