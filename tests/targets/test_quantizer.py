"""Float models for an integer target: their forms, and what ai-edge-quantizer makes of those."""

from functools import cache

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType
from circlepass.targets.ethos.quantizer import LIMITS
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run_passes, weights
from tests.support.command import ROOT
from tests.support.models import needs_shared, shared_paths
from tests.support.npu import codes, in_vela
from tests.support.quantizer import quantized, quantizer_python

TARGET = "ethos-u55"
IMAGE = (1, 4, 4, 8)
WIDE = np.resize(np.float32([0, 1e-3, 0.3, 1, 2.5, 7, 19, 21, 40]), IMAGE) * np.sign(
    weights(*IMAGE)
)


def softplus(op, x):
    return op.LOG(op.ADD(op.EXP(x), 1))


def guarded_softplus(op, x):
    return op.SELECT_V2(op.GREATER(x, 20), x, softplus(op, x))


def norm(op, x):
    rows = op.RESHAPE(x, [1, 16, 8])
    mean = op.MEAN(rows, [2], keep_dims=True)
    variance = op.MEAN(op.POW(op.SUB(rows, mean), 2), [2], keep_dims=True)
    return op.DIV(op.SUB(rows, mean), op.SQRT(op.ADD(variance, 1e-5)))


def unequal_pieces(op, x):
    return op.node("SPLIT_V", [x, [3, 5], 3], {"num_splits": 2}).outputs


MISH = {"LOGISTIC": 1, "MUL": 4, "RSQRT": 1, "SUB": 2}
SOFTPLUS = {"ABS": 1, "LOG": 1, "LOGISTIC": 1, "RELU": 1, "SUB": 1}

# Each body, and the operators that it ends as.
FORMS = {
    "square": (lambda op, x: op.SQUARE(x), {"MUL": 1}),
    "cube": (lambda op, x: op.POW(x, 3), {"MUL": 2}),
    "negation": (lambda op, x: op.NEG(x), {"MUL": 1}),
    "minimum": (lambda op, x: op.MINIMUM(x, weights(8)), {"MAXIMUM": 1, "MUL": 2}),
    "floor": (lambda op, x: op.MAXIMUM(x, weights(8)), {"MAXIMUM": 1}),
    "largest": (lambda op, x: op.REDUCE_MAX(x, [1, 2]), {"MUL": 2, "REDUCE_MIN": 1}),
    "slopes": (
        lambda op, x: op.PRELU(x, weights(8)),
        {"ADD": 1, "MINIMUM": 1, "MUL": 1, "RELU": 1},
    ),
    "fixed divisor": (lambda op, x: op.DIV(x, weights(8), fused_activation_function=1), {"MUL": 1}),
    "positive divisor": (
        lambda op, x: op.DIV(x, op.ADD(op.RELU(x), 0.5)),
        {"ADD": 1, "MUL": 2, "RELU": 1, "RSQRT": 1},
    ),
    "tile": (lambda op, x: op.TILE(x, [1, 2, 1, 3]), {"CONCATENATION": 2}),
    "unequal pieces": (unequal_pieces, {"SLICE": 2}),
    "new axis": (lambda op, x: op.SQUEEZE(x, squeeze_dims=(0,)), {"RESHAPE": 1}),
    "norm": (norm, {"ADD": 1, "MEAN": 2, "MUL": 2, "RESHAPE": 1, "RSQRT": 1, "SUB": 1}),
    "sigmoid": (lambda op, x: op.DIV(1, op.ADD(1, op.EXP(op.NEG(x)))), {"LOGISTIC": 1}),
    "odds": (lambda op, x: op.DIV(y := op.EXP(x), op.ADD(y, 1)), {"LOGISTIC": 1}),
    "silu": (
        lambda op, x: op.DIV(x, op.ADD(op.EXP(op.MUL(x, -1.702)), 1)),
        {"LOGISTIC": 1, "MUL": 2},
    ),
    "mish": (lambda op, x: op.MUL(x, op.TANH(softplus(op, x))), MISH),
    "guarded mish": (lambda op, x: op.MUL(x, op.TANH(guarded_softplus(op, x))), MISH),
    "softplus": (softplus, SOFTPLUS),
    "guarded softplus": (guarded_softplus, SOFTPLUS),
    "elu": (lambda op, x: op.SELECT_V2(op.GREATER(x, 0), x, op.SUB(op.EXP(x), 1)), {"ELU": 1}),
    "gelu": (
        lambda op, x: op.MUL(op.MUL(x, 0.5), op.ADD(op.call("CUSTOM:Erf", op.MUL(x, 0.5**0.5)), 1)),
        {"GELU": 1},
    ),
}

# The quantizer leaves these in float, and the second run makes integer operators of them.
FUNCTIONS = {
    "leak": lambda op, x: op.LEAKY_RELU(x, alpha=0.1),
    "cap": lambda op, x: op.MINIMUM(x, 0.5),
    "clamp": lambda op, x: op.RELU6(x),
    "exp": lambda op, x: op.EXP(x),
}


def signed(data):
    return run_passes(data, ["add_signature"])[0]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_keeps_the_values(name):
    body, leaves = FORMS[name]
    assert_fires(build(body, IMAGE), None, leaves, target=TARGET, inputs=[WIDE])


@pytest.mark.parametrize("name", ["square", "mish", "sigmoid", "slopes"])
@pytest.mark.parametrize("target", [None, "micro"])
def test_a_target_that_runs_floats_keeps_the_shorter_form(name, target):
    data = build(FORMS[name][0], IMAGE)
    assert ops_of(run_passes(data, None, target)[0]) == ops_of(data)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda op, x: op.DIV(x, op.TANH(x)), "nothing proves that the divisor is positive"),
        (lambda op, x: op.DIV(x, op.RELU(x)), "nothing proves that the divisor is positive"),
        (lambda op, x: op.DIV(x, np.arange(8, dtype="f")), "has no reciprocal"),
    ],
)
def test_what_has_no_such_form_stays(body, reason):
    assert_stays(build(body, IMAGE), "decompose_for_quantizers", reason, target=TARGET)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda op, x: op.LOG(op.ADD(op.EXP(x), 2)), SILENT),
        (lambda op, x: op.DIV(x, op.ADD(op.EXP(x), 2)), SILENT),
        (lambda op, x: [y := op.EXP(x), op.DIV(x, op.ADD(y, 1))], "a graph output"),
    ],
)
def test_other_uses_of_exp_stay(body, reason):
    assert_stays(build(body, IMAGE), "remove_exp_from_activations", reason, target=TARGET)


def test_a_model_that_loses_its_quantized_tensors_is_prepared_in_the_same_run():
    def body(op, x):
        return op.SQUARE(op.DEQUANTIZE(op.QUANTIZE(x, like=codes(IMAGE))))

    assert_fires(build(body, codes(IMAGE)), None, {"DEQUANTIZE": 1, "MUL": 1}, target=TARGET)


@cache
def through_the_quantizer():
    """For each name, the model quantized as it is, and quantized after it was prepared."""
    bodies = {name: body for name, (body, _) in FORMS.items()} | FUNCTIONS
    originals = [signed(build(body, IMAGE)) for body in bodies.values()]
    made = quantized(originals + [run_passes(data, None, TARGET)[0] for data in originals])
    return dict(zip(bodies, zip(made, made[len(bodies) :], strict=False), strict=False))


@pytest.mark.parametrize("name", FORMS | FUNCTIONS)
def test_each_form_ends_wholly_on_the_npu(name):
    result = run_passes(through_the_quantizer()[name][1], None, TARGET)[0]
    assert in_vela(result)[0] == []


@pytest.mark.parametrize(
    "name", ["negation", "minimum", "largest", "slopes", "tile", "unequal pieces", "new axis"]
)
def test_the_quantizer_leaves_in_float_what_the_table_says(name):
    assert any(map(LIMITS.of, load(through_the_quantizer()[name][0]).nodes()))


def test_the_quantizer_fails_on_a_floor_of_lower_rank():
    assert "Ranks of scales" in through_the_quantizer()["floor"][0]


@needs_shared
def test_the_float_samples_end_wholly_on_the_npu():
    paths = shared_paths("models/quantized/*_f32.tflite")
    prepared = [run_passes(signed(path.read_bytes()), None, TARGET)[0] for path in paths]
    assert prepared and not any({"EXP", "LOG", "SQUARE"} & {*ops_of(each)} for each in prepared)
    for data in quantized(prepared):
        results = [each for node in load(data).nodes() for each in node.outputs]
        assert {each.dtype for each in results} == {DType.INT8}
        assert in_vela(run_passes(data, None, TARGET)[0])[0] == []


def test_the_example_goes_from_float_to_vela(tmp_path):
    source = tmp_path / "mish.tflite"
    source.write_bytes(build(FORMS["mish"][0], IMAGE))
    output = quantizer_python(ROOT / "examples" / "float_to_vela.py", source, tmp_path)
    assert "CPU operators = 0" in output
    assert [node.op for node in load(tmp_path / "mish_int8_vela.tflite").nodes()] == [
        "CUSTOM:ethos-u"
    ]
