"""`--target gpu`: each form that it emits is verified, and whole and right in the accelerator."""

from functools import cache

import numpy as np
import pytest

import circlepass
from circlepass.formats import load, pack
from circlepass.ir import DType, Quantization, Value
from circlepass.ir.sparsity import Tiling, to_sparse
from circlepass.passes.common.low_rank import cast
from circlepass.targets import named_target
from tests.support import (
    SHARED,
    SILENT,
    assert_fires,
    assert_stays,
    build,
    needs_shared,
    ops_of,
    run_passes,
    tensor,
    weights,
)
from tests.support.elsewhere import standings
from tests.support.parity import random_inputs
from tests.support.runtimes import run_in

GPU = named_target("gpu")
IMAGE, ROWS, SCORES = (1, 4, 4, 4), (2, 3, 4), (1, 2, 4, 4)
FIVE, SIX = (2, 3, 2, 3, 4), (2, 3, 2, 3, 2, 2)
IDS, WIDE = tensor((2, 3), DType.INT32), tensor((2, 3), DType.INT64)
VALID = {"padding": 1, "stride_h": 1, "stride_w": 1}
LOWEST = float(np.finfo(np.float32).min)


def at(shape, body):
    """`body` on a view of this shape, between an input and outputs of rank 2."""

    def viewed(op, x):
        made = body(op, op.RESHAPE(x, shape))
        return [op.RESHAPE(y, [1, y.size]) for y in (made if isinstance(made, list) else [made])]

    return viewed, (1, int(np.prod(shape)))


def halves(op, x):
    return op.node("SPLIT", [-1, x], {"num_splits": 2}).outputs


def gated(op, x):
    gate, value = halves(op, op.TANH(x))
    return op.MUL(op.LOGISTIC(gate), value)


def dilated(op, x, pads, crops, kind="CONV_2D", **options):
    kernel = weights(4 if kind == "CONV_2D" else 1, 3, 3, 4)
    spread = op.SPACE_TO_BATCH_ND(x, [2, 3], pads)
    return op.BATCH_TO_SPACE_ND(
        op.call(kind, spread, kernel, weights(4), **VALID | options), [2, 3], crops
    )


def wrapped_lookup(op, ids):
    negative = cast(op, op.LESS(ids, 0), DType.INT64)
    return op.GATHER(weights(5, 4), op.ADD(ids, op.MUL(negative, 5)))


def positions(op, ids):
    counts = op.CUMSUM(cast(op, op.NOT_EQUAL(ids, 0), DType.INT64), 1)
    return op.GATHER(weights(6, 4), op.ADD(counts, 1))


def log_where_defined(op, x):
    n = np.arange(4, dtype=np.float32)
    return op.ADD(x, op.SELECT(n < 2, n, op.MUL(op.LOG(n), 3)))


def quantized_lookup(op, ids):
    table = op.constant((30 * weights(5, 4)).astype(np.int8), quantization=Quantization.of(0.02))
    return op.EMBEDDING_LOOKUP(ids, table, like=tensor((6, 4)))


def sparse_layer(op, x):
    dense = np.maximum(weights(8, 4), 0)
    kept, sparsity = to_sparse(dense, Tiling(dense.shape, (0, 1), (), ()), [1])
    stored = Value(DType.FLOAT32, dense.shape, buffer=Value.constant(kept).buffer)
    stored.sparsity = sparsity
    return op.FULLY_CONNECTED(x, op.DENSIFY(stored, like=tensor((8, 4))), None, keep_num_dims=True)


def arg_min(op, x):
    return op.ARG_MIN(x, 3, output_type=DType.INT32)


FORMS = {
    "transpose": at(SIX, lambda op, x: op.TRANSPOSE(x, [5, 3, 1, 4, 2, 0])),
    "windows": at((1, 2, 3, 2, 3, 4), lambda op, x: op.TRANSPOSE(x, [0, 1, 3, 2, 4, 5])),
    "elementwise": at(FIVE, lambda op, x: op.MUL(op.TANH(x), weights(3, 1, 1, 4))),
    "alternating broadcast": at(SIX, lambda op, x: op.SUB(x, weights(2, 1, 2, 1, 2, 1))),
    "group norm": at(FIVE, lambda op, x: op.SUB(x, op.MEAN(x, [1, 2, 4], keep_dims=True))),
    "scattered axes": at(SIX, lambda op, x: op.REDUCE_MAX(x, [0, 2, 4])),
    "slice": at(FIVE, lambda op, x: op.SLICE(x, [1, 1, 0, 1, 1], [1, 2, 1, 2, 2])),
    "strides": at(
        FIVE, lambda op, x: op.STRIDED_SLICE(x, [0, 2, 0, 0, 1], [2, 0, 2, 3, 4], [1, -1, 1, 2, 2])
    ),
    "unpack": at(FIVE, lambda op, x: op.node("UNPACK", [x], {"num": 3, "axis": 1}).outputs),
    "split": at(FIVE, halves),
    "join": at(FIVE, lambda op, x: op.CONCATENATION(x, op.TANH(x), axis=2)),
    "pack": at(IMAGE, lambda op, x: op.PACK(x, op.TANH(x), axis=4, values_count=2)),
    "pad": at(FIVE, lambda op, x: op.PAD(x, [[0, 0], [1, 0], [0, 1], [1, 1], [2, 0]])),
    "tile": at(FIVE, lambda op, x: op.TILE(x, [1, 2, 1, 1, 2])),
    "reverse": at(FIVE, lambda op, x: op.REVERSE_V2(x, [1])),
    "softmax": at(FIVE, lambda op, x: op.SOFTMAX(x, beta=0.5)),
    "cumsum": at(FIVE, lambda op, x: op.CUMSUM(x, 1)),
    **{
        f"cumsum {axis} {' '.join(options)}": (
            lambda op, x, axis=axis, options=options: op.CUMSUM(x, axis, **options),
            (2, 3, 5),
        )
        for axis, options in [
            (-1, {}),
            (0, {}),
            (1, {"exclusive": True}),
            (2, {"reverse": True}),
            (-3, {"exclusive": True, "reverse": True}),
        ]
    },
    "exclusive count": (
        lambda op, x: op.CUMSUM(cast(op, op.GREATER(x, 0), DType.INT32), 1, exclusive=True),
        (1, 16),
    ),
    "list of ids": (lambda op, i: op.GATHER(weights(5, 4), i), tensor([3], DType.INT32)),
    "columns of a table": (lambda op, i: op.GATHER(weights(2, 5, 4), i, axis=1), IDS),
    "table of rank 3": (
        lambda op, i: op.EMBEDDING_LOOKUP(i, weights(5, 3, 4)),
        tensor([3], DType.INT32),
    ),
    "table with one scale": (quantized_lookup, tensor([6], DType.INT32)),
    "sparse weights": (sparse_layer, ROWS),
    "layer": at(FIVE, lambda op, x: op.FULLY_CONNECTED(x, weights(5, 4), None, keep_num_dims=True)),
    "product": at(FIVE, lambda op, x: op.BATCH_MATMUL(x, op.TANH(x), adj_y=True)),
    "gather": at(FIVE, lambda op, x: op.GATHER(x, [2, 0], axis=3)),
    "indices of rank 2": (lambda op, i: op.GATHER(weights(5, 4), i), IDS),
    "one index": (lambda op, x: op.GATHER(x, 1, axis=1), ROWS),
    "float16 table": (
        lambda op, i: op.GATHER(op.DEQUANTIZE(weights(500, 4).astype(np.float16)), i),
        IDS,
    ),
    "gather_nd": (lambda op, i: op.GATHER_ND(weights(2, 3, 2, 4), i), IDS),
    "broadcast": (lambda op, x: op.BROADCAST_TO(x, [2, 3, 5, 4]), (3, 1, 4)),
    "broadcast flags": (lambda op, x: op.BROADCAST_TO(op.LESS(x, 0), [2, 3, 4]), (3, 1)),
    "constant of rank 3": (lambda op, x: op.ADD(x, weights(6, 1, 8)), (6, 1, 8)),
    "batch from a constant": (lambda op, x: op.MUL(x, weights(2, 1, 4, 4)), IMAGE),
    "computed scalar": (lambda op, x: op.DIV(x, op.REDUCE_MAX(x, [0, 1, 2])), ROWS),
    "packed scalar": (
        lambda op, x: op.PACK(op.RESHAPE(op.TANH(x), []), np.float32(1), values_count=2),
        (1,),
    ),
    "select": (lambda op, c, x, y: op.SELECT_V2(op.LESS(c, 0), x, y), (4, 4), IMAGE, (4,)),
    "rejoined": (lambda op, x: op.CONCATENATION(*halves(op, op.TANH(x))[::-1], axis=3), IMAGE),
    "gated": (lambda op, x: op.MUL(*halves(op, x)), IMAGE),
    "gated by the first piece": (gated, IMAGE),
    "one tensor twice": (lambda op, x: op.BATCH_MATMUL(x, x), IMAGE),
    "padded pool": (
        lambda op, x: op.MAX_POOL_2D(
            op.PAD(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), filter_height=2, filter_width=2, **VALID
        ),
        IMAGE,
    ),
    "pad at rank 2": (lambda op, x: op.PAD(x, [[0, 0], [1, 1]]), (2, 4)),
    "pad at rank 3": (lambda op, x: op.PAD(x, [[0, 0], [1, 1], [0, 0]]), ROWS),
    "dropped axis": (
        lambda op, x: op.STRIDED_SLICE(x, [0, 1, 0], ROWS, [1] * 3, shrink_axis_mask=2),
        ROWS,
    ),
    "flattening layer": (lambda op, x: op.FULLY_CONNECTED(x, weights(5, 8), None), IMAGE),
    "ranks 3 and 2": (lambda op, x, y: op.BATCH_MATMUL(x, y), ROWS, (4, 5)),
    "constant on the left": (lambda op, x: op.BATCH_MATMUL(weights(5, 3), x), ROWS),
    "adjoints": (lambda op, x, y: op.BATCH_MATMUL(x, y, adj_x=True, adj_y=True), ROWS, (2, 5, 3)),
    "one slope": (lambda op, x: op.PRELU(x, weights(1)), IMAGE),
    "slopes on a batch": (lambda op, x: op.PRELU(x, weights(3, 4)), ROWS),
    "steep leak": (lambda op, x: op.LEAKY_RELU(x, alpha=1.5), IMAGE),
    "unit clamp": (lambda op, x: op.RELU_0_TO_1(x), IMAGE),
    "l2": (lambda op, x: op.L2_NORMALIZATION(x), ROWS),
    "log softmax": (lambda op, x: op.LOG_SOFTMAX(x), ROWS),
    "arg min": (arg_min, IMAGE),
    "same dilation": (
        lambda op, x: dilated(op, x, [[2, 3], [3, 3]], [[0, 1], [0, 0]]),
        (1, 7, 6, 4),
    ),
    "padded dilation": (
        lambda op, x: dilated(
            op, x, [[1, 0], [0, 3]], [[0, 0], [0, 1]], "DEPTHWISE_CONV_2D", depth_multiplier=1
        ),
        (1, 7, 9, 4),
    ),
    "blocks": (
        lambda op, x: dilated(op, x, [[2, 3], [3, 3]], [[0, 1], [1, 0]], padding=0),
        (2, 7, 6, 4),
    ),
    "float16 lookup": (
        lambda op, i: op.EMBEDDING_LOOKUP(i, op.DEQUANTIZE(weights(500, 4).astype(np.float16))),
        tensor([3], DType.INT32),
    ),
    "long slice": (lambda op, x: op.STRIDED_SLICE(x, [0, 1, 0], [2, 3, 99], [1] * 3), ROWS),
    "backwards": (lambda op, x: op.STRIDED_SLICE(x, [0, 2, 0], [2, 0, 4], [1, -1, 1]), ROWS),
    "computed weights": (lambda op, x, w: op.FULLY_CONNECTED(x, w, weights(5)), (3, 4), (5, 4)),
    "folded into a miscompile": (lambda op, x: op.ADD(x, op.RELU(weights(*ROWS))), ROWS),
    "large fold": (
        lambda op, x: op.ADD(x, op.MUL(weights(300, 1), weights(300))),
        (1, 1, 300, 300),
    ),
    "odd upsampling": (
        lambda op, x: op.TRANSPOSE_CONV(
            *([1, 7, 8, 4], weights(4, 3, 5, 4), x, weights(4)),
            like=tensor((1, 7, 8, 4)),
            padding=0,
            stride_h=2,
            stride_w=2,
        ),
        IMAGE,
    ),
    "squeezed": (
        lambda op, x: op.SQUEEZE(op.MUL(op.EXPAND_DIMS(x, 3), weights(4)), squeeze_dims=(3,)),
        IMAGE,
    ),
    "repeated heads": (
        lambda op, x: op.RESHAPE(op.TILE(op.EXPAND_DIMS(x, 2), [1, 1, 2, 1, 1]), [1, 8, 4, 4]),
        IMAGE,
    ),
    "batched gather": (lambda op, x, i: op.GATHER(x, i, axis=1, batch_dims=1), ROWS, IDS),
    "float16 at rank 5": at(
        FIVE, lambda op, x: op.MUL(x, op.DEQUANTIZE(weights(1, 3, 2, 1, 4).astype(np.float16)))
    ),
    "select at rank 5": at(FIVE, lambda op, x: op.SELECT_V2(op.LESS(x, 0), x, weights(3, 1, 1, 4))),
    "broadcast at rank 5": at((2, 1, 2, 1, 4), lambda op, x: op.BROADCAST_TO(x, FIVE)),
    "scalar chain": (
        lambda op, x: op.DIV(x, op.ADD(op.EXP(op.REDUCE_MAX(x, [0, 1, 2])), 1)),
        ROWS,
    ),
    "positions": (positions, IDS),
    "dynamic batch": (
        lambda op, x: op.RESHAPE(
            op.TRANSPOSE(op.RESHAPE(x, [-1, 2, 3, 2, 2]), [0, 1, 2, 4, 3]), [-1, 2, 3, 4]
        ),
        (-1, 2, 3, 4),
    ),
    "log of zero": (log_where_defined, (1, 4)),
}

WITH_CASTS = {
    "wrapped ids": (wrapped_lookup, WIDE),
    "chosen ids": (
        lambda op, i: op.GATHER(weights(5, 4), op.SELECT(op.LESS(i, 0), op.ADD(i, 5), i)),
        WIDE,
    ),
    "mask": (lambda op, m: cast(op, op.RESHAPE(m, [2, 1, 3]), DType.FLOAT32), WIDE),
    "comparison": (lambda op, m: op.EQUAL(op.TRANSPOSE(m, [1, 0]), 0), WIDE),
    "class": (lambda op, x: op.ARG_MAX(op.TANH(x), 3, output_type=DType.INT64), IMAGE),
}


def norm(op, x, epsilon=1e-5, axes=(1, 2)):
    centred = op.SUB(x, op.MEAN(x, axes, keep_dims=True))
    variance = op.MEAN(op.SQUARE(centred), axes, keep_dims=True)
    return op.MUL(centred, op.RSQRT(op.ADD(variance, epsilon)))


def masked_mean(op, x):
    count = op.SUM(cast(op, op.GREATER(x, 0), DType.FLOAT32), [1, 2], keep_dims=True)
    return op.DIV(op.SUM(op.RELU(x), [1, 2], keep_dims=True), count)


def rms(op, x):
    return op.DIV(x, op.SQRT(op.MUL(op.SUM(op.MUL(x, x), [2], keep_dims=True), 1 / 64)))


# The body, the magnitude of its inputs, and their shapes.
IN_FLOAT16 = {
    "sum": (lambda op, x: op.DIV(op.SUM(op.ABS(x), [1, 2]), 4096), 30, (1, 64, 64, 4)),
    "masked mean": (masked_mean, 100, (1, 64, 64, 4)),
    "large norm": (
        lambda op, x: op.MUL(x, op.RSQRT(op.MEAN(op.SQUARE(x), [2], keep_dims=True))),
        300,
        (1, 8, 64),
    ),
    "instance norm": (norm, 300, (1, 4, 4, 16)),
    "small norm": (lambda op, x: norm(op, x, 1e-12), 1e-4, (1, 8, 64)),
    "sum of squares": (rms, 300, (1, 8, 64)),
    "l2": (lambda op, x: op.L2_NORMALIZATION(x), 300, (1, 8, 64)),
    "mask factor": (
        lambda op, x, m: op.SOFTMAX(op.ADD(x, op.MUL(op.RELU(m), LOWEST)), beta=1.0),
        *(1, SCORES, (1, 1, 4, 4)),
    ),
    "masked rows": (
        lambda op, x, m: op.SOFTMAX(op.SELECT_V2(op.GREATER(m, 0), x, LOWEST), beta=1.0),
        *(1, SCORES, (1, 2, 4, 1)),
    ),
}


@cache
def optimized(name):
    """The model before and after."""
    data = build(*(FORMS | WITH_CASTS)[name])
    return data, run_passes(data, None, "gpu")[0]


def faults(data):
    return [
        node for node in load(data).nodes() if GPU.unsupported(node) or GPU.miscompiles.of(node)
    ]


@pytest.mark.parametrize("name", FORMS | WITH_CASTS)
def test_each_form_keeps_the_values_and_leaves_no_fault(name):
    data = optimized(name)[0]
    assert faults(data)
    after = assert_fires(data, None, target="gpu")
    assert [node.op for node in faults(after)] == ["CAST"] * (name in WITH_CASTS)


def test_each_form_is_whole_and_right_in_the_accelerator():
    names = [*FORMS, *WITH_CASTS]
    jobs = [(data := optimized(name)[1], random_inputs(data, 1)) for name in names]
    surprises = {
        name: found
        for name, found in zip(names, standings("gpu", jobs), strict=True)
        if found.error > 1e-5
        or [each.partition(":")[0] for each in found.refusals] != ["CAST"] * (name in WITH_CASTS)
    }
    assert surprises == {}


@pytest.mark.parametrize("name", IN_FLOAT16)
def test_a_form_for_float16_keeps_the_values_in_float32(name):
    body, _, *shapes = IN_FLOAT16[name]
    assert_fires(build(body, *shapes), None, target="gpu")


def test_what_failed_in_float16_is_right_there():
    jobs = []
    for body, magnitude, *shapes in IN_FLOAT16.values():
        data = build(body, *shapes)
        inputs = [magnitude * each for each in random_inputs(data)]
        jobs += [(data, inputs), (run_passes(data, None, "gpu")[0], inputs)]
    found = standings("gpu float16", jobs)
    surprises = {
        name: (before, after)
        for name, before, after in zip(IN_FLOAT16, found[::2], found[1::2], strict=True)
        if (before.is_right and before.is_whole) or after.error > 0.01 or not after.is_whole
    }
    assert surprises == {}


def test_a_plain_layer_norm_stays_since_it_is_right_in_float16():
    data = build(lambda op, x: norm(op, x, 1e-12, [2]), (1, 8, 64))
    assert_stays(data, "keep_norms_in_float16", SILENT, target="gpu")
    jobs = [(data, [size * each for each in random_inputs(data)]) for size in (1e-4, 300)]
    assert all(each.error < 0.01 for each in standings("gpu float16", jobs))


@pytest.mark.parametrize("name", ["gated by the first piece", "packed scalar"])
def test_the_accelerator_fails_at_what_only_this_target_avoids(name):
    data = optimized(name)[0]
    assert not standings("gpu", [(data, random_inputs(data))])[0].is_right


@pytest.mark.parametrize(
    "case",
    [FORMS["group norm"], WITH_CASTS["wrapped ids"], (norm, ROWS)],
    ids=["rank", "ids", "norm"],
)
def test_the_result_is_verified(case):
    assert circlepass.optimize(build(*case), target="gpu").report.verification.status == "verified"


@pytest.mark.parametrize(
    "body",
    [
        lambda op, a, b: op.LESS(a, b),
        lambda op, a, b: [op.EQUAL(a, 2**24 + 1), b],
        lambda op, a, b: op.ADD(a, b),
    ],
    ids=["two unknowns", "a constant that floats round", "a sum"],
)
def test_int64_stays_where_nothing_bounds_it(body):
    assert_stays(build(body, WIDE, WIDE), "narrow_int64", "nothing proves", target="gpu")


@pytest.mark.parametrize("name", ["wrapped ids", "chosen ids"])
def test_negative_ids_still_wrap_around(name):
    ids = np.array([[-5, -1, 0], [4, -3, 2]])
    assert_fires(build(*WITH_CASTS[name]), None, target="gpu", inputs=[ids])


def test_an_exclusive_sum_loses_nothing_to_a_large_term():
    after = optimized("cumsum 1 exclusive")[1]
    x = np.broadcast_to(np.float32([1, 1e30, 2]).reshape(1, 3, 1), (2, 3, 5)).copy()
    np.testing.assert_array_equal(run_in("gpu", after, [x])[0][0, :, 0], np.float32([0, 1, 1e30]))


def test_a_long_exclusive_count_stays_on_the_cpu():
    data = build(FORMS["exclusive count"][0], (1, 4096))
    assert_stays(data, "decompose_cumsum", "nothing proves", target="gpu")


def test_a_strided_convolution_gets_no_dilation():
    pads, crops = [[2, 3], [3, 3]], [[0, 0], [0, 0]]
    data = build(lambda op, x: dilated(op, x, pads, crops, stride_h=2), (1, 7, 6, 4))
    assert_stays(data, "fuse_dilation", "strides", target="gpu")


def test_a_dilation_leaves_one_convolution():
    assert ops_of(optimized("same dilation")[1]) == {"CONV_2D": 1}


def test_a_log_of_zero_that_is_chosen_is_left_to_the_runtime():
    n = np.arange(4, dtype=np.float32)
    data = build(lambda op, x: op.ADD(x, op.SELECT(n > 2, n, op.LOG(n))), (1, 4))
    assert_stays(data, "fold_constants", "only the runtime can tell")


@pytest.mark.parametrize("name", ["decompose_to_rank_4", "copy_operands", "decompose_batch_matmul"])
def test_a_named_workaround_leaves_what_the_target_runs(name):
    data = build(lambda op, x, y: op.TANH(op.BATCH_MATMUL(x, y)), ROWS, (2, 4, 5))
    assert_stays(data, name, SILENT, target="gpu")


def test_an_overstated_version_no_longer_keeps_an_operator_on_the_cpu():
    model = load(build(lambda op, x, y: op.SUB(op.TANH(x), y), IMAGE, IMAGE))
    model.main.nodes[-1].version = 3
    before = pack(model).to_bytes()
    after = assert_fires(before, "lower_operator_versions", {"TANH": 1, "SUB": 1}, target="gpu")
    found = standings("gpu", [(each, random_inputs(each)) for each in (before, after)])
    assert [each.is_whole for each in found] == [False, True]


@needs_shared
@pytest.mark.sweep
def test_exported_models_end_whole_and_right():
    patterns = [
        "R39*",
        "R32*",
        "R41*",
        "lt_timm_vit",
        "lt_fp16safe_variance",
        "tf222_keras2_layers",
    ]
    paths = [next(SHARED.glob(f"models/*/{each}.tflite")) for each in patterns]
    results = [run_passes(path.read_bytes(), None, "gpu")[0] for path in paths]
    assert not any(map(faults, results))
    found = standings("gpu", [(data, random_inputs(data)) for data in results])
    assert [(each.error < 1e-4, each.refusals) for each in found] == [(True, ())] * len(paths)


@needs_shared
def test_a_flex_operator_is_resolved_although_an_input_of_rank_5_stays_on_the_cpu():
    data = (SHARED / "models/reports/R30-flex-transpose.tflite").read_bytes()
    assert [node.op for node in faults(run_passes(data, None, "gpu")[0])] == ["RESHAPE"]
