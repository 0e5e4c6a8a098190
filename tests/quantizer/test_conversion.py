"""Each operator of the quantizer's table, on integers in LiteRT and against its floats."""

from functools import cache

import numpy as np
import pytest

from circlepass.formats import load, pack
from circlepass.ir import DType
from circlepass.ir.copying import Copier, model_of
from circlepass.quantizer.calibration import Histogram
from circlepass.quantizer.conversion import converted
from circlepass.quantizer.layers import is_activation
from circlepass.quantizer.operators import RESCALING, lower_for_integers
from circlepass.quantizer.ranges import Ranges
from circlepass.quantizer.saturation import saturated
from circlepass.quantizer.widths import Typist
from circlepass.targets import named_target
from tests.support import build, run, weights
from tests.support.quantizing import drawn, snr

WINDOW = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
MARGINS = [[0, 0], [1, 1], [1, 1], [0, 0]]
UNARY = """ABS ELU EXP GELU HARD_SWISH L2_NORMALIZATION LOGISTIC LOG_SOFTMAX NEG RELU RELU6 SQUARE
TANH"""
BINARY = "ADD BATCH_MATMUL MAXIMUM MINIMUM MUL SQUARED_DIFFERENCE SUB"


def positive(op, x):
    return op.ADD(op.ABS(x), 0.5)


CASES = {
    **{k: lambda op, x, y, k=k: op.call(k, x) for k in UNARY.split()},
    **{k: lambda op, x, y, k=k: op.call(k, x, op.MUL(y, 3)) for k in BINARY.split()},
    **{k: lambda op, x, y, k=k: op.call(k, positive(op, x)) for k in ("LOG", "RSQRT", "SQRT")},
    **{k: lambda op, x, y, k=k: op.call(k, x, [1, 2]) for k in ("MEAN", "REDUCE_MAX", "SUM")},
    "ADD_N": lambda op, x, y: op.ADD_N(x, y, x),
    "AVERAGE_POOL_2D": lambda op, x, y: op.AVERAGE_POOL_2D(x, **WINDOW),
    "CONCATENATION": lambda op, x, y: op.CONCATENATION(x, op.MUL(y, 3), op.TANH(x), axis=3),
    "DIV": lambda op, x, y: op.DIV(x, positive(op, y)),
    "FULLY_CONNECTED": lambda op, x, y: op.FULLY_CONNECTED(x, op.RESHAPE(y, [-1, 4]), weights(16)),
    "LEAKY_RELU": lambda op, x, y: op.LEAKY_RELU(x, alpha=0.2),
    "PADV2": lambda op, x, y: op.MAX_POOL_2D(
        op.PADV2(x, MARGINS, np.float32(-np.inf)), padding=1, **WINDOW
    ),
    "POW": lambda op, x, y: op.POW(op.TANH(x), 3),
    "PRELU": lambda op, x, y: op.PRELU(x, weights(4)),
    "RESIZE_BILINEAR": lambda op, x, y: op.RESIZE_BILINEAR(x, [8, 8]),
    "SELECT_V2": lambda op, x, y: op.SELECT_V2(op.GREATER(x, y), x, y),
    "SOFTMAX": lambda op, x, y: op.SOFTMAX(x, beta=1.0),
    "SPLIT": lambda op, x, y: op.SUB(*op.node("SPLIT", [3, x], {"num_splits": 2}).outputs),
    "an epsilon": lambda op, x, y: op.ADD(x, 1e-12),
    "a constant of zeros": lambda op, x, y: op.ADD(op.MUL(x, 0.01), np.zeros(4, np.float32)),
    "an inner output": lambda op, x, y: [inner := op.TANH(x), op.ADD(inner, y)],
}


def histograms_of(model, samples):
    graph = model.main
    values = [v for node in graph.nodes for v in node.outputs if is_activation(v)]
    opened = pack(model_of(Copier().part(graph.inputs, values, graph.nodes))).to_bytes()
    found = {value: Histogram() for value in (*graph.inputs, *values)}
    for inputs in ([*each.values()] for each in samples):
        tensors = dict(zip(found, [*inputs, *run(opened, inputs)], strict=True))
        for value, histogram in found.items():
            histogram.add(saturated(value, tensors))
    return found


def on_integers(data, samples, is_narrow, target="micro"):
    model, target = load(data), named_target(target)
    lower_for_integers(model, histograms_of(model, samples), target)
    nodes = model.main.nodes
    ranges = Ranges(nodes, histograms_of(model, samples), np.inf)
    result = converted(model, {}, Typist(target, nodes).widths({}, is_narrow), ranges, False)
    floats = {node.op for node in result.nodes() if node.output.dtype is DType.FLOAT32}
    return pack(result).to_bytes(), floats - {"DEQUANTIZE"}


@cache
def case(name):
    data = build(CASES[name], (1, 4, 4, 4), (1, 4, 4, 4))
    return data, drawn(data, 6)


def test_every_operator_that_rescales_has_a_case():
    assert CASES.keys() >= RESCALING


@pytest.mark.parametrize("is_narrow", [True, False], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize("name", CASES)
def test_an_operator_computes_on_integers_what_it_did_on_floats(name, is_narrow):
    data, samples = case(name)
    result, floats = on_integers(data, samples, is_narrow)
    assert floats <= ({"HARD_SWISH"} if not is_narrow else set())  # The pipeline lowers that.
    assert snr(data, result, samples) > 25


@pytest.mark.parametrize("fill", [-1e4, -3e38])
def test_a_mask_that_the_caller_fills_is_clipped(fill):
    data = build(lambda op, x, mask: op.SOFTMAX(op.ADD(x, mask), beta=1.0), (4, 8), (1, 8))
    samples = drawn(data, 6)
    for sample in samples:
        sample["x1"] = np.float32(np.where((sample["x1"] > 0) & (np.arange(8) > 0), fill, 0))
    assert snr(data, on_integers(data, samples, is_narrow=True)[0], samples) > 30


def test_a_choice_by_a_mask_becomes_arithmetic_where_the_target_cannot_select():
    def body(op, x, mask):
        is_masked = op.RESHAPE(op.EQUAL(mask, 0), [1, 8])
        return op.ADD(x, op.SELECT_V2(is_masked, *np.float32([-12, 0])))

    data = build(body, (4, 8), (8,))
    samples = [each | {"x1": np.float32(each["x1"] > 0)} for each in drawn(data, 6)]
    result, _ = on_integers(data, samples, True, "ethos-u55")
    assert not {"EQUAL", "SELECT_V2"} & {node.op for node in load(result).nodes()}
    assert snr(data, result, samples) > 30
