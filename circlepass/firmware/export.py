"""Checks that tflite-micro runs a model, and writes the sources for it."""

from __future__ import annotations

import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from circlepass import __version__
from circlepass.analysis.failure import MatchFailure
from circlepass.errors import ModelError, OutputError, UsageError
from circlepass.firmware import literals
from circlepass.firmware.resolver import registrations
from circlepass.firmware.self_test import SelfTest, self_test
from circlepass.formats import ModelSource, load_any, move_inside, stored_sizes, unchanged_source
from circlepass.ir import Model
from circlepass.ir.copying import copy_model
from circlepass.passes.legalize.declarations import StoredSizes
from circlepass.report.placement import Placement
from circlepass.runtime.samples import InputSource
from circlepass.targets.micro import kernels
from circlepass.targets.micro.arena import arena_of, variable_names
from circlepass.wording import counted

_REMEDY = "try `circlepass run --target micro` first"
_TEMPLATES = {".h": "model.h", ".cc": "model.cc", "_self_test.cc": "self_test.cc"}


@dataclass(frozen=True)
class Sources:
    files: dict[str, str]
    model_bytes: int
    arena_bytes: int
    operators: int
    test: SelfTest
    warnings: list[str]

    def write(self, folder: Path) -> None:
        """No file takes its place until all are written, since they only work together."""
        is_new = not folder.exists()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name in self.files:
                if (folder / name).is_dir():
                    raise OutputError(f"cannot write {folder / name}: it is a folder")
            with tempfile.TemporaryDirectory(prefix=".circlepass-", dir=folder) as drafts:
                for name, text in self.files.items():
                    Path(drafts, name).write_bytes(text.encode("ascii"))
                for name in self.files:
                    Path(drafts, name).replace(folder / name)
        except OSError as error:
            if is_new:
                with suppress(OSError):
                    folder.rmdir()
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise OutputError(f"cannot write into {folder}: {reason}") from None


def sources(source: ModelSource, stem: str, inputs: InputSource | None = None) -> Sources:
    """The files and the namespace are named after `stem`."""
    model = load_any(source)
    if not isinstance(model, Model):
        raise UsageError("this is a bundle, and tflite-micro runs only a single .tflite model")
    if model.format != "tflite":
        raise UsageError("tflite-micro does not read Circle files: use `circlepass convert` first")
    file = unchanged_source(model)
    assert file is not None
    warnings = _check(model)
    arena = arena_of(model)
    if arena.unknown:
        kinds = ", ".join(arena.unknown)
        raise ModelError(f"the arena is not known: {kinds} is malformed, or has compressed weights")
    name, calls, test = literals.identifier(stem), registrations(model), self_test(model, inputs)
    facts = {
        "name": name,
        "version": __version__,
        "data": bytes(file.data),
        "arena": arena.enough,
        "variables": len(variable_names(model)),
        "calls": calls,
        "graph": model.main,
        "sizes": stored_sizes(model.main),
        "test": test,
    }
    environment = _environment()
    files = {
        name + ending: environment.get_template(f"{template}.jinja").render(facts)
        for ending, template in _TEMPLATES.items()
    }
    return Sources(files, len(file.data), arena.enough, len(calls), test, warnings + test.warnings)


def _check(model: Model) -> list[str]:
    """Raise unless the reference kernels run the model rightly. Warn of what CMSIS-NN does not."""
    trial = copy_model(model)
    placement = Placement.settled(trial, replace(kernels.TARGET, limits=kernels.LIMITS))
    if placement.faults:
        reasons = dict.fromkeys(each.reason for each in placement.faults)
        raise ModelError(f"{'; '.join(reasons)}: {_REMEDY}")
    for value in filter(None, (*model.main.inputs, *model.main.outputs)):
        if value.dtype not in literals.C_TYPES:
            raise ModelError(f"{value.name!r} is {value.dtype.name.lower()}, which C++ lacks")
    try:
        if move_inside(trial):
            raise ModelError(f"tflite-micro does not find weights behind the flatbuffer: {_REMEDY}")
        if StoredSizes().apply(trial):
            raise ModelError(f"tflite-micro would use the file's wrong dynamic sizes: {_REMEDY}")
    except MatchFailure as failure:
        raise ModelError(failure.reason) from None
    faults = Counter(filter(None, map(kernels.TARGET.fault, trial.nodes())))
    return [f"{reason} ({counted(n, 'operator')}): {_REMEDY}." for reason, n in faults.items()]


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("circlepass.firmware"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["C_TYPES"] = literals.C_TYPES
    for each in (literals.quoted, literals.byte_rows, literals.number_rows, literals.number):
        environment.filters[each.__name__] = each
    return environment
