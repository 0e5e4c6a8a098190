"""The manual's commands and code run, in the order in which each page gives them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import ROOT
from tools import list_passes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Blocks marked `console` install or take minutes, and CI's own steps stand for them."""
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))


def run_in_a_clone(command, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("page", "language"),
    [(page, language) for page in PAGES for language in ("sh", "python") if blocks(page, language)],
    ids=lambda each: getattr(each, "name", each),
)
def test_examples_in_the_manual_run(page, language, tmp_path):
    program = ["bash", "-euc"] if language == "sh" else [sys.executable, "-c"]
    run_in_a_clone([*program, blocks(page, language)], tmp_path)


def test_the_keras_example_runs(tmp_path):
    output = run_in_a_clone([sys.executable, "examples/convert_keras.py"], tmp_path)
    assert re.search(r"GELU +0 +1", output)
    assert "Verified" in output


def test_the_list_of_passes_is_current():
    assert (ROOT / "docs" / "passes.md").read_text() == list_passes.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
