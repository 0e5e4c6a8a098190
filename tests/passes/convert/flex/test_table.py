"""Every entry against TensorFlow's own operator, in each type that it claims."""

import inspect
import itertools
import operator
import random

import numpy as np
import pytest
import tensorflow as tf

from circlepass.ir import DType
from circlepass.passes.convert.flex.forms import Builtin
from circlepass.passes.convert.flex.table import FORMS
from tests.support import assert_stays, ops_of, run, run_passes, weights
from tests.support.flex import assert_computes, flex_model, flex_operators

PASS = "resolve_flex_operators"
raw = tf.raw_ops
i64 = np.int64
CASES = []


def case(names, shapes, *constants, **attributes):
    """An operand is a shape, which stands for an input of the entry's type, or is a constant."""
    for name in names.split():
        CASES.append((name, [*shapes, *constants], attributes))


def spelt(name, function, *shapes):
    CASES.append((name, [*shapes], function))


def drawn(shape, dtype, seed):
    numbers = 3 * weights(*shape, seed=seed) if shape else np.float32(2.5 + seed)
    if dtype is DType.BOOL:
        return np.asarray(numbers > 0)
    if dtype is DType.COMPLEX64:
        return (numbers + 1j * numbers[::-1]).astype(np.complex64)
    if not dtype.is_float:  # None is 0, so that any may be a divisor.
        numbers = np.sign(numbers) * np.ceil(np.abs(numbers))
    return np.asarray(np.abs(numbers) if dtype is DType.UINT8 else numbers).astype(dtype.numpy)


def as_function(name, operands, attributes):
    if callable(attributes):
        return attributes
    keys = inspect.signature(getattr(raw, name)).parameters

    def function(*inputs):
        left = iter(inputs)
        given = [next(left) if isinstance(each, tuple) else each for each in operands]
        return getattr(raw, name)(**dict(zip(keys, given, strict=False)), **attributes)

    return function


SIX, IMAGE, VOLUME = (2, 3, 2, 2, 3, 2), (2, 7, 8, 4), (2, 5, 6, 7, 2)
EIGHT = (*SIX, 2, 3)

case(
    """Abs Atan Ceil ComplexAbs Cos Elu Exp Expm1 Floor Identity Imag Inv IsFinite IsInf IsNan
    LeakyRelu Log Log1p LogSoftmax LogicalNot MatrixDiag Neg OnesLike Rank Real Reciprocal Relu
    Relu6 Rint Round Rsqrt Selu Shape Sigmoid Sign Sin Size Snapshot Softplus Softsign Sqrt
    Square StopGradient Tan Tanh Where ZerosLike""",
    [SIX],
)
case("Identity Rank Shape Size", [EIGHT])
case("Cast", [EIGHT], DstT="int32")
case("ExpandDims", [EIGHT], 3)
case("Softmax", [VOLUME])
case("LeakyRelu", [(9,)], alpha=1.5)
case("Bucketize", [SIX], boundaries=[-1.5, 0.0, 2.0])
case("Shape Size", [(2, 3)], out_type=tf.int64)
for result in ("float32", "float64", "int32", "int64", "bool"):
    case("Cast", [(4, 9)], DstT=result)
spelt("Cast", lambda x: tf.cast(tf.nn.relu6(tf.cast(x, "float32")), "uint8"), (4, 9))
spelt("Cast", lambda x: tf.cast(tf.cast(x, "int64"), "uint8"), (4, 9))
for pair in ([SIX, (3, 1, 1, 3, 2)], [(), (5, 4)]):
    case(
        """Add Atan2 BitwiseXor Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less
        LessEqual LogicalAnd LogicalOr Maximum Minimum Mul MulNoNan NotEqual Pow RealDiv RightShift
        SquaredDifference Sub""",
        pair,
    )
case("Select", [[True, False], (2, 3), (2, 3)])
case("Select SelectV2", [weights(*SIX) > 0, SIX, SIX])
case("SelectV2", [[True, False], SIX, (3, 1)])
case("ClipByValue", [SIX, (), ()])
case("BiasAdd", [IMAGE, (4,)])
case("BiasAdd", [IMAGE, (7,)], data_format="NCHW")
case("BiasAdd", [(2, 3, 3), (3,)], data_format="NCHW")
spelt("AddN", lambda *x: raw.AddN(inputs=x), SIX, SIX, SIX)
spelt("AddN", lambda *x: raw.AddN(inputs=x), (3,))
spelt("IdentityN", lambda *x: raw.IdentityN(input=x), (3,), (2, 2))

case("All Any Max Mean Min Prod Sum", [SIX], i64([1, -1]), keep_dims=True)
case("All Any Max Mean Min Prod Sum ArgMax ArgMin Cumsum", [SIX], -2)
case("ArgMax ArgMin", [(4, 5)], i64(0), output_type=tf.int32)
case("Cumsum", [(4, 5)], 0, exclusive=True)
case("Cumsum", [(4, 5)], i64(1), reverse=True)
case("LRN", [(2, 2, 2, 12)])
case("LRN", [IMAGE], depth_radius=1, bias=2.0, alpha=0.3, beta=0.75)
case("TopKV2", [(3, 9)], 4)
for kind in ("Max", "Min", "Prod", "Sum"):
    case(f"UnsortedSegment{kind}", [(5, 3)], i64([3, 0, -1, 0, 1]), 4)
for name, layout in itertools.product(["", "V2", "V3"], ["NHWC", "NCHW"]):
    spelt(
        f"FusedBatchNorm{name}",
        lambda x, a, b, c, name=name, layout=layout: getattr(raw, f"FusedBatchNorm{name}")(
            x=x,
            scale=a,
            offset=b,
            mean=c,
            variance=[0.1, 1.0, 2.0],
            epsilon=0.3,
            data_format=layout,
            is_training=False,
        )[0],
        *[(2, 3, 3, 3), (3,), (3,), (3,)],
    )
case("RFFT", [(2, 3, 16)], [16])
case("RFFT", [(12,)], [8])
case("RFFT2D", [(2, 5, 8)], [4, 8])
for equation, *shapes in [
    ("abc,cde->abde", (2, 3, 4), (4, 5, 2)),
    ("aecd,abcd->acbe", (2, 3, 4, 5), (2, 6, 4, 5)),
    ("abcd,cde->abe", (2, 3, 4, 5), (4, 5, 2)),
    ("...ij,...jk->...ki", (2, 1, 3, 4), (5, 4, 6)),
    ("i...j,j->...i", (2, 3, 4, 5), (5,)),
    ("a,b->ba", (3,), (4,)),
    ("ab,ab->", (2, 3), (2, 3)),
    ("abx,ayb->ab", (2, 3, 4), (2, 5, 3)),
    ("abcdef,fbg->gedcba", SIX, (2, 3, 4)),
    ("abcdefgh,hi->faicdegb", EIGHT, (3, 2)),
    ("abc->ca", (2, 3, 4)),
    ("ab->ab", (2, 3)),
]:
    spelt("Einsum", lambda *x, e=equation: raw.Einsum(inputs=x, equation=e), *shapes)

spelt("BroadcastArgs", lambda x: raw.BroadcastArgs(s0=x * x, s1=tf.ones(3, x.dtype)), (2,))
spelt("Range", lambda x: raw.Range(start=x, limit=x * x * x, delta=x), ())
case("ExpandDims", [SIX], i64(-2))
case("Fill", [i64([2, 3]), ()])
case("Reshape", [SIX], i64([-1, 4]))
case("Squeeze", [(2, 1, 3, 1)], axis=[-1])
spelt("Squeeze", lambda x: raw.Squeeze(input=tf.reshape(x, [1, 6, 1])), (6,))

case("BatchToSpaceND", [(6, 3, 4, 2)], i64([2, 3]), i64([[1, 0], [1, 2]]))
case("SpaceToBatchND", [(2, 5, 3)], [2], [[1, 2]])
case("SpaceToBatchND", [IMAGE], [2, 3], [[1, 2], [0, 1]])
case("GatherNd", [SIX], i64([[1, 2], [0, 1]]))
case("MatrixSetDiag", [(2, 3, 4), (2, 3)])
case("OneHot", [i64([[0, 2], [-1, 5]]), 3, (), ()])
case("OneHot", [[0, 2, 1, 1], 3, (), ()], axis=0)
case("Pad", [VOLUME], i64([[0, 1], [1, 2], [0, 0], [3, 0], [1, 1]]))
case("PadV2", [(2, 3), [[0, 1], [2, 1]], ()])
case("MirrorPad", [VOLUME], [[1, 0], [1, 2], *[[0, 1]] * 3], mode="REFLECT")
case("MirrorPad", [(3, 4)], i64([[2, 0], [1, 3]]), mode="SYMMETRIC")
case("ReverseSequence", [(4, 2, 3)], i64([3, 2]), seq_dim=0, batch_dim=1)
case(
    """ScatterNdNonAliasingAdd TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub
    TensorScatterUpdate""",
    [(4, 3, 2), i64([[1, 2], [3, 0], [1, 2]]), (3, 2)],
)
case("ScatterNd", [i64([[1], [3], [1]]), (3, 2), i64([4, 2])])
case("Slice", [SIX], i64([0, 1, 0, 1, 1, 0]), i64([-1, 2, 1, 1, -1, 2]))
case("Slice", [EIGHT], [0, 1, 0, 1, 1, 0, 0, 1], [-1, 2, 1, 1, -1, 2, 2, 1])
case("SparseToDense", [i64([[0, 1], [2, 0]]), i64([3, 2]), (2,), ()])
case("Split", [-2, SIX], num_split=3)
for cut in (
    np.s_[1:, ::-1, 0, :, -2:, :1],
    np.s_[..., None, -1],
    np.s_[None, 1, ..., None, ::2],
    np.s_[:, None, None, 1:],
    np.s_[:, 5:1:-2],
):
    spelt("StridedSlice", lambda x, cut=cut: x[cut], SIX)
    spelt("StridedSlice", lambda x, cut=cut: x[cut[:4]], (3, 4, 2, 3))
case("StridedSlice", [(3, 4)], i64([1, -1]), i64([2**63 - 1, -(2**63)]), i64([1, -1]))
spelt("StridedSlice", lambda x: x[None, ..., tf.size(x) // 5 :, None], (3, 4))
spelt("StridedSlice", lambda x: x[None], ())
case("Tile", [SIX], i64([2, 1, 1, 2, 1, 3]))
case("Unique", [(20,)])
case("Unique", [(20,)], out_idx=tf.int64)
case("Unpack", [SIX], num=3, axis=-2)
spelt("ConcatV2", lambda *x: raw.ConcatV2(values=x, axis=i64(-3)), SIX, SIX)
spelt("Pack", lambda *x: raw.Pack(values=x, axis=-2), SIX, SIX)
case("Gather", [SIX], [[1, 0, 1]])
case("GatherV2", [SIX], i64([[2, 0]]), -2)
case("GatherV2", [(2, 3, 4)], [[2, 0], [1, 3]], 2, batch_dims=1)
case("GatherV2", [(2, 3, 4)], [[2, 0], [1, 1]], 1, batch_dims=-1)
case("ReverseV2", [SIX], i64([0, 2, -1]))
case("Roll", [(4, 5, 3)], [-7, 1, 3], [1, 0, -1])
case("Transpose", [(2, 3, 4)], i64([2, 0, 1]))
case("Transpose", [(2, 3, 1, 2, 3, 2, 2, 3, 2, 2)], [9, 4, 5, 0, 8, 2, 6, 1, 7, 3])
case("Transpose", [(2, 3, 2, 2, 3, 2, 2)], [0, 1, 4, 5, 6, 2, 3])

for corners in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
    case("ResizeBilinear ResizeNearestNeighbor", [IMAGE], [10, 5], **corners)
case("DepthToSpace", [IMAGE], block_size=2)
case("SpaceToDepth", [(2, 6, 9, 2)], block_size=3)
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 0, 1, 2, 0, 0]}
CONVOLUTIONS, ONES = "Conv2D DepthwiseConv2dNative", [1, 1, 1, 1]
for padding in ("SAME", "VALID"):
    steps = {"strides": [1, 2, 3, 1], "padding": padding}
    deep = {"strides": [1, 2, 1, 3, 1], "padding": padding}
    case("AvgPool MaxPool", [IMAGE], ksize=[1, 3, 4, 1], **steps)
    case("MaxPoolV2", [IMAGE], [1, 3, 4, 1], [1, 2, 3, 1], padding=padding)
    case("AvgPool3D MaxPool3D", [VOLUME], ksize=[1, 3, 2, 4, 1], **deep)
    case("Conv2D", [IMAGE], weights(3, 2, 4, 5), **steps)
    case("Conv2D", [IMAGE], weights(3, 2, 2, 6), **steps)
    case("Conv2D", [IMAGE], weights(3, 2, 4, 5), dilations=[1, 2, 3, 1], **steps)
    case(CONVOLUTIONS, [IMAGE], weights(2, 3, 4, 2), strides=[1, 2, 2, 1], padding=padding)
    case(
        CONVOLUTIONS,
        [IMAGE],
        weights(3, 2, 4, 2),
        strides=ONES,
        dilations=[1, 2, 3, 1],
        padding=padding,
    )
    case("Conv3D", [VOLUME], weights(2, 3, 4, 2, 3), **deep)
    size = [2, 14, 23, 3] if padding == "SAME" else [2, 16, 26, 3]
    case("Conv2DBackpropInput", [size, weights(3, 4, 3, 4), IMAGE], **steps)
    size = [2, 9, 6, 20, 3] if padding == "SAME" else [2, 11, 7, 21, 3]
    case("Conv3DBackpropInputV2", [size, weights(3, 2, 3, 3, 2), VOLUME], **deep)
    case("ExtractImagePatches", [IMAGE], ksizes=[1, 3, 2, 1], rates=[1, 2, 3, 1], **steps)
    case("ExtractImagePatches", [IMAGE], ksizes=[1, 1, 4, 1], rates=ONES, **steps)
    for shape in (IMAGE, (2, 6, 4, 3)):
        tiles = {"ksizes": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": padding}
        case("ExtractImagePatches", [shape], rates=ONES, **tiles)
    case("ExtractVolumePatches", [VOLUME], ksizes=[1, 2, 3, 4, 1], **deep)
case(CONVOLUTIONS, [IMAGE], weights(3, 3, 4, 2), strides=ONES, **EXPLICIT)
case("MaxPool", [IMAGE], ksize=[1, 3, 3, 1], strides=[1, 2, 1, 1], **EXPLICIT)


def test_every_entry_has_a_case():
    assert {name for name, *_ in CASES} == FORMS.keys()


@pytest.mark.parametrize(("name", "operands", "attributes"), CASES, ids=[c[0] for c in CASES])
def test_an_entry_computes_what_tensorflow_does(name, operands, attributes):
    function = as_function(name, operands, attributes)
    shapes = [each for each in operands if isinstance(each, tuple)]
    for place, dtype in enumerate(FORMS[name].types):
        inputs = [drawn(shape, dtype, seed) for seed, shape in enumerate(shapes)]
        expected = function(*map(tf.constant, inputs))
        for dynamic in [(), [0] if "Volume" in name else range(10)] if place == 0 else [()]:
            data = flex_model(function, *inputs, dynamic=dynamic)
            assert name in flex_operators(data)
            passes = None if place == 0 else [PASS]
            assert_computes(run_passes(data, passes)[0], inputs, expected)


def first(x):
    return np.moveaxis(x, -1, 1)


@pytest.mark.parametrize(
    ("name", "operands", "attributes"),
    [
        each
        for each in CASES
        if each[0].startswith(("Conv", "Depth", "SpaceToDepth")) or "Pool" in each[0]
        if each[0] != "MaxPoolV2" and each[2].get("padding") != "VALID"
    ],
)
def test_channels_may_come_first(name, operands, attributes):
    """Not every build of TensorFlow runs these on a CPU, so it runs them with the channels last."""
    (x,) = (weights(*each) for each in operands if isinstance(each, tuple))
    order = [0, x.ndim - 1, *range(1, x.ndim - 1)]

    def moved(item):
        is_list = isinstance(item, list)
        return np.reshape(item, (x.ndim, -1))[order].ravel().tolist() if is_list else item

    changed = {key: moved(item) for key, item in attributes.items()}
    changed["data_format"] = "NCHW" if x.ndim == 4 else "NCDHW"
    data = flex_model(as_function(name, [*map(moved, operands)], changed), first(x))
    expected = as_function(name, operands, attributes)(tf.constant(x))
    assert_computes(run_passes(data)[0], [first(x).copy()], first(expected))


def saturated(x):
    """The plain kernels' arithmetic stops at the largest float."""
    return np.nan_to_num(x, nan=np.nan)


EXTREMES = [0, 1e-30, 1e-7, 1e-3, 0.06, 0.07, 0.5, 1, 2.5, 17, 80, 1e9, 1e20]


@pytest.mark.parametrize(
    "name",
    [
        "Atan",
        "Expm1",
        "IsFinite",
        "IsInf",
        "IsNan",
        "Log1p",
        "Rsqrt",
        "Selu",
        "Softplus",
        "Softsign",
    ],
)
def test_a_formula_is_right_in_each_element_at_any_magnitude(name):
    x = np.float32([*EXTREMES, *np.negative(EXTREMES), *[np.nan, np.inf] * name.startswith("Is")])
    function = as_function(name, [x.shape], {})
    after = run_passes(flex_model(function, x))[0]
    for xnnpack in (False, True):
        floor = 2e-7 if name == "Selu" else 0  # TensorFlow subtracts 1 from the exponential.
        found, wanted = map(saturated, (run(after, [x], xnnpack)[0], function(x)))
        np.testing.assert_allclose(found, wanted, 1e-5, floor)


@pytest.mark.parametrize("name", ["DivNoNan", "FloorDiv", "FloorMod", "MulNoNan", "RealDiv"])
def test_a_divisor_may_be_zero(name):
    inputs = [np.float32([1, 0, np.inf, -3]), np.float32([0, 0, 0, 2])]
    function = as_function(name, [(4,), (4,)], {})
    after = run_passes(flex_model(function, *inputs))[0]
    for xnnpack in (False, True):
        found, wanted = map(saturated, (run(after, inputs, xnnpack)[0], function(*inputs)))
        np.testing.assert_array_equal(found, wanted)


def test_patches_suit_any_size_and_keep_an_infinity_in_its_place():
    def function(x):
        return tf.image.extract_patches(x, [1, 3, 4, 1], [1, 2, 3, 1], [1, 2, 1, 1], "SAME")

    after = run_passes(flex_model(function, weights(*IMAGE)))[0]
    for shape in [IMAGE, (1, 8, 9, 4), (3, 1, 10, 2)]:
        x = weights(*shape)
        x[0, 0, 2, 0] = np.inf
        assert_computes(after, [x], function(x))


def test_no_transposition_is_left_above_rank_5():
    rng, x = np.random.default_rng(0), weights(2, 3, 2, 1, 2, 3, 2, 2)
    for order in (rng.permutation(8) for _ in range(10)):
        data = flex_model(lambda x, order=order: tf.transpose(x, order), x)
        assert_computes(run_passes(data, target="micro")[0], [x], x.transpose(order))


def test_slices_of_every_kind():
    rng = random.Random(0)
    for _ in range(60):
        x = weights(*rng.choices([3, 4], k=rng.randint(1, 8)))
        kinds = [1, -1, np.s_[:], np.s_[1:], np.s_[:-1], np.s_[::-2], np.s_[-9:9:2], np.s_[2:0:-1]]
        cut = rng.choices(kinds, k=rng.randint(1, x.ndim))
        for extra in [None] * rng.randint(0, 3) + [...] * rng.randint(0, 1):
            cut.insert(rng.randint(0, len(cut)), extra)
        data = flex_model(operator.itemgetter(tuple(cut)), x)
        assert_computes(run_passes(data, [PASS])[0], [x], x[tuple(cut)])


def test_flex_operators_that_luci_resolves_take_more():
    a, b = weights(2, 3, 4), i64([2**40, -3])

    def function(a, b):
        return raw.BatchMatMulV3(x=a, y=a, Tout=tf.float32, adj_y=True), raw.AddV2(x=b, y=b)

    assert_computes(run_passes(flex_model(function, a, b))[0], [a, b], function(a, b))


def test_identities_leave_nothing_behind():
    data = flex_model(lambda x: tf.identity(tf.identity(tf.tanh(tf.identity(x)))), weights(2, 3))
    assert ops_of(run_passes(data)[0]) == {"TANH": 1}


X, KERNEL = weights(*IMAGE), weights(2, 2, 4, 4)
SAME = {"strides": ONES, "padding": "SAME"}
LENIENT = {"incompatible_shape_error": False}


@pytest.mark.parametrize(
    ("name", "operands", "attributes", "because"),
    [
        ("Tanh", [X.astype(np.float64)], {}, "on float64"),
        ("Mul", [X.astype(np.int8)] * 2, {}, "on int8"),
        ("Mul", [weights(*SIX, 2)] * 2, {}, "at rank 7"),
        ("Cast", [X], {"DstT": tf.int8}, "plain int8"),
        ("Cast", [X.astype(np.float64)], {"DstT": tf.float32, "Truncate": True}, "truncate"),
        ("Pad", [weights(*SIX), [[1, 1]] * 6], {}, "above rank 5"),
        ("GatherV2", [X, [0], np.array(1, np.int32)], {}, "axis is not a constant"),
        ("MaxPool", [X], SAME | {"ksize": [1, 1, 1, 2]}, "along the batch or the channels"),
        (
            "Conv2DBackpropInput",
            [[*IMAGE], KERNEL, X],
            SAME | {"dilations": [1, 2, 2, 1]},
            "dilation",
        ),
        ("Conv2DBackpropInput", [[2, 6, 6, 4], KERNEL, X], SAME | EXPLICIT, "neither SAME"),
        ("FusedBatchNormV3", [X, *[weights(4)] * 4], {}, "from the batch"),
        ("RFFT", [X, [6]], {}, "powers of 2"),
        ("Equal", [weights(3), weights(4)], LENIENT, "gives a scalar"),
        ("NotEqual", [weights(2, 3), weights(2)], LENIENT, "gives a scalar"),
        ("TopKV2", [X, 2], {"sorted": False}, "the attribute sorted"),
        ("GatherNd", [X, [[9]]], {"bad_indices_policy": "IGNORE"}, "bad_indices_policy"),
        ("SparseToDense", [[1], [4], weights(1), 0.0], {"validate_indices": False}, "validate"),
    ],
)
def test_what_no_builtin_expresses_stays(name, operands, attributes, because):
    inputs = [each for each in operands if isinstance(each, np.ndarray)]
    shapes = [each.shape if isinstance(each, np.ndarray) else each for each in operands]
    assert_stays(flex_model(as_function(name, shapes, attributes), *inputs), PASS, because)


@pytest.mark.parametrize("name", ["Equal", "NotEqual"])
def test_a_lenient_comparison_is_resolved_only_where_the_shapes_always_broadcast(name):
    a, b = np.float32([[1, 0, 2], [0, 0, 2]]), np.float32([1, 0, 3])
    with_zero = as_function(name, [a.shape, 0.0], LENIENT)
    assert_computes(run_passes(flex_model(with_zero, a, dynamic=[0, 1]))[0], [a], with_zero(a))
    with_row = as_function(name, [a.shape, b], LENIENT)
    after = run_passes(flex_model(with_row, a, dynamic=[0]), [PASS])[0]
    assert_computes(after, [a], with_row(a))
    assert with_row(a.T).shape == ()
    assert_stays(flex_model(with_row, a, dynamic=[1]), PASS, "gives a scalar")
    assert flex_operators(run_passes(flex_model(with_row, a.T))[0]) == {name}


@pytest.mark.parametrize(
    "value",
    [{"s": b""}, {"i": 0}, {"shape": {}}, {"list": {}}, {"list": {"s": [b"a"]}}, {"func": {}}],
)
@pytest.mark.parametrize(
    ("function", "name"),
    [(tf.tanh, PASS), (lambda x: raw.AddV2(x=x, y=x), "resolve_customop_add")],
)
def test_an_unknown_attribute_of_any_kind_leaves_the_operator_alone(function, name, value):
    def marked(x):
        result = function(x)
        result.op._set_attr("from_the_future", tf.compat.v1.AttrValue(**value))
        return result

    assert_stays(flex_model(marked, X), name, "the attribute from_the_future")


def test_a_diagonal_stays():
    data = flex_model(lambda x: raw.Einsum(inputs=[x], equation="ii->i"), weights(3, 3))
    assert_stays(data, PASS, "diagonal")


def test_an_attribute_that_the_table_does_not_know_is_not_ignored(monkeypatch):
    monkeypatch.setitem(FORMS, "LeakyRelu", Builtin([DType.FLOAT32], "LEAKY_RELU"))
    assert_stays(flex_model(tf.nn.leaky_relu, X), PASS, "the attribute alpha")


def test_damaged_attributes_never_crash_the_pass():
    function = as_function("Conv2D", [IMAGE, weights(1, 1, 4, 1)], SAME | EXPLICIT)
    data = flex_model(function, X)
    start = data.index(b"\x12\x06Conv2D")
    outcomes = [
        run_passes(data[:at] + bytes([byte]) + data[at + 1 :], [PASS])[1]
        for at in range(start, start + 170)
        for byte in (0, 0x18, 0xFF)
    ]
    assert all(each.rewrites or each.misses for each in outcomes)
    assert any("malformed" in miss.miss.reason for each in outcomes for miss in each.misses)
