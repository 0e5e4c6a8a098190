import pytest
from flatbuffers import flexbuffers

from circlepass.formats import load
from circlepass.ir import DType
from circlepass.passes.convert.composites.calls import COMPOSITE
from tests.passes.fuse.norms.spellings import BETA, GAMMA, SHAPE, layernorm
from tests.support import assert_fires, assert_stays, build, ops_of, run_passes, tensor
from tests.support.models import graph_of

PASS, NONE = "inline_composites", bytes(flexbuffers.Dumps({}))


def call(op, graph, *operands, like=None):
    options = {"name": "test.call", "decomposition_subgraph": graph, "composite_attributes": NONE}
    return op.node(COMPOSITE, operands, options, like or graph.outputs).outputs


def with_statistics(op, x, g, b=0):
    y = layernorm(op, x, g=g, b=b)
    return [y, *(next(n.output for n in op.nodes if n.op == kind) for kind in ("MEAN", "RSQRT"))]


@pytest.mark.parametrize("shape", [SHAPE, (-1, -1, 8)])
@pytest.mark.parametrize("parameters", [[GAMMA], [GAMMA, BETA]])
@pytest.mark.parametrize("used", [slice(3), slice(1), slice(1, 3)])
def test_layernorm_with_optional_bias_mean_and_inverse_deviation(shape, parameters, used):
    graph = graph_of(with_statistics, shape, *[(8,)] * len(parameters))
    after = assert_fires(build(lambda op, x: call(op, graph, x, *parameters)[used], shape), PASS)
    assert len(load(after).graphs) == 1
    assert ("MUL" in ops_of(after)) == (used.start is None)


def test_nested_calls_that_share_a_decomposition():
    inner = graph_of(lambda op, x: op.MUL(x, GAMMA), SHAPE)
    outer = graph_of(lambda op, x: call(op, inner, *call(op, inner, x)), SHAPE)
    data = build(lambda op, x: call(op, outer, *call(op, outer, x)), SHAPE)
    names = [value.name for value in load(assert_fires(data, PASS, {"MUL": 4})).main.values]
    assert len(set(names)) == len(names)


def test_a_decomposition_that_was_written_for_other_sizes():
    graph = graph_of(lambda op, x: op.TANH(op.MUL(x, GAMMA)), (1, 8))
    data = build(lambda op, x: call(op, graph, x, like=[x]), (-1, 8))
    after, _ = run_passes(data, PASS)
    assert [node.output.shape for node in load(after).nodes()] == [(-1, 8)] * 2


def test_an_unused_operand_and_a_result_that_is_passed_through():
    graph = graph_of(lambda op, x, unused, y: [op.ABS(x), y], SHAPE, SHAPE, SHAPE)
    after, _ = run_passes(
        build(lambda op, x, y: call(op, graph, x, op.NEG(x), y), SHAPE, SHAPE), PASS
    )
    assert ops_of(after) == {"ABS": 1, "RESHAPE": 1}


def test_quantized_values_keep_their_scales():
    coarse, fine = (tensor(SHAPE, DType.INT8, scale) for scale in (0.2, 0.1))
    graph = graph_of(lambda op, x: op.ADD(op.ADD(x, x, like=coarse), x, like=fine), fine)
    assert_fires(build(lambda op, x: call(op, graph, x), fine), PASS, {"ADD": 2})
    assert_stays(build(lambda op, x: call(op, graph, x), coarse), PASS, "not those of")


def test_it_is_not_in_the_default_pipeline():
    graph = graph_of(lambda op, x: op.ABS(x), SHAPE)
    assert COMPOSITE in ops_of(run_passes(build(lambda op, x: call(op, graph, x), SHAPE))[0])
