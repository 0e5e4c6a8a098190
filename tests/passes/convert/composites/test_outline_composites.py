import numpy as np
import pytest
from flatbuffers import flexbuffers

from circlepass.formats import load
from circlepass.ir import DType
from circlepass.passes.convert.composites.calls import COMPOSITE
from tests.passes.fuse.norms.spellings import BETA, GAMMA, SHAPE, layernorm, rmsnorm
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run_passes,
    tensor,
    weights,
)

PASS, ATTENTION = "outline_composites", "odml.scaled_dot_product_attention"
MASKED = "circlepass.masked_softmax"


def outlined(data):
    """The one composite that the pass makes. Inlining it again keeps the values too."""
    after = assert_fires(data, PASS)
    assert COMPOSITE not in ops_of(assert_fires(after, "inline_composites"))
    (node,) = (node for node in load(after).nodes() if node.op == COMPOSITE)
    return node


def described(node):
    attributes = flexbuffers.Loads(node.option("composite_attributes"))
    return node.option("name"), [value.shape for value in node.inputs], attributes


EPSILON = {"epsilon": float(np.float32(1e-3))}
LAYER = EPSILON | {"num_groups": 1, "sub_type": 1, "channel_axis": 2}


@pytest.mark.parametrize(
    ("body", "shape", "wanted"),
    [
        (layernorm, SHAPE, ("odml.group_norm", [SHAPE, (8,), (8,)], LAYER)),
        (layernorm, (-1, -1, 8), ("odml.group_norm", [(-1, -1, 8), (8,), (8,)], LAYER)),
        (
            lambda op, x: layernorm(op, x, g=1, b=0),
            SHAPE,
            ("odml.group_norm", [SHAPE, (8,), (8,)], LAYER),
        ),
        (
            lambda op, x: layernorm(op, x, axes=[1, 2], g=weights(3, 8)),
            SHAPE,
            ("odml.group_norm", [(1, 2, 24), (24,), (24,)], LAYER),
        ),
        (
            lambda op, x: layernorm(op, x, axes=[1]),
            SHAPE,
            ("circlepass.layer_norm", [SHAPE], EPSILON | {"axes": [1]}),
        ),
        (
            lambda op, x: op.ADD(op.MUL(rmsnorm(op, x), GAMMA), BETA),
            SHAPE,
            ("odml.rms_norm", [SHAPE, (8,)], EPSILON),
        ),
    ],
)
def test_norms(body, shape, wanted):
    assert described(outlined(build(body, shape))) == wanted


def test_statistics_that_are_used_elsewhere_stay_outside():
    def body(op, x):
        return [layernorm(op, x), *(n.output for n in op.nodes if n.op == "RSQRT")]

    assert len(outlined(build(body, SHAPE)).outputs) == 1


def attention(op, q, k, v, *masks, adj_y=True):
    scores = op.DIV(op.BATCH_MATMUL(q, k, adj_y=adj_y), 3)
    for mask in masks:
        scores = op.ADD(mask, scores)
    return op.BATCH_MATMUL(op.SOFTMAX(scores, beta=1.0), v)


@pytest.mark.parametrize("adj_y", [False, True])
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "masks"),
    [
        ((1, 2), 4, 4, [(1, 1, 4, 4)]),
        ((2, 3), 5, 7, [(2, 1, 1, 7)]),
        ((2, 3), 5, 7, [(2, 3, 5, 7)]),
        ((2, 2), 1, 8, [(8,)]),
        ((2, 1), 4, 6, [(2, 1, 4, 6)]),
        ((1, 8), 3, 64, [(3, 64)]),
        ((3,), 5, 7, [(3, 1, 7)]),
        ((), 5, 7, [(5, 7)]),
        ((2, 3), 5, 7, []),
    ],
)
def test_attention_also_in_xnnpacks_own_kernel(batch, queries, keys, masks, adj_y):
    q, v = (*batch, queries, 8), (*batch, keys, 8)
    k = v if adj_y else (*batch, 8, keys)
    data = build(lambda op, *x: attention(op, *x, adj_y=adj_y), q, k, v, *masks)
    name, shapes, attributes = described(outlined(data))
    assert (name, attributes) == (ATTENTION, {"scale": float(np.float32(1 / 3))})
    assert [shape[1] for shape in shapes[:3]] == [queries, keys, keys]


def test_the_transposes_around_attention_go_inside():
    def body(op, q, k, v, mask):
        heads = [op.TRANSPOSE(each, [0, 2, 1, 3]) for each in (q, k, v)]
        return op.TRANSPOSE(attention(op, *heads, mask), [0, 2, 1, 3])

    assert len(outlined(build(body, *[(1, 4, 4, 8)] * 3, (1, 1, 4, 4))).graph) == 1


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 2, 4, 8), (1, 1, 4, 8), (1, 1, 4, 8), (4, 4)],
        [(1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4, 6), (4, 4)],
        [(1, 2, 4, 8)] * 3 + [(4, 1)],
        [(1, 2, 4, 8)] * 3 + [(4, 4), (1, 4)],
        [(1, 2, -1, 8)] * 3 + [(1, -1)],
    ],
)
def test_other_attention_does_not_get_the_odml_name(shapes):
    assert described(outlined(build(attention, *shapes))) == ("circlepass.attention", shapes, {})


def test_attention_whose_weights_are_an_output_gets_only_its_softmax_wrapped():
    def body(op, *operands):
        return [attention(op, *operands), op.nodes[-2].output]

    assert outlined(build(body, *[(1, 2, 4, 8)] * 3, (4, 4))).option("name") == MASKED


def test_weights_that_are_also_the_values_stay_outside():
    def body(op, q, k, mask):
        shares = op.SOFTMAX(op.ADD(op.BATCH_MATMUL(q, k), mask), beta=1.0)
        return op.BATCH_MATMUL(shares, shares)

    assert outlined(build(body, *[(1, 2, 4, 4)] * 2, (4, 1))).option("name") == MASKED


def test_a_fully_masked_row_stays_uniform():
    def body(op, x, mask):
        return op.SOFTMAX(op.SELECT_V2(mask, op.MUL(x, 0.5), -1e9), beta=1.0)

    data = build(body, (4, 4), tensor((4, 4), DType.BOOL))
    assert described(outlined(data)) == (MASKED, [(4, 4), (4, 4)], {})
    inputs = [weights(4, 4), np.tri(4, k=-1, dtype=bool)]
    assert_same_values(data, run_passes(data, PASS)[0], inputs)


def test_a_plain_softmax_stays():
    assert_stays(build(lambda op, x: op.SOFTMAX(op.MUL(x, 0.5), beta=1.0), SHAPE), PASS, SILENT)


def test_inlining_and_outlining_together_end():
    data = assert_fires(build(layernorm, SHAPE), PASS)
    after, _ = run_passes(data, ["inline_composites", PASS, "fuse_layernorm"])
    assert ops_of(after) == ops_of(data)
    assert_same_values(data, after)
