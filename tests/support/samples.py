"""Models that several test files use."""

import io
import zipfile

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from circlepass.formats import load, pack
from circlepass.ir import DType, Quantization, Signature, Value
from circlepass.ir.copying import model_of
from tests.support import raw
from tests.support.models import build, graph_of, tensor, weights

SHAPE = (2, 8)


def gelu_chain(op, x, root_half=0.5**0.5):
    return op.MUL(op.MUL(x, op.ADD(op.call("CUSTOM:Erf", op.MUL(x, root_half)), 1)), 0.5)


def blocks(op, x, count=2):
    """FULLY_CONNECTED and a GELU chain, then a TANH: 7 operators a block."""
    for seed in range(count):
        layer = op.FULLY_CONNECTED(x, weights(8, 8, seed=seed) / 2, weights(8, seed=seed))
        x = op.TANH(gelu_chain(op, layer))
    return x


def gelu_model(format="tflite", count=2):
    return build(lambda op, x: blocks(op, x, count), SHAPE, format=format)


def with_signatures(*graphs):
    model = model_of(graphs[0])
    model.graphs += graphs[1:]
    for number, graph in enumerate(graphs):
        inputs = [(f"in{n}", value) for n, value in enumerate(graph.inputs)]
        outputs = [(f"out{n}", value) for n, value in enumerate(graph.outputs)]
        model.signatures.append(Signature(f"key{number}", graph, inputs, outputs))
    return pack(model).to_bytes()


def with_metadata(data, **entries):
    model = raw.unpack(data)
    for name, content in entries.items():
        model.metadata = [*(model.metadata or ()), schema.MetadataT(name, len(model.buffers))]
        model.buffers.append(schema.BufferT(np.frombuffer(content, np.uint8)))
    return raw.repack(model)


def with_zip(data, **files):
    stream = io.BytesIO(data)
    with zipfile.ZipFile(stream, "a") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return stream.getvalue()


def with_weights_outside(data, start=4096):
    model, tail = raw.unpack(data), b""
    for buffer in model.buffers:
        if buffer.data is not None and len(buffer.data) > 16:
            buffer.offset, buffer.size = start + len(tail), len(buffer.data)
            tail, buffer.data = tail + bytes(buffer.data), None
    return raw.repack(model).ljust(start, b"\0") + tail


def with_bytecode(bytecode, start=4096):
    options = flexbuffers.Builder()
    with options.Map():
        options.Key("bytecode_offset")
        options.Int(start, byte_width=8)
        options.Int("bytecode_size", len(bytecode))

    def body(op, x):
        y = op.call("CUSTOM:DISPATCH_OP", gelu_chain(op, x), like=x)
        y.producer.custom_options = bytes(options.Finish())
        return y

    return build(body, SHAPE).ljust(start, b"\0") + bytecode


def _looped(op, x):
    def condition(op, count, x):
        return op.LESS(count, 3)

    def step(op, count, x):
        return op.ADD(count, 1), gelu_chain(op, op.ADD(x, 1))

    start, state = op.constant(0), (tensor([], DType.INT32), SHAPE)
    graphs = {
        "cond_subgraph": graph_of(condition, *state),
        "body_subgraph": graph_of(step, *state),
    }
    return op.node("WHILE", [start, x], graphs, like=[start, x]).outputs[1]


def looping_model():
    return build(_looped, SHAPE)


def varied_models():
    """Small files that between them use most of what a file can hold."""

    def quantized(op, x):
        codes = op.constant(
            np.ones((4, 3, 3, 2), np.int8), quantization=Quantization.of([1, 2, 3, 4])
        )
        y = op.CONV_2D(x, codes, weights(4), stride_w=1, stride_h=1)
        y = op.STRIDED_SLICE(op.TRANSPOSE(y, [0, 3, 1, 2]), [0] * 4, [1, 2, 4, 4], [1] * 4)
        return op.SOFTMAX(op.MEAN(op.RESHAPE(op.MUL(y, 2), [2, -1]), [0], keep_dims=True), beta=1)

    signed = with_signatures(graph_of(blocks, SHAPE), graph_of(gelu_chain, (-1, 8)))
    tables = {
        "ONE_op_table": np.array([1, 0, 1, 0], "<u4").tobytes(),
        "min_runtime_version": b"1.5.0",
    }
    return [
        gelu_model("circle"),
        looping_model(),
        build(quantized, (1, 4, 4, 2)),
        with_zip(with_metadata(signed, model_control_dependencies=b"\1\1\1\0\2", **tables), a=b"b"),
        with_weights_outside(pack(load(gelu_model(count=1))).to_bytes(), 2048),
        with_bytecode(b"code" * 4, 2048),
    ]


def stateful_model():
    """A streaming model, as a wake word is: variables, a branch, a loop, and a GELU chain."""

    def variable(op):
        handle = Value(DType.RESOURCE, ())
        return op.node("VAR_HANDLE", [], {"shared_name": "state"}, like=[handle]).output

    def start(op):
        op.node("ASSIGN_VARIABLE", [variable(op), op.constant(weights(*SHAPE))], like=[])
        return []

    def body(op, x):
        op.node("CALL_ONCE", [], {"init_subgraph": graph_of(start)}, like=[])
        state = variable(op)
        y = gelu_chain(op, op.ADD(op.READ_VARIABLE(state, like=x), x))
        op.node("ASSIGN_VARIABLE", [state, op.MUL(op.MUL(y, 0.5), 0.5)], like=[])
        branches = {
            "then_subgraph": graph_of(lambda op, x: blocks(op, x, 1), SHAPE),
            "else_subgraph": graph_of(lambda op, x: op.NEG(x), SHAPE),
        }
        is_high = op.GREATER(op.SUM(op.RESHAPE(x, [16]), [0], keep_dims=True), 0.0)
        return _looped(op, op.IF(is_high, y, like=y, **branches))

    return build(body, SHAPE)
