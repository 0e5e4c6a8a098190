import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType
from circlepass.ops import GELU_BEND, GELU_SLOPE
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run, run_passes, tensor
from tests.support.codes import Calibrating, all_codes, chain, codes
from tests.support.runtimes import run_in

NAME = "fuse_integer_functions"
LOOK_UP = {"CAST": 1, "ADD": 1, "GATHER": 1}
ANEW = "it would requantize"


def gelu(op, x):
    cube = op.MUL(op.MUL(op.MUL(x, GELU_BEND), x), x)
    return op.MUL(op.MUL(x, 0.5), op.ADD(op.TANH(op.MUL(op.ADD(x, cube), GELU_SLOPE)), 1))


def hard_swish(op, x):
    return op.MUL(op.MUL(x, op.ADD(x, 3, fused_activation_function=3)), 1 / 6)


def mish(op, x):
    return op.MUL(x, op.TANH(op.LOG(op.ADD(op.EXP(x), 1))))


def swish(op, x):
    return op.MUL(x, op.LOGISTIC(x))


def fires(data, passes, leaves, target=None):
    inputs = [all_codes(each) for each in load(data).main.inputs]
    return assert_fires(data, passes, leaves, target=target, inputs=inputs)


@pytest.mark.parametrize(
    "x", [codes(), codes(-9, 3, shape=(-1, 16, 64)), codes(-4, 4, DType.UINT8)], ids=repr
)
@pytest.mark.parametrize(
    ("body", "name", "builtin"),
    [(gelu, "fuse_gelu", "GELU"), (hard_swish, "fuse_hardswish", "HARD_SWISH")],
)
def test_a_chain_becomes_its_builtin_when_named_and_on_an_npu(body, name, builtin, x):
    data = chain(body, x)
    fires(data, name, {builtin: 1})
    fires(data, None, {builtin: 1}, "ethos-u55")
    assert_stays(data, None, ANEW, target="litert")


@pytest.mark.parametrize(
    ("body", "name"), [(swish, "fuse_gelu"), (hard_swish, "fuse_gelu"), (gelu, "fuse_hardswish")]
)
def test_another_function_is_not_taken_for_the_named_one(body, name):
    assert not run_passes(chain(body, codes()), name)[1].rewrites


def test_an_npu_keeps_a_chain_that_no_cheaper_form_comes_close_to():
    assert_stays(chain(swish, codes()), None, SILENT, target="ethos-u55")


def test_a_builtin_is_found_inside_a_longer_function():
    data = chain(lambda op, x: op.TANH(op.ADD(gelu(op, op.MUL(x, x)), -2)), codes(-2, 2))
    assert ops_of(run_passes(data, None, "ethos-u55")[0]).total() <= 4
    data = chain(lambda op, x: op.LOGISTIC(gelu(op, x)), codes())
    fires(data, "fuse_gelu", {"GELU": 1, "LOGISTIC": 1})


def test_an_inner_value_lives_on_for_its_other_reader():
    def body(op, x):
        op = Calibrating(op, x)
        half = op.MUL(x, 0.5)
        cube = op.MUL(op.MUL(op.MUL(x, GELU_BEND), x), x)
        return op.MUL(half, op.ADD(op.TANH(op.MUL(op.ADD(x, cube), GELU_SLOPE)), 1)), half

    fires(build(body, codes()), "fuse_gelu", {"MUL": 1, "GELU": 1})


@pytest.mark.parametrize("body", [mish, gelu])
def test_micro_gets_a_look_up_with_the_very_codes(body):
    x = codes(-5, 4)
    data, inputs = chain(body, x), [all_codes(x)]
    after, outcome = run_passes(data, None if body is mish else "fuse_integer_functions", "micro")
    assert ops_of(after) == LOOK_UP
    assert not any(each.requantizes for each in outcome.rewrites)
    np.testing.assert_array_equal(run_in("micro", after, inputs), run(data, inputs, xnnpack=False))


def test_a_look_up_that_micro_can_do_without_may_not_raise_the_arena():
    data = chain(gelu, codes(-5, 4))
    assert_stays(data, None, "bytes to the arena: name the pass", target="micro")

    def after_the_peak(op, x):
        return gelu(Calibrating(op, (part := op.SLICE(x, [0, 0], [4, 64]))), part)

    data = build(after_the_peak, codes(-5, 4, shape=(64, 64)))
    assert "GATHER" in ops_of(run_passes(data, None, "micro")[0])


def test_a_look_up_has_to_halve_the_time():
    assert_stays(chain(swish, codes()), None, SILENT, target="micro")


@pytest.mark.parametrize("target", ["micro", "ethos-u55"])
@pytest.mark.parametrize("reach", [3, 12, 60])
def test_a_wide_gelu_becomes_a_short_chain(target, reach):
    x = codes(-reach, reach, DType.INT16, (64, 64))
    data, inputs = chain(lambda op, x: op.GELU(x), x), [all_codes(x)]
    after = fires(data, None, None, target)
    assert set(ops_of(after)) <= {"ADD", "LOGISTIC", "MUL"}
    errors = run_in("micro", after, inputs)[0] - run(data, inputs)[0].astype(int)
    assert np.abs(errors).max() * reach / 2**15 < 0.004 * max(1, reach / 12)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16])
def test_an_operator_that_changes_no_code_goes(dtype):
    def body(op, x):
        tiny = op.constant(100, dtype, codes(0, 1e-7, dtype).quantization)
        return op.ABS(op.ADD(x, tiny, like=x), like=x)

    fires(build(body, codes(dtype=dtype)), None, {"ABS": 1})


@pytest.mark.parametrize(("scale", "leaves"), [(1 / 3, {"QUANTIZE": 1}), (3.1, None)])
def test_the_first_of_two_requantizations_goes_only_if_it_loses_nothing(scale, leaves):
    def body(op, x):
        wide = op.QUANTIZE(x, like=tensor(x.shape, DType.INT16, 0.03 * scale))
        return op.QUANTIZE(wide, like=tensor(x.shape, DType.INT8, 0.01, 5))

    data = build(body, tensor((4, 64), DType.INT8, 0.03, 7))
    if leaves:
        fires(data, None, leaves)
    else:
        assert_stays(data, None, ANEW)


@pytest.mark.parametrize("shape", [(64,), (2, 4, 64)], ids=["varies", "broadcasts"])
def test_a_constant_that_is_not_one_number_for_each_element_ends_the_function(shape):
    def body(op, x):
        numbers = np.zeros(shape) + (np.arange(64) == 7) * (len(shape) == 1)
        bias = op.constant(numbers, x.dtype, tensor((), x.dtype, 1).quantization)
        return op.ADD(x, bias, like=x)

    assert_stays(build(body, codes()), NAME, SILENT)


def test_two_tensors_are_no_function_of_one():
    def body(op, x, y):
        return op.MUL(y, op.LOGISTIC(x, like=tensor(x.shape, x.dtype, 1 / 256, -128)), like=x)

    assert_stays(build(body, codes(), codes()), NAME, SILENT)
