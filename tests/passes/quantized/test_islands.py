import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType, Quantization, Value
from tests.support import (
    SILENT,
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
from tests.support.codes import all_codes, codes, island
from tests.support.npu import in_vela
from tests.support.parity import random_inputs
from tests.support.runtimes import Refused, run_in

NAME = "remove_float_islands"
NPU = "ethos-u55"
X, Y, POSITIVE = codes(-4.1372, 5.2913), codes(-3.07, 2.1), codes(0, 6)


def wide(low, high, shape=(4, 64)):
    return codes(low, high, DType.INT16, shape)


def has_floats(data):
    return any(value.dtype.is_float for value in load(data).main.values)


@pytest.mark.parametrize(
    ("body", "result", "leaves"),
    [
        (lambda op, x: op.ELU(x), codes(-1, 5), {"ELU": 1}),
        (lambda op, x: op.EXP(x), codes(0, 40), {"EXP": 1}),
        (lambda op, x: op.SELECT_V2(op.GREATER(x, 0), x, 0.0), X, {"RELU": 1}),
        (lambda op, x: op.NEG(x), tensor((), DType.INT8, X.quantization.scale, 3), {"MUL": 1}),
        (
            lambda op, x: op.MAX_POOL_2D(
                op.RESHAPE(x, [1, 4, 8, 8]),
                padding=1,
                stride_h=2,
                stride_w=2,
                filter_height=2,
                filter_width=2,
            ),
            X,
            {"RESHAPE": 1, "MAX_POOL_2D": 1},
        ),
        (lambda op, x: op.ELU(op.TRANSPOSE(x, [1, 0])), codes(-1, 5), {"ELU": 1, "TRANSPOSE": 1}),
    ],
)
def test_an_island_that_integers_give_exactly_goes_by_default(body, result, leaves):
    data = island(body, result, X)
    assert not any(each.requantizes for each in run_passes(data, None, "litert")[1].rewrites)
    assert_fires(data, None, leaves, target="litert")


def test_an_old_runtime_keeps_the_floats_between_8_bits_and_16():
    data = island(lambda op, x: x, tensor((), DType.INT16, X.quantization.scale / 64), X)
    assert_fires(data, None, {"QUANTIZE": 1}, target="litert")
    assert_stays(data, None, "from 8 bits to 16")
    with pytest.raises(Refused):
        run_in("2.14", run_passes(data, None, "litert")[0], [all_codes(X)])


def test_a_square_that_is_always_0_becomes_a_constant():
    def body(op, x, y):
        square = op.QUANTIZE(op.SQUARE(op.DEQUANTIZE(y)), like=y)
        return op.ABS(op.SUB(x, square, like=x), like=x)

    assert_fires(build(body, X, tensor((4, 1), DType.INT8, 8e-9)), None, {"ABS": 1}, target="micro")


def smaller(op, x, y):
    return op.SELECT_V2(op.GREATER_EQUAL(x, y), y, x)


def mish(op, x):
    return op.MUL(x, op.TANH(op.LOG(op.ADD(op.EXP(x), 1))))


def centred(op, x):
    return op.MUL(op.SUB(x, op.MEAN(x, [1], keep_dims=True)), weights(64))


ISLANDS = {
    "square": (lambda op, x: op.SQUARE(x), wide(0, 25), wide(-5, 5)),
    "hard swish": (lambda op, x: op.HARD_SWISH(x), wide(0, 7), wide(-7, 7, (-1, 4, 64))),
    "wide elu": (lambda op, x: op.ELU(x), wide(0, 5), wide(-5, 5)),
    "quotient": (lambda op, x: op.DIV(x, 3.1), codes(-1, 2), X),
    "root": (lambda op, x: op.SQRT(x), codes(0, 2.5), POSITIVE),
    "rsqrt": (lambda op, x: op.RSQRT(op.ADD(x, 0.5)), codes(0, 1.5), POSITIVE),
    "softplus": (lambda op, x: op.LOG(op.ADD(op.EXP(x), 1)), codes(0, 3), codes(-3, 3)),
    "unsigned": (
        lambda op, x: op.SQUARE(op.ELU(x)),
        codes(0, 9, DType.UINT8),
        codes(-3, 3, DType.UINT8),
    ),
    "sine": (lambda op, x: op.SIN(x), codes(-1, 1), codes(-3, 3, shape=(-1, 5, 64))),
    "power": (lambda op, x: op.POW(x, 1.7), codes(0, 21), POSITIVE),
    "wider result": (lambda op, x: op.ELU(x), wide(0, 5), X),
    "sum": (lambda op, x, y: op.ADD(x, y, fused_activation_function=1), POSITIVE, X, Y),
    "gate": (lambda op, x, y: op.MUL(op.ELU(x), op.TANH(y)), X, X, codes(-3, 2, shape=(4, 1))),
    "distance": (
        lambda op, x, y: op.SQUARED_DIFFERENCE(x, y),
        wide(0, 60),
        wide(-4, 4),
        wide(-3, 3),
    ),
    "ratio": (lambda op, x, y: op.DIV(x, op.ADD(y, 2)), codes(-2, 2), X, POSITIVE),
    "channels": (lambda op, x: op.DIV(op.SQUARE(x), 1 + weights(64) ** 2), codes(0, 20), X),
    "slopes": (lambda op, x: op.PRELU(x, weights(64) / 5), X, X),
    "blocks": (
        lambda op, x: op.SPACE_TO_BATCH_ND(x, [2], [[1, 1]]),
        X,
        codes(-4.1372, 5.2913, shape=(1, 8, 32)),
    ),
    "minimum": (smaller, Y, X, Y),
    "mean": (centred, codes(-8, 8), X),
    "pieces": (lambda op, x, y: op.CONCATENATION(op.ELU(x), y, axis=1), X, X, Y),
    "view": (
        lambda op, x, y: op.ADD(op.RESHAPE(op.SQUARE(x), [4, 64]), y),
        codes(-3, 18),
        codes(-4, 4, shape=(256,)),
        Y,
    ),
}


@pytest.mark.parametrize("name", ISLANDS)
def test_an_npu_gets_no_floats(name):
    after = assert_fires(island(*ISLANDS[name]), None, target=NPU)
    assert not has_floats(after), ops_of(after)


@pytest.mark.parametrize("name", ["hard swish", "gate", "pieces"])
def test_a_cpu_keeps_its_floats_unless_the_pass_is_requested(name):
    data = island(*ISLANDS[name])
    assert not run_passes(data, None, "litert")[1].rewrites
    assert not has_floats(assert_fires(data, NAME))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda op, x, y: op.MUL(op.SIN(x), y), "SIN has no integer form"),
        (lambda op, x, y: op.SELECT_V2(op.LESS(x, 1), x, y), "no minimum or maximum"),
        (lambda op, x, y: op.MUL(op.LOG(op.EXP(op.MUL(x, 8))), op.DIV(y, 16)), "close enough"),
    ],
)
def test_an_island_without_a_close_form_stays(body, reason):
    assert_stays(island(body, X, X, Y), NAME, reason, target=NPU)


@pytest.mark.parametrize("shape", [(2,), (4, 64)])
def test_a_rare_error_is_found_however_small_the_tensors(shape):
    """The 16-bit RSQRT interpolates, which is far off in its first stretch."""
    operands = wide(-1.7, 1.7, shape), wide(0, 3, shape)
    data = island(lambda op, x, y: op.DIV(x, op.SQRT(y)), wide(-1, 1), *operands)
    assert_stays(data, NAME, "close enough", target=NPU)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        (lambda op, x: op.FLOOR(x), X),
        (lambda op, x: op.SIN(op.MUL(x, 2.6)), codes(-1, 1)),
        (lambda op, x: op.SELECT_V2(op.LESS(x, 1), 5.0, -4.0), X),
    ],
    ids=["stairs", "fast sine", "a jump past any weight"],
)
def test_a_function_that_jumps_or_swings_gets_its_exact_table(body, result):
    data = island(body, result, X)
    after = assert_fires(data, None, {"RESHAPE": 2, "CONV_2D": 2}, target=NPU)
    assert_same_values(data, after, [all_codes(X)])
    assert np.array_equal(run_in("micro", after, [all_codes(X)]), run(data, [all_codes(X)]))
    assert in_vela(after)[0] == []


def test_one_coarse_channel_among_many_is_not_averaged_away():
    """In int8 the last factor is 3% off, and the others are exact."""
    factors = np.float32([*[1.0] * 998, 255 / 16, 1.03])
    x, result = codes(-0.4, 0.4, shape=(1, 1000)), codes(-0.5, 0.5)
    data = island(lambda op, x: op.MUL(x, factors), result, x)
    inputs = [np.full(x.shape, 120, np.int8)]
    old, new = (run(each, inputs)[0] for each in (data, run_passes(data, None, NPU)[0]))
    assert np.abs(old.astype(int) - new).max() <= 1


def test_a_mean_over_an_image_gets_no_bias():
    x = tensor((1, 4, 4, 512), DType.INT8, 0.05, -3)
    result = tensor((), DType.INT8, 0.02, 0)
    data = island(lambda op, x: op.MEAN(x, [1, 2], keep_dims=True), result, x)
    after, inputs = assert_fires(data, None, target=NPU), random_inputs(data)
    old, new = (run(each, inputs, xnnpack=False)[0] for each in (data, after))
    assert not has_floats(after) and abs(np.mean(old.astype(int) - new)) < 0.1


def test_floats_from_outside_are_no_island():
    assert_stays(island(lambda op, x, y: op.ADD(x, y), X, X, tensor((4, 64))), NAME, SILENT)


def test_an_npu_moves_codes_at_the_edges_too():
    def body(op, x):
        inner = op.ABS(op.QUANTIZE(op.PAD(x, [[0, 0], [1, 3]]), like=codes(shape=(4, 64))), like=X)
        return op.REDUCE_MAX(op.DEQUANTIZE(inner), [1])

    data = build(body, (4, 60))
    assert_stays(data, None, SILENT, target="litert")
    after = load(assert_fires(data, None, target=NPU)).main.nodes
    assert [each.op for each in after] == ["QUANTIZE", "PAD", "ABS", "REDUCE_MAX", "DEQUANTIZE"]


@pytest.mark.parametrize(("order", "extreme"), [("GREATER", "MAXIMUM"), ("LESS_EQUAL", "MINIMUM")])
@pytest.mark.parametrize("in_floats", [False, True])
def test_a_select_of_codes_becomes_an_extreme(order, extreme, in_floats):
    def body(op, x, y):
        compared = map(op.DEQUANTIZE, (x, y)) if in_floats else (x, y)
        return op.SELECT_V2(op.call(order, *compared), x, y, like=x)

    assert_fires(build(body, X, X), None, {extreme: 1})


def test_a_comparison_that_is_coarser_than_the_codes_rounds():
    fine = codes(-0.1, 0.1)
    data = build(lambda op, x, y: op.SELECT_V2(op.GREATER(x, y), x, y, like=x), fine, fine)
    assert_stays(data, None, "it would requantize")
    assert_fires(data, None, {"MAXIMUM": 1}, target=NPU)


def test_a_select_of_branches_in_a_common_scale_becomes_an_extreme():
    def body(op, x, y):
        return op.SELECT_V2(op.LESS(x, y), op.QUANTIZE(y, like=x), x, like=x)

    assert_fires(build(body, X, Y), None, {"QUANTIZE": 1, "MAXIMUM": 1}, target=NPU)


def test_a_select_of_other_tensors_stays():
    data = build(lambda op, x, y, z: op.SELECT_V2(op.GREATER(x, y), x, z, like=x), X, X, X)
    assert_stays(data, NAME, SILENT)


@pytest.mark.parametrize("target", ["litert", "micro", NPU])
def test_blocks_that_a_quantizer_left_in_floats_become_a_dilation(target):
    x, y = codes(-1, 5, shape=(-1, 12, 12, 4)), codes(-7, 6, shape=(-1, -1, -1, 4))

    def in_floats(op, name, value, margins):
        floats = op.call(name, op.DEQUANTIZE(value), [2, 2], margins)
        return op.QUANTIZE(floats, like=Value(value.dtype, None, None, value.quantization))

    def body(op, x):
        spread = in_floats(op, "SPACE_TO_BATCH_ND", x, [[2, 2], [2, 2]])
        kernel = op.constant(30 * weights(4, 3, 3, 4), DType.INT8, Quantization.of(2**-8))
        bias = op.constant([1, 2, 3, 4], DType.INT32, Quantization.of(x.quantization.scale / 256))
        image = op.CONV_2D(spread, kernel, bias, like=y, padding=1, stride_h=1, stride_w=1)
        return in_floats(op, "BATCH_TO_SPACE_ND", image, [[0, 0], [0, 0]])

    assert_fires(build(body, x), None, {"CONV_2D": 1}, target=target)
