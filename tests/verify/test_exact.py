"""The reference in float64, and dynamic-range layers on floats, against LiteRT."""

import numpy as np
import pytest

import circlepass
from circlepass.formats import load, pack
from circlepass.ir import ABSENT, Activation, Buffer, DType, Quantization, Value
from circlepass.runtime.child import Child
from circlepass.runtime.exact import ExactRunner, Overflow
from circlepass.runtime.float_layers import WithFloatLayers, is_streamed
from circlepass.runtime.inputs import entries
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify.metrics import comparable
from tests.support import build, run, samples, tensor, weights
from tests.support.samples import SHAPE, gelu_chain
from tests.verify.test_impostors import late_in_a_delay_line, one_code_of_a_weight


@pytest.fixture(scope="module")
def child():
    with Child() as process:
        yield process


def exactly(child, data, arrays, spread=0.0):
    trials = [Trial(0, [each]) for each in arrays]
    results = ExactRunner(child, entries(load(data)), spread).run(trials)
    return [outputs[0] for outputs in results.values()]


def pooled(op, x):
    """The pool has no kernel in NumPy."""
    x = op.CONV_2D(op.RESHAPE(x, [1, -1, 4, 2]), weights(3, 1, 2, 2), weights(3), **STRIDES)
    x = op.AVERAGE_POOL_2D(x, filter_height=2, filter_width=2, **STRIDES)
    return op.SOFTMAX(op.MEAN(x, [1]), beta=0.5)


STRIDES = {"stride_h": 1, "stride_w": 1}


@pytest.mark.parametrize(
    "data",
    [
        build(pooled, (-1, 8)),
        build(lambda op, x: op.DEQUANTIZE(one_code_of_a_weight(op, x, 0)), SHAPE),
        build(lambda op, x: late_in_a_delay_line(op, x, 0), SHAPE),
        samples.looping_model(),
    ],
    ids=["dynamic sizes", "quantized", "variables", "loop"],
)
def test_it_computes_what_the_interpreter_does(child, data):
    model = comparable.as_stored(load(data), "litert")
    trials = [Trial(0, [weights(*SHAPE, seed=seed)]) for seed in range(3)]
    wanted = Runner(child, model, entries(model)).run("plain", trials)
    for trial, found in ExactRunner(child, entries(model)).run(trials).items():
        np.testing.assert_allclose(found[0], wanted[trial][0], rtol=1e-4, atol=1e-5)


def test_it_keeps_the_digits_that_float32_loses(child):
    data, x = build(lambda op, x: op.SUB(op.ADD(x, 1e8), 1e8), SHAPE), weights(*SHAPE)
    assert not run(data, [x])[0].any()
    np.testing.assert_allclose(exactly(child, data, [x])[0], x, atol=1e-7)


def test_a_spread_moves_only_what_has_to_be_rounded(child):
    x = weights(*SHAPE) + np.float32(1e5)
    for weight, is_exact in ((1, True), (0.3, False)):
        kernel = np.float32([[-weight, weight, *[0] * 6]])
        data = build(lambda op, x, k=kernel: op.FULLY_CONNECTED(x, k, None), SHAPE)
        (moved,), (right,) = (exactly(child, data, [x], spread) for spread in (1e-6, 0))
        assert np.array_equal(moved, right) == is_exact
        np.testing.assert_allclose(moved, right, atol=1e-5)


def test_an_integer_that_overflows_has_no_exact_result(child):
    data = build(lambda op, x: op.MUL(x, 4), tensor([1], DType.INT32))
    assert exactly(child, data, [np.int32([5])]) == [20]
    with pytest.raises(Overflow):
        exactly(child, data, [np.int32([1 << 30])])


def stored_weights(form):
    codes = np.random.default_rng(0).integers(-127, 128, (600, 256), np.int8)
    scales = np.abs(weights(600, 8)) / 1000
    if form in ("by tensor", "by row"):
        scheme = Quantization.of(scales[:, 0] if form == "by row" else 0.001)
        return Value.constant(codes, quantization=scheme)
    fields = {
        "scales": Value.constant(scales.astype(np.float16)),
        "block_size": 32,
        "zero_points": ABSENT,
    }
    blocks = Quantization(np.zeros(0, "f"), np.zeros(0, int), 0, ("BlockwiseQuantization", fields))
    scheme = blocks if form == "4 bits in blocks" else Quantization.of(scales[:, 0])
    return Value(DType.INT4, codes.shape, None, scheme, Buffer.of(codes[:, :128]))


@pytest.mark.parametrize("form", ["by tensor", "by row", "4 bits", "4 bits in blocks"])
def test_weights_that_are_read_in_pieces_give_what_de_quantized_ones_do(child, form):
    def body(op, x):
        options = {"keep_num_dims": True, "fused_activation_function": Activation.RELU6}
        return op.NEG(op.FULLY_CONNECTED(op.SIN(x), stored_weights(form), weights(600), **options))

    model, x = load(build(body, (1, 3, 256))), weights(1, 3, 256)
    assert any(map(is_streamed, model.nodes()))
    (wanted,) = run(pack(comparable.with_float_weights(model, {})).to_bytes(), [x])
    runner = Runner(child, WithFloatLayers(**vars(model)), entries(model))
    ((found,),) = runner.run("xnnpack", [Trial(0, [x])]).values()
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_large_model_is_verified_without_de_quantizing_its_weights(monkeypatch):
    def body(op, x, factor=1):
        return op.FULLY_CONNECTED(op.MUL(gelu_chain(op, x), factor), stored_weights("by row"), None)

    monkeypatch.setattr(comparable, "_STREAMED_BYTES", 1000)
    monkeypatch.setattr(comparable, "weight_numbers", lambda _: pytest.fail("all were widened"))
    data = build(body, (64, 256))
    result = circlepass.optimize(data, "fuse_gelu").report.verification
    assert (result.status, result.method) == ("verified", "whole_model")
    assert 0 < result.max_rel_error < 1e-5
    with pytest.raises(circlepass.MismatchError):
        circlepass.assert_parity(data, build(lambda op, x: body(op, x, 1.001), (64, 256)))
