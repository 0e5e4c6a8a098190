"""circlepass verify"""

from __future__ import annotations

import click

from circlepass.cli import common
from circlepass.errors import ModelError


@click.command("verify")
@click.argument("first", type=common.FILE, metavar="A")
@click.argument("second", type=common.FILE, metavar="B")
@common.inputs_option
@common.runtime_option
@common.strict_option
def command(first: str, second: str, inputs: str | None, runtime: str | None, strict: bool) -> None:
    """Check that two models compute the same.

    Exits with 1 if they do not, and names the first tensor that differs.
    Exits with 2 if they cannot be run, since nothing is then shown.
    """
    from circlepass.formats import load_any
    from circlepass.report.text import verification_text
    from circlepass.verify.bundles import verify_files
    from circlepass.verify.verdict import require_proof

    a, b = load_any(common.source_of(first)), load_any(common.source_of(second))
    with common.progress("Verifying") as tell:
        result = verify_files(a, b, runtime, inputs, tell)
    if strict:
        require_proof(result)
    if result.status == "not_verified":
        raise ModelError(f"not verified. {' '.join(result.notes)}")
    common.say(verification_text(result))
