"""ONE's .cfg files, and the order in which settings count."""

from __future__ import annotations

import configparser
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from circlepass.cli.luci import switches
from circlepass.errors import UsageError

_OFF = ("false", "0", "n")
"""As in ONE, anything else turns a switch on."""


def read_section(path: Path, section: str) -> dict[str, str]:
    """The section's settings. Those of [Environment] are exported."""
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"))
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    try:
        text = str(from_bytes(path.read_bytes()).best() or "")
        # configparser takes an indented line for the rest of the value above it.
        parser.read_string("\n".join(line.strip() for line in text.splitlines()), str(path))
        sections = {name.strip().lower(): parser[name] for name in parser.sections()}
        if section not in sections:
            raise UsageError(f"{path} has no section [{section}]")
        os.environ.update(sections.get("environment", {}))
        return {key.lower(): text.strip("\"'") for key, text in sections[section].items()}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (configparser.Error, ValueError) as error:
        raise UsageError(f"{path} is malformed: {' '.join(str(error).split())}") from None


def group(name: str, command: str) -> dict[str, str]:
    """O1, or a file in the `optimization` folder of this installation or of ONE's."""
    if name == "1":
        return dict.fromkeys(switches.O1, "True")
    folders = [Path(sys.prefix, "optimization")]
    if theirs := shutil.which(command):
        folders.append(Path(theirs).resolve().parent.parent / "optimization")
    files = {path.stem: path for each in reversed(folders) for path in each.glob("O*.cfg")}
    if f"O{name}" not in files:
        raise UsageError(
            f"there is no optimization group O{name}, only {', '.join(sorted({'O1', *files}))}: "
            f"put O{name}.cfg in {' or '.join(map(str, folders))}"
        )
    return read_section(files[f"O{name}"], command)


def merged(
    command_line: Mapping[str, object], layers: Sequence[Mapping[str, str]]
) -> dict[str, object]:
    """The first setting that is not empty wins."""
    settings = dict(command_line)
    for key, given in command_line.items():
        text = next((layer[key] for layer in layers if layer.get(key)), None)
        if text is not None and not given:
            settings[key] = text.lower() not in _OFF if given is False else text
    return settings
