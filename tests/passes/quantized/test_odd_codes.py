"""Types and scales that converters seldom write."""

import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import DType, Quantization
from tests.support import (
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run,
    run_passes,
    tensor,
    weights,
)
from tests.support.codes import all_codes, chain, codes, island
from tests.support.runtimes import run_in

UNSIGNED = codes(dtype=DType.UINT8)


@pytest.mark.parametrize("target", ["micro", "ethos-u55"])
@pytest.mark.parametrize(
    "data",
    [
        chain(lambda op, x: op.MUL(x, 2.0), UNSIGNED),
        island(lambda op, x: op.ABS(x), codes(0, 6, DType.UINT8), UNSIGNED),
    ],
    ids=["no QUANTIZE from int16", "no ABS"],
)
def test_what_is_made_of_uint8_runs_in_litert(data, target):
    inputs = [all_codes(UNSIGNED)]
    old, new = (run(each, inputs)[0] for each in (data, run_passes(data, None, target)[0]))
    assert abs(old.astype(int) - new).max() <= 1


def test_a_wide_layer_as_a_convolution_says_that_it_requantizes():
    def body(op, x):
        scheme = Quantization.of([0.011, 0.007, 0.013])
        kernel = op.constant((40 * weights(3, 64)).clip(-127, 127), DType.INT8, scheme)
        return op.FULLY_CONNECTED(x, kernel, None, like=tensor((4, 3), DType.INT16, 0.003))

    data = build(body, codes(dtype=DType.INT16))
    assert run_passes(data, "use_older_forms")[1].rewrites[0].requantizes
    assert "CONV_2D" in ops_of(assert_fires(data, "use_older_forms"))


def test_a_form_that_xnnpack_rounds_coarsely_does_not_count_as_the_same():
    given, result = (tensor((4, 64), DType.UINT8, *each) for each in ((2**-7, 128), (0.00392, 0)))
    data = island(lambda op, x: op.ABS(x), result, given)
    assert_same_values(data, run_passes(data, None, "litert")[0], [all_codes(given)])


def test_a_constant_function_is_verified_and_runs_in_xnnpack():
    def body(op, x):
        y = op.SUB(x, x, like=x)
        return op.DEQUANTIZE(op.MUL(y, y, like=x))

    def added(op, x, y):
        return op.ADD(
            op.TANH(op.SUB(x, x, like=x), like=tensor(x.shape, x.dtype, 2**-7)), y, like=x
        )

    data = build(body, codes())
    assert_same_values(data, run_passes(data, None, "litert")[0])
    result = circlepass.optimize(
        build(added, codes(), codes()), target="ethos-u85", runtime="litert"
    )
    assert result.report.verification.regions_proved


def test_a_pole_that_the_original_rounds_into_excuses_no_other_error():
    def body(op, x):
        epsilon = op.constant(np.int8(-111), quantization=Quantization.of(0.0005882, -128))
        shifted = op.ADD(x, epsilon, like=tensor(x.shape, x.dtype, 0.02223, -128))
        wide = op.QUANTIZE(shifted, like=tensor(x.shape, DType.INT16, 0.0002))
        return op.RSQRT(wide, like=tensor(x.shape, DType.INT16, 0.015))

    given = tensor((4, 64), DType.INT8, 0.02774, -128)
    data = build(body, given)
    after = run_passes(data, None, "ethos-u55")[0]
    old, new = (run(each, [all_codes(given)])[0] for each in (data, after))
    assert np.median(np.abs(old.astype(int) - new)) <= 2


def test_an_activation_stays_apart_where_xnnpack_would_drop_axes():
    given, result = (tensor(shape, DType.INT8, 0.05) for shape in ((2, 3), (1, 1, 2, 3)))

    def product(op, x, **options):
        factor = op.constant(np.full((1, 1, 1, 1), 90, np.int8), quantization=Quantization.of(0.02))
        return op.MUL(x, factor, like=result, **options)

    fused = build(lambda op, x: product(op, x, fused_activation_function=1), given)
    assert run(fused, [np.ones((2, 3), np.int8)], xnnpack=True)[0].shape == (2, 3)
    apart = build(lambda op, x: op.RELU(product(op, x), like=result), given)
    assert_stays(apart, None, "one number adds axes", target="litert")


@pytest.mark.parametrize(
    ("kind", "coding"), [("int8", Quantization.of(0.5, 3)), ("float16", None)], ids=["8", "16"]
)
def test_no_output_becomes_a_constant_that_xnnpack_would_unpack(kind, coding):
    def model(between):
        def body(op, _):
            stored = op.constant(np.arange(6, dtype=kind).reshape(2, 3), quantization=coding)
            return op.DEQUANTIZE(between(op, stored))

        return build(body, tensor([1]))

    inputs = [np.ones(1, np.float32)]
    with pytest.raises(RuntimeError, match="XNNPACK"):
        run(model(lambda _, stored: stored), inputs, xnnpack=True)
    picked = model(lambda op, stored: op.GATHER(stored, [1, 0], axis=0))
    [before], [after] = (
        run(each, inputs, xnnpack=True) for each in (picked, run_passes(picked)[0])
    )
    assert np.array_equal(before, after)


OLD = {"oldest_runtime": "2.14"}


def unverified(data, **options):
    return circlepass.optimize(data, verify=False, **options).data


@pytest.mark.parametrize("options", [OLD, {"target": "micro"}], ids=["2.14", "micro"])
@pytest.mark.parametrize(
    ("dtype", "zero"), [(DType.INT8, -20), (DType.INT8, 0), (DType.INT16, 0)], ids=str
)
def test_neg_goes_on_negating_the_stored_integers(dtype, zero, options):
    x = tensor((4, 64), dtype, 0.05, zero)
    data, inputs = build(lambda op, x: op.NEG(x, like=x), x), [all_codes(x)]
    after = unverified(data, **options)
    for each in (data, after):
        assert np.array_equal(run(each, inputs)[0], -inputs[0])
    assert np.array_equal(run_in(*options.values(), after, inputs)[0], -inputs[0])


def _larger(op, x):
    bound = op.constant(np.array(40, x.dtype.numpy), quantization=Quantization.of(0.01, 0))
    return op.MAXIMUM(x, bound, like=tensor(x.shape, x.dtype, 0.2, 9))


IGNORING_SCALES = {
    "negation in a chain": (lambda op, x: op.ABS(op.NEG(x, like=x), like=x), codes()),
    "maximum": (_larger, codes()),
    "unsigned maximum": (_larger, UNSIGNED),
    "resize": (
        lambda op, x: op.RESIZE_BILINEAR(x, [6, 6], like=tensor((1, 6, 6, 4), x.dtype, 0.01)),
        codes(dtype=DType.INT16, shape=(1, 4, 4, 4)),
    ),
}


@pytest.mark.parametrize("target", ["micro", "ethos-u55", "ethos-u85"])
@pytest.mark.parametrize("name", IGNORING_SCALES)
def test_a_kernel_that_ignores_scales_is_not_taken_for_real_arithmetic(name, target):
    body, x = IGNORING_SCALES[name]
    data = build(body, x)
    models = data, unverified(data, target=target)
    assert np.array_equal(*(run(each, [all_codes(x)], xnnpack=False) for each in models))


def test_micro_gets_the_same_integers_for_uint8():
    data = chain(lambda op, x: op.TANH(op.MUL(x, x)), UNSIGNED)
    after, outcome = run_passes(data, None, "micro")
    assert not any(each.requantizes for each in outcome.rewrites)
    inputs = [all_codes(UNSIGNED)]
    assert np.array_equal(run_in("micro", after, inputs), run(data, inputs, xnnpack=False))


def test_micro_gets_the_same_integers_for_a_clamp_into_another_scale():
    def body(op, x, y):
        return op.RELU6(op.SUB(x, y, like=x), like=codes(0, 5.1))

    data = build(body, codes(), codes(-1, 2))
    after = run_passes(data, None, "micro")[0]
    assert "RELU6" not in ops_of(after)
    inputs = [all_codes(codes()), all_codes(codes())[::-1].copy()]
    assert np.array_equal(*(run(each, inputs, xnnpack=False) for each in (data, after)))


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "TRANSPOSE_CONV"])
def test_a_wide_layer_without_a_bias_goes_on_summing_in_int64(kind):
    def body(op, x):
        is_dense, depth = kind == "FULLY_CONNECTED", x.shape[-1]
        shape = (3, depth) if is_dense else (3, 1, 1, depth)
        kernel = op.constant(np.full(shape, 127), DType.INT8, Quantization.of(0.01))
        options = {"like": tensor((1, 1, 64, 3), x.dtype, 0.2), "quantized_bias_type": DType.INT64}
        if is_dense:
            return op.FULLY_CONNECTED(x, kernel, None, keep_num_dims=True, **options)
        return op.TRANSPOSE_CONV([1, 1, 64, 3], kernel, x, stride_h=1, stride_w=1, **options)

    x = codes(dtype=DType.INT16, shape=(1, 1, 64, 600))
    after = assert_fires(build(body, x), "use_older_forms", inputs=[all_codes(x)])
    assert not load(after).main.nodes[0].option("quantized_bias_type")
