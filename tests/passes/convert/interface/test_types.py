import numpy as np
import pytest

from circlepass import MismatchError, UsageError, load, optimize
from circlepass.formats import pack
from circlepass.ir import Buffer, DType, Metadata, Signature
from circlepass.passes.convert.interface import types
from circlepass.passes.convert.interface.types import ConvertInterface
from tests.support.command import invoke, valid
from tests.support.models import build, ops_of, tensor
from tests.support.parity import run

SHAPE = (2, 8)
X = np.float32(np.linspace(-4, 4, 16).reshape(SHAPE))


def core(op, x, dtype=DType.INT8, scale=0.05, zero=3):
    x = op.QUANTIZE(x, like=tensor(x.shape, dtype, scale, zero))
    return op.ADD(x, x, like=tensor(x.shape, dtype, 1.5 * scale, -2 * zero))


def plain(op, x):
    return op.DEQUANTIZE(core(op, x))


def reshaped(op, x):
    return op.RESHAPE(plain(op, op.TRANSPOSE(x, [1, 0])), [16])


def wide(op, x):
    return op.DEQUANTIZE(core(op, x, DType.INT16, 0.0002, 0))


def shared(op, x):
    y = plain(op, x)
    return y, op.DEQUANTIZE(y.producer.inputs[0]), op.ABS(y)


def converted(data, input_type, output_type, ranges=None):
    model, step = load(data), ConvertInterface(input_type, output_type, ranges or {})
    step.apply(model)
    return pack(model).to_bytes(), step


def as_an_app(data, x):
    """The real outputs, by the scales in the file."""
    main = load(data).main
    if scheme := main.inputs[0].quantization:
        dtype, limits = main.inputs[0].dtype.numpy, np.iinfo(main.inputs[0].dtype.numpy)
        x = (
            np.round(x / scheme.scale + scheme.zero_point)
            .clip(limits.min, limits.max)
            .astype(dtype)
        )
    schemes = [each.quantization for each in main.outputs]
    pairs = zip(run(data, [x]), schemes, strict=True)
    return [(np.float64(y) - q.zero_point) * q.scale if q else y for y, q in pairs]


@pytest.mark.parametrize("name", ["int8", "uint8"])
@pytest.mark.parametrize(("body", "error"), [(plain, 0), (reshaped, 0), (shared, 0), (wide, 0.1)])
def test_the_app_gets_the_same_numbers(body, error, name):
    before = build(body, SHAPE)
    after, step = converted(before, name, name)
    main = load(after).main
    assert {each.dtype.name.lower() for each in (*main.inputs, *main.outputs[:2])} == {name}
    assert bool(step.lossy) == bool(error)
    for old, new in zip(run(before, [X]), as_an_app(after, X), strict=True):
        np.testing.assert_allclose(new, old, atol=error + 1e-5)


def test_the_conversions_go_and_can_be_turned_back():
    signed = converted(build(plain, SHAPE), "int8", "int8")[0]
    unsigned = converted(signed, "uint8", "uint8")[0]
    assert (ops_of(signed), ops_of(unsigned)) == ({"ADD": 1}, {"ADD": 1, "QUANTIZE": 2})
    assert converted(unsigned, "int8", "int8")[0] == signed
    assert converted(signed, "int8", "int8")[0] == signed


def test_ids_and_floats_that_are_not_quantized_stay():
    def body(op, x, ids, mask):
        y = op.DEQUANTIZE(op.GATHER(core(op, x), ids))
        return op.MUL(y, mask), op.ARG_MAX(y, 1, output_type=2)

    after, step = converted(build(body, SHAPE, tensor([2], DType.INT32), SHAPE), "int8", "int8")
    main = load(after).main
    kinds = [each.dtype.name for each in main.inputs + main.outputs]
    assert kinds == ["INT8", "INT32", "FLOAT32", "FLOAT32", "INT32"]
    assert step.notes == [
        "The input 'x2' stays float32: the model reads it as floats.",
        "The output 'y0' stays float32: the model computes it as floats.",
    ]


def test_run_verifies_reports_and_keeps_the_rest(tmp_path):
    model = load(build(plain, SHAPE))
    main = model.main
    model.signatures = [Signature("f", main, [("a", main.inputs[0])], [("b", main.outputs[0])])]
    model.metadata = [Metadata("labels", Buffer.of(b"cat dog"))]
    source, out, report, inputs = (tmp_path / n for n in ("m", "o.tflite", "r.json", "s.npz"))
    source.write_bytes(pack(model).to_bytes())
    np.savez(inputs, a=[X, -X])
    words = "--input-type", "uint8", "--output-type", "int8", "--inputs", inputs, "--strict"
    text = invoke("run", source, "-o", out, "--report", report, *words).output
    assert ["input", "f/a", "uint8", "0.05", "131"] in [each.split() for each in text.splitlines()]
    document = valid(report.read_text(), "report")
    assert document["verification"]["status"] == "verified"
    ports = [(e["name"], e["tensor"], e["type"], e["zero_point"]) for e in document["interface"]]
    assert ports == [("a", "x0", "uint8", 131), ("b", "y0", "int8", -6)]
    assert load(out).metadata[0].buffer.raw.tobytes() == b"cat dog"


def test_rounding_to_8_bits_is_verified_and_told():
    report = optimize(build(wide, SHAPE), [], input_type="int8", output_type="uint8").report
    assert report.verification.status == "verified"
    assert "convert_interface is lossy" in " ".join(report.notes)


def test_a_wrong_conversion_is_caught(monkeypatch):
    def swapped(graph, outer, params, link=types._link):
        link(graph, outer, params._replace(scale=params.scale * 1.01))

    monkeypatch.setattr(types, "_link", swapped)
    with pytest.raises(MismatchError, match="stands for other numbers"):
        optimize(build(plain, SHAPE), [], output_type="uint8")


def test_a_float_model_and_an_unknown_type_are_refused():
    with pytest.raises(UsageError, match=r"computes in floats: .*circlepass quantize"):
        optimize(build(lambda op, x: op.ABS(x), SHAPE), input_type="int8")
    with pytest.raises(UsageError, match="'int8' or 'uint8', not 'int4'"):
        optimize(build(plain, SHAPE), output_type="int4")
