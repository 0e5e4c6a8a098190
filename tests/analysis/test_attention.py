import pytest

from circlepass.analysis.attention import read_attention
from tests.support.models import graph_of

HEADS = (1, 2, 5, 4)


def attention(masked, adj_y=True):
    def body(op, q, k, v, mask):
        flat = [op.RESHAPE(each, [2, *each.shape[2:]]) for each in (q, k, v)]
        scores = op.RESHAPE(op.BATCH_MATMUL(*flat[:2], adj_y=adj_y), [1, 2, 5, 5])
        shares = op.SOFTMAX(masked(op, scores, mask), beta=1.0)
        return op.BATCH_MATMUL(op.RESHAPE(shares, [2, 5, 5]), flat[2])

    graph = graph_of(body, HEADS, HEADS if adj_y else (1, 2, 4, 5), HEADS, (1, 2, 5, 5))
    return graph, read_attention(graph.outputs[0].producer)


@pytest.mark.parametrize("adj_y", [False, True])
def test_attention_is_read_through_flattened_batches(adj_y):
    graph, found = attention(lambda op, s, m: op.ADD(op.ADD(m, op.DIV(s, 2)), 1e-9), adj_y)
    assert (found.query, found.key, found.value, found.mask) == graph.inputs
    assert (found.scale, found.key_is_transposed) == (0.5, not adj_y)


@pytest.mark.parametrize(
    "masked",
    [
        lambda op, s, m: op.MUL(op.ADD(s, m), 0.5),
        lambda op, s, m: op.SUB(s, m),
        lambda op, s, m: op.MUL(s, m),
        lambda op, s, m: op.ADD(op.TRANSPOSE(s, [0, 1, 3, 2]), m),
    ],
)
def test_another_formula_is_no_attention(masked):
    assert attention(masked)[1] is None
