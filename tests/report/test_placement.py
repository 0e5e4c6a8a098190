import pytest

import circlepass
from circlepass.ir import DType
from tests.support import build, tensor
from tests.support.command import invoke, refusal, valid
from tests.support.samples import SHAPE

WIDE = build(lambda op, x: op.ADD(op.MUL(op.NEG(x), 1), x), tensor(SHAPE, DType.INT64))
MICRO = "--target", "micro", "--runtime", "litert"


def test_a_run_ends_with_what_the_target_refuses(tmp_path):
    (path := tmp_path / "in").write_bytes(WIDE)
    reports = "--report", tmp_path / "r.json", "--report", tmp_path / "r.html"
    for words, status in ((("-o", tmp_path / "out", *reports), 0), (["--check"], 1)):
        said = invoke("run", path, *MICRO, *words, status=status).stdout.splitlines()
        assert "micro cannot run ADD on int64 (1 operator left" in "".join(said)
        assert status or said[-1].startswith("micro cannot run the result. Verified in litert")
    report = valid((tmp_path / "r.json").read_text(), "report")
    assert report["obstacles"] + report["advice"] == said[-3:]
    assert (report["placement"]["after"]["runs"], report["estimated_speedups"]) == ("no", [])
    assert 'title="1 NEG, 1 ADD"' in (tmp_path / "r.html").read_text()


def test_strict_refuses_a_result_that_the_target_does_not_run(tmp_path):
    (path := tmp_path / "in").write_bytes(WIDE)
    words = "run", path, "-o", tmp_path / "out", "--strict"
    assert "strict, and micro cannot run NEG" in refusal(*words, *MICRO, status=1)
    assert not (tmp_path / "out").exists()
    invoke(*words)


def test_strict_holds_for_the_default_target_too():
    data = build(lambda op, x: op.call("CUSTOM:Unknown", x, like=x), SHAPE)
    with pytest.raises(circlepass.MismatchError, match="litert has no Unknown"):
        circlepass.optimize(data, strict=True)
