"""Complex tensors and Fourier transforms, against TensorFlow and in each destination."""

from functools import cache

import numpy as np
import pytest
import tensorflow as tf

import circlepass
from circlepass.formats import load
from circlepass.ir import DType
from circlepass.runtime.inputs import entries, generated
from tests.support import (
    SHARED,
    SILENT,
    assert_fires,
    assert_stays,
    build,
    needs_shared,
    ops_of,
    run,
    run_passes,
    tensor,
    weights,
)
from tests.support.elsewhere import standing
from tests.support.flex import assert_computes, converted, flex_model
from tests.support.runtimes import run_all

PASS = "decompose_complex"
raw, signal = tf.raw_ops, tf.signal


def parts(z):
    return [tf.math.real(z), tf.math.imag(z)]


def mixed(x):
    return tf.complex(x, tf.tanh(x) + 0.5)


def shuffled(x):
    z = tf.transpose(tf.pad(mixed(x), [[0, 0], [1, 2]]))
    a, b = tf.split(tf.concat([z[1:, None, 0], tf.cast(x[:1, :1], tf.complex64)], 0), 2)
    return parts(tf.reduce_sum(tf.stack([tf.roll(a, 1, 0), -tf.reverse(b, [0])]), 0))


def arithmetic(x):
    z, w = mixed(x), tf.cast(tf.exp(x[:1]), tf.complex64)
    return parts((tf.math.conj(z) - w) * (1 + 2j) / (z + 3j) + z / w + tf.square(z))


def with_its_phase(x):
    z = raw.RFFT(input=x, fft_length=[16])
    size, angle = (tf.cast(each, tf.complex64) for each in (tf.tanh(tf.abs(z)), tf.math.angle(z)))
    return raw.IRFFT(input=size * tf.exp(1j * angle), fft_length=[16])


def forward(*lengths):
    kind = raw.RFFT2D if lengths[1:] else raw.RFFT
    return lambda x: parts(kind(input=x, fft_length=lengths))


def inverse(*lengths):
    kind = raw.IRFFT2D if lengths[1:] else raw.IRFFT
    return lambda x: kind(input=mixed(x), fft_length=lengths)


CASES = {
    "short": (forward(12), (2, 12)),
    "factored": (forward(400), (3, 400)),
    "cropped and odd": (forward(225), (2, 1, 2, 240)),
    "prime": (forward(127), (127,)),
    "three stages": (forward(16000), (1, 16000)),
    "two axes": (forward(6, 16), (2, 7, 16)),
    "inverse": (inverse(256), (2, 129)),
    "odd inverse, cropped": (inverse(9), (2, 7)),
    "inverse of two axes": (inverse(5, 6), (2, 5, 4)),
    "complex": (lambda x: parts(raw.FFT(input=mixed(x))), (2, 2 * 59)),
    "complex inverse": (lambda x: parts(raw.IFFT(input=mixed(x))), (2, 60)),
    "image": (lambda x: parts(raw.FFT2D(input=tf.cast(x, tf.complex64))), (2, 6, 5)),
    "inverse image": (lambda x: tf.abs(raw.IFFT2D(input=mixed(x))), (4, 3)),
    "moves": (shuffled, (2, 5)),
    "arithmetic": (arithmetic, (2, 5)),
    "exponential": (lambda x: parts(tf.exp(mixed(x))), (2, 5)),
    "phase": (with_its_phase, (2, 16)),
}


@cache
def case(name):
    function, shape = CASES[name]
    x = weights(*shape)
    return flex_model(function, x), [x], [np.asarray(y) for y in tf.nest.flatten(function(x))]


def assert_right_in(target, cases):
    jobs = [(run_passes(data, None, target)[0], inputs) for data, inputs, _ in cases.values()]
    pairs = zip(cases.items(), run_all(target, jobs), strict=True)
    found = {name: standing(expected, results) for (name, (*_, expected)), results in pairs}
    assert {name: e for name, e in found.items() if e.error > 1e-5 or e.refusals} == {}


@pytest.mark.parametrize("name", CASES)
def test_by_default_no_flex_operator_is_left(name):
    data, inputs, expected = case(name)
    assert_computes(run_passes(data)[0], inputs, expected, 3e-6)


@pytest.mark.parametrize("target", ["micro", pytest.param("gpu", marks=pytest.mark.sweep)])
def test_each_case_is_whole_and_right_in_its_destination(target):
    # Vulkan promises only 11 bits of a sine.
    assert_right_in(target, {n: case(n) for n in CASES if (n, target) != ("exponential", "gpu")})


@pytest.mark.sweep
def test_front_ends_from_the_converter_run_in_each_destination():
    def front_end(x):
        spectrum = signal.stft(x, 400, 160)
        bands = tf.abs(spectrum) ** 2 @ signal.linear_to_mel_weight_matrix(20, 257, 16000)
        masked = spectrum * tf.cast(tf.sigmoid(tf.abs(spectrum)), tf.complex64)
        cepstrum = signal.mfccs_from_log_mel_spectrograms(tf.math.log(bands + 1e-3))
        return tf.concat([tf.reshape(cepstrum, [1, -1]), signal.inverse_stft(masked, 400, 160)], 1)

    x = weights(1, 1200)
    data = converted(front_end, tf.TensorSpec(x.shape))
    for target in ("micro", "gpu"):
        assert_right_in(target, {"front end": (data, [x], [front_end(x).numpy()])})


def test_the_framing_of_a_signal_folds_although_one_piece_of_its_shape_is_empty():
    def body(op, x):
        batch, length, _ = op.node(
            "SPLIT_V", [op.SHAPE(x, out_type=DType.INT32), [1, 1, 0], 0], {"num_splits": 3}
        ).outputs
        return op.RESHAPE(x, op.CONCATENATION(batch, op.FLOOR_DIV(length, 4), [4], axis=0))

    assert_fires(build(body, (2, 8)), None, {"RESHAPE": 1}, target="micro")


def test_dynamic_batches_stay_dynamic():
    function, x = inverse(256), weights(2, 3, 129)
    assert_computes(run_passes(flex_model(function, x, dynamic=[0, 1]))[0], [x], function(x))


def test_parts_broadcast_at_sizes_that_only_a_run_shows():
    def function(x, y):
        return parts(tf.complex(x, y))

    inputs = [weights(1, 3), weights(2, 3)]
    data = flex_model(function, *inputs, dynamic=[0])
    assert_computes(run_passes(data)[0], inputs, function(*inputs))


def test_inputs_and_outputs_stay_complex():
    z = mixed(weights(2, 6)).numpy()
    data = run_passes(flex_model(signal.fft, z), "resolve_flex_spectra")[0]
    assert_computes(data, [z], signal.fft(z))


def test_an_angle_is_exact_on_the_axes():
    def function(x, y):
        return tf.math.angle(tf.complex(x, y))

    inputs = [np.float32([-1, -1, 0, 0, 2]), np.float32([0, -0.0, 0, -3, 0])]
    assert_computes(run_passes(flex_model(function, *inputs))[0], inputs, function(*inputs))


def spectrum(length, given=None):
    return build(lambda op, x: op.COMPLEX_ABS(op.RFFT2D(x, [1, length])), (2, 1, given or length))


@pytest.mark.parametrize(
    ("lengths", "shape"),
    [((1, 512), (3, 1, 390)), ((1, 256), (2, 300)), ((8, 16), (2, 5, 9)), ((4, 256), (6, 1))],
)
def test_the_input_is_padded_and_cropped_as_by_the_kernel(lengths, shape):
    data = build(lambda op, x: [op.REAL(z := op.RFFT2D(x, lengths)), op.IMAG(z)], shape)
    assert "RFFT2D" not in ops_of(assert_fires(data, PASS))


def test_a_kernel_that_the_target_has_is_kept():
    assert_stays(spectrum(64), None, SILENT)
    assert ops_of(run_passes(case("phase")[0])[0])["RFFT2D"] == 1


@pytest.mark.parametrize(("length", "most"), [(512, 24), (1021, 130), (4096, 110)])
def test_the_tables_are_small(length, most):
    assert len(run_passes(spectrum(length), None, "micro")[0]) < most << 10


@pytest.mark.parametrize("scale", [1e35, 1e-32, 0])
def test_a_magnitude_neither_overflows_nor_vanishes(scale):
    inputs = [np.float32(scale) * weights(2, 1, 16)]
    assert_fires(spectrum(16), None, target="micro", inputs=inputs)


def test_silence_has_a_magnitude_of_zero_in_float16():
    job = run_passes(spectrum(16), None, "gpu")[0], [np.zeros((2, 1, 16), np.float32)]
    assert not run_all("gpu float16", [job])[0][0].any()


def test_an_offset_costs_the_other_bins_no_digits():
    data, inputs = spectrum(256), [weights(2, 1, 256) + 1e5]
    [before], [after] = (run(each, inputs) for each in (data, run_passes(data, PASS)[0]))
    np.testing.assert_allclose(after[..., 1:], before[..., 1:], atol=1e-4)


def test_a_power_spectrum_takes_no_root():
    data = build(lambda op, x: op.SQUARE(op.COMPLEX_ABS(op.RFFT2D(x, [1, 8]))), (2, 1, 8))
    assert "SQRT" not in ops_of(assert_fires(data, PASS))


def phase(op, x):
    z = op.RFFT2D(x, [1, 8])
    return op.ATAN2(op.IMAG(z), op.REAL(z))


@pytest.mark.parametrize(
    ("body", "shape", "because"),
    [
        (phase, (2, 1, 8), "could jump"),
        (lambda op, x: op.REAL(op.RFFT2D(x, [2, 1])), (2, 8), "length of 1"),
        (lambda op, x: op.REAL(op.RFFT2D(x, [1, 8])), (1, -1), "dynamic"),
    ],
)
def test_near_misses_stay(body, shape, because):
    assert_stays(build(body, shape), PASS, because)


def test_a_transform_stays_if_its_phase_is_scaled_as_a_complex_number():
    def function(x):
        angle = tf.math.angle(raw.FFT(input=tf.cast(x, tf.complex64)))
        return parts(tf.exp(0.5j * tf.cast(angle, tf.complex64)))

    assert_stays(flex_model(function, weights(2, 8)), "resolve_flex_spectra", "could jump")


def test_no_operator_gives_way_to_more_on_the_cpu():
    data = build(lambda op, z: op.COMPLEX_ABS(z), tensor((2, 3), DType.COMPLEX64))
    assert_stays(data, None, "would take more operators", target="gpu")


def test_a_length_that_no_kernel_takes_is_lowered_and_verified():
    result = circlepass.optimize(spectrum(20))
    assert result.report.verification.status == "verified"
    assert "RFFT2D" not in ops_of(result.data)


def test_the_verifier_draws_imaginary_parts():
    model = load(build(lambda op, z: op.IMAG(z), tensor((4,), DType.COMPLEX64)))
    assert next(generated(entries(model)[0]))[0].imag.all()


@needs_shared
@pytest.mark.sweep
def test_yamnet_hears_the_same_in_tflite_micro():
    data = next(SHARED.glob("models/public/*/yamnet_audio_classifier*.tflite")).read_bytes()
    tone = np.sin(np.arange(15600) * 0.4, dtype=np.float32) / 2 + weights(15600) / 100
    [[found]] = run_all("micro", [(run_passes(data, None, "micro")[0], [tone])])
    [expected] = run(data, [tone])
    assert found.argmax() == expected.argmax()
    np.testing.assert_allclose(found, expected, atol=0.1)
