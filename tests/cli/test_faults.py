"""Faults in the middle of the work leave the old output, and nothing else."""

import errno
import os
import resource
import signal
import subprocess
import sys
import time
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from circlepass.formats import source
from tests.support import build, ops_of, samples, weights
from tests.support.command import COMMAND, ROOT, invoke, refusal, spawn
from tests.support.models import graph_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it relies on /proc and limits")

QUICK = "--pass", "fuse_gelu", "--no-verify"


def test_out_may_be_in_also_through_a_link_and_when_mapped(save, tmp_path):
    path = save(build(lambda op, x: samples.gelu_chain(op, op.ADD(x, weights(1 << 19))), (1,)))
    path.chmod(0o640)
    (link := tmp_path / "link.tflite").symlink_to(path)
    invoke("run", path, "-o", link, "--pass", "fuse_gelu")
    assert ops_of(path.read_bytes()) == {"ADD": 1, "GELU": 1}
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


def test_out_may_be_in_where_a_mapped_file_cannot_be_replaced(save, monkeypatch):
    def replace_as_windows_does(draft, target):
        if str(target) in Path("/proc/self/maps").read_text():
            raise PermissionError(errno.EACCES, "Access is denied")
        os.replace(draft, target)

    data = build(lambda op, x: samples.gelu_chain(op, op.ADD(x, weights(1 << 19))), (1,))
    monkeypatch.setattr(Path, "replace", replace_as_windows_does)
    assert "denied" in refusal("run", mapped := save(data, "mapped"), "-o", mapped, *QUICK)
    monkeypatch.setattr(source, "_MAY_MAP", False)
    invoke("run", path := save(data), "-o", path, *QUICK)
    assert "GELU" in ops_of(path.read_bytes())


@pytest.mark.parametrize("may_give_away", [True, False])
def test_writing_in_place_keeps_the_owner_or_at_least_the_group(model, monkeypatch, may_give_away):
    def as_a_member(path, user, group, chown=os.chown):
        if user != -1:
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        chown(path, user, group)

    if os.geteuid():
        pytest.skip("only root can make another's file")
    os.chown(model, 1234, 5678)
    if not may_give_away:
        monkeypatch.setattr(os, "chown", as_a_member)
    invoke("run", model, "-o", model, *QUICK)
    assert (model.stat().st_uid, model.stat().st_gid) == (1234 * may_give_away, 5678)


def test_a_full_disk(model):
    def cap():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    before = model.read_bytes()
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = spawn("run", model, "-o", model, *QUICK, preexec_fn=cap, env=environment)
    assert (result.returncode, result.stderr.count(b"\n")) == (2, 1)
    assert b"cannot write" in result.stderr
    assert [path.read_bytes() for path in model.parent.iterdir()] == [before]


def test_a_bug_is_one_line_and_has_a_status_of_its_own(save, model, out, monkeypatch):
    monkeypatch.setattr("circlepass.pipeline.run.make_report", lambda *_: [][0])
    monkeypatch.setattr("circlepass.formats.conversion.convert", lambda *_: {}["key"])
    assert "internal error" in refusal("run", model, "-o", out, *QUICK, status=3)
    assert "KeyError" in refusal("convert", model, "-o", out, status=3)
    assert not out.exists()
    both = invoke("run", model, save(model.read_bytes(), "b"), "--check", status=3).stderr
    assert both.count("IndexError") == 2


@pytest.mark.parametrize(
    ("field", "number", "cause"),
    [(8, 1, "encrypted"), (10, 99, "not an .npz"), (10, 12, "not an .npz"), (10, 14, "not an")],
    ids=["encrypted", "unknown method", "no bzip2", "no LZMA"],
)
def test_an_npz_that_cannot_be_unpacked(model, out, tmp_path, field, number, cause):
    np.savez(path := tmp_path / "inputs.npz", x0=weights(*samples.SHAPE))
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + field] = number
    path.write_bytes(data)
    assert cause in refusal("run", model, "-o", out, "--inputs", path)


def test_an_npz_with_a_damaged_header(model, out, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "inputs.npz", "w") as archive:
        archive.writestr("x0.npy", b"\x93NUMPY\1\0\x08\0{'a': ((")
    assert "not an .npz" in refusal("run", model, "-o", out, "--inputs", path)


def test_a_read_only_folder(model, monkeypatch):
    def refuse(path, mode):  # Permission bits do not stop root.
        if mode != "rb":
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return open(path, mode)

    before = model.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", refuse)
        assert "Read-only" in refusal("run", model, "-o", model, *QUICK)
    assert [path.read_bytes() for path in model.parent.iterdir()] == [before]


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
def test_a_signal_in_the_middle_of_the_write(model, name):
    script = (
        "import os, signal\nfrom circlepass.cli import main\n"
        f"os.fsync = lambda _: os.kill(os.getpid(), signal.{name})\nmain()"
    )
    before = model.read_bytes()
    command = [sys.executable, "-c", script, "run", model, "-o", model, *QUICK]
    heed = (
        None if name == "SIGKILL" else partial(signal.signal, signal.Signals[name], signal.SIG_DFL)
    )
    result = subprocess.run(command, capture_output=True, cwd=ROOT, check=False, preexec_fn=heed)
    assert abs(result.returncode) % 128 == signal.Signals[name]
    assert model.read_bytes() == before
    assert b"Traceback" not in result.stderr
    if name != "SIGKILL":
        assert list(model.parent.iterdir()) == [model]


def test_nohup_is_respected(model):
    script = (
        "import os, signal\nfrom circlepass.cli import main\n"
        "signal.signal(signal.SIGHUP, signal.SIG_IGN)\n"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGHUP)\nmain()"
    )
    command = [sys.executable, "-c", script, "run", model, "-o", model, *QUICK]
    subprocess.run(command, capture_output=True, cwd=ROOT, check=True)
    assert "GELU" in ops_of(model.read_bytes())


def endless(op, x):
    always = graph_of(lambda op, x: op.EQUAL(*[op.RANK(x)] * 2), samples.SHAPE)
    graphs = {"cond_subgraph": always, "body_subgraph": graph_of(samples.gelu_chain, samples.SHAPE)}
    return op.WHILE(x, like=x, **graphs)


def ticks_of(process):
    """The CPU time that it has used, in hundredths of a second."""
    return int(Path("/proc", process, "stat").read_text().split()[13])


@pytest.mark.parametrize(
    ("number", "said"), [(signal.SIGINT, b"circlepass: interrupted\n"), (signal.SIGHUP, b"")]
)
def test_a_signal_leaves_no_child_and_no_temporary_file(save, out, tmp_path, number, said):
    (scratch := tmp_path / "scratch").mkdir()
    command = [*COMMAND, "run", save(build(endless, samples.SHAPE)), "-o", out, *QUICK[:2]]
    environment = os.environ | {"TMPDIR": str(scratch)}
    heed = partial(signal.signal, number, signal.SIG_DFL)  # The tests may run under nohup.
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, preexec_fn=heed
    ) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        while not (child := children.read_text().strip()) or ticks_of(child) < 100:
            time.sleep(0.05)
        process.send_signal(number)
        assert process.stderr.read() == said
    assert process.returncode == 128 + number
    assert not Path("/proc", child).exists()
    assert not list(scratch.iterdir())
    assert not out.exists()


def test_a_huge_declared_tensor_under_a_cap_on_memory_and_time(save, out):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    def body(op, x):
        filled = op.TILE(op.FILL([1 << 20, 1 << 10], 1.0), [1, 1 << 10])
        return samples.gelu_chain(op, op.ADD(x, filled))

    result = spawn("run", save(build(body, (1 << 20, 1 << 20))), "-o", out, preexec_fn=cap)
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"the limit is" in result.stdout
    assert out.stat().st_size < 4096
