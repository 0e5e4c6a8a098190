import pytest

from circlepass.formats import load
from circlepass.graph.versions import first_runtime, operator_version
from tests.support import shared_files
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
