import numpy as np
import pytest

from circlepass.formats import load, pack
from circlepass.ir import DType
from circlepass.ops import commit_shapes, settle_shapes
from tests.support import (
    SHARED,
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    needs_shared,
    ops_of,
    run_passes,
    tensor,
    weights,
)
from tests.support.models import graph_of

BOTH = ["fold_shape", "fold_constants"]


def shape(op, x, dtype=DType.INT32):
    return op.SHAPE(x, out_type=dtype)


def size(op, x, axis):
    return op.STRIDED_SLICE(shape(op, x), [axis], [axis + 1], [1], shrink_axis_mask=1)


def packed(op, *sizes):
    return op.PACK(*sizes, values_count=len(sizes))


def shape_reads(data):
    """The operator behind the input of each SHAPE."""
    sources = [node.inputs[0].producer for node in load(data).nodes() if node.op == "SHAPE"]
    return [node and node.op for node in sources]


@pytest.mark.parametrize("dtype", [DType.INT32, DType.INT64])
def test_a_fixed_shape_folds_and_what_only_it_read_goes(dtype):
    data = build(lambda op, x: op.NEG(shape(op, op.TANH(x), dtype)), (2, 3))
    assert_fires(data, "fold_shape", {"NEG": 1})


def test_rank_folds_when_sizes_are_dynamic():
    assert_fires(build(lambda op, x: op.NEG(op.RANK(x)), (-1, 3)), "fold_shape", {"NEG": 1})


@pytest.mark.parametrize(
    "known",
    [
        lambda op, x: size(op, x, 2),
        lambda op, x: op.REDUCE_PROD(op.GATHER(shape(op, x), [1, 2]), [0]),
        lambda op, x: op.SLICE(op.MUL(shape(op, x), [1, 2, 2]), [1], [2]),
        lambda op, x: op.node("UNPACK", [shape(op, x)], {"num": 3}).outputs[1],
    ],
)
def test_the_known_part_of_a_dynamic_shape_folds(known):
    assert_fires(build(lambda op, x: op.NEG(known(op, x)), (-1, 4, 6)), BOTH, {})


def test_a_dynamic_size_stays():
    assert_stays(build(lambda op, x: op.ADD(size(op, x, 0), 1), (-1, 4)), BOTH, SILENT)


@pytest.mark.parametrize(
    ("dims", "target", "constant"),
    [
        ((-1, 4, 6), lambda op, x: (size(op, x, 0), 24), (-1, 24)),
        ((-1, 4, 6), lambda op, x: (size(op, x, 0), -1, 2), (-1, 12, 2)),
        ((-1, -1, 6), lambda op, x: (op.MUL(size(op, x, 0), size(op, x, 1)), 6), (-1, 6)),
    ],
)
def test_a_target_with_one_unknown_becomes_constant(dims, target, constant):
    data = build(lambda op, x: op.TANH(op.RESHAPE(x, packed(op, *target(op, x)))), dims)
    after = assert_fires(data, "fold_shape", {"RESHAPE": 1, "TANH": 1})
    assert load(after).main.nodes[0].inputs[1].ints == constant


@pytest.mark.parametrize("second", [lambda op, x: size(op, x, 1), lambda op, x: -1])
def test_a_target_with_two_unknowns_stays(second):
    def body(op, x):
        return op.RESHAPE(x, packed(op, size(op, x, 0), second(op, x), 2, 3))

    assert_stays(build(body, (-1, -1, 6)), BOTH, SILENT)


def test_shape_leaves_a_gelu_chain_so_that_it_fuses():
    def body(op, x):
        gate = op.ADD(op.call("CUSTOM:Erf", op.MUL(x, 0.5**0.5)), 1)
        return op.MUL(op.MUL(x, gate), 0.5), shape(op, gate)

    data = build(body, (-1, -1, 8))
    after = assert_fires(data, ["fold_shape", "fuse_gelu"], {"GELU": 1, "SHAPE": 1})
    assert shape_reads(after) == [None]


def test_shape_leaves_a_norm_and_a_softmax():
    def body(op, x):
        centred = op.SUB(x, op.MEAN(x, [-1], keep_dims=True))
        normed = op.MUL(centred, op.MEAN(op.SQUARE(centred), [-1], keep_dims=True))
        scores = op.MUL(op.BATCH_MATMUL(normed, normed, adj_y=True), 0.01)
        return op.SOFTMAX(scores, beta=1.0), shape(op, normed), shape(op, scores)

    after = assert_fires(build(body, (-1, -1, 8)), "fold_shape")
    assert shape_reads(after) == [None, "BATCH_MATMUL"]


def test_shape_does_not_move_past_a_broadcast_or_between_a_layer_and_its_activation():
    def body(op, x, y):
        layer = op.RELU(op.FULLY_CONNECTED(x, weights(5, 4), None))
        return shape(op, op.ADD(x, y)), shape(op, layer), op.NEG(layer)

    assert_stays(build(body, (-1, 4), (-1, 4)), "fold_shape", SILENT)


def test_a_shape_that_only_the_file_declares_is_not_trusted():
    def body(op, x):
        return op.NEG(shape(op, op.TANH(op.call("CUSTOM:Boxes", x, like=tensor((1, 4))))))

    assert_stays(build(body, (2, 4)), BOTH, SILENT)


def test_the_shape_of_a_tensor_that_grows_in_a_loop_stays():
    condition = graph_of(lambda op, x: op.LESS(size(op, x, 0), 8), (1,))
    step = graph_of(lambda op, x: op.CONCATENATION(x, x), (1,))
    data = build(
        lambda op, x: op.WHILE(x, like=x, cond_subgraph=condition, body_subgraph=step), (1,)
    )
    assert_stays(data, BOTH, SILENT)


def test_a_long_chain_needs_no_recursion():
    def body(op, x):
        for _ in range(3000):
            x = op.NEG(x)
        return shape(op, x)

    after, _ = run_passes(build(body, (-1, -1)), "fold_shape")
    assert ops_of(after) == {"SHAPE": 1}


@needs_shared
@pytest.mark.parametrize("name", ["gpt2_dynshape", "bert_legacygelu-flex-dynshape"])
def test_fixed_inputs_leave_no_shape_arithmetic(name):
    data = (SHARED / f"models/exporters/tf222_{name}.tflite").read_bytes()
    model = load(data)
    for value in model.main.inputs:
        value.resize((2, 8))
    settle_shapes(model.main)
    commit_shapes(model.main)
    after, _ = run_passes(pack(model).to_bytes(), BOTH)
    assert not ops_of(after).keys() & {"SHAPE", "PACK", "RANGE", "FILL", "REDUCE_PROD"}
    assert_same_values(
        data, after, [np.ones((2, 8), np.int32), np.arange(16, dtype="i4").reshape(2, 8)]
    )
