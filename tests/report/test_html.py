import os
import re
import shutil
import subprocess

import pytest

import circlepass
from tests.support import build, samples

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
HOSTILE = "<script>document.title='taken'</script>\x1b[31m\udcff"


def page_of(data, path, **keywords):
    circlepass.optimize(data, ["fuse_gelu"], explain=True, **keywords).report.save(path)
    return path.read_text()


@pytest.fixture
def hostile_model():
    def body(op, x):
        fused, missed = samples.gelu_chain(op, x), samples.gelu_chain(op, x, 0.7)
        fused.name = HOSTILE
        return fused, op.call(f"CUSTOM:{HOSTILE}", missed, like=x)

    return build(body, samples.SHAPE)


def test_the_page_stands_alone_and_names_stay_text(hostile_model, tmp_path):
    page = page_of(hostile_model, tmp_path / "report.html")
    assert not re.search(r"<script|\x1b|src=|href=|url\(|https?:", page)
    assert "&lt;script&gt;" in page
    assert "GELU needs 0.7071" in page


def test_the_page_stays_small_on_a_large_model(tmp_path):
    page = page_of(samples.gelu_model(count=900), tmp_path / "report.html", verify=False)
    assert "900 times" in page
    assert "700 more" in page
    assert len(page) < 50_000


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_in_a_browser(hostile_model, tmp_path):
    page_of(hostile_model, tmp_path / "report.html")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = [BROWSER, *flags, "--dump-dom", (tmp_path / "report.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>circlepass report</title>" in dom
    assert "<script" not in dom
    before, after = (re.findall(r"<text[^>]*>([^<]*)", svg) for svg in dom.split("<svg")[1:])
    assert before == ["[2, 8]", "MUL 0.70711", "Erf", "ADD 1", "MUL", "MUL 0.5"]
    assert after == ["[2, 8]", "GELU"]
