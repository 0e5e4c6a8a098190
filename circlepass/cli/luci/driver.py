"""The work behind both commands, from luci's options."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from circlepass.cli import common
from circlepass.cli.luci import switches
from circlepass.errors import CirclepassError, ModelError, UsageError
from circlepass.formats import load
from circlepass.formats.provenance import add_provenance
from circlepass.ir import Model
from circlepass.passes.canonicalize.folding.sparsify import Sparsify
from circlepass.passes.convert.interface.outputs import ChangeOutputs
from circlepass.pipeline import Job, run_job
from circlepass.report import Report
from circlepass.rewrite import Pass
from circlepass.rewrite.registry import PassLike
from circlepass.targets.luci import ANY_TARGET

UNREADABLE, FAILED = 1, 255


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    for name in sorted(switches.PASSES | switches.INTERFACE_PASSES):
        parser.add_argument(f"--{name}", action="store_true")
    parser.add_argument("--change_outputs", metavar="A,B", help="make these tensors the outputs")
    parser.add_argument("-V", "--verbose", action="store_true", help="print the report")


def optimize(options: argparse.Namespace, log: Callable[[str], None]) -> int:
    """Return luci's exit status."""
    settings = vars(options)
    try:
        model = load(options.input)
    except ModelError as error:
        log(f"ERROR: {error}")
        return UNREADABLE
    try:
        report = _run(model, options)
    except CirclepassError as error:
        log(f"ERROR: {error}")
        return FAILED
    if options.verbose:
        for line in str(report).splitlines():
            log(line)
    elif not settings.get("mute_warnings"):
        check = report.verification
        losses = {f"{each.pass_name} is lossy: {each.lossy}." for each in report.rewrites}
        warnings = [note for note in report.notes if note not in losses]
        if check.status in ("not_verified", "partly_verified"):
            warnings.append(f"{check.status.replace('_', ' ')}. {' '.join(check.notes)}")
        for warning in warnings:
            log(f"WARNING: {warning}")
    return 0


def _run(model: Model, options: argparse.Namespace) -> Report:
    if options.generate_profile_data:
        add_provenance(model)
    verify = not vars(options).get("disable_validation")
    with common.progress("Rewriting") as tell:
        job = Job(
            _passes(options), target=ANY_TARGET, verify=verify, declares_shapes=True, progress=tell
        )
        packed, report = run_job(model, job)
        common.deliver(packed, options.output)
    return report


def _passes(options: argparse.Namespace) -> list[PassLike]:
    settings = vars(options)
    names = {name for name in switches.PASSES | switches.INTERFACE_PASSES if settings[name]}
    if "convert_nchw_to_nhwc" in names:
        names |= {name for name in switches.PASSES if name.startswith("resolve_")}
    else:
        names -= {"nchw_to_nhwc_input_shape", "nchw_to_nhwc_output_shape"}
    names |= {"remove_dead_code", "narrow_paddings"}
    if not settings.get("exp_disable_sep_transposeconv_actfunc"):
        names.add("split_tconv_activation")
    passes: list[PassLike] = [*sorted(names)]
    if options.change_outputs:
        edit = ChangeOutputs([name.strip() for name in options.change_outputs.split(",")])
        passes.append(Pass("change_outputs", "", edit, changes_interface=True))
    if settings.get("sparsify_tensor"):
        passes.append(Pass("sparsify_tensor", "", _sparsify(options)))
    return passes


def _sparsify(options: argparse.Namespace) -> Sparsify:
    def numbers(flag: str) -> tuple[int, ...]:
        text = vars(options)[f"sparsify_{flag}"]
        try:
            return tuple(map(int, (text or "").split(",")))
        except ValueError:
            raise UsageError(f"--sparsify_{flag} needs a list of integers") from None

    formats = tuple(each.strip() for each in options.sparsify_format.split(","))
    order, blocks = numbers("traversal_order"), numbers("block_size")
    return Sparsify(options.sparsify_tensor, order, formats, blocks, numbers("block_map"))
