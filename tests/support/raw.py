"""A model's contents as the published bindings read them, without any code of circlepass."""

import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tflite
from circle_schema import circle
from flatbuffers import flexbuffers


def unpack(data):
    if data[4:8] == b"CIR0":
        return circle.Model.ModelT.InitFromObj(circle.Model.Model.GetRootAs(data))
    return tflite.ModelT.InitFromPackedBuf(data)


def repack(model, identifier=b"TFL3"):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), identifier)
    return bytes(builder.Output())


def contents(data):
    """Nested lists and dicts, with each offset into the file replaced by the bytes there."""
    model = unpack(data)
    for code in model.operatorCodes or ():
        pair = code.builtinCode, code.deprecatedBuiltinCode
        code.builtinCode, code.deprecatedBuiltinCode = min(pair) if min(pair) < 0 else max(pair), 0
    for buffer in model.buffers or ():
        if buffer.offset > 1:
            buffer.offset = data[buffer.offset : buffer.offset + buffer.size]
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            if model.operatorCodes[operator.opcodeIndex].customCode == b"DISPATCH_OP":
                operator.customOptions = _with_bytecode(bytes(operator.customOptions), data)
    for entry in model.metadata or ():
        if entry.name == b"NPU_BYTE_CODE":
            text = bytes(model.buffers[entry.buffer].data)
            start, size = map(int, text[15:].replace(b"\0", b" ").split())
            model.buffers[entry.buffer].data = data[start : start + size]
    return {"identifier": data[4:8], "model": _plain(model), "files": associated_files(data)}


def associated_files(data):
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return None
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def metadata(data):
    model = unpack(data)
    buffers = {entry.name.decode(): model.buffers[entry.buffer] for entry in model.metadata or ()}
    return {name: b"" if b.data is None else bytes(b.data) for name, b in buffers.items()}


def _with_bytecode(options, data):
    fields = flexbuffers.Loads(options)
    if isinstance(fields, dict):
        start = fields["bytecode_offset"]
        fields["bytecode_offset"] = data[start : start + fields["bytecode_size"]]
    return fields


def _plain(item):
    if isinstance(item, np.ndarray):
        return item.tobytes() or None
    if isinstance(item, list):
        return [_plain(each) for each in item] or None
    if hasattr(item, "__dict__"):
        return {key: _plain(each) for key, each in vars(item).items()}
    return item
