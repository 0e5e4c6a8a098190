"""circlepass export"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from circlepass.cli import common
from circlepass.errors import UsageError
from circlepass.wording import counted

if TYPE_CHECKING:
    from circlepass.firmware.export import Sources


@click.command("export")
@click.argument("model", type=common.FILE, metavar="IN")
@click.option("-o", "--output", type=common.FILE, required=True, metavar="FOLDER")
@common.inputs_option
def command(model: str, output: str, inputs: str | None) -> None:
    """Write C++ sources that run a model in tflite-micro.

    They hold the model, a resolver with just its operators, the arena's size and a self-test.
    With --inputs, the self-test runs the first sample.
    """
    from circlepass.firmware.export import sources
    from circlepass.report.text import line

    if output == common.STREAM:
        raise UsageError("export writes several files: name a folder")
    with common.progress("Exporting"):
        result = sources(common.source_of(model), Path(model).stem, inputs)
        result.write(Path(output))
    warnings = [line(f"Warning: {each}", "yellow") for each in result.warnings]
    common.say([*map(line, _summary(result, output)), *warnings])


def _summary(result: Sources, folder: str) -> Iterator[str]:
    yield f"Wrote {', '.join(result.files)} into {folder}"
    kinds = f"{counted(result.operators, 'kind')} of operator"
    yield f"The model has {result.model_bytes:,} bytes and {kinds}."
    yield f"Its arena has {result.arena_bytes:,} bytes."
    test = result.test
    if test.source is None:
        yield "Only the NPU can run it, so the self-test has no outputs to compare."
        return
    tolerance = max((each.tolerance for each in test.outputs), default=0)
    closeness = f"to within {tolerance:.2g}" if tolerance else "exactly"
    yield f"The self-test expects the outputs of {test.source}, {closeness}."
