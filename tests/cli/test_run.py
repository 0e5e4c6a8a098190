import os
import pty
import subprocess
import sys

import pytest

from circlepass import load
from tests.support import build, ops_of, samples
from tests.support.command import COMMAND, ROOT, invoke, refusal, spawn, valid
from tests.support.samples import SHAPE, gelu_chain

FUSE = "--pass", "fuse_gelu"
QUICK = *FUSE, "--no-verify"

WRONG_PLUGIN = """
from circlepass.patterns import Pattern, ops

class AlmostTanh(Pattern):
    def pattern(self, x):
        return ops.TANH(x)

    def replacement(self, op, x):
        return op.SUB(op.MUL(op.LOGISTIC(op.MUL(x, 2.002)), 2), 1)
"""


def test_the_main_job(model, out, tmp_path):
    result = invoke("run", model, "-o", out, *FUSE, "--report", tmp_path / "report.json")
    assert ops_of(out.read_bytes()) == {"FULLY_CONNECTED": 2, "GELU": 2, "TANH": 2}
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["Erf", "2", "0"] in rows
    assert ["fuse_gelu", "2"] in rows
    assert "Verified" in result.stdout
    assert not result.stderr
    report = valid((tmp_path / "report.json").read_text(), "report")
    assert report["after"] == {"bytes": out.stat().st_size, "operators": ops_of(out.read_bytes())}
    assert report["rewrites_by_pass"] == {"fuse_gelu": 2}
    assert report["verification"]["status"] == "verified"


def test_the_identifier_tells_the_format_and_not_the_name(save, out):
    invoke("run", save(samples.gelu_model("circle"), "model.bin"), "-o", out, *QUICK)
    assert out.read_bytes()[4:8] == b"CIR0"


def test_a_mismatch_exits_with_1_and_writes_nothing(model, out, save):
    plugin = save(WRONG_PLUGIN.encode(), "plugin.py")
    line = refusal("run", model, "-o", out, "--plugin", plugin, status=1)
    assert "by almost_tanh at tensor" in line
    assert not out.exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--pass", "fuse_gleu"], "did you mean fuse_gelu?"),
        (["--skip", "nothing_like_it"], "unknown pass 'nothing_like_it'"),
        (["--input-shape", "x0"], "NAME=1,128"),
        (["--input-shape", "x=2,8"], "no input 'x'; it has 'x0'"),
        (["--input-shape", "x0=3,8"], "only dimensions of -1"),
        (["--inputs", "missing.npz"], "cannot read missing.npz"),
        (["--plugin", "missing.py"], "cannot load plugin"),
        (["--report", "report.txt"], ".json or .html"),
        (["--report", "missing/report.json"], "no folder"),
    ],
)
def test_bad_options_get_one_line(model, out, words, cause):
    assert cause in refusal("run", model, "-o", out, *words)
    assert not out.exists()


def test_bad_files_get_one_line(model, out, save, tmp_path):
    assert "No such file" in refusal("run", tmp_path / "missing", "-o", out)
    assert "Is a directory" in refusal("run", tmp_path, "-o", out)
    assert "cut short" in refusal("run", save(model.read_bytes()[:900], "cut"), "-o", out)
    assert "not a .tflite" in refusal("run", save(b"hello, world", "text"), "-o", out)
    assert "-o OUT" in refusal("run", model)
    assert "cannot write" in refusal("run", model, "-o", tmp_path / "missing" / "out", *QUICK)


def test_skip_and_stop_after(model, out):
    invoke("run", model, "-o", out, "--skip", "fuse_gelu", "--no-verify")
    assert "GELU" not in ops_of(out.read_bytes())
    invoke("run", model, "-o", out, *QUICK, "--stop-after", 1)
    assert ops_of(out.read_bytes())["GELU"] == ops_of(out.read_bytes())["Erf"] == 1


def test_input_shape_fixes_shapes_and_folds_their_arithmetic(save, out):
    def body(op, x):
        return op.ADD(x, op.CAST(op.REDUCE_PROD(op.SHAPE(x, out_type=2), [0]), out_data_type=0))

    result = invoke(
        "run", save(build(body, (-1, -1))), "-o", out, "--input-shape", "x0=2, 5", *FUSE
    )
    graph = load(out).main
    assert [node.op for node in graph.nodes] == ["ADD"]
    assert graph.inputs[0].shape == graph.outputs[0].shape == (2, 5)
    assert "Verified" in result.stdout


def test_explain_prints_one_line_for_a_near_miss_and_none_without(model, out, save):
    altered = save(build(lambda op, x: gelu_chain(op, x, 0.7), SHAPE), "altered")
    lines = invoke("run", altered, "--check", *FUSE, "--explain").stdout.splitlines()
    assert lines[:-1] == ["fuse_gelu: t2: the constant is 0.70, GELU needs 0.7071"]
    plain = invoke("run", model, "-o", out, "--no-verify").stdout
    assert invoke("run", model, "-o", out, "--no-verify", "--explain").stdout == plain


def test_check_tells_by_its_status_and_writes_nothing(model, out):
    assert "would change" in invoke("run", model, "-o", out, "--check", status=1).stdout
    assert not out.exists()
    invoke("run", model, "-o", out, "--no-verify")
    invoke("run", out, "--check")


def test_one_bad_file_does_not_stop_the_rest(model, save, tmp_path):
    files = save(b"bad", "bad.tflite"), model, save(samples.gelu_model("circle"), "b.circle")
    result = invoke("run", *files, "-o", tmp_path / "folder", *QUICK, status=2)
    assert sorted(path.name for path in (tmp_path / "folder").iterdir()) == [
        "b.circle",
        "in.tflite",
    ]
    assert "bad.tflite" in result.stderr
    assert "overwrite each other" in refusal("run", model, model, "-o", tmp_path / "folder")


def test_pipes_carry_the_model_alone_and_the_same_bytes_every_time(model):
    first, second = (
        spawn(
            "run", "-", "-o", "-", input=model.read_bytes(), env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    )
    assert ops_of(first.stdout)["GELU"] == 2
    assert first.stdout == second.stdout
    assert b"Verified" in first.stderr
    assert b"\x1b" not in first.stderr


def on_a_terminal(*words, **environment):
    ours, theirs = pty.openpty()
    inherited = {name: text for name, text in os.environ.items() if name != "NO_COLOR"}
    environment = inherited | {"TERM": "xterm"} | environment
    command = [*COMMAND, *map(str, words)]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=ROOT, env=environment):
        os.close(theirs)
        text = b""
        with pytest.raises(OSError, match="Input/output"), open(ours, "rb", 0) as terminal:
            while True:
                text += terminal.read(4096)
    return text


@pytest.mark.skipif(sys.platform != "linux", reason="it reads a terminal as Linux closes one")
def test_a_terminal_gets_progress_and_colour_unless_told_otherwise(model, out):
    text = on_a_terminal("run", model, "-o", out, *QUICK)
    assert b"Reading" in text
    assert b"\x1b[32m" in text
    assert b"\x1b[32m" not in on_a_terminal("run", model, "-o", out, *QUICK, NO_COLOR="1")


def test_names_from_a_model_stay_text(save, out):
    def body(op, x):
        x.name = "[bold]\x1b[2J\x9b\n"
        result = op.call("CUSTOM:\x1b]0;title\x07", gelu_chain(op, x, 0.7), like=x)
        next(node for node in op.nodes if node.op == "MUL").output.name = "[red]\x1b[31m"
        return result

    path = save(build(body, SHAPE))
    text = "".join(
        [
            invoke("run", path, "-o", out, "--explain").output,
            invoke("inspect", path).output,
            invoke("inspect", path, "--graph").output,
            refusal("run", path, "-o", out, "--input-shape", "x=1"),
        ]
    )
    assert text.replace("\n", "").isprintable()
    assert r"[red]\x1b[31m" in text
    assert r"[bold]\x1b[2J\x9b\n" in text


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True).stderr
    assert "circlepass.cli" in imports
    assert not [name for name in ("numpy", "litert", "tensorflow", " rich") if name in imports]


def test_the_shell_completes_pass_names():
    words = {"COMP_WORDS": "circlepass run --pass fuse_gel", "COMP_CWORD": "3"}
    result = spawn(env=os.environ | words | {"_CIRCLEPASS_COMPLETE": "bash_complete"})
    assert result.stdout == b"plain,fuse_gelu\n"
