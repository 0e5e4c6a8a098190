import inspect
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import circlepass
from circlepass import patterns
from tests.support import build, ops_of, samples
from tests.support.command import ROOT

MODEL = samples.gelu_model()


def test_the_public_interface_only_grows():
    assert {*circlepass.__all__} >= {"optimize", "load", "save", "assert_parity", "CirclepassError"}
    assert all(
        hasattr(module, name) for module in (circlepass, patterns) for name in module.__all__
    )
    assert list(inspect.signature(circlepass.optimize).parameters)[:11] == [
        *("source", "passes", "verify", "skip", "target", "inputs", "input_shapes"),
        *("runtime", "explain", "stop_after", "strict"),
    ]


def test_every_kind_of_source_gives_the_same_and_is_left_as_it_is(tmp_path, capfd):
    path = tmp_path / "model.tflite"
    path.write_bytes(MODEL)
    model = circlepass.load(path)
    sources = MODEL, bytearray(MODEL), path, str(path), model
    results = [circlepass.optimize(source, verify=source is model) for source in sources]
    assert len({result.data for result in results}) == 1
    assert "fuse_gelu" in str(results[0].report)
    circlepass.save(model, path)
    assert ops_of(path.read_bytes()) == ops_of(MODEL)
    results[0].save(path)
    assert path.read_bytes() == results[0].data
    assert capfd.readouterr() == ("", "")


def test_no_passes_change_nothing():
    result = circlepass.optimize(MODEL, passes=[])
    assert result.data == MODEL
    assert not result.report.changed


@pytest.mark.parametrize(
    "arguments",
    [
        {"source": 3},
        {"source": b""},
        {"passes": ["nonsense"]},
        {"passes": [3]},
        {"passes": 3},
        {"passes": [patterns.Pattern]},
        {"target": "abacus"},
        {"runtime": "abacus"},
        {"stop_after": -1},
    ],
)
def test_bad_arguments_raise_our_own_errors(arguments):
    with pytest.raises(circlepass.CirclepassError):
        circlepass.optimize(**{"source": MODEL} | arguments)


def test_several_threads_at_once():
    shared = circlepass.load(MODEL)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(circlepass.optimize, [shared, shared, MODEL, MODEL]))
    assert len({result.data for result in results}) == 1
    assert {result.report.verification.status for result in results} == {"verified"}


SCRIPT = """
import asyncio, io, sys, circlepass
print("started")
async def cell():  # As in a notebook: inside an event loop, and with streams that are no files.
    sys.stdin = sys.stdout = sys.stderr = io.StringIO()
    return circlepass.optimize("examples/bert.tflite", ["fuse_gelu"]).report.verification.status
print(asyncio.run(cell()), file=sys.__stdout__)
"""


@pytest.mark.parametrize("as_file", [True, False])
def test_without_a_main_guard_and_without_a_script_file(as_file, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    words = [tmp_path / "script.py"] if as_file else ["-c", SCRIPT]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, *words], cwd=ROOT, env=environment, text=True)
    assert output == "started\nverified\n"


def test_assert_parity():
    circlepass.assert_parity(MODEL, circlepass.optimize(MODEL, verify=False).data)
    with pytest.raises(AssertionError, match="differs"):
        circlepass.assert_parity(MODEL, samples.gelu_model(count=1))
    unknown = build(lambda op, x: op.call("CUSTOM:Unknown", x, like=x), (1,))
    with pytest.raises(AssertionError, match="could not be shown"):
        circlepass.assert_parity(unknown, unknown)


def test_a_pass_of_ones_own_as_a_class_and_as_an_entry_point(tmp_path, monkeypatch):
    own = runpy.run_path(ROOT / "examples" / "own_pass.py")["SigmoidForTanh"]
    report = circlepass.optimize(MODEL, [own]).report
    assert report.rewrites_by_pass == {"sigmoid_for_tanh": 2}
    assert report.verification.status == "verified"
    (info := tmp_path / "own-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: own\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[circlepass.passes]\nno_tanh = own_pass:SigmoidForTanh\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert circlepass.optimize(MODEL, ["no_tanh"], False).report.rewrites_by_pass == {"no_tanh": 2}
    assert ops_of(circlepass.optimize(MODEL, verify=False).data)["TANH"] == 2


def test_a_lossy_pass_says_what_was_and_was_not_checked():
    def body(op, x):
        return samples.gelu_chain(op, op.FAKE_QUANT(x, min=-1.0, max=1.0, num_bits=8))

    data = build(body, samples.SHAPE)
    assert "FAKE_QUANT" in circlepass.optimize(data, verify=False).report.after.operators
    report = circlepass.optimize(data, ["remove_fakequant", "fuse_gelu"]).report
    assert (report.verification.status, report.verification.regions_checked) == (
        "partly_verified",
        1,
    )
    assert "outputs move by up to" in report.verification.notes[0]
    assert "remove_fakequant is lossy" in report.notes[0]
