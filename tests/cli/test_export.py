"""`circlepass export`. No test has tflite-micro's headers, so these read the sources as text."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from circlepass.cli import main
from circlepass.errors import ModelError, OutputError, UsageError
from circlepass.firmware.export import sources
from circlepass.firmware.literals import identifier, number, quoted
from circlepass.firmware.resolver import registrations
from circlepass.formats import load, pack
from circlepass.ir import DType, Graph, Node
from circlepass.ir.copying import model_of
from circlepass.targets.micro.arena import arena_of
from tests.support import SHARED, build, needs_shared, tensor
from tests.support.arena import interpreter
from tests.support.codes import codes
from tests.support.models import graph_of

X = codes(shape=(4, 8))
INTEGERS = build(lambda op, x, y: [op.ADD(x, y, like=X), op.MAXIMUM(x, y, like=X)], X, X)
FLOATS = build(lambda op, x: op.TANH(x), (-1, 8))


def numbers(text, name):
    return re.search(rf"{name}\[\w*\] = {{(.*?)}}", text, re.S)[1].replace(",", " ").split()


def test_the_sources_hold_the_model_its_arena_and_the_wheels_outputs(tmp_path):
    running = interpreter(INTEGERS)
    (tmp_path / "2 Words.tflite").write_bytes(INTEGERS)
    arguments = ["export", str(tmp_path / "2 Words.tflite"), "-o", str(tmp_path / "new/firmware")]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0 and "outputs of tflite-micro, exactly" in result.output
    paths = sorted((tmp_path / "new/firmware").iterdir())
    endings = ".cc", ".h", "_self_test.cc"
    assert [each.name for each in paths] == [f"exported_2_words_model{each}" for each in endings]
    code, header, test = map(Path.read_text, paths)
    assert bytes(int(each, 16) for each in numbers(code, "kModel")) == INTEGERS
    assert "alignas(16) const" in code and "MicroMutableOpResolver<2>" in header
    assert f"kArenaSize = {arena_of(load(INTEGERS)).enough};" in header
    for place in range(2):
        running.set_input(np.array(numbers(test, f"kInput{place}"), np.int8).reshape(4, 8), place)
    running.invoke()
    for place in range(2):
        right = running.get_output(place).ravel().tolist()
        assert [*map(int, numbers(test, f"kOutput{place}"))] == right and len(set(right)) > 8


def test_without_the_wheel_litert_gives_the_outputs_of_a_real_sample(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: (n != "tflite_micro" and find(n)) or None
    )
    x = np.linspace(-2, 2, 8, dtype=np.float32).reshape(1, 8)
    result = sources(FLOATS, "m", {"x0": x})
    text = result.files["m_model_self_test.cc"]
    found = {k: [float(n[:-1]) for n in numbers(text, k)] for k in ("kInput0", "kOutput0")}
    assert np.array_equal(np.float32(found["kInput0"]), x[0])
    assert np.allclose(found["kOutput0"], np.tanh(x[0]), atol=1e-6)
    assert result.test.outputs[0].tolerance == pytest.approx(1e-4 * np.tanh(2))
    assert "come from LiteRT's reference kernels" in text
    with pytest.raises(UsageError, match=r"cannot resize input 'x0' from \[1, 8\] to \[3, 8\]"):
        sources(FLOATS, "m", {"x0": np.zeros((3, 8), np.float32)})


@needs_shared
def test_a_model_with_state_runs_several_times_with_its_variables():
    pytest.importorskip("tflite_micro")
    result = sources(SHARED / "models/impostors/ring-buffer.a.tflite", "ring")
    assert "kResourceVariables = 1;" in result.files["ring_model.h"]
    assert "run < 4" in result.files["ring_model_self_test.cc"]


def test_names_stay_text():
    pytest.importorskip("tflite_micro")
    name = 'a*/b\n#error "%s"??/\udcff\\'
    graph = graph_of(lambda op, x: op.NEG(x), (4,))
    graph.inputs[0].name, graph.outputs[0].name = name, name + "2"
    files = sources(pack(model_of(graph)).to_bytes(), name).files
    assert quoted(name) == r'"a\052/b\012\043error \042\045s\042\077\077/\377\134"'
    assert quoted(name) in files["a_b_error_s_model.h"]
    for text in files.values():
        assert text.isascii() and not re.search(r"\*/|\?\?|#error|\\\n", text)


def test_identifiers_and_numbers_are_valid():
    stems = "class", "model", "My-Model", "模型", "__x__", "-"
    assert " ".join(map(identifier, stems)).replace("_model", "") == (
        "class exported my exported x exported"
    )
    items = np.float32(1), np.float32("-inf"), np.float32(1e20), np.int64(-(2**63)), np.True_
    assert [*map(number, items)] == ["1.0f", "-INFINITY", "1e+20f", "INT64_MIN", "true"]


def test_the_resolver_has_the_operators_of_all_subgraphs_and_int8_kernels_only_where_safe():
    inner = graph_of(lambda op, x: op.MUL(op.ADD(x, x), x), (4,))
    wide = tensor((4, 8), DType.INT16, 1 / 65536, -32768)
    nodes = [
        Node("MUL", [X, X], [X.detached()]),
        Node("MAX_POOL_2D", [X], [X.detached()]),
        Node("SOFTMAX", [X], [wide]),
        Node("FULLY_CONNECTED", [X, tensor((8, 8), DType.INT4)], [X.detached()]),
        Node("CUSTOM:SignalPCAN", [], []),
        Node("CUSTOM:TFLite_Detection_PostProcess", [], []),
        Node("CALL_ONCE", [], [], {"init_subgraph": inner}),
    ]
    for node in nodes:
        node.inputs = [each.detached() for each in node.inputs]
    assert registrations(model_of(Graph([], [], nodes))) == [
        "AddAdd()",
        "AddCallOnce()",
        "AddDetectionPostprocess()",
        "AddFullyConnected()",
        "AddMaxPool2D(tflite::Register_MAX_POOL_2D_INT8())",
        "AddMul()",
        "AddPCAN()",
        "AddSoftmax()",
    ]


def spread(op, x):
    result = op.SPACE_TO_BATCH_ND(x, [2, 2], [[0, 0], [0, 0]])
    result.carried = {"stored_shape": {"shape": (1, 2, 2, 3), "shape_signature": (-1, 2, 2, 3)}}
    return result


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (build(lambda op, x: op.GELU(x), (4,)), "micro has no GELU: try `circlepass run"),
        (build(lambda op, x: op.call("CUSTOM:Mine", x, like=x), (4,)), "micro has no Mine"),
        (build(lambda op, x: op.EXP(x, like=X), X), "cannot run EXP on int8"),
        (build(spread, (-1, 4, 4, 3)), "wrong dynamic sizes"),
        (build(lambda op, x: op.NEG(x), (4,), format="circle"), "use `circlepass convert`"),
    ],
    ids=["builtin", "custom", "type", "sizes", "circle"],
)
def test_a_model_that_cannot_run_is_named_and_nothing_is_written(data, message, tmp_path):
    result = CliRunner().invoke(main, ["export", "-", "-o", str(tmp_path / "out")], input=data)
    assert result.exit_code == 2 and message in result.output
    assert not [*tmp_path.iterdir()]


@needs_shared
def test_a_bundle_and_weights_behind_the_flatbuffer_are_refused():
    with pytest.raises(UsageError, match="this is a bundle"):
        sources(SHARED / "models/bundles/llama.litertlm", "m")
    with pytest.raises(ModelError, match="weights behind the flatbuffer"):
        sources(SHARED / "models/reports/R26-offset-buffer.tflite", "m")


def test_a_failed_write_leaves_the_old_files(tmp_path, monkeypatch):
    result, write = sources(FLOATS, "m"), Path.write_bytes
    (tmp_path / "m_model.h").write_text("old")

    def fill_up(path, data):
        if path.name.endswith("test.cc"):
            raise OSError(28, "No space left on device")
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(OutputError, match="No space left"):
            result.write(folder)
    with pytest.raises(OutputError, match="it is not a folder"):
        result.write(tmp_path / "m_model.h")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"m_model.h": "old"}
