"""Integers that are requantized are held against the float reference."""

import numpy as np
import pytest

import circlepass
from circlepass import MismatchError, assert_parity
from circlepass.formats import load, pack
from circlepass.ir import DType, Quantization
from circlepass.ops import BINARY, COMPARISONS, ELEMENTWISE, names
from circlepass.ops.integer_kernels import fixed_params
from circlepass.report.text import verdict
from circlepass.rewrite import Rule
from circlepass.rewrite.rule import Numbers, Pass
from circlepass.targets.litert import cpu as litert
from circlepass.verify.models import verify_models
from circlepass.verify.quantized.float_reference import float_reference
from tests.support import assert_fires, build, run, tensor, weights

SHAPE = 4, 16


def verified(first, second):
    return verify_models(load(first), load(second))


def codes(scale, zero_point=0, dtype=DType.INT8):
    return tensor(SHAPE, dtype, scale, zero_point)


def number(op, real, dtype=DType.INT8):
    return op.constant(np.full((), 100), dtype, Quantization.of(real / 100))


def layer(op, x, seed, like):
    kernel = np.clip(40 * weights(16, 16, seed=seed), -127, 127).astype(np.int8)
    scales = np.linspace(0.004, 0.008, 16)
    bias = op.constant(
        np.arange(-800, 800, 100), DType.INT32, Quantization.of(scales * x.quantization.scale)
    )
    kernel = op.constant(kernel, quantization=Quantization.of(scales))
    return op.FULLY_CONNECTED(x, kernel, bias, like=like)


def two_factors(op, x, dtype=DType.INT8):
    """The tensor between them is coarse, so that one product gives other integers."""
    scale = float(x.quantization.scale[0])
    coarse = op.MUL(x, number(op, 0.7, dtype), like=codes(2.5 * scale, dtype=dtype))
    return op.MUL(coarse, number(op, 1.3, dtype), like=codes(scale, dtype=dtype))


def deep(op, x):
    x = two_factors(op, layer(op, x, 0, codes(0.05, 3)))
    return layer(op, op.TANH(x, like=codes(1 / 128)), 1, codes(0.02, -7))


class OneFactor(Rule):
    roots = ("MUL",)
    numbers = Numbers.REQUANTIZED
    factor = 0.7 * 1.3

    def rewrite(self, op, node):
        if not (first := node.inputs[0].made_by("MUL")):
            return None
        x = first.inputs[0]
        return op.MUL(x, number(op, self.factor, x.dtype), like=node.output)


class WrongFactor(OneFactor):
    factor = 0.97


class ClaimsTheSame(OneFactor):
    numbers = Numbers.QUANTIZED


def test_the_twin_has_the_same_weights_and_clamps_and_does_not_round():
    data = build(lambda op, x: layer(op, x, 0, codes(0.02, 100)), codes(0.05, -9))
    x = np.random.default_rng(0).integers(-128, 128, SHAPE, np.int8)
    (exact,), (rounded,) = run(pack(float_reference(load(data))).to_bytes(), [x]), run(data, [x])
    steps = exact / 0.02 + 100
    assert np.abs(steps - rounded).max() < 0.51
    assert (rounded == 127).any() and (np.abs(steps - rounded) > 0.4).any()


def test_run_and_verify_accept_it_and_give_both_distances():
    data = build(deep, codes(0.02))
    result = circlepass.optimize(data, [OneFactor], strict=True)
    for check in (result.report.verification, verified(data, result.data)):
        assert (check.status, check.method, check.regions_proved) == ("verified", "float_twin", 1)
        assert 0 < check.twin_distance_after < check.twin_distance_before < 0.2
        assert "their distance from the float reference went from" in verdict(check)
        assert any("proof" in note for note in check.notes)
    assert result.report.to_dict()["verification"]["twin_distance_after"] > 0


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16])
def test_each_code_of_one_tensor_is_tried(dtype):
    data = build(lambda op, x: two_factors(op, x, dtype), codes(0.01, dtype=dtype))
    assert circlepass.optimize(data, [OneFactor]).report.verification.regions_proved == 1


@pytest.mark.parametrize("rule", [WrongFactor, ClaimsTheSame])
def test_a_wrong_rule_is_refused_although_the_model_is_noisy(rule):
    def coarser(op, x):
        x = op.MUL(x, number(op, 0.7), like=codes(0.08))
        return layer(op, op.MUL(x, number(op, 1.3), like=codes(0.02)), 1, codes(0.5))

    data = build(coarser, codes(0.02))
    with pytest.raises(MismatchError, match="run alone"):
        circlepass.optimize(data, [rule])
    if rule is WrongFactor:
        with pytest.raises(MismatchError, match="region runs alone"):
            assert_parity(data, circlepass.optimize(data, [rule], verify=False).data)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_bias_of_one_step_is_no_rounding(steps):
    def island(op, x):
        return op.QUANTIZE(op.MUL(op.DEQUANTIZE(x), 0.9), like=codes(0.02))

    def integer(op, x):
        y = op.MUL(x, number(op, 0.9), like=codes(0.02))
        shift = op.constant(np.int8(steps), quantization=y.quantization)
        return op.ADD(y, shift, like=y)

    pair = build(island, codes(0.02)), build(integer, codes(0.02))
    if steps:
        with pytest.raises(MismatchError):
            assert_parity(*pair)
    else:
        assert verified(*pair).status == "verified"


def test_one_wrong_entry_of_a_table_of_65536_is_found():
    class LookUp(Rule):
        roots = ("RELU",)
        numbers = Numbers.QUANTIZED
        only_on_request = True
        error = 0

        def rewrite(self, op, node):
            table = np.arange(-32768, 32768).clip(0).astype(np.int16)
            table[40_000] += self.error
            places = op.ADD(op.CAST(node.inputs[0], like=tensor(SHAPE, DType.INT32)), 32768)
            return op.GATHER(op.constant(table, quantization=node.output.quantization), places)

    data = build(lambda op, x: op.RELU(x, like=x), codes(0.001, dtype=DType.INT16))
    assert (
        circlepass.optimize(data, [LookUp], target="litert").report.verification.regions_proved == 1
    )
    LookUp.error = 2
    with pytest.raises(MismatchError, match="run alone"):
        circlepass.optimize(data, [LookUp], target="litert")


def test_an_original_that_runs_nowhere_counts_as_three_hundredths():
    class Product(Rule):
        roots = ("SQUARE",)
        numbers = Numbers.REQUANTIZED

        def rewrite(self, op, node):
            return op.MUL(node.inputs[0], node.inputs[0], like=node.output)

    data = build(lambda op, x: op.SQUARE(x, like=codes(0.03, -128)), codes(0.02))
    result = circlepass.optimize(data, [Product])
    for check in (result.report.verification, verified(data, result.data)):
        assert (check.status, check.twin_distance_before) == ("verified", 0.03)


def test_models_that_no_cpu_runs_are_compared_by_their_regions():
    def zero(op, like):
        return op.constant(np.int16(0), quantization=like.quantization)

    def model(function):
        def body(op, x):
            y = function(op, x)
            return op.SQUARED_DIFFERENCE(y, x, like=codes(1e-3, dtype=DType.INT16))

        return build(body, codes(1e-4, dtype=DType.INT16))

    twice = model(lambda op, x: op.ABS(op.RELU(x, like=x), like=x))
    check = verified(twice, model(lambda op, x: op.MAXIMUM(x, zero(op, x), like=x)))
    assert (check.status, check.method) == ("verified", "regions")
    assert verified(twice, twice).status == "not_verified"
    with pytest.raises(MismatchError):
        assert_parity(twice, model(lambda op, x: op.MINIMUM(x, zero(op, x), like=x)))


def test_assert_fires_holds_such_a_rule_against_the_twin():
    data = build(two_factors, codes(0.02))
    assert_fires(data, [Pass.of(OneFactor)], {"MUL": 1})
    with pytest.raises(AssertionError, match="float reference"):
        assert_fires(data, [Pass.of(WrongFactor)])


PAIRED = BINARY | names("FLOOR_DIV FLOOR_MOD")


def has_int8_kernel(name):
    is_tabled = name in litert.TYPES.refused and name not in COMPARISONS
    return is_tabled and DType.INT8 not in litert.TYPES.refused[name]


@pytest.mark.parametrize("name", sorted(filter(has_int8_kernel, ELEMENTWISE | PAIRED)))
def test_the_twin_of_each_kernel_is_what_that_kernel_computes(name):
    operands = [codes(0.03, -30), codes(0.02, -90)][: 1 + (name in PAIRED)]
    like = tensor(SHAPE, *(fixed_params(name, DType.INT8) or (DType.INT8, 0.06, -25)))
    data = build(lambda op, *values: op.call(name, *values, like=like), *operands)
    ramp = np.arange(20, 84, dtype=np.int8).reshape(SHAPE)
    inputs = [ramp, ramp[::-1].copy()][: len(operands)]
    (exact,), (rounded,) = (
        run(pack(float_reference(load(data))).to_bytes(), inputs),
        run(data, inputs),
    )
    scheme = like.quantization
    assert np.abs(exact / scheme.scale + scheme.zero_point - rounded).max() < 1.5


def test_real_negation_is_not_what_an_integer_neg_computes():
    x = codes(0.05, -20)
    minus_one = Quantization.of(1 / 255, 127)
    real = build(lambda op, x: op.MUL(x, op.constant(np.int8(-128), None, minus_one), like=x), x)
    with pytest.raises(MismatchError):
        verified(build(lambda op, x: op.NEG(x, like=x), x), real)


def scaled_layer(shape, units, dtype=DType.INT8, factors=0.8, merged=None, axes=None):
    """A layer and a MUL. With `merged` they are one layer, which adds so many steps."""
    scale, wide = (0.03, DType.INT32) if dtype is DType.INT8 else (0.03 / 256, DType.INT64)
    kernel = np.clip(40 * weights(units, shape[-1]), -127, 127).astype(np.int8)
    like = tensor((*shape[:-1], units), dtype, scale)
    factors = np.broadcast_to(factors, units)
    whole = np.rint(factors / 0.8 * (100 if dtype is DType.INT8 else 25600))

    def body(op, x):
        scales = np.full(units, 0.002) * (1 if merged is None else factors)
        bias = np.rint(np.broadcast_to(0 if merged is None else merged, units) / scales)
        y = op.FULLY_CONNECTED(
            x,
            op.constant(kernel, quantization=Quantization.of(scales)),
            op.constant(bias, wide, Quantization.of(scales * scale)),
            like=like,
            keep_num_dims=True,
        )
        if merged is None:
            y = op.MUL(y, op.constant(whole, dtype, Quantization.of(0.8 / whole.max())), like=like)
        return y if axes is None else op.TRANSPOSE(y, axes)

    return build(body, tensor(shape, dtype, scale))


SCORES_BESIDE_BOXES = {"dtype": DType.INT16, "factors": [*[0.8] * 7, 0.8 / 256]}


@pytest.mark.parametrize(
    ("options", "steps", "place"),
    [
        ({"shape": (1, 8), "units": 1000}, 5, "index 7 of axis 1"),
        ({"shape": (1, 4, 8), "units": 1000, "axes": [0, 2, 1]}, 5, "index 7 of axis"),
        ({"shape": (1, 50, 8), "units": 8, **SCORES_BESIDE_BOXES}, 3, "index 7 of axis 2"),
    ],
    ids=["one class of 1,000", "classes before positions", "scores beside boxes"],
)
def test_each_channel_is_judged(options, steps, place):
    original = scaled_layer(**options)
    assert verified(original, scaled_layer(**options, merged=0)).status == "verified"
    fault = steps * (np.arange(options["units"]) == 7)
    with pytest.raises(MismatchError, match=place):
        verified(original, scaled_layer(**options, merged=fault))


def test_every_element_of_a_large_image_counts():
    options, green = {"shape": (1, 224, 224, 3), "units": 3}, np.array([0, 3, 0])
    with pytest.raises(MismatchError, match="float reference"):
        verified(scaled_layer(**options), scaled_layer(**options, merged=green))


def test_a_dynamic_batch_that_can_only_be_1_is_judged():
    def body(op, x):
        return two_factors(op, op.RESHAPE(x, list(SHAPE), like=codes(0.02)))

    data = build(body, tensor((-1, 64), DType.INT8, 0.02))
    check = circlepass.optimize(data, [OneFactor], strict=True).report.verification
    assert check.method == "float_twin"
