import re

import numpy as np
import pytest

from circlepass import UsageError, compare, load, quantize
from circlepass.analysis.liveness import peak_bytes
from circlepass.formats import pack
from circlepass.ir import DType, Model, Quantization, Signature, Value
from circlepass.ops.quantization import QuantParams
from tests.support.command import invoke, valid
from tests.support.models import build, graph_of, tensor, weights
from tests.support.parity import run
from tests.support.quantizing import MLP, drawn

SHAPE = (4, 32)
KERNELS = [weights(32, 32, seed=seed) / np.float32(6) for seed in range(4)]
SAMPLES = {"x0": weights(6, *SHAPE)}
MARKUP = "<script>[red]x"


def chain(kernels):
    def body(op, x):
        results = []
        for kernel in kernels:
            results.append(x := op.TANH(op.FULLY_CONNECTED(x, kernel, None)))
        return results[1], results[-1]

    return load(build(body, SHAPE))


def signed(model):
    main = model.main
    outputs = [("early", main.outputs[0]), ("late", main.outputs[1])]
    model.signatures = [Signature("f", main, [("x", main.inputs[0])], outputs)]
    return model


def integer_layer(dtype):
    x = QuantParams.spanning(-4, 4, dtype)
    kernel = np.int8(np.round(KERNELS[0] * 127))

    def body(op, x):
        stored = Value.constant(kernel, quantization=Quantization.of(1 / 127))
        return op.FULLY_CONNECTED(x, stored, None, like=tensor(SHAPE, dtype, *x_params))

    x_params = x.scale, x.zero
    return build(body, tensor(SHAPE, dtype, *x_params))


def test_the_figures_of_a_file_with_other_names_and_another_order(tmp_path):
    reference = signed(chain(KERNELS))
    culprit = reference.main.nodes[4].output
    culprit.name, reference.main.changed = MARKUP, True
    coarse = [
        np.round(each * steps) / steps
        for each, steps in zip(KERNELS, (200, 200, 4, 200), strict=True)
    ]
    other = signed(chain(coarse))
    for number, value in enumerate(other.main.values):
        value.name = f"renamed{number}"
    other.main.set_interface(other.main.inputs, other.main.outputs[::-1])
    files = [pack(each).to_bytes() for each in (reference, other)]
    a, b, inputs, page = (tmp_path / name for name in ("a", "b", "s.npz", "r.html"))
    a.write_bytes(files[0]), b.write_bytes(files[1]), np.savez(inputs, **SAMPLES)

    printed = invoke("compare", a, b, "--inputs", inputs, "--json", "--report", page).stdout
    found = valid(printed, "compare")
    wanted, got = (np.float64([run(each, [x]) for x in SAMPLES["x0"]]) for each in files)
    assert [each["name"] for each in found["outputs"]] == ["early", "late"]
    for place, output in enumerate(found["outputs"]):
        x, y = wanted[:, place], got[:, 1 - place]
        cosines = (x * y).sum((1, 2)) / np.sqrt((x * x).sum((1, 2)) * (y * y).sum((1, 2)))
        assert output["snr"] == pytest.approx(10 * np.log10(x.var() / np.mean((x - y) ** 2)))
        assert output["cosine"] == pytest.approx(cosines.mean())
        assert output["top1_agreement"] == np.mean(x.argmax(-1) == y.argmax(-1))
    assert (len(found["layers"]), found["worst_layers"][0]["name"]) == (8, MARKUP)
    assert [found[side]["bytes"] for side in ("before", "after")] == [*map(len, files)]
    assert found["after"]["milliseconds"] > 0 and not found["warnings"]
    text = page.read_text()
    assert text.count("<circle") == 8 and "&lt;script&gt;" in text and "<script" not in text


def test_an_integer_interface_and_a_ruinous_form():
    reference = build(lambda op, x: op.FULLY_CONNECTED(x, KERNELS[0], None), SHAPE)
    narrow, wide = (
        compare(reference, integer_layer(each), inputs=SAMPLES)
        for each in (DType.INT8, DType.INT16)
    )
    assert 30 < narrow.snr < wide.snr
    assert (narrow.before.peak_memory, narrow.after.peak_memory) == (1024, 256)
    assert [each.operator for each in narrow.layers] == ["input", "FULLY_CONNECTED"]
    assert not narrow.warnings
    assert "Warning: FULLY_CONNECTED in int16 with int8 weights takes about 40 times" in str(wide)


def test_rescaled_channels_are_no_loss():
    def model(gains, name="inner"):
        def body(op, x):
            x = op.RELU(op.FULLY_CONNECTED(x, KERNELS[0] * gains[:, None], None))
            x.name = name
            return op.FULLY_CONNECTED(x, KERNELS[1] / gains, None)

        return build(body, SHAPE)

    gains = np.exp(weights(32))
    assert not compare(model(gains**0), model(gains), inputs=SAMPLES).worst_layers
    marked = compare(model(gains**0), model(gains, "inner/equalized"), inputs=SAMPLES)
    assert {each.name: each.snr for each in marked.layers}["inner"] > 100


def test_signatures_are_paired_by_key_wherever_they_lie():
    def model(order, factor):
        graphs = {
            "double": graph_of(lambda op, x, y: op.SUB(op.MUL(x, 2.0), y), (-1, 4), (-1, 4)),
            "halve": graph_of(lambda op, x, y: op.SUB(op.MUL(x, factor), y), (-1, 4), (-1, 4)),
        }
        signatures = [
            Signature(key, g, [*zip("xy", g.inputs, strict=True)][::order], [("z", g.outputs[0])])
            for key, g in graphs.items()
        ]
        return pack(Model("tflite", [*graphs.values()][::order], signatures)).to_bytes()

    samples = [(key, {"x": weights(3, 4), "y": np.zeros((3, 4))}) for key in ("double", "halve")]
    found = compare(model(1, 0.5), model(-1, 0.505), inputs=samples)
    exact, off = found.outputs
    assert exact.snr > 100 and (off.name, off.snr) == ("halve/z", pytest.approx(40, abs=1))
    assert found.after.peak_memory == 3 * 48


def test_models_that_do_not_belong_together():
    with pytest.raises(UsageError, match="same number of outputs: 2 against 1"):
        compare(chain(KERNELS), integer_layer(DType.INT8), inputs=SAMPLES)
    with pytest.raises(UsageError, match="has no input like"):
        compare(MLP, integer_layer(DType.INT8), inputs=SAMPLES)
    with pytest.raises(UsageError, match="give the float model first"):
        compare(integer_layer(DType.INT8), MLP, inputs=SAMPLES)


def test_peak_memory_counts_a_tensor_until_its_last_reader():
    def body(op, x):
        return op.ADD(x, op.ABS(op.NEG(op.ABS(x))))

    assert peak_bytes(load(build(body, (10,))).main) == 3 * 40
    assert peak_bytes(load(build(body, (-1,))).main) is None


def test_quantize_gives_an_integer_interface_the_table_and_the_plots(tmp_path):
    samples = drawn(MLP, 8)
    result = quantize(MLP, inputs=samples, min_snr=25, input_type="uint8", output_type="int8")
    report = result.report
    assert [each.type for each in report.interface] == ["uint8", "int8"]
    assert report.verification.status == "verified"
    assert report.comparison.snr == min(report.quantization.snr.values()) >= 25
    (x, y), fresh = report.interface, drawn(MLP, 1, seed=7)[0]["x0"]
    (got,) = run(result.data, [np.uint8(np.round(fresh / x.scale + x.zero_point).clip(0, 255))])
    (wanted,) = run(MLP, [fresh])
    assert np.std((np.float32(got) - y.zero_point) * y.scale - wanted) < 0.07 * wanted.std()
    assert "top-1 agreement" in str(report) and "layers that lose most" in str(report)
    report.save(tmp_path / "r.json")
    valid((tmp_path / "r.json").read_text(), "report")
    report.save(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert page.count('<figure class="plot">') == 4 and not re.search("https?:|<script", page)
