import numpy as np
import pytest

from circlepass import load
from circlepass.formats import pack
from circlepass.ir import Model, Signature
from circlepass.rewrite.registry import builtin_passes
from tests.support import build, ops_of, raw, run, samples, weights
from tests.support.command import invoke, refusal, valid
from tests.support.models import graph_of
from tests.support.runtimes import run_in
from tests.support.samples import SHAPE


def test_passes_lists_the_registry_and_marks_lossy_ones():
    rows = {line.split()[0]: line for line in invoke("passes").stdout.splitlines() if line.strip()}
    assert rows.keys() >= builtin_passes().keys()
    assert "lossy" in rows["remove_fakequant"]
    assert "lossy" not in rows["fuse_gelu"]
    assert "Lossy: " in invoke("passes", "remove_fakequant").stdout
    assert "did you mean" in refusal("passes", "fuse_gelo")


def test_verify_says_where_two_models_first_part(model, out, save):
    invoke("run", model, "-o", out, "--no-verify")
    assert "Verified" in invoke("verify", model, out).stdout
    altered = raw.unpack(model.read_bytes())
    graph = altered.subgraphs[0]
    layer = graph.operators[7]
    altered.buffers[graph.tensors[layer.inputs[2]].buffer].data = weights(8, seed=9).view(np.uint8)
    line = refusal("verify", model, save(raw.repack(altered), "altered"), status=1)
    assert f"first differ at '{graph.tensors[layer.outputs[0]].name.decode()}'" in line


def test_verify_passes_no_model_that_it_cannot_compare(model, save):
    wider = save(build(lambda op, x: op.ABS(x), (3, 8)), "wider")
    assert "interfaces differ" in refusal("verify", model, wider, status=1)
    unknown = save(build(lambda op, x: op.call("CUSTOM:Unknown", x, like=x), SHAPE), "unknown")
    assert "not verified" in refusal("verify", unknown, unknown)


def test_inspect(save):
    path = save(samples.with_zip(samples.gelu_model(), **{"labels.txt": b"cat"}))
    facts = valid(invoke("inspect", path, "--json").stdout, "inspect")
    layers = {"count": 2, "weight_bytes": 2 * 72 * 4, "multiply_adds": 2 * 2 * 64}
    assert facts["operators"]["FULLY_CONNECTED"] == layers
    assert facts["inputs"] == [{"name": "x0", "type": "float32", "shape": [2, 8]}]
    assert facts["associated_files"] == ["labels.txt"]
    litert = facts["targets"]["litert"]
    assert [(each["operator"], each["count"]) for each in litert["cannot_run"]] == [("Erf", 2)]
    assert litert["after_default_pipeline"]["cannot_run"] == []
    assert "`run` removes: 2 Erf." in invoke("inspect", path).stdout


def test_bench_counts_partitions_and_says_what_cannot_run(model, out, save):
    invoke("run", model, "-o", out, "--no-verify")
    result = valid(invoke("bench", model, out, "--json", "--seconds", 0).stdout, "bench")
    assert "LiteRT has no Erf" in result["models"][0]["notes"][0]
    assert result["speedup_spread"][0] <= result["speedup"] <= result["speedup_spread"][1]
    split = save(build(lambda op, x: op.TANH(op.CUMSUM(op.TANH(x), 1)), SHAPE), "split")
    unknown = save(build(lambda op, x: op.call("CUSTOM:Unknown", x, like=x), SHAPE), "unknown")
    text = invoke("bench", unknown, split, "--seconds", 0).stdout
    assert "unknown: It cannot run as it is" in text
    assert "split: outside XNNPACK: 1 CUMSUM" in text
    assert text.splitlines()[2].split()[-1] == "2"


def test_bench_times_each_signature_and_kind_of_operator(save):
    def model(*keys):
        layer = weights(64, 64)
        bodies = {
            "prefill": lambda op, x: op.TANH(op.FULLY_CONNECTED(x, layer)),
            "decode": lambda op, x: op.CUMSUM(op.RESHAPE(x, [-1]), 0),
        }
        graphs = [graph_of(bodies[key], (4, 64)) for key in keys]
        signatures = [
            Signature(key, graph, [("x", graph.inputs[0])], [("y", graph.outputs[0])])
            for key, graph in zip(keys, graphs, strict=True)
        ]
        return pack(Model("tflite", graphs, signatures=signatures)).to_bytes()

    both, one = save(model("prefill", "decode"), "both"), save(model("prefill"), "one")
    main = valid(invoke("bench", both, one, "--json", "--seconds", 0).stdout, "bench")
    (other,) = main["other_signatures"]
    assert (main["signature"], other["signature"]) == ("prefill", "decode")
    assert main["cpu_speedup_spread"][0] <= main["cpu_speedup"] <= main["cpu_speedup_spread"][1]
    assert main["models"][0]["shares"].keys() == {"FULLY_CONNECTED", "TANH"}
    assert sum(main["models"][0]["shares"].values()) == pytest.approx(1)
    timed, absent = other["models"]
    assert (timed["shares"], timed["outside"]["CUMSUM"]) == ({"CUMSUM": 1}, 1)
    assert (absent["error"], other["speedup"]) == ("it has no such signature", None)
    assert "Signature decode" in invoke("bench", both, "--seconds", 0).stdout


def test_extract_cuts_a_model_that_runs(model, out):
    nodes = load(model).main.nodes
    start, end = nodes[6].output.name, nodes[7].output.name
    invoke("extract", model, "-o", out, "--from", start, "--to", end)
    x = weights(*SHAPE)
    wanted = x @ weights(8, 8, seed=1).T / 2 + weights(8, seed=1)
    np.testing.assert_allclose(run(out.read_bytes(), [x])[0], wanted, atol=1e-5)
    assert f"{end} [2, 8] = FULLY_CONNECTED({start}, " in invoke("inspect", out, "--graph").stdout
    assert "do not depend on" in refusal("extract", model, "-o", out, "--from", end, "--to", start)
    assert "no tensor 'y9'" in refusal("extract", model, "-o", out, "--to", "y9")


def test_convert_there_and_back(model, out, tmp_path):
    invoke("convert", model, "-o", tmp_path / "model.circle")
    assert (tmp_path / "model.circle").read_bytes()[4:8] == b"CIR0"
    invoke("convert", tmp_path / "model.circle", "-o", out)
    assert raw.contents(out.read_bytes()) == raw.contents(model.read_bytes())


def converted(save, out, body, x):
    data = build(body, x.shape, format="circle")
    invoke("convert", save(data), "-o", out)
    assert out.read_bytes()[4:8] == b"TFL3"
    return data, run(out.read_bytes(), [x])[0]


@pytest.mark.parametrize(
    "body",
    [
        lambda op, x: op.RMS_NORM(x, weights(8), epsilon=1e-3),
        lambda op, x: op.ROPE(x, weights(1, 1, 1, 8), weights(1, 1, 1, 8, seed=1)),
    ],
)
def test_lowered_operators_agree_with_onerts_kernels(body, save, out):
    x = weights(1, 2, 1, 8)
    data, lowered = converted(save, out, body, x)
    np.testing.assert_allclose(lowered, run_in("onert", data, [x])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axes", "lie"), [((2, 3, 5, 4), (1, 2), 4), ((2, 4, 5), 2, (4, 1))]
)
def test_lowered_instance_norm(shape, axes, lie, save, out):
    x, gamma, beta = weights(*shape), weights(4), weights(4, seed=1)
    _, y = converted(save, out, lambda op, x: op.INSTANCE_NORM(x, gamma, beta, epsilon=0.1), x)
    normal = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.1)
    np.testing.assert_allclose(y, normal * gamma.reshape(lie) + beta.reshape(lie), atol=1e-5)


def test_lowered_gru(save, out):
    x, state = weights(3, 1, 4), weights(1, 2)
    w, b, u, c = weights(6, 4), weights(6), weights(6, 2), weights(6, seed=1)
    result = samples.tensor((1, 1, 2))
    _, y = converted(save, out, lambda op, x: op.GRU(x, w, b, u, c, state, like=result), x)
    for step in x:
        a, h = np.split(step @ w.T + b, 3, 1), np.split(state @ u.T + c, 3, 1)
        update, reset = (1 / (1 + np.exp(-a[n] - h[n])) for n in (0, 1))
        state = update * state + (1 - update) * np.tanh(a[2] + reset * h[2])
    np.testing.assert_allclose(y[0], state, atol=1e-5)


def test_convert_names_what_it_cannot_lower(save, out):
    data = build(
        lambda op, x: op.RUN_MODEL(op.RMS_NORM(x, weights(8)), like=x), (1, 2, 8), format="circle"
    )
    assert refusal("convert", save(data), "-o", out).endswith("no form in TFLite: RUN_MODEL")
    assert ops_of(data)["RMS_NORM"] == 1
