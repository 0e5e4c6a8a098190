import struct

import numpy as np
import pytest
import tflite
from ai_edge_litert import schema_py_generated as schema

import circlepass
from circlepass import limits
from circlepass.formats import load, pack
from circlepass.formats.conversion import convert
from circlepass.ir import DType, Quantization
from tests.support import assert_same_values, build, raw, run_passes, samples, shared_files, weights


def rewritten(data):
    return run_passes(data, "fuse_gelu")[0]


def data_offsets(data):
    """Where each buffer's bytes start, as the `tflite` package reads the file."""
    model = tflite.Model.GetRootAs(data)
    buffers = [model.Buffers(number) for number in range(model.BuffersLength())]
    inside = [b._tab.Vector(b._tab.Offset(4)) for b in buffers if b.DataLength()]
    return inside + [b.Offset() for b in buffers if b.Offset() > 1]


def assert_round_trip(data):
    written = pack(load(data)).to_bytes()
    assert raw.contents(written) == raw.contents(data)
    assert pack(load(written)).to_bytes() == written
    assert not any(offset % 16 for offset in data_offsets(written))


@shared_files("models")
def test_public_files_keep_their_contents(path):
    assert_round_trip(path.read_bytes())


@pytest.mark.parametrize("number", range(len(samples.varied_models())))
def test_our_own_files_keep_their_contents(number):
    assert_round_trip(samples.varied_models()[number])


def test_every_options_table_keeps_every_number():
    model = raw.unpack(build(lambda op, x: op.TANH(x), (2,)))
    (template,) = model.subgraphs[0].operators
    for union, field in ((schema.BuiltinOptions, ""), (schema.BuiltinOptions2, "2")):
        for name, tag in vars(union).items():
            if name.endswith("Options"):
                options = getattr(schema, f"{name}T")()
                for key, default in vars(options).items():
                    if default is not None:
                        setattr(options, key, not default if isinstance(default, bool) else 3)
                operator = schema.OperatorT(inputs=template.inputs, outputs=[])
                setattr(operator, f"builtinOptions{field}Type", tag)
                setattr(operator, f"builtinOptions{field}", options)
                model.subgraphs[0].operators.append(operator)
    assert len(model.subgraphs[0].operators) > 140
    assert_round_trip(raw.repack(model))


@shared_files("models/public")
def test_a_file_that_no_pass_changes_keeps_its_bytes_unless_it_needs_aligning(path):
    data = path.read_bytes()
    after = circlepass.optimize(data, []).data
    if not any(offset % 16 for offset in data_offsets(data)):
        assert after == data
    elif after != data:
        assert not any(offset % 16 for offset in data_offsets(after))


def test_an_untouched_model_is_given_back_as_it_is():
    data = samples.gelu_model() + bytes(100)
    assert pack(load(data)).to_bytes() != data
    assert circlepass.optimize(data, ["fuse_prelu"]).data == data
    unaligned = raw.repack(raw.unpack(data))
    assert any(offset % 16 for offset in data_offsets(unaligned))
    assert not any(offset % 16 for offset in data_offsets(circlepass.optimize(unaligned, []).data))


def test_equal_vectors_are_stored_once():
    scales = np.linspace(1, 2, 500, dtype=np.float32)

    def body(op, x):
        codes = [np.full((500, 8), n, np.int8) for n in range(3)]
        kernels = [op.constant(each, quantization=Quantization.of(scales)) for each in codes]
        return [op.FULLY_CONNECTED(x, each) for each in kernels]

    assert build(body, (1, 8)).count(scales.tobytes()) == 1


def test_buffers_that_share_their_bytes_go_on_sharing_them():
    table = weights(2, 8)
    data = bytearray(build(lambda op, x: op.MUL(op.ADD(x, table), -table), (2, 8)))
    model = tflite.Model.GetRootAs(data)
    first, second = (model.Buffers(number)._tab for number in (1, 2))
    field = second.Pos + second.Offset(4)
    struct.pack_into("<I", data, field, first.Vector(first.Offset(4)) - 4 - field)
    assert pack(load(data)).to_bytes().count(table.tobytes()) == 1


def test_constants_of_odd_sizes_are_aligned():
    def body(op, x):
        return [op.CONCATENATION(x, weights(size), axis=0) for size in (1, 3, 5, 7)]

    offsets = data_offsets(pack(load(raw.repack(raw.unpack(build(body, (2,)))))).to_bytes())
    assert [offset % 16 for offset in offsets] == [0] * 4


@pytest.mark.parametrize("trailer", [b"", b"end"])
@pytest.mark.parametrize("stored", [bytes, samples.with_weights_outside])
def test_xnnpack_can_read_16_bytes_past_the_last_weight(stored, trailer):
    after = rewritten(stored(raw.repack(raw.unpack(samples.gelu_model()))) + trailer)
    buffers = [b for b in raw.unpack(after).buffers if b.data is not None and len(b.data)]
    buffers += [b for b in raw.unpack(after).buffers if b.offset > 1]
    pairs = zip(data_offsets(after), buffers, strict=True)
    assert max(start + (b.size or len(b.data)) for start, b in pairs) + 16 <= len(after)
    assert after.endswith(trailer)
    assert pack(load(after)).to_bytes() == after


def test_a_rewrite_keeps_signatures_metadata_and_the_zip():
    graphs = [samples.graph_of(samples.blocks, samples.SHAPE) for _ in range(2)]
    data = samples.with_metadata(samples.with_signatures(*graphs), TFLITE_METADATA=b"any bytes")
    after = rewritten(samples.with_zip(data, **{"labels.txt": b"cat\ndog"}))
    assert raw.metadata(after) == {"TFLITE_METADATA": b"any bytes"}
    assert raw.associated_files(after) == {"labels.txt": b"cat\ndog"}
    (directory,) = struct.unpack_from("<I", after, len(after) - 6)
    assert after[directory : directory + 4] == b"PK\1\2"
    model = raw.unpack(after)
    for number, signature in enumerate(model.signatureDefs):
        graph = model.subgraphs[signature.subgraphIndex]
        assert signature.signatureKey == b"key%d" % number
        assert graph.tensors[signature.outputs[0].tensorIndex].name == b"y0"


def test_weights_after_the_flatbuffer_move_with_it():
    data = samples.with_weights_outside(samples.gelu_model())
    after = rewritten(data)
    assert sum(buffer.offset > 1 for buffer in raw.unpack(after).buffers) == 4
    assert_same_values(samples.gelu_model(), after)


def test_npu_bytecode_moves_and_keeps_its_alignment():
    after = rewritten(samples.with_bytecode(b"machine code", start=3 * 1024))
    assert after.endswith(b"machine code")
    assert after.index(b"machine code") % 1024 == 0
    options = raw.contents(after)["model"]["subgraphs"][0]["operators"][-1]["customOptions"]
    assert options["bytecode_offset"] == b"machine code"


def test_large_custom_options_move():
    def body(op, x):
        return op.call("CUSTOM:Big", samples.gelu_chain(op, x), like=x)

    model = raw.unpack(build(body, (2,)))
    operator = model.subgraphs[0].operators[-1]
    operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize = 2048, 7
    after = rewritten(raw.repack(model).ljust(2048, b"\0") + b"options")
    operator = raw.unpack(after).subgraphs[0].operators[-1]
    assert (
        after[operator.largeCustomOptionsOffset :][: operator.largeCustomOptionsSize] == b"options"
    )


def test_bytes_that_nothing_points_at_stay_at_the_end():
    assert rewritten(samples.gelu_model() + b"a vendor's signature").endswith(
        b"a vendor's signature"
    )


def test_a_file_past_the_flatbuffers_limit_stores_its_weights_outside(monkeypatch):
    data = build(lambda op, x: op.FULLY_CONNECTED(x, weights(64, 64), None), (1, 64))
    monkeypatch.setattr(limits, "MAX_FLATBUFFER_BYTES", 10_000)
    after = pack(load(data)).to_bytes()
    monkeypatch.undo()
    assert [buffer.size for buffer in raw.unpack(after).buffers if buffer.offset] == [64 * 64 * 4]
    assert "buffer_location" in raw.metadata(after)
    assert_same_values(data, after)


def test_weights_stay_in_the_mapped_file(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(build(lambda op, x: op.ADD(x, weights(1 << 19)), (1,)))
    model = load(path)
    array = model.main.nodes[0].inputs[1].array
    with path.open("r+b") as file:
        file.seek(max(data_offsets(path.read_bytes())) + array.nbytes - 4)
        file.write(np.float32(42).tobytes())
    assert array[-1] == 42
    assert not array.flags.writeable


def test_overwriting_the_mapped_input_is_an_error_and_no_crash(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(build(lambda op, x: op.ADD(x, weights(1 << 19)), (1,)))
    result = circlepass.optimize(path, passes=[])
    path.write_bytes(b"")
    with pytest.raises(circlepass.ModelError, match="overwritten"):
        result.save(tmp_path / "out.tflite")


def test_an_old_file_without_an_identifier_is_accepted():
    data = raw.repack(raw.unpack(samples.gelu_model()), identifier=None)
    assert data[4:8] != b"TFL3"
    assert raw.contents(pack(load(data)).to_bytes()) == raw.contents(samples.gelu_model())


def test_old_circle_files_have_only_the_narrow_operator_code():
    def body(op, x):
        return op.INSTANCE_NORM(x, weights(2), weights(2), epsilon=1e-5)

    model = raw.unpack(build(body, (1, 2, 2, 2), format="circle"))
    model.operatorCodes[0].builtinCode = 0
    assert load(raw.repack(model, b"CIR0")).main.nodes[0].op == "INSTANCE_NORM"


@shared_files("models/exporters")
def test_converting_there_and_back_keeps_a_tflite_file(path):
    model = load(path)
    convert(model)
    other = pack(model).to_bytes()
    assert {other[4:8], path.read_bytes()[4:8]} == {b"CIR0", b"TFL3"}
    if path.suffix == ".circle":
        assert_same_values(path.read_bytes(), other)
        return
    model = load(other)
    convert(model)
    back, original = raw.contents(pack(model).to_bytes()), raw.contents(path.read_bytes())
    assert back["model"]["subgraphs"][0]["tensors"] == original["model"]["subgraphs"][0]["tensors"]
    assert back["model"]["operatorCodes"] == original["model"]["operatorCodes"]


def test_the_circle_schema_is_new_enough_for_bfloat16():
    data = build(lambda op, x: x, samples.tensor((2,), DType.BFLOAT16), format="circle")
    assert load(data).main.inputs[0].dtype is DType.BFLOAT16
