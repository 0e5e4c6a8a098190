"""Operators that only change a shape: substituted, merged and removed."""

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType, Value
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run, run_passes, tensor

KINDS = {
    "float": {},
    "int32": {"dtype": DType.INT32},
    "int8": {"dtype": DType.INT8, "scale": 0.1, "zero_point": 3},
}
kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def cut(begin, end, strides=None, **masks):
    return lambda op, x: op.STRIDED_SLICE(x, begin, end, strides or [1] * len(begin), **masks)


def then_add(body):
    def whole(op, x):
        y = body(op, x)
        return op.ADD(y, y, like=y)

    return whole


@kinds
@pytest.mark.parametrize(
    ("name", "shape", "body"),
    [
        ("expand_dims", (2, 3), lambda op, x: op.EXPAND_DIMS(x, -1)),
        ("expand_dims", (-1, 3), lambda op, x: op.EXPAND_DIMS(x, 1)),
        ("expand_dims", (), lambda op, x: op.EXPAND_DIMS(x, 0)),
        ("pack", (-1, 3), lambda op, x: op.PACK(x, values_count=1, axis=-1)),
        ("unpack", (2, 1), lambda op, x: op.UNPACK(x, num=1, axis=1)),
        ("squeeze", (1, 3, 1), lambda op, x: op.SQUEEZE(x, squeeze_dims=(-1,))),
        ("squeeze", (1, 1), lambda op, x: op.SQUEEZE(x)),
        ("strided_slice", (1, 4, 2), cut([0], [1], shrink_axis_mask=1)),
        ("strided_slice", (-1, 1), cut([0, -1], [0, 0], end_mask=1, shrink_axis_mask=2)),
        ("strided_slice", (2, 3), cut([0, 0], [0, 0], ellipsis_mask=1, new_axis_mask=2)),
        ("transpose", (-1, 1, 4), lambda op, x: op.TRANSPOSE(x, [1, 0, 2])),
    ],
)
def test_becomes_reshape(name, shape, body, kind):
    data = build(body, tensor(shape, **kind))
    assert_fires(data, f"substitute_{name}_to_reshape", {"RESHAPE": 1}, target="litert")


@pytest.mark.parametrize("shape", [(-1, -1), (0, 3)])
def test_a_shape_that_no_constant_can_name_stays(shape):
    data = build(lambda op, x: op.EXPAND_DIMS(x, 0), shape)
    assert_stays(data, "substitute_expand_dims_to_reshape", "cannot express this shape")


@pytest.mark.parametrize(
    ("name", "shape", "body"),
    [
        ("pack", (2,), lambda op, x: op.PACK(x, x, values_count=2)),
        ("strided_slice", (2, 4), cut([0], [1], shrink_axis_mask=1)),
        ("strided_slice", (-1, 4), cut([0], [1], shrink_axis_mask=1)),
        ("transpose", (-1, 4), lambda op, x: op.TRANSPOSE(x, [1, 0])),
        ("transpose", (3, 3), lambda op, x: op.TRANSPOSE(x, [1, 0])),
    ],
)
def test_is_no_reshape(name, shape, body):
    assert_stays(build(body, shape), f"substitute_{name}_to_reshape", SILENT)


@kinds
@pytest.mark.parametrize(
    ("name", "shape", "body"),
    [
        ("reshape", (2, 3), lambda op, x: op.RESHAPE(x, [-1, 3])),
        ("reshape", (-1, 3), lambda op, x: op.RESHAPE(x, [-1, 3])),
        ("reshape", (-1, -1), lambda op, x: op.RESHAPE(x, op.SHAPE(x, out_type=DType.INT32))),
        ("slice", (-1, -1, 3), lambda op, x: op.SLICE(x, [0, 0, 0], [-1, -1, 3])),
        ("split", (2, 3), lambda op, x: op.SPLIT(1, x, num_splits=1)),
        ("split", (2, 3), lambda op, x: op.SPLIT_V(x, [3], 1, num_splits=1)),
        ("strided_slice", (2, 3), cut([-2, 0], [2, 99])),
        ("strided_slice", (2, 3), cut([0], [2])),
        ("strided_slice", (-1, -1), cut([0, 0], [-1, 2**31 - 1], end_mask=1)),
    ],
)
def test_identity_goes(name, shape, body, kind):
    data = build(then_add(body), tensor(shape, **kind))
    assert_fires(data, f"remove_unnecessary_{name}", {"ADD": 1})


def swapped_sizes(op, x):
    return op.RESHAPE(x, op.GATHER(op.SHAPE(x, out_type=DType.INT32), [1, 0]))


@pytest.mark.parametrize(
    ("name", "shape", "body"),
    [
        ("reshape", (-1, -1), swapped_sizes),
        ("slice", (-1, 3), lambda op, x: op.SLICE(x, [1, 0], [-1, 3])),
        ("slice", (-1, 3), lambda op, x: op.SLICE(x, [0, 0], [1, 3])),
        ("strided_slice", (4,), cut([0], [-1])),
        ("strided_slice", (-1,), cut([0], [-1])),
        ("strided_slice", (-1,), cut([0], [1000])),
        ("strided_slice", (-1,), cut([-1000], [0], end_mask=1)),
        ("strided_slice", (4,), cut([0], [0], [-1], begin_mask=1, end_mask=1)),
        ("strided_slice", (4, 6), cut([0, 0], [4, 4], ellipsis_mask=1)),
    ],
)
def test_near_identity_stays(name, shape, body):
    assert_stays(build(then_add(body), shape), f"remove_unnecessary_{name}", SILENT)


def test_an_output_keeps_one_operator():
    whole = build(lambda op, x: op.SLICE(x, [0], [4]), (4,))
    assert_stays(assert_fires(whole, "remove_unnecessary_slice", {"RESHAPE": 1}), None, SILENT)


def test_a_reshape_that_changes_the_scale_stays():
    def body(op, x):
        return op.DEQUANTIZE(op.RESHAPE(x, [4], like=tensor((4,), DType.INT8, 0.5)))

    assert_stays(
        build(body, tensor((4,), DType.INT8, 0.1)), "remove_unnecessary_reshape", "quantized"
    )


@kinds
def test_reshapes_merge_past_other_users(kind):
    def body(op, x):
        shared = op.RESHAPE(op.RESHAPE(x, [4, 3]), [12])
        return shared, op.RESHAPE(shared, [3, -1])

    data = build(body, tensor((2, 6), **kind))
    after = assert_fires(data, "remove_redundant_reshape", target="litert")
    assert [node.inputs[0].is_input for node in load(after).nodes()] == [True, True]


def test_reshapes_with_computed_targets_merge():
    def body(op, x):
        return op.RESHAPE(swapped_sizes(op, x), op.SHAPE(x, out_type=DType.INT32))

    assert_fires(build(body, (-1, -1)), "remove_redundant_reshape", {"SHAPE": 1, "RESHAPE": 1})


def test_a_zero_in_the_target_still_means_the_inner_dimension():
    data = build(lambda op, x: op.RESHAPE(op.RESHAPE(x, [4, 3]), [0, -1]), (2, 6), format="circle")
    after, _ = run_passes(data, "remove_redundant_reshape")
    assert run(after, [np.zeros((2, 6), np.float32)])[0].shape == (4, 3)


@kinds
@pytest.mark.parametrize("outer", [[0, 2, 1], [0, -1, -2]])
def test_permutations_compose_in_the_right_order(outer, kind):
    def body(op, x):
        return op.TRANSPOSE(op.TRANSPOSE(x, [1, 0, 2]), outer)

    after = assert_fires(build(body, tensor((3, 3, 3), **kind)), "remove_redundant_transpose")
    assert [node.inputs[1].ints for node in load(after).nodes()] == [(1, 2, 0)]


def test_transposes_cancel():
    def body(op, x):
        return op.TRANSPOSE(op.TRANSPOSE(x, [1, 2, 0]), [2, 0, 1])

    assert_fires(build(then_add(body), (-1, -1, 4)), "remove_redundant_transpose", {"ADD": 1})
    assert_fires(build(body, (2, 3, 4)), "remove_redundant_transpose", {"RESHAPE": 1})


def test_a_computed_permutation_stays():
    def body(op, x, axes):
        return op.TRANSPOSE(op.TRANSPOSE(x, axes), [1, 0])

    assert_stays(build(body, (3, 3), Value(DType.INT32, (2,))), None, "not known before run time")


@kinds
@pytest.mark.parametrize("sizes", [[2, 2], [2, -1]])
def test_equal_parts_become_split(sizes, kind):
    def body(op, x):
        return op.node("SPLIT_V", [x, sizes, -1], {"num_splits": 2}).outputs[::-1]

    assert_fires(build(body, tensor((-1, 4), **kind)), "substitute_splitv_to_split", {"SPLIT": 1})


@pytest.mark.parametrize(("shape", "sizes"), [((4,), [1, 3]), ((-1,), [2, -1])])
def test_unequal_parts_stay(shape, sizes):
    data = build(lambda op, x: op.node("SPLIT_V", [x, sizes, 0], {"num_splits": 2}).outputs, shape)
    assert_stays(data, "substitute_splitv_to_split", SILENT)


def test_equal_parts_of_int64_stay():
    def body(op, x):
        return op.node("SPLIT_V", [x, [2, 2], 0], {"num_splits": 2}).outputs

    assert_stays(build(body, tensor((4,), DType.INT64)), "substitute_splitv_to_split", "lack int64")


@pytest.mark.parametrize("shape", [(1, 4), (-1, 4), (1, 3, 4)])
def test_a_split_into_one_part_goes_in_the_first_run(shape):
    def body(op, x):
        [part] = op.node("SPLIT_V", [op.TANH(x), [1], 0], {"num_splits": 1}).outputs
        return op.ABS(part)

    after = run_passes(build(body, shape, format="circle"))[0]
    assert run_passes(after)[0] == after
    assert ops_of(after).keys() - {"RESHAPE"} == {"TANH", "ABS"}
