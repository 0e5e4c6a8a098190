"""Standard output under its other names, and streams that are full or closed."""

import os
import subprocess
import sys
from functools import partial

import pytest

from tests.support import ops_of
from tests.support.command import COMMAND, ROOT, invoke, refusal, spawn, valid

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it relies on /dev and /proc")

QUICK = "--pass", "fuse_gelu", "--no-verify"


def into(stream, *words, **keywords):
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, stdout=stream, stderr=subprocess.PIPE, cwd=ROOT, **keywords)


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_a_pipe_gets_the_model_alone(model, out, name):
    invoke("run", model, "-o", out, *QUICK)
    result = spawn("run", model, "-o", name, *QUICK)
    assert result.stdout == out.read_bytes()
    assert b"all operators" in result.stderr


@pytest.mark.parametrize("words", [("run", *QUICK), ("convert",), ("extract", "--to", "y0")])
def test_a_redirection_is_written_through_and_not_replaced(model, out, save, words):
    invoke(*words, model, "-o", out)
    with (file := save(b"header", "redirected")).open("ab") as stream:
        assert into(stream, *words, model, "-o", "/dev/stdout").returncode == 0
    assert file.read_bytes() == b"header" + out.read_bytes()


def test_a_report_can_take_standard_output(model, out):
    result = spawn("run", model, "-o", out, *QUICK, "--report", "/dev/stdout")
    assert valid(result.stdout, "report")["rewrites_by_pass"]["fuse_gelu"] == 2
    assert "only one" in refusal("run", model, "-o", "-", "--report", "/dev/stdout")


def test_dev_null_is_not_taken_for_standard_output(model):
    assert not into(subprocess.DEVNULL, "run", model, "-o", os.devnull, *QUICK).stderr


@pytest.mark.parametrize(
    "line",
    [
        "--help",
        "passes",
        "circle2circle --help",
        "inspect {model} --json",
        "run {model} --check",
        "convert {model} -o -",
    ],
)
def test_a_full_output_gets_one_line(model, line):
    with open("/dev/full", "wb") as full:
        result = into(full, *line.format(model=model).split())
    assert (
        result.stderr == b"circlepass: cannot write to standard output: No space left on device\n"
    )
    assert result.returncode == 2


def test_a_reader_that_left_ends_text_quietly_and_a_model_with_an_error(model):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        text, data = into(pipe, "passes"), into(pipe, "convert", model, "-o", "-")
    assert (text.returncode, text.stderr) == (141, b"")
    assert (data.returncode, data.stderr.count(b"\n")) == (2, 1)


@pytest.mark.parametrize(("closed", "status"), [(0, 0), (1, 2), (2, 0)])
def test_a_closed_stream_does_not_cost_the_model(model, closed, status):
    result = spawn("run", model, "-o", model, *QUICK, preexec_fn=partial(os.close, closed))
    assert (result.returncode, result.stderr.count(b"\n")) == (status, bool(status))
    assert "GELU" in ops_of(model.read_bytes())


def test_a_closed_input():
    result = spawn("inspect", "-", preexec_fn=partial(os.close, 0))
    assert (result.returncode, b"input is closed" in result.stderr) == (2, True)
