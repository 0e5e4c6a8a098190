from tests.support import build, samples
from tests.support.command import invoke, valid

RISE = "rises from 1.14.0 to TensorFlow Lite 2.9.0, for GELU."


def test_every_report_says_that_gelu_needs_a_newer_runtime(model, out, tmp_path):
    page, data = tmp_path / "report.html", tmp_path / "report.json"
    result = invoke("run", model, "-o", out, "--no-verify", "--report", page, "--report", data)
    assert RISE in result.stdout
    assert RISE in page.read_text()
    report = valid(data.read_text(), "report")["oldest_runtime"]
    assert report["rose"]
    assert report["before"] == {"version": "1.14.0", "operators": ["TANH"]}
    assert report["after"] == {"version": "2.9.0", "operators": ["GELU"]}
    facts = valid(invoke("inspect", out, "--json").stdout, "inspect")
    assert facts["oldest_runtime"] == report["after"]
    assert "Oldest runtime: TensorFlow Lite 2.9.0, for GELU" in invoke("inspect", out).stdout


def test_nothing_is_said_where_the_file_needed_more_already_or_is_circle(save, out):
    needs_2_10 = build(lambda op, x: samples.gelu_chain(op, op.ATAN2(x, x)), samples.SHAPE)
    for data in (needs_2_10, samples.gelu_model("circle")):
        text = invoke("run", save(data), "-o", out, "--no-verify", "--pass", "fuse_gelu").stdout
        assert "GELU" in text
        assert "oldest runtime" not in text
