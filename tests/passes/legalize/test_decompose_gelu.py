import math

import numpy as np
import pytest

from circlepass.ir import DType
from tests.support import (
    SILENT,
    assert_fires,
    assert_stays,
    build,
    ops_of,
    run,
    run_passes,
    shared_files,
    tensor,
)
from tests.support.runtimes import run_in

_FAR = np.geomspace(1e-30, 3e38, 4000)
X = np.concatenate([np.linspace(-12, 12, 48001), _FAR, -_FAR]).astype(np.float32)
WIDE = X.astype(np.float64)
erfc = np.vectorize(math.erfc)
ERFS = ["Erf", "FlexErf", "Erfc", "FlexErfc"]
RUNTIMES = ["litert", "xnnpack", "onert", "micro"]


def gelu(approximate=False, x=(2, 8), format="tflite"):
    return build(lambda op, x: op.GELU(x, approximate=approximate), x, format=format)


def custom(name, x=(2, 8), format="tflite"):
    return build(lambda op, x: op.call(f"CUSTOM:{name}", x), x, format=format)


def over_all_floats(data, passes, runtime):
    after, _ = run_passes(data, passes, "litert" if runtime == "xnnpack" else runtime)
    [found] = run(after, [X]) if runtime == "xnnpack" else run_in(runtime, after, [X])
    return found


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_is_within_its_stated_error(runtime, approximate):
    inner = math.sqrt(2 / math.pi) * (WIDE + 0.044715 * WIDE**3)
    gate = 1 + np.tanh(inner) if approximate else erfc(-WIDE / math.sqrt(2))
    found = over_all_floats(gelu(approximate, X.shape), "decompose_gelu", runtime)
    assert np.abs(found - 0.5 * WIDE * gate).max() < 2e-6


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_erf_is_within_its_stated_error(runtime):
    found = over_all_floats(custom("Erf", X.shape), "decompose_erf", runtime)
    np.testing.assert_allclose(found, np.vectorize(math.erf)(WIDE), rtol=1e-6, atol=0)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_erfc_keeps_the_digits_of_its_tail(runtime):
    found = over_all_floats(custom("Erfc", X.shape), "decompose_erf", runtime)
    assert np.abs(found - erfc(WIDE)).max() < 1e-6
    rounding_of_exponent = 2**-22 * WIDE**2
    assert (np.abs(found - erfc(WIDE)) <= (2e-6 + rounding_of_exponent) * erfc(WIDE) + 1e-36).all()


@pytest.mark.parametrize("name", ERFS)
@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_named_it_leaves_no_erf(name, format):
    after = assert_fires(custom(name, (-1, 8), format), "decompose_erf")
    assert ops_of(after).total() == (25 if name.endswith("c") else 15)


@pytest.mark.parametrize("name", ERFS)
@pytest.mark.parametrize("target", ["litert", "onert", "micro"])
def test_by_default_an_erf_stays_only_where_it_runs(name, target):
    after, _ = run_passes(custom(name), None, target)
    assert (name in ops_of(after)) == ((name, target) == ("Erf", "onert"))


def test_a_quantized_erf_stays():
    assert_stays(custom("Erf", tensor([4], DType.INT8, 0.1)), "decompose_erf", "quantized")


def test_gelu_takes_the_targets_own_erf_unless_that_is_to_go_too():
    data = gelu(format="circle")
    assert_fires(data, "decompose_gelu", {"MUL": 3, "Erf": 1, "ADD": 1})
    assert_fires(data, ["decompose_gelu", "decompose_erf"], {"MUL": 10, "ADD": 6, "LOGISTIC": 1})


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_decomposing_wins_over_fusing(format):
    def body(op, x):
        gate = op.ADD(op.call("CUSTOM:FlexErf", op.MUL(x, 0.5**0.5)), 1)
        return op.GELU(op.MUL(x, op.MUL(gate, 0.5)), approximate=True)

    after = assert_fires(build(body, (2, 8), format=format), ["fuse_gelu", "decompose_gelu"])
    assert ops_of(after).keys() <= {"MUL", "ADD", "LOGISTIC", "Erf"}
    assert_stays(after, ["fuse_gelu", "decompose_gelu"], SILENT)


@pytest.mark.parametrize("approximate", [False, True])
def test_a_decomposed_gelu_fuses_again(approximate):
    spelt, _ = run_passes(gelu(approximate), "decompose_gelu")
    assert_fires(spelt, "fuse_gelu", {"GELU": 1})


def test_only_micro_decomposes_gelu_by_default():
    assert_stays(gelu(), None, SILENT)
    assert_stays(gelu(), None, SILENT, target="onert")
    assert "GELU" not in ops_of(assert_fires(gelu(), None, target="micro"))


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize(("dtype", "zero"), [(DType.INT8, -9), (DType.UINT8, 119)])
def test_a_quantized_gelu_becomes_its_table(dtype, zero, approximate):
    result = tensor([2, 128], dtype, 0.019, zero - 100)
    data = build(
        lambda op, x: op.GELU(x, approximate=approximate, like=result),
        tensor([2, 128], dtype, 0.037, zero),
    )
    codes = [np.arange(256).astype(dtype.numpy).reshape(2, 128)]
    after, _ = run_passes(data, "decompose_gelu")
    assert "GELU" not in ops_of(after)
    expected = run(data, codes, xnnpack=False)
    np.testing.assert_array_equal(run(after, codes), expected)
    if dtype is DType.INT8:
        after, _ = run_passes(data, None, "micro")
        np.testing.assert_array_equal(run_in("micro", after, codes), expected)


def test_an_int16_gelu_stays():
    x = tensor([4], DType.INT16, 0.001)
    assert_stays(build(lambda op, x: op.GELU(x, like=x), x), "decompose_gelu", "on int16")


@shared_files("models/exporters")
def test_no_exported_model_keeps_an_erf(path):
    data = path.read_bytes()
    if not any(name in ops_of(data) for name in ERFS):
        pytest.skip("it has no Erf")
    after, _ = run_passes(data)
    assert not any(name in ops_of(after) for name in ERFS)
    assert ops_of(after).total() <= ops_of(data).total()
