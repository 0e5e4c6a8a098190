"""Runs the command line, in this process or in one of its own."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
from click.testing import CliRunner

from circlepass.cli import main

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "circlepass"]


def invoke(*words, status=0, **keywords):
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False, **keywords)
    assert result.exit_code == status, result.output
    return result


def refusal(*words, status=2):
    """The one line with which the command turns the words down."""
    (line,) = invoke(*words, status=status).stderr.splitlines()
    return line


def spawn(*words, **keywords):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, cwd=ROOT, **keywords)


def valid(text, schema):
    """The JSON in `text`, which must fit the project's schema of that name."""
    document = json.loads(text)
    jsonschema.validate(
        document, json.loads((ROOT / "schema" / f"{schema}.schema.json").read_text())
    )
    return document
