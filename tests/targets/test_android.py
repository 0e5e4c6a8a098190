"""Holds what is said of Android's GPU delegate against its OpenGL backend."""

from functools import cache

import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import DType, Quantization
from circlepass.passes.common.low_rank import cast
from circlepass.targets.gpu.android import ANDROID, OPENGL
from tests.support import build, tensor, weights
from tests.support.elsewhere import standing
from tests.support.parity import random_inputs
from tests.support.runtimes import Refused, run_all

IMAGE, PIXEL, ROWS = (1, 3, 5, 6), (1, 1, 1, 6), (1, 5, 6)
VALID = {"padding": 1, "stride_h": 1, "stride_w": 1}
BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]
ID = tensor([1], DType.INT32)


def conv(op, x, depth=6, count=4):
    return op.CONV_2D(x, weights(count, 2, 2, depth), weights(count), **VALID)


def upsampled(op, x, sizes, taps, **options):
    shape = (1, *sizes, 4)
    return op.TRANSPOSE_CONV(shape, weights(4, taps, taps, 6), x, like=tensor(shape), **options)


def by_channel(op, x):
    codes = (30 * weights(2, 6)).astype(np.int8)
    return op.FULLY_CONNECTED(x, op.constant(codes, quantization=Quantization.of([0.1, 0.2])), None)


LIMITS = [
    ("above rank 4", lambda op, x: op.TANH(x), (1, 2, 3, 2, 2)),
    ("of more than two", lambda op, *xs: op.ADD_N(*xs), IMAGE, IMAGE, IMAGE),
    ("between these types", lambda op, x: cast(op, x, DType.INT64), IMAGE),
    ("with other indices than int32 of rank 1", lambda op, x: op.GATHER(x, [[0]]), ROWS),
    ("below rank 3", lambda op, x: op.SLICE(x, [0, 1], [1, 2]), (1, 6)),
    ("in the symmetric mode", lambda op, x: op.MIRROR_PAD(x, BORDER, mode=1), IMAGE),
    ("with a beta", lambda op, x: op.SOFTMAX(x, beta=0.5), IMAGE),
    (
        "where it changes the rank",
        lambda op, x: op.STRIDED_SLICE(x, [0] * 3, ROWS, [1] * 3, shrink_axis_mask=2),
        ROWS,
    ),
    ("in a version this new", by_channel, (1, 6)),
    ("on constants alone", lambda op, x: op.ADD(x, op.NEG(weights(6))), IMAGE),
    (
        "with computed sizes",
        lambda op, x, n: op.TILE(x, op.ADD(op.MUL(n, 0), 1), like=tensor((6,))),
        *((6,), ID),
    ),
    ("without one CAST or SELECT that makes floats of it", lambda op, x: op.LESS(x, 0), IMAGE),
    (
        "with branches that broadcast",
        lambda op, x, y: op.SELECT_V2(op.LESS(x, 0), x, y),
        *(IMAGE, PIXEL),
    ),
    ("that broadcasts both operands", lambda op, x, y: op.MUL(x, y), (1, 3, 5, 1), PIXEL),
    (
        "that multiplies several channels",
        lambda op, x: op.DEPTHWISE_CONV_2D(
            x, weights(1, 2, 2, 12), weights(12), depth_multiplier=2, **VALID
        ),
        IMAGE,
    ),
]

FAILURES = [
    (
        "with adj_x or adj_y, which Android ignores",
        lambda op, x: op.BATCH_MATMUL(x, weights(6, 6), adj_y=True),
        ROWS,
    ),
    ("on float16", lambda op, x: op.GATHER(x, [0]), tensor((1, 6), DType.FLOAT16)),
    ("with a constant condition", lambda op, x: op.SELECT_V2(weights(*IMAGE) > 0, x, 1.0), IMAGE),
    ("from a constant table", lambda op, i: op.GATHER(weights(5, 6), i), ID),
    ("with a computed scalar", lambda op, x, y: op.MUL(x, y), IMAGE, ()),
    ("on one tensor twice", lambda op, x: op.SUB(x, x), IMAGE),
    (
        "on an input that it has to flatten",
        lambda op, x: op.FULLY_CONNECTED(x, weights(4, 90), None),
        IMAGE,
    ),
    (
        "with a constant other than a matrix on the right",
        lambda op, x: op.BATCH_MATMUL(x, weights(1, 6, 4)),
        ROWS,
    ),
    (
        "without a constant slope for each channel or element",
        lambda op, x: op.PRELU(x, weights(1)),
        IMAGE,
    ),
    ("with a constant that has a batch", lambda op, x: op.ADD(x, weights(2, 3, 5, 6)), IMAGE),
    (
        "backwards, or with bounds beyond an axis",
        lambda op, x: op.STRIDED_SLICE(x, [0, 1, 0, 0], [1, 3, 5, 99], [1] * 4),
        IMAGE,
    ),
    *[
        ("in any form", body, IMAGE)
        for body in [
            lambda op, x: op.REDUCE_MAX(x, [1, 2], keep_dims=True),
            lambda op, x: op.SUM(x, [1, 2], keep_dims=True),
            lambda op, x: op.TRANSPOSE(x, [0, 2, 1, 3]),
            lambda op, x: op.SELECT_V2(op.LESS(x, 0), x, 1.0),
            lambda op, x: op.node("SPLIT", [3, x], {"num_splits": 2}).outputs,
        ]
    ],
    ("of one tensor", lambda op, x: op.TANH(op.CONCATENATION(x, axis=2)), IMAGE),
    ("at rank 3", lambda op, x: op.PAD(x, BORDER[:3]), ROWS),
    *[
        ("on a batch, which is the first axis at any rank", *case)
        for case in [
            (lambda op, x: op.TANH(x), (6,)),
            (lambda op, x: op.RESHAPE(op.TANH(op.RESHAPE(x, [5, 6])), ROWS), ROWS),
        ]
    ],
    ("with computed weights", lambda op, x, y: op.BATCH_MATMUL(x, y), ROWS, (1, 6, 2)),
    ("in groups", lambda op, x: conv(op, x, 4, 8), (1, 3, 3, 8)),
    ("except over height and width", lambda op, x: op.MEAN(x, [3], keep_dims=True), IMAGE),
    ("that shrinks", lambda op, x: op.RESIZE_NEAREST_NEIGHBOR(x, [2, 4]), IMAGE),
    ("with a constant", lambda op, x: op.CONCATENATION(x, weights(*IMAGE), axis=3), IMAGE),
    ("with this broadcast", lambda op, x, y: op.ADD(x, y), IMAGE, (1, 3, 5, 1)),
    ("with this broadcast", lambda op, x, y: op.SUB(y, x), IMAGE, PIXEL),
    ("with this broadcast", lambda op, x: op.SUB(x, weights(*IMAGE)), IMAGE),
]

_FUSED = "on a graph output, which it fuses away"
MISCOMPILES = [
    (
        "with SAME padding at these sizes",
        lambda op, x: upsampled(op, x, (7, 7), 3, padding=0, stride_h=2, stride_w=2),
        (1, 4, 4, 6),
    ),
    (
        "right after padding, which it wrongly merges",
        lambda op, x: op.MAX_POOL_2D(op.PAD(x, BORDER), filter_height=2, filter_width=2, **VALID),
        IMAGE,
    ),
    (_FUSED, lambda op, x: [conv(op, y := op.PAD(x, BORDER)), y], IMAGE),
    (_FUSED, lambda op, x: [op.SIN(y := op.TANH(x)), y], IMAGE),
    ("with a slope outside 0 to 1", lambda op, x: op.LEAKY_RELU(x, alpha=1.5), IMAGE),
    ("of a negative number", lambda op, x: op.POW(x, 7.0), IMAGE),
    ("with a constant of this shape", lambda op, x: op.MUL(x, weights(5, 6)), IMAGE),
    ("with a constant of this shape", lambda op, x: op.ADD(x, weights(*IMAGE)), PIXEL),
    (
        "that broadcasts, on a result that nothing else reads",
        lambda op, x, y: op.SUB(op.TANH(x), y),
        *(IMAGE, PIXEL),
    ),
    ("with another number than 0", lambda op, x: op.PADV2(x, BORDER, 3.0), IMAGE),
    (
        "after channels that do not come in fours",
        lambda op, x: op.PAD(op.LOGISTIC(x), [[0, 0], [0, 0], [0, 0], [0, 2]]),
        IMAGE,
    ),
]

SOUND = [
    (lambda op, x: op.SUB(x, op.MEAN(x, [1, 2], keep_dims=True)), IMAGE),
    (lambda op, x, y: op.MUL(op.ADD(y, x), weights(3, 5, 1)), IMAGE, PIXEL),
    (lambda op, x: op.RESIZE_BILINEAR(op.PRELU(conv(op, x), weights(4)), [4, 8]), IMAGE),
    (lambda op, x: op.BATCH_MATMUL(op.SLICE(x, [0, 1, 0], [1, 2, 6]), weights(6, 4)), ROWS),
    (lambda op, x: op.SOFTMAX(op.CONCATENATION(x, np.zeros(IMAGE), axis=2), beta=1.0), IMAGE),
]

TABLES = {
    "limits": (ANDROID.limits, LIMITS),
    "failures": (OPENGL.failures, FAILURES),
    "miscompiles": (OPENGL.miscompiles, MISCOMPILES),
}


@cache
def models(table):
    return [(what, build(*case)) for what, *case in TABLES[table][1]]


def run(files):
    """For each, whether an operator was refused, and its error."""
    jobs = [(data, random_inputs(data)) for data in files]
    for expected, found in zip(run_all("litert", jobs), run_all("android", jobs), strict=True):
        log = getattr(found, "log", str(found))
        yield "not supported by GPU delegate" in log, standing(expected, found).error


@pytest.mark.parametrize("table", TABLES)
def test_each_fault_has_a_model_in_which_it_is_found(table):
    faults = TABLES[table][0]
    assert {what for what, _ in models(table)} == faults.verdicts
    for what, data in models(table):
        assert any(what in faults.of(node) for node in load(data).nodes()), what


@pytest.mark.parametrize("table", TABLES)
def test_the_delegate_has_each_fault(table):
    whats, files = zip(*models(table), strict=True)
    unseen = [
        what
        for what, (is_refused, error) in zip(whats, run(files), strict=True)
        # With a computed size, the interpreter does not even offer it the graph.
        if is_refused != (table == "limits" and what != "with computed sizes")
        or not (is_refused or error > 0.03)
    ]
    assert unseen == []


def test_forms_next_to_the_faults_are_whole_and_right():
    files = [build(*case) for case in SOUND]
    nodes = [node for data in files for node in load(data).nodes()]
    assert not any(
        ANDROID.unsupported(n) or OPENGL.failures.of(n) or OPENGL.miscompiles.of(n) for n in nodes
    )
    assert all(not is_refused and error < 1e-5 for is_refused, error in run(files))


def test_the_report_warns_when_the_accelerators_needs_stop_opengl():
    def shuffled(op, x):
        groups = op.TRANSPOSE(op.RESHAPE(op.TANH(x), [1, 2, 2, 3, 4]), [0, 2, 1, 4, 3])
        return op.RESHAPE(op.MUL(op.LOGISTIC(groups), groups), [1, 4, 3, 4])

    data = build(shuffled, (1, 4, 3, 4))
    result = circlepass.optimize(data, target="gpu", verify=False)
    assert any("on OpenGL started with the input" in each for each in result.report.notes)
    before, after = run_all(
        "android", [(each, random_inputs(data)) for each in (data, result.data)]
    )
    assert (isinstance(before, Refused), isinstance(after, Refused)) == (False, True)
