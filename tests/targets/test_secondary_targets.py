"""Holds what is said of the GPU accelerator and of tflite-runtime 2.14 against the real ones."""

from functools import cache

import numpy as np
import pytest

from circlepass.formats import load, pack
from circlepass.ir import DType, Quantization
from circlepass.ir.copying import model_of
from circlepass.ir.wiring import Wiring
from circlepass.ops import BINARY
from circlepass.targets import named_target
from circlepass.targets.gpu.accelerator import GPU, GPU_FLOAT16
from circlepass.targets.litert.old_runtime import OLD_RUNTIME
from tests.support import build, sparse, tensor, weights
from tests.support.elsewhere import standings
from tests.support.kernels import WINDOW, inputs_of, probes
from tests.support.parity import random_inputs

IMAGE, ROWS, ROW = (1, 4, 4, 4), (2, 3, 4), (1, 4)
BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]
STRIDED = {"padding": 0, "stride_h": 2, "stride_w": 2}
CODES, INTS = tensor(IMAGE, DType.INT8, 0.05), tensor(IMAGE, DType.INT32)


def mask(shape):
    return tensor(shape, DType.BOOL)


def codes(op, *shape, scale=0.02):
    numbers = (30 * weights(*shape)).astype(np.int8)
    return op.constant(numbers, quantization=Quantization.of(scale))


def conv(op, x):
    return op.CONV_2D(x, weights(4, 2, 2, 4), weights(4), padding=1, stride_h=1, stride_w=1)


def halves(op, x):
    return op.node("SPLIT", [3, x], {"num_splits": 2}).outputs


def gated(gate, pieces=halves, join="MUL"):
    def body(op, x):
        first, second = pieces(op, op.TANH(x))
        return op.call(join, gate(op, first), second)

    return body


def unpacked(op, x):
    return op.node("UNPACK", [x], {"num": 2, "axis": 1}).outputs


def norm(op, x):
    centred = op.SUB(x, op.MEAN(x, [3], keep_dims=True))
    variance = op.MEAN(op.MUL(centred, centred), [3], keep_dims=True)
    return op.MUL(centred, op.RSQRT(op.ADD(variance, 1e-5))), centred


def both(first, second):
    return lambda op, *inputs: [y := first(op, *inputs), second(op, y)]


def computed(op, x, numbers):
    """`numbers`, in a way that no runtime can fold."""
    return op.ADD(op.MUL(x, 0), numbers)


GPU_LIMITS = [
    ("above rank 4", lambda op, x: op.TRANSPOSE(x, [4, 3, 2, 1, 0]), (2, 2, 3, 2, 2)),
    ("on complex numbers", lambda op, x: op.REAL(op.CAST(x, out_data_type=DType.COMPLEX64)), IMAGE),
    ("with 64-bit numbers", lambda op, x: op.CAST(x, out_data_type=DType.INT64), IMAGE),
    ("on computed float16", lambda op, x: op.DEQUANTIZE(x), tensor(IMAGE, DType.FLOAT16)),
    ("with indices of another rank than 1", lambda op, x: op.GATHER(x, [[0, 1], [1, 0]]), ROWS),
    (
        "in a table behind a DEQUANTIZE",
        lambda op, i: op.GATHER(op.DEQUANTIZE(weights(5, 4).astype(np.float16)), i),
        tensor([3], DType.INT32),
    ),
    (
        "in a table behind a DEQUANTIZE",
        lambda op, i: op.EMBEDDING_LOOKUP(i, op.DEQUANTIZE(weights(5, 4).astype(np.float16))),
        tensor([3], DType.INT32),
    ),
    *[
        ("backwards, or with bounds beyond an axis", body, IMAGE)
        for body in [
            lambda op, x: op.STRIDED_SLICE(x, [0, 1, 0, 0], [1, 4, 4, 99], [1] * 4),
            lambda op, x: op.STRIDED_SLICE(x, [0, 3, 0, 0], [1, 0, 4, 4], [1, -1, 1, 1]),
        ]
    ],
    ("below rank 3", lambda op, x: op.PAD(x, [[0, 0], [1, 1]]), ROW),
    ("in the symmetric mode", lambda op, x: op.MIRROR_PAD(x, BORDER, mode=1), IMAGE),
    (
        "with computed sizes",
        lambda op, x, n: op.SLICE(x, computed(op, n, [0, 1]), [1, 2], like=tensor((1, 2))),
        ROW,
        tensor([2], DType.INT32),
    ),
    ("on int8", lambda op, c, x, y: op.SELECT(c, x, y, like=x), mask(IMAGE), CODES, CODES),
    (
        "in a table of this type",
        lambda op, i: op.EMBEDDING_LOOKUP(i, np.eye(4, dtype=np.int32)),
        tensor([3], DType.INT32),
    ),
    ("with a beta", lambda op, x: op.SOFTMAX(x, beta=0.5), IMAGE),
    (
        "where it changes the rank",
        lambda op, x: op.STRIDED_SLICE(x, [0] * 3, ROWS, [1] * 3, shrink_axis_mask=2),
        ROWS,
    ),
    ("below rank 2", lambda op, x: op.TRANSPOSE(x, [0]), (4,)),
    (
        "with a fused activation",
        lambda op, x: op.TRANSPOSE_CONV(
            IMAGE, weights(4, 2, 2, 4), x, like=x, fused_activation_function=1, **WINDOW
        ),
        IMAGE,
    ),
    ("on constants alone", lambda op, x: op.ADD(x, op.NEG(weights(4))), IMAGE),
    ("on constants alone", lambda op, x: op.ADD(x, op.MUL(weights(*IMAGE), weights(4))), IMAGE),
    ("on a computed scalar", lambda op, x, y: op.MUL(x, y), IMAGE, ()),
    ("on one tensor twice", lambda op, x: op.SUB(x, x), IMAGE),
    *[
        ("with a constant on the left, or batches that broadcast", *case)
        for case in [
            (lambda op, x: op.BATCH_MATMUL(weights(2, 4, 3), x), ROWS),
            (lambda op, x, y: op.BATCH_MATMUL(x, y), ROWS, (4, 5)),
        ]
    ],
    (
        "without a constant slope for each channel",
        lambda op, x: op.PRELU(x, weights(1)),
        IMAGE,
    ),
    (
        "with branches that broadcast",
        lambda op, c, x, y: op.SELECT_V2(c, x, y),
        *(mask(IMAGE), IMAGE, (4,)),
    ),
]

GPU_MISCOMPILES = [
    (
        "with a quantized 1x1 kernel, whose stride it ignores",
        lambda op, x: op.CONV_2D(x, codes(op, 8, 1, 1, 4), weights(8), stride_h=2, stride_w=2),
        IMAGE,
    ),
    (
        "in groups, with a quantized 1x1 kernel",
        lambda op, x: op.CONV_2D(
            x, codes(op, 8, 1, 1, 4, scale=[0.1] * 8), weights(8), stride_h=1, stride_w=1
        ),
        (1, 4, 4, 8),
    ),
    ("with sparse weights, which it reads as dense ones", sparse.read_directly, sparse.SHAPE),
    ("with sparse float16 weights, whose DENSIFY never runs", sparse.behind_densify, sparse.SHAPE),
    ("with a result of dynamic size", lambda op, x: op.SLICE(x, [0, 2], [-1, 1]), (-1, 6)),
    ("along channels that do not come in fours", lambda op, x: op.REVERSE_V2(x, [2]), (1, 5, 7)),
    (
        "on bool",
        lambda op, x: op.ARG_MAX(
            x, 3, output_type=DType.INT32, like=tensor(IMAGE[:3], DType.INT32)
        ),
        mask(IMAGE),
    ),
    ("on quantized numbers", lambda op, x: op.CAST(x, like=tensor(IMAGE)), CODES),
    (
        "with quantized weights, where it drops axes",
        lambda op, x: op.FULLY_CONNECTED(x, codes(op, 8, 4), None),
        ROWS,
    ),
    (
        "on integers, where it joins axes into the batch",
        lambda op, x: op.FULLY_CONNECTED(
            x, codes(op, 8, 4), None, like=tensor((6, 8), DType.INT8, 0.1)
        ),
        tensor(ROWS, DType.INT8, 0.05),
    ),
    (
        "of a dequantized constant that has a batch",
        lambda op, x: op.ADD(x, op.RESHAPE(op.DEQUANTIZE(codes(op, 2, 4)), [1, 1, 2, 4])),
        (1, 1, 2, 4),
    ),
    (
        "on computed integers of two ranks",
        lambda op, x, y: op.ADD(x, y, like=CODES),
        CODES,
        tensor((4,), DType.INT8, 0.05),
    ),
    ("to a scalar", lambda op, x: op.RESHAPE(op.TANH(x), []), (1,)),
    ("with quantized weights", lambda op, x: op.BATCH_MATMUL(x, codes(op, 4, 3)), (2, 3, 2, 4)),
    ("on int32", lambda op, x: op.PAD(x, BORDER), INTS),
    ("that is exclusive or reversed", lambda op, x: op.CUMSUM(x, 2, exclusive=True), IMAGE),
    ("that is exclusive or reversed", lambda op, x: op.CUMSUM(x, 2, reverse=True), IMAGE),
    *[
        ("along a negative axis, or along the first below rank 4", *case)
        for case in [
            (lambda op, x: op.CUMSUM(x, -4), IMAGE),
            (lambda op, x: op.CUMSUM(x, -1), ROWS),
            (lambda op, x: op.CUMSUM(x, 0), ROWS),
        ]
    ],
    (
        "in a table above rank 2",
        lambda op, i: op.EMBEDDING_LOOKUP(i, weights(5, 3, 4)),
        tensor([3], DType.INT32),
    ),
    (
        "in a table with one scale",
        lambda op, i: op.EMBEDDING_LOOKUP(i, codes(op, 5, 4), like=tensor((6, 4))),
        tensor([6], DType.INT32),
    ),
    ("on int32", lambda op, x: op.PADV2(x, BORDER, 7), INTS),
    ("at rank 1", lambda op, x: op.SOFTMAX(x, beta=1.0), (4,)),
    ("with a slope outside 0 to 1", lambda op, x: op.LEAKY_RELU(x, alpha=1.5), IMAGE),
    ("with a slope outside 0 to 1", lambda op, x: op.LEAKY_RELU(x, alpha=-0.5), IMAGE),
    ("on one tensor twice", lambda op, x: op.BATCH_MATMUL(x, x), IMAGE),
    (
        "with a slope for each element, on a batch",
        lambda op, x: op.PRELU(x, weights(4, 4, 4)),
        (2, 4, 4, 4),
    ),
    ("with a constant of this shape", lambda op, x: op.ADD(x, weights(6, 1, 8)), (6, 1, 8)),
    ("with a constant of this shape", lambda op, x: op.MUL(x, weights(2, 3)), (2, 3)),
    ("with a constant of this shape", lambda op, x: op.ADD(x, weights(1, 1, 3, 4)), ROWS),
    (
        "with a condition of lower rank",
        lambda op, c, x, y: op.SELECT_V2(c, x, y),
        *(mask((4, 4)), IMAGE, IMAGE),
    ),
    (
        "on an input that it has to flatten",
        lambda op, x: op.FULLY_CONNECTED(x, weights(5, 8), None),
        IMAGE,
    ),
    (
        "with computed weights and a constant bias",
        lambda op, x, w: op.FULLY_CONNECTED(x, w, weights(5)),
        *((3, 4), (5, 4)),
    ),
    ("at rank 3, on a batch", lambda op, x: op.PAD(x, [[0, 0], [1, 1], [0, 0]]), ROWS),
    (
        "right after padding, which it wrongly merges",
        lambda op, x: conv(op, op.PADV2(x, BORDER, 3.0)),
        IMAGE,
    ),
    (
        "on nothing but the pieces of one SPLIT",
        lambda op, x: op.TANH(op.CONCATENATION(*halves(op, op.TANH(x))[::-1], axis=3)),
        IMAGE,
    ),
    ("on nothing but the pieces of one SPLIT", lambda op, x: op.ADD(*halves(op, x)), IMAGE),
    *[
        ("on a function of a SPLIT's first piece, and another piece", body, (1, 2, 4, 8))
        for body in [
            gated(lambda op, x: op.LOGISTIC(x)),
            gated(lambda op, x: op.GELU(op.ADD(x, weights(4))), join="ADD_N"),
            gated(lambda op, x: op.RESHAPE(op.LOGISTIC(x), x.shape)),
            gated(lambda op, x: op.LOGISTIC(x), unpacked),
        ]
    ],
    (
        "on nothing but the pieces of one SPLIT",
        both(lambda op, x: op.TANH(x), lambda op, y: op.CONCATENATION(*halves(op, y), axis=3)),
        IMAGE,
    ),
    (
        "of one tensor that is an input or output, or has other readers",
        both(lambda op, x: op.TANH(x), lambda op, y: op.SIN(op.CONCATENATION(y, axis=2))),
        ROWS,
    ),
    (
        "that copies one graph output to another",
        both(lambda op, x: op.TANH(x), lambda op, y: op.SLICE(y, [0] * 4, IMAGE)),
        IMAGE,
    ),
    (
        "with SAME padding at these sizes",
        lambda op, x: op.TRANSPOSE_CONV(
            [1, 7, 7, 4], weights(4, 3, 3, 4), x, like=tensor((1, 7, 7, 4)), **STRIDED
        ),
        IMAGE,
    ),
    (
        "of one tensor that is an input or output, or has other readers",
        lambda op, x: op.TANH(op.CONCATENATION(x, axis=3)),
        IMAGE,
    ),
    (
        "of one tensor that is an input or output, or has other readers",
        lambda op, x: op.MUL(y := op.TANH(x), op.SIN(op.CONCATENATION(y, axis=3))),
        IMAGE,
    ),
    *[
        ("on a graph output, which it fuses away", body, IMAGE)
        for body in [
            both(conv, lambda op, y: op.MUL(y, weights(4))),
            both(lambda op, x: op.PAD(x, BORDER), conv),
            both(lambda op, x: op.ADD(x, op.TANH(x)), lambda op, y: op.SUM(y, [3], keep_dims=True)),
            norm,
        ]
    ],
]

FLOAT16_MISCOMPILES = [
    ("with factors beyond its range", body, IMAGE)
    for body in [
        lambda op, x: op.MUL(op.MUL(x, 1e-3), 1e5),
        lambda op, x: op.MUL(op.MUL(op.MUL(op.MUL(x, 1e3), 1e-8), 1e3), 1e3),
    ]
]

OLD_LIMITS = [
    ("with a broadcast above rank 5", lambda op, x: op.SUB(x, weights(2)), (2, 2, 3, 2, 3, 2)),
    (
        "above rank 4, with an operand that is broadcast along separate axes",
        lambda op, x: op.MUL(x, weights(2, 1, 1, 3, 1)),
        (2, 3, 2, 3, 2),
    ),
    ("with a broadcast above rank 4", lambda op, x: op.LESS(x, weights(2)), (2, 2, 3, 2, 2)),
    ("above rank 4", lambda op, x: op.L2_NORMALIZATION(x, like=x), (2, 2, 3, 2, 2)),
    (
        "from 8 bits to 16",
        lambda op, x: op.QUANTIZE(x, like=tensor(IMAGE, DType.INT16, 0.01)),
        CODES,
    ),
    (
        "on floats with quantized weights",
        lambda op, x: op.TRANSPOSE_CONV(IMAGE, codes(op, 4, 2, 2, 4), x, like=x, **WINDOW),
        IMAGE,
    ),
    (
        "in a newer form",
        lambda op, x: op.FULLY_CONNECTED(x, codes(op, 2, 4, scale=[0.1, 0.2]), None),
        ROW,
    ),
]

OLD_MISCOMPILES = [
    (
        "with SAME padding and a stride beyond its kernel",
        lambda op, x: op.CONV_2D(x, weights(4, 3, 1, 4), weights(4), **STRIDED),
        IMAGE,
    ),
    ("with one slope for several channels", lambda op, x: op.PRELU(x, weights(1)), IMAGE),
    (
        "with adj_x and a right operand that is broadcast",
        lambda op, x, y: op.BATCH_MATMUL(x, y, adj_x=True),
        *(ROWS, (1, 3, 5)),
    ),
]

TABLES = {
    "gpu limits": (GPU.limits, GPU_LIMITS, ["gpu"]),
    "gpu miscompiles": (GPU.miscompiles, GPU_MISCOMPILES, ["gpu"]),
    "float16 miscompiles": (GPU_FLOAT16.miscompiles, FLOAT16_MISCOMPILES, ["gpu float16"]),
    "2.14 limits": (OLD_RUNTIME.limits, OLD_LIMITS, ["2.14", "2.14 plain"]),
    "2.14 miscompiles": (OLD_RUNTIME.miscompiles, OLD_MISCOMPILES, ["2.14", "2.14 plain"]),
}


@cache
def models(table):
    return [(what, build(*case)) for what, *case in TABLES[table][1]]


@cache
def probed_graphs():
    """Those that LiteRT runs, but for two forms whose results are undefined there."""
    return {
        graph: (form, kind, rank)
        for (form, kind, rank), graph in probes()
        if not any(map(named_target("litert").unsupported, graph.nodes))
        and form not in ("CAST to uint8", "DEPTHWISE_CONV_2D hybrid")
        and rank < 6
    }


@pytest.mark.parametrize("table", TABLES)
def test_each_fault_has_a_model_in_which_it_is_found(table):
    faults = TABLES[table][0]
    probed = {w for graph in probed_graphs() for n in graph.nodes for w in faults.of(n, Wiring())}
    assert {what for what, _ in models(table)} | probed == faults.verdicts
    for what, data in models(table):
        assert any(what in faults.of(node, Wiring()) for node in load(data).nodes()), what


@pytest.mark.parametrize("table", TABLES)
def test_the_runtime_has_each_fault(table):
    jobs = [(data, random_inputs(data)) for _, data in models(table)]
    found = zip(*(standings(runtime, jobs) for runtime in TABLES[table][2]), strict=True)
    unseen = [
        (what, each)
        for (what, _), each in zip(models(table), found, strict=True)
        if None in each or all(s.is_whole if "limits" in table else s.is_right for s in each)
    ]
    assert unseen == []


@pytest.mark.parametrize(
    ("target", "runtimes"), [(GPU, ["gpu"]), (OLD_RUNTIME, ["2.14", "2.14 plain"])], ids=str
)
@pytest.mark.sweep
def test_each_operator_fares_as_the_tables_say(target, runtimes):
    graphs = probed_graphs()
    if target is GPU:  # Its Python API takes no int16, and ranks 2 and 5 bring little that is new.
        graphs = {
            g: key for g, key in graphs.items() if key[2] in (3, 4) and "int16" not in str(key)
        }
    jobs = [(pack(model_of(graph)).to_bytes(), inputs_of(graph)) for graph in graphs]
    found = zip(*(standings(runtime, jobs) for runtime in runtimes), strict=True)
    surprises = []
    for (graph, key), each in zip(graphs.items(), found, strict=True):
        is_whole = all(standing.is_whole for standing in each)
        error = max(standing.error for standing in each)
        if any(map(target.unsupported, graph.nodes)):
            is_as_said = not is_whole
        elif any(target.miscompiles.of(node, Wiring()) for node in graph.nodes):
            is_as_said = error > 1e-4
        else:
            is_as_said = is_whole and error < (0.01 if "hybrid" in key[0] else 1e-3)
        surprises += [] if is_as_said else [(key, error)]
    assert surprises == []


def test_the_gpu_folds_arithmetic_on_constants_of_one_rank():
    def body(name):
        return lambda op, x: op.ADD(x, op.call(name, 2 + weights(*ROW) ** 2, 4 + weights(*ROW)))

    found = [build(body(name), ROW) for name in sorted(BINARY)]
    assert not any(GPU.unsupported(node) for data in found for node in load(data).nodes())
    jobs = [(data, random_inputs(data)) for data in found]
    assert all(each.is_whole and each.is_right for each in standings("gpu", jobs))
