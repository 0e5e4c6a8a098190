from functools import partial

import numpy as np
import pytest

from circlepass.formats import load, pack
from circlepass.ir import Activation, Buffer, DType, Model, Quantization, Signature, Value
from tests.support import SILENT, assert_stays, build, ops_of, parity, run_passes, tensor, weights
from tests.support.models import graph_of

IN_DOUBT = "only the runtime can tell"
FOLD = "fold_constants"
TABLE = weights(3, 4)

# With no target, a constant such as TABLE is kept out of an ADD at rank 2, for the GPU's sake.
assert_fires = partial(parity.assert_fires, target="litert")


def plus(constant, shape=(3, 4), format="tflite"):
    return build(lambda op, x: op.ADD(x, constant(op)), shape, format=format)


def codes(*shape, scale=0.5, zero_point=0, axis=0):
    numbers = (40 * weights(*shape)).clip(-127, 127).astype(np.int8)
    return Value.constant(numbers, quantization=Quantization.of(scale, zero_point, axis))


def half(op, *shape):
    return op.DEQUANTIZE(weights(*shape).astype(np.float16))


def constants_of(data):
    return [value for value in load(data).main.values if value.buffer is not None]


def causal_mask(op, length):
    places = op.RANGE(0, length, 1)
    seen = op.GREATER_EQUAL(op.EXPAND_DIMS(places, 1), places)
    return op.MUL(op.SUB(1, op.CAST(seen, out_data_type=DType.FLOAT32)), -1e4)


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_the_mask_of_128_tokens_folds(format):
    assert_fires(plus(lambda op: causal_mask(op, 128), (1, 128), format), FOLD, {"ADD": 1})


def test_integer_division_truncates():
    def quotients(op):
        whole = op.DIV(op.constant([8, -8, 7, -7]), [-3, 3, -2, 2])
        return op.CAST(whole, out_data_type=DType.FLOAT32)

    (constant,) = constants_of(assert_fires(plus(quotients), FOLD, {"ADD": 1}))
    assert constant.array.tolist() == [-2, -2, -3, -3]


def test_a_constant_output_and_several_results_fold():
    def body(op, x):
        a, b, _ = op.node("UNPACK", [TABLE], {"num": 3}).outputs
        return op.ADD(x, a), b

    assert_fires(build(body, (4,)), FOLD, {"ADD": 1})


SWITCHES = {
    "fold_cast": lambda op: op.CAST(np.int64([1, 2, 3, 4]), out_data_type=DType.FLOAT32),
    "fold_dwconv": lambda op: op.DEPTHWISE_CONV_2D(
        weights(1, 2, 3, 4),
        weights(1, 2, 2, 4),
        weights(4),
        stride_h=1,
        stride_w=1,
        depth_multiplier=1,
    ),
    "fold_fully_connected": lambda op: op.FULLY_CONNECTED(weights(3, 5), weights(4, 5), None),
    "fold_gather": lambda op: op.GATHER(weights(5, 4), [4, 0, 2]),
    "fold_mul": lambda op: op.MUL(TABLE, weights(3, 1), fused_activation_function=Activation.RELU),
    "fold_reshape": lambda op: op.RESHAPE(weights(12), [-1, 4]),
    "fold_sparse_to_dense": lambda op: op.SPARSE_TO_DENSE(
        np.zeros((0, 2), np.int64), np.int64([3, 4]), np.zeros(0, np.float32), 2.5
    ),
    "fold_squeeze": lambda op: op.SQUEEZE(weights(3, 1, 4), squeeze_dims=(-2,)),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch_folds_its_own_operator_and_no_other(switch):
    data = plus(lambda op: op.NEG(SWITCHES[switch](op)))
    assert_fires(data, switch, {"NEG": 1, "ADD": 1})
    assert_fires(data, FOLD, {"ADD": 1})


def test_fold_add_v2():
    data = build(lambda op: op.call("CUSTOM:AddV2", np.int64([2**40, 1]), np.int64([5])))
    after, _ = run_passes(data, "fold_add_v2")
    assert not ops_of(after)
    assert load(after).main.outputs[0].array.tolist() == [2**40 + 5, 6]


@pytest.mark.parametrize(
    "layer",
    [
        lambda op: op.FULLY_CONNECTED(TABLE, weights(4, 4), None, fused_activation_function=4),
        lambda op: op.FULLY_CONNECTED(TABLE, weights(16, 4), None, weights_format=127),
        lambda op: op.FULLY_CONNECTED(TABLE, codes(4, 4), None),
        lambda op: op.FULLY_CONNECTED(TABLE * 1e30, weights(4, 4) * 1e30, None),
    ],
    ids=["tanh", "shuffled", "hybrid", "overflow"],
)
def test_what_only_the_runtime_can_tell_stays(layer):
    assert_stays(build(layer, format="circle"), [FOLD, "fold_fully_connected"], IN_DOUBT)


def test_random_numbers_are_no_constant():
    assert_stays(build(lambda op: op.RANDOM_UNIFORM([3, 4], like=tensor((3, 4)))), FOLD, SILENT)


@pytest.mark.parametrize(
    "constant",
    [
        lambda op: op.FILL([1000, 1000], 1.5),
        lambda op: op.BROADCAST_TO(weights(1000), [1000, 1000]),
        lambda op: op.MUL(weights(1000, 1), weights(1000)),
        lambda op: op.FILL([2**20, 2**20], 1.5),
    ],
)
def test_a_large_result_of_small_inputs_stays(constant):
    assert_stays(plus(constant, (1,)), FOLD, "bytes")


def test_many_modest_results_do_not_add_up():
    def body(op, x):
        return [op.ADD(x, op.FILL([4096], float(number))) for number in range(50)]

    assert_stays(build(body, (1,)), FOLD, "bytes")


def resampled(op, side, count, depth, store=lambda op, table: op.constant(table)):
    """A position table at `count` new places, each from 16 of its own, as by a bicubic resize."""
    table, total = store(op, weights(side, side, depth)), None
    for tap in range(16):
        places = np.random.default_rng(tap).integers(0, side, (count, 2), np.int32)
        term = op.MUL(op.GATHER_ND(table, places), weights(count, 1, seed=tap))
        total = op.ADD(total, term) if total else term
    return op.RESHAPE(total, (1, count, depth))


@pytest.mark.parametrize("sizes", [(19, 64, 64), (37, 256, 192), (8, 100, 64)])
def test_a_resampled_table_folds_as_a_whole(sizes):
    after = assert_fires(plus(lambda op: resampled(op, *sizes), (1,)), FOLD, {"ADD": 1})
    assert [value.shape for value in constants_of(after)] == [(1, *sizes[1:])]


@pytest.mark.parametrize("sizes", [(19, 64, 64), (8, 512, 128)])
def test_a_resampled_table_leaves_one_constant_for_the_gpu(sizes):
    data = plus(lambda op: resampled(op, *sizes), (1, *sizes[1:]))
    parity.assert_fires(data, FOLD, {"ADD": 1}, target="gpu")


def test_a_resampled_table_of_float16_folds_where_that_shrinks_it():
    def table(op):
        return resampled(op, 19, 64, 64, lambda op, table: op.DEQUANTIZE(np.float16(table)))

    assert_fires(plus(table, (1,)), FOLD, {"ADD": 1})


def test_a_table_that_resampling_enlarges_stays():
    assert_stays(plus(lambda op: resampled(op, 24, 2048, 128), (1,)), FOLD, "bytes")


def test_a_region_folds_up_to_the_step_that_is_too_large():
    data = plus(lambda op: op.BROADCAST_TO(resampled(op, 19, 64, 64), (64, 64, 64)), (1,))
    assert_fires(data, FOLD, {"BROADCAST_TO": 1, "ADD": 1})


def test_a_region_folds_up_to_the_step_that_is_in_doubt():
    data = plus(lambda op: op.LOG(resampled(op, 19, 64, 64)), (1,))
    assert_fires(data, FOLD, {"LOG": 1, "ADD": 1})


def test_a_table_that_stays_pays_for_nothing():
    def body(op, x):
        table = op.constant(weights(256, 256))
        copies = [op.GATHER(table, np.arange(256)[::-1]), op.LOG(table)]
        return [op.ADD(x, each) for each in copies]

    assert_stays(build(body, (1,)), FOLD, "bytes")


def test_regions_that_wait_for_a_shape_share_the_allowance():
    def body(op, x):
        shapes = (op.SHAPE(op.MUL(x, n + 2.0), out_type=DType.INT32) for n in range(12))
        return [op.ADD(x, op.FILL(each, n + 1.0)) for n, each in enumerate(shapes)]

    data = build(body, (1, 4096))
    assert len(run_passes(data, [FOLD, "fold_shape"])[0]) < len(data) + (128 << 10)


def test_a_small_result_of_much_work_is_not_computed():
    data = plus(lambda op: op.REDUCE_MAX(op.NEG(op.FILL([4096, 4096], 1.5)), [0, 1]), (1,))
    assert_stays(data, FOLD, "bytes")


def test_repeated_doubling_stays_small():
    def doubled(op):
        value = op.constant(weights(4))
        for _ in range(24):
            value = op.CONCATENATION(value, value)
        return value

    data = plus(doubled, (1,))
    after, _ = run_passes(data, FOLD)
    assert len(after) < len(data) + (128 << 10)
    assert run_passes(after, FOLD)[0] == after


def test_weights_that_are_also_used_as_they_are_get_no_second_copy():
    def body(op, indices):
        table = op.constant(weights(512, 128))
        return op.BATCH_MATMUL(op.GATHER(table, indices), op.TRANSPOSE(table, [1, 0]))

    assert_stays(build(body, tensor((2,), DType.INT32)), FOLD, "bytes")


def test_weights_that_another_signature_holds_get_no_second_copy():
    buffer = Buffer.of(weights(512, 128))
    first, second = (Value(DType.FLOAT32, (512, 128), buffer=buffer) for _ in range(2))
    graphs = [
        graph_of(lambda op, x: op.ADD(x, op.TRANSPOSE(first, [1, 0])), (1,)),
        graph_of(lambda op, x: op.ADD(x, second), (1,)),
    ]
    signatures = [Signature(str(n), graph, [], []) for n, graph in enumerate(graphs)]
    assert_stays(pack(Model("tflite", graphs, signatures)).to_bytes(), FOLD, "bytes")


def test_large_weights_that_are_only_sliced_fold():
    def body(op, x):
        whole = op.constant(weights(3, 256, 256))
        return [op.ADD(x, op.GATHER(whole, number)) for number in range(3)]

    assert_fires(build(body, (1,)), FOLD, {"ADD": 3})


@pytest.mark.parametrize(
    "moved",
    [
        lambda op: op.TRANSPOSE(half(op, 64, 32), [1, 0]),
        lambda op: op.RESHAPE(half(op, 64, 32), [32, 64]),
        lambda op: op.CONCATENATION(half(op, 12, 64), half(op, 20, 64)),
    ],
)
def test_float16_weights_that_are_moved_stay_float16(moved):
    after = assert_fires(plus(moved, (64,)), FOLD, {"DEQUANTIZE": 1, "ADD": 1})
    assert [value.dtype for value in constants_of(after)] == [DType.FLOAT16]


def test_arithmetic_on_small_float16_constants_folds():
    assert_fires(plus(lambda op: op.MUL(half(op, 4), half(op, 3, 1))), FOLD, {"ADD": 1})


@pytest.mark.parametrize(
    "stored",
    [
        lambda op: half(op, 64),
        lambda op: op.MUL(half(op, 64, 64), 0.3),
        lambda op: op.DEQUANTIZE(codes(64)),
        lambda op: op.CAST(np.ones((64, 64), np.int8), out_data_type=DType.FLOAT32),
        lambda op: op.CAST(np.ones((64, 64), np.float16), out_data_type=DType.FLOAT32),
    ],
)
def test_compact_storage_is_not_undone(stored):
    assert_stays(plus(stored, (64,)), FOLD, SILENT)


@pytest.mark.parametrize(
    "moved",
    [
        lambda op: op.GATHER(codes(5, 4, zero_point=3), [4, 0, 2]),
        lambda op: op.SQUEEZE(
            codes(1, 3, 4, scale=[1, 2, 3], axis=1), like=codes(3, 4, scale=[1, 2, 3])
        ),
    ],
)
def test_codes_are_moved_and_stay_codes(moved):
    assert_fires(plus(lambda op: op.DEQUANTIZE(moved(op))), FOLD, {"DEQUANTIZE": 1, "ADD": 1})


@pytest.mark.parametrize(
    "computed",
    [
        lambda op: op.ADD(codes(4), codes(4), like=codes(4)),
        lambda op: op.PAD(codes(3, zero_point=5), [[1, 0]]),
        lambda op: op.CONCATENATION(codes(2), codes(2, scale=2)),
    ],
)
def test_arithmetic_on_codes_stays(computed):
    assert_stays(plus(lambda op: op.DEQUANTIZE(computed(op))), FOLD, IN_DOUBT)


@pytest.mark.parametrize(
    "stored",
    [
        lambda: TABLE.astype(np.float16),
        lambda: codes(3, 4, zero_point=-7),
        lambda: codes(3, 4, scale=[0.1, 0.2, 0.3, 0.4], axis=1),
        lambda: Value.constant(np.int16([-32768, 5, 0, 32767]), None, Quantization.of(0.01)),
        lambda: Value(DType.INT4, (3, 1), None, Quantization.of(0.5), Buffer.of(b"\x8f\x07")),
    ],
)
def test_fold_dequantize(stored):
    assert_fires(plus(lambda op: op.DEQUANTIZE(stored())), "fold_dequantize", {"ADD": 1})


def test_one_zero_point_serves_every_scale():
    scheme = Quantization(np.float32([1, 2]), np.int64([1]))
    graph = graph_of(lambda op: op.DEQUANTIZE(Value.constant(np.int8([3, 3]), None, scheme)))
    after, _ = run_passes(pack(Model("circle", [graph])).to_bytes(), "fold_dequantize")
    assert load(after).main.outputs[0].array.tolist() == [2, 4]


def test_fold_dequantize_reaches_the_table_of_a_gather_but_not_its_indices():
    table = build(lambda op, i: op.DEQUANTIZE(op.GATHER(codes(5, 4), i)), tensor((3,), DType.INT32))
    assert_fires(table, "fold_dequantize", {"GATHER": 1})
    rows = tensor((5, 4), DType.INT8, 0.5)
    assert_stays(
        build(lambda op, x: op.DEQUANTIZE(op.GATHER(x, [1])), rows), "fold_dequantize", SILENT
    )


def conditional(condition, then=lambda op, x: op.MUL(x, TABLE), calls=1):
    branches = graph_of(then, (3, 4)), graph_of(lambda op, x: op.SUB(x, weights(4)), (3, 4))

    def body(op, x):
        for _ in range(calls):
            x = op.IF(
                condition(op, x), x, like=x, then_subgraph=branches[0], else_subgraph=branches[1]
            )
        return x

    return build(body, (3, 4))


@pytest.mark.parametrize(("limit", "taken"), [(2, "MUL"), (0, "SUB")])
def test_a_constant_condition_leaves_its_branch_with_its_constants(limit, taken):
    after = assert_fires(conditional(lambda op, _: op.LESS([1], [limit])), FOLD, {taken: 1})
    assert len(load(after).graphs) == 1


def test_a_branch_that_is_called_twice_or_chosen_at_run_time_stays():
    assert_stays(conditional(lambda op, _: np.array([True]), calls=2), FOLD, "called elsewhere")
    assert_stays(conditional(lambda op, x: op.LESS(op.SUM(x, [0, 1]), 0)), FOLD, SILENT)


def test_a_branch_with_state_stays():
    def noisy(op, x):
        return op.ADD(x, op.RANDOM_UNIFORM([3, 4]))

    assert_stays(conditional(lambda op, _: np.array([True]), noisy), FOLD, "cannot be moved")


def test_rows_with_scales_of_their_own_keep_their_table():
    def body(op, indices):
        return op.DEQUANTIZE(
            op.GATHER(codes(5, 4), indices, like=codes(2, 4, scale=[1, 2], zero_point=[0, 0]))
        )

    assert_stays(build(body, tensor((2,), DType.INT32)), "fold_dequantize", "rows that were picked")


def test_the_output_of_a_branch_is_still_computed():
    data = conditional(lambda op, x: op.LESS(op.SUM(x, [0, 1]), 0), lambda op, _: op.NEG(TABLE))
    assert_stays(data, FOLD, "a subgraph's output")
