"""Types and scales that converters seldom write."""

import numpy as np
import pytest

import circlepass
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


def test_a_wide_layer_as_a_convolution_says_that_it_rounds_anew():
    def body(op, x):
        scheme = Quantization.of([0.011, 0.007, 0.013])
        kernel = op.constant((40 * weights(3, 64)).clip(-127, 127), DType.INT8, scheme)
        return op.FULLY_CONNECTED(x, kernel, None, like=tensor((4, 3), DType.INT16, 0.003))

    data = build(body, codes(dtype=DType.INT16))
    assert run_passes(data, "use_older_forms")[1].rewrites[0].rounds_anew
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
