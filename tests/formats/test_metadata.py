"""The sample's 7 operators become 3: FULLY_CONNECTED (0), GELU (1 to 5) and TANH (6)."""

import flatbuffers
import numpy as np
import pytest
from flatbuffers.table import Table

import circlepass
from tests.support import build, raw, samples, weights
from tests.support.models import graph_of
from tests.support.runtimes import run_in

MODEL = samples.gelu_model(count=1)


def optimized(model=MODEL, **metadata):
    return circlepass.optimize(samples.with_metadata(model, **metadata), ["fuse_gelu"], False)


def after(name, content, model=MODEL):
    return raw.metadata(optimized(model, **{name: content}).data).get(name)


def words(*numbers):
    return np.array(numbers, "<u4").tobytes()


@pytest.mark.parametrize(
    ("stated", "wanted"), [(b"1.5.0", b"2.9.0"), (b"2.17.0", b"2.17.0"), (b"", b"2.9.0")]
)
def test_the_runtime_version_rises_to_what_gelu_needs(stated, wanted):
    assert after("min_runtime_version", stated.ljust(16, b"\0")) == wanted.ljust(16, b"\0")


def test_a_fused_operator_takes_the_sources_of_its_parts():
    table = words(7, *(word for number in range(7) for word in (number, 1, 10 + number)))
    assert after("ONE_op_table", table) == words(3, 0, 1, 10, 1, 5, 11, 12, 13, 14, 15, 2, 1, 16)


def test_control_edges_follow_their_operators():
    def edges(*pairs):
        return bytes([1, 1, len(pairs), *(2 * number for pair in pairs for number in pair)])

    moved = after("model_control_dependencies", edges((0, 6), (2, 3), (4, 6)))
    assert moved == edges((0, 2), (1, 2))


def per_subgraph_table(*entries):
    """A flatbuffer whose slot 1 lists one subgraph, whose slot 0 lists tables of two numbers."""
    builder = flatbuffers.Builder()

    def holding(slot, tables):
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        vector = builder.EndVector()
        builder.StartObject(2)
        builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
        return builder.EndObject()

    tables = []
    for first, second, *bits in entries:
        builder.StartObject(3)
        builder.PrependUint8Slot(2, sum(bits), 0)
        builder.PrependUint32Slot(0, first, 999)
        builder.PrependUint32Slot(1, second, 999)
        tables.append(builder.EndObject())
    builder.Finish(holding(1, [holding(0, tables)]))
    return bytes(builder.Output())


def entries_of(blob):
    def listed(table, slot):
        offset = table.Offset(4 + 2 * slot)
        starts = range(table.Vector(offset), table.Vector(offset) + 4 * table.VectorLen(offset), 4)
        return [Table(blob, table.Indirect(start)) for start in starts]

    (subgraph,) = listed(Table(blob, int.from_bytes(blob[:4], "little")), 1)
    return [tuple(blob[t.Pos + t.Offset(slot)] for slot in (4, 6)) for t in listed(subgraph, 0)]


def test_hardware_placement_follows_its_operators():
    assert entries_of(after("rtmeta", per_subgraph_table((0, 7), (6, 9)))) == [(0, 7), (2, 9)]


def test_compressed_tensors_and_their_tables_are_renumbered():
    model = raw.unpack(samples.gelu_model())
    graph = model.subgraphs[0]
    compressed = graph.operators[7].inputs[1]
    model.buffers[graph.tensors[compressed].buffer].data = np.arange(16, dtype=np.uint8)
    model.buffers.append(type(model.buffers[0])(np.frombuffer(b"value table", np.uint8)))
    blob = per_subgraph_table((compressed, len(model.buffers) - 1))
    data = optimized(raw.repack(model), COMPRESSION_METADATA=blob).data
    ((tensor, table),) = entries_of(raw.metadata(data)["COMPRESSION_METADATA"])
    result = raw.unpack(data)
    assert tensor != compressed
    assert result.subgraphs[0].tensors[tensor].name == graph.tensors[compressed].name
    assert bytes(result.buffers[table].data) == b"value table"


def layer_that_nothing_reads(op, x):
    op.FULLY_CONNECTED(x, weights(8, 8), None)
    return op.TANH(x)


def layer_before_a_branch(op, x):
    branches = {
        name: graph_of(lambda op, x: op.TANH(op.MUL(x, 1.0)), (2, 8))
        for name in ("then_subgraph", "else_subgraph")
    }
    y = op.FULLY_CONNECTED(x, weights(8, 8), None)
    return op.IF(op.GREATER(op.SUM(x, [0, 1]), 0.0), y, like=y, **branches)


@pytest.mark.parametrize("body", [layer_that_nothing_reads, layer_before_a_branch])
def test_no_list_of_compressed_tensors_is_left_empty_for_micro_to_refuse(body):
    model = raw.unpack(build(body, (2, 8)))
    graph = model.subgraphs[0]
    compressed = graph.operators[0].inputs[1]
    model.buffers[graph.tensors[compressed].buffer].data = np.arange(8, dtype=np.uint8)
    model.buffers.append(type(model.buffers[0])(weights(2).view(np.uint8)))
    blob = per_subgraph_table((compressed, len(model.buffers) - 1, 1))
    data = samples.with_metadata(raw.repack(model), COMPRESSION_METADATA=blob)
    result = circlepass.optimize(data, target="micro", verify=False)
    assert result.report.changed
    x = [weights(2, 8)]
    np.testing.assert_allclose(run_in("micro", result.data, x), run_in("micro", data, x), atol=1e-6)


@pytest.mark.parametrize(
    "name", ["OfflineMemoryAllocation", "CIRCLE_TRAINING", "rtmeta", "model_control_dependencies"]
)
def test_a_model_is_left_alone_where_metadata_cannot_follow(name):
    result = optimized(**{name: b"\xff\xff\xff\xff"})
    assert not result.report.changed
    assert "left as it is" in result.report.notes[0]


def test_an_execution_plan_is_dropped_and_the_report_says_so():
    result = optimized(ONE_execution_plan_table=words(0), unknown=b"kept")
    assert raw.metadata(result.data) == {"unknown": b"kept"}
    assert "ONE_execution_plan_table" in result.report.notes[0]
