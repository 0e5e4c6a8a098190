import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from circlepass import load, optimize
from circlepass.ir import DType, Node, Quantization, Value
from circlepass.ops import first_runtime, oldest_runtime, operator_version
from circlepass.ops.entry import OPERATORS
from circlepass.ops.versions import _versions
from tests.support import build, ops_of, raw, shared_files, tensor, weights
from tests.support.kernels import probes

VERSIONS = {
    ("ADD", "int64", 3): 4,
    ("BROADCAST_TO", "float32", 3): 2,
    ("BROADCAST_TO", "int8", 3): 3,
    ("CAST to float16", "float32", 3): 5,
    ("CONV_2D grouped", "float32", 4): 6,
    ("CONV_2D hybrid per channel", "float32", 4): 5,
    ("DIV", "float32", 5): 1,
    ("DIV broadcast", "float32", 5): 2,
    ("FULLY_CONNECTED hybrid", "float32", 4): 3,
    ("FULLY_CONNECTED keep_num_dims", "float32", 4): 5,
    ("FULLY_CONNECTED no bias", "float32", 4): 1,
    ("FULLY_CONNECTED two inputs", "float32", 4): 6,
    ("GELU", "float32", 3): 1,
    ("GELU", "int8", 3): 2,
    ("SPLIT", "int32", 3): 3,
    ("TRANSPOSE", "float32", 6): 6,
    ("TRANSPOSE_CONV activation 1", "float32", 4): 4,
    ("TRANSPOSE_CONV no bias", "float32", 4): 1,
}


def test_versions_follow_types_ranks_and_options():
    nodes = {key: graph.nodes[-1] for key, graph in probes()}
    assert {key: operator_version(nodes[key]) for key in VERSIONS} == VERSIONS
    assert all(first_runtime(node.op, operator_version(node)) for node in nodes.values())


@pytest.mark.parametrize(
    ("op", "version", "runtime"),
    [("GELU", 1, (2, 9, 0)), ("TILE", 1, (1, 10, 1)), ("RMS_NORM", 1, ()), ("CUSTOM:Erf", 1, ())],
)
def test_first_runtime(op, version, runtime):
    assert first_runtime(op, version) == runtime


@shared_files("models/exporters")
def test_versions_are_those_that_the_converter_wrote(path):
    """It writes one version for all operators of a kind: the highest."""
    model = load(path)
    written, needed = {}, {}
    for node in model.nodes():
        written[node.op] = max(written.get(node.op, 1), node.version)
        needed[node.op] = max(needed.get(node.op, 1), operator_version(node))
    if model.format == "circle":
        pytest.skip("Circle's writers put version 1 throughout")
    assert needed == written


def version_in(data, op):
    return sorted(node.version for node in load(data).nodes() if node.op == op)


def stamped(data, version):
    model = raw.unpack(data)
    model.operatorCodes[model.subgraphs[0].operators[0].opcodeIndex].version = version
    return raw.repack(model)


@pytest.mark.parametrize(
    ("op", "dtype", "version"),
    [
        ("TRANSPOSE", "FLOAT16", 9),
        ("SOFTMAX", "FLOAT16", 4),
        ("SIN", "FLOAT16", 2),
        ("CONCATENATION", "FLOAT16", 6),
        ("CONCATENATION", "FLOAT8_E5M2", 7),
        ("GATHER", "FLOAT8_E4M3FN", 8),
        ("DEQUANTIZE", "FLOAT8_E4M3FN", 9),
    ],
)
def test_float16_and_float8_have_their_own_versions(op, dtype, version):
    node = Node(op, [tensor((2,), DType[dtype])], [tensor((2,))])
    assert (operator_version(node), oldest_runtime(node)) == (version, (2, 23, 0))


def test_the_installed_runtime_accepts_every_version_in_the_table():
    def loads(op, version):
        code = getattr(schema.BuiltinOperator, op)
        model = raw.unpack(build(lambda op, x: x, (1,)))
        model.operatorCodes = [schema.OperatorCodeT(min(code, 127), None, version, code)]
        try:
            return bool(Interpreter(model_content=raw.repack(model)))
        except ValueError:
            return False

    listed = [(op, each.version) for op in OPERATORS for each in _versions(op)]
    assert [each for each in listed if not loads(*each)] == [("STABLEHLO_CBRT", 1)]
    assert not loads("GELU", 99)


def hybrid_layer(op, x):
    codes = np.arange(32, dtype=np.int8).reshape(4, 8)
    kernel = Value.constant(codes, quantization=Quantization.of([0.1, 0.2, 0.3, 0.4], [0] * 4))
    return op.MUL(op.FULLY_CONNECTED(x, kernel, weights(4)), 2.0)


@pytest.mark.parametrize("stamp", [9, 12])
def test_a_rebuilt_operator_keeps_a_low_stamp_and_is_judged_by_what_it_holds(stamp):
    result = optimize(stamped(build(hybrid_layer, (2, 8)), stamp))
    assert ops_of(result.data) == {"FULLY_CONNECTED": 1}
    assert version_in(result.data, "FULLY_CONNECTED") == [stamp]
    assert result.report.oldest_runtime.before.version == "2.17.0"
    assert not result.report.oldest_runtime.rose


def test_a_new_operator_does_not_take_the_high_stamp_of_its_kind():
    def body(op, x):
        y = op.TANH(op.FULLY_CONNECTED(x, weights(8, 8), weights(8)))
        return op.MUL(op.FULLY_CONNECTED(y, weights(4, 8), weights(4)), 2.0)

    result = optimize(stamped(build(body, (2, 8)), 12), verify=False)
    assert version_in(result.data, "FULLY_CONNECTED") == [1, 12]
    assert result.report.oldest_runtime.after.version == "2.17.0"


def test_a_stamp_newer_than_the_table_needs_its_last_release():
    assert first_runtime("FULLY_CONNECTED", 99) == (2, 23, 0)
