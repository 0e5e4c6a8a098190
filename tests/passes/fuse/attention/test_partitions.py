import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from circlepass.formats import load, pack
from circlepass.ir import DType
from circlepass.runtime.reference import runnable
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    run_passes,
    shared_files,
    tensor,
)

KEEP, MASKS = "keep_transformer_in_xnnpack", "simplify_attention_masks"
X = (2, 4, 4)


def partitions(data):
    interpreter = Interpreter(model_content=pack(runnable(load(data))).to_bytes())
    interpreter.allocate_tensors()
    return sum(each["op_name"] == "DELEGATE" for each in interpreter._get_ops_details())


def transformer(middle):
    def body(op, x):
        results = middle(op, op.SOFTMAX(op.BATCH_MATMUL(x, x), beta=1.0))
        return [op.TANH(each) for each in (results if isinstance(results, list) else [results])]

    return build(body, X)


def strided(op, x, begin, end, strides=(1, 1, 1), **masks):
    return op.STRIDED_SLICE(x, begin, end, strides, **masks)


@pytest.mark.parametrize(
    "middle",
    [
        lambda op, x: strided(op, x, [0, 0, 0], [0, 1, 0], end_mask=5, shrink_axis_mask=2),
        lambda op, x: strided(op, x, [0, -1, 1], [2, 0, -1], shrink_axis_mask=2),
        lambda op, x: op.GATHER(x, 3, axis=1),
        lambda op, x: op.GATHER(x, [[1, 2]], axis=-1),
        lambda op, x: op.node("UNPACK", [x], {"num": 4, "axis": -2}).outputs,
        lambda op, x: op.node("SPLIT_V", [x, [1, -1], 2], {"num_splits": 2}).outputs,
        lambda op, x: op.PACK(x, op.NEG(x), values_count=2, axis=-1),
    ],
)
def test_indexing_stays_inside_the_partition(middle):
    data = transformer(middle)
    assert (partitions(data), partitions(assert_fires(data, KEEP))) == (2, 1)


@pytest.mark.parametrize(
    "middle",
    [
        lambda op, x: strided(op, x, [0, 0, 0], [2, 1, 4], [1, 1, 2], shrink_axis_mask=2),
        lambda op, x: op.GATHER(x, [0, 2], axis=1),
        lambda op, x: op.GATHER(x, [[1], [2]], axis=1, batch_dims=1),
    ],
)
def test_indexing_that_is_no_slice_stays(middle):
    assert_stays(transformer(middle), KEEP, SILENT)


def test_a_graph_without_attention_keeps_its_spelling():
    assert_stays(build(lambda op, x: op.TANH(op.GATHER(op.NEG(x), 1, axis=1)), X), KEEP, SILENT)


@pytest.mark.parametrize("kind", ["SUB", "MAXIMUM"])
def test_a_broadcast_goes_only_where_the_other_operand_has_the_shape(kind):
    def body(op, x, y):
        return op.call(kind, op.BROADCAST_TO(x, X), y)

    assert_fires(build(body, (4, 1), X), "remove_broadcast_before_arithmetic", {kind: 1})
    assert_stays(build(body, (4, 1), (4,)), "remove_broadcast_before_arithmetic", SILENT)


def test_a_broadcast_stays_beyond_the_rank_of_the_kernel():
    data = build(lambda op, x, y: op.MAXIMUM(op.BROADCAST_TO(x, y.shape), y), (4, 1), (2, 2, *X))
    assert_stays(data, "remove_broadcast_before_arithmetic", "up to rank 4")


@pytest.mark.parametrize(
    "body",
    [
        lambda op, x, indices: op.GATHER_ND(x, indices),
        lambda op, x, indices: op.SCATTER_ND(indices, op.NEG(x), [2, 3]),
    ],
)
def test_indexing_of_every_element_is_a_reshape_only_in_order(body):
    indices = np.moveaxis(np.indices((2, 3), np.int32), 0, -1)
    after = assert_fires(build(lambda op, x: body(op, x, indices), (2, 3)), MASKS)
    assert [node.op for node in load(after).nodes()][-1] == "RESHAPE"
    assert_stays(build(lambda op, x: body(op, x, indices[::-1]), (2, 3)), MASKS, "in turn")


def llama_mask(low):
    def body(op, keep):
        causal = np.where(np.tril(np.ones((4, 4))), 0, low)
        return op.EQUAL(op.ADD(causal, op.RESHAPE(op.CAST(keep, like=tensor((4,))), [1, 4])), 0)

    return build(body, tensor((4,), DType.INT64))


def test_a_padding_mask_is_compared_as_integers_unless_one_could_cancel_the_causal_mask():
    leaves = {"RESHAPE": 1, "EQUAL": 1, "LOGICAL_AND": 1}
    assert_fires(llama_mask(-3e38), MASKS, leaves, inputs=[np.int64([0, 1, 0, 2**62])])
    assert_stays(llama_mask(-1e4), MASKS, "could cancel")


def test_a_late_cast_of_the_mask_runs_first():
    def body(op, x, keep):
        return op.SOFTMAX(op.ADD(op.TANH(x), op.CAST(keep, like=tensor((4,)))), beta=1.0)

    data = build(body, X, tensor((4,), DType.BOOL))
    assert (partitions(data), partitions(assert_fires(data, "hoist_attention_masks"))) == (2, 1)


NOT_IN_ONE = ("int8", "dynshape", "while", "composite", "normzoo")
"""Quantized, dynamic, with subgraphs, or with an L2_NORMALIZATION."""


@shared_files("models/exporters")
def test_the_exporters_models_keep_their_values_and_end_as_one_partition(path):
    data = path.read_bytes()
    after, _ = run_passes(data, target="litert")
    assert_same_values(data, after, tolerance=2e-3 if "fp16" in path.stem else 1e-4)
    if not any(word in path.stem for word in NOT_IN_ONE):
        assert partitions(after) == 1


@pytest.mark.parametrize(
    "spread",
    [
        lambda op, keep: op.BROADCAST_TO(keep, [1, 2, 3, 4]),
        lambda op, keep: op.LOGICAL_AND(np.ones((1, 1, 3, 1), bool), keep),
    ],
)
def test_a_mask_is_chosen_before_it_is_broadcast(spread):
    def body(op, keep, first, second):
        mask = op.SELECT_V2(spread(op, keep), np.float32(0), np.float32(-9))
        return op.ADD(first, mask), op.ADD(mask, second)

    keep, name = tensor((1, 1, 1, 4), DType.BOOL), "remove_broadcast_before_arithmetic"
    assert_fires(build(body, keep, (1, 2, 3, 4), (1, 2, 3, 4)), name, {"ADD": 2, "SELECT_V2": 1})
    assert_stays(build(body, keep, (1, 2, 1, 4), (1, 2, 1, 4)), name, SILENT)
