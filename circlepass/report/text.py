"""Reports for a terminal. Text from a model is never read as markup or as an escape code."""

from __future__ import annotations

import io
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from circlepass.report import interface
from circlepass.report.comparison import FIGURE_HEADERS, LAYER_HEADERS, OUTPUT_HEADERS, Comparison
from circlepass.report.placement import RUNS, Fault
from circlepass.runtime.child import DESTINATIONS
from circlepass.wording import by_name, counted, printable

if TYPE_CHECKING:
    from circlepass.report.quantization import Quantized
    from circlepass.report.report import Report
    from circlepass.verify.verdict import Verification

_LINE_WIDTH, _LEAST_NAME_WIDTH = 100, 24
_STATES = {"rewritten": "rewritten", "already_best": "already in the best form", "left": "left"}


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> Table:
    """The first `left` columns hold words, and the others numbers."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, header in enumerate(headers):
        result.add_column(
            line(header), justify="left" if place < left else "right", overflow="fold"
        )
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else _cell(cell) for cell in row))
    return result


def _cell(item: object) -> Text:
    return line(f"{item:,}" if isinstance(item, int) else "" if item is None else str(item))


def show(console: Console, parts: Iterable[RenderableType]) -> None:
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


def plain(parts: Iterable[RenderableType]) -> str:
    buffer = io.StringIO()
    show(Console(file=buffer, color_system=None, width=100, force_jupyter=False), parts)
    return buffer.getvalue()


def report_text(report: Report) -> Iterator[RenderableType]:
    yield from (table(["", "before", "after"], gains(report)), Text())
    if report.rewrites:
        yield from (table(["pass", "rewrites"], report.rewrites_by_pass.items()), Text())
    before, after = Counter(report.before.operators), Counter(report.after.operators)
    kinds = [(k, before[k], after[k]) for k in sorted(before | after) if before[k] != after[k]]
    if kinds:
        yield from (table(["operator", "before", "after"], kinds), Text())
    if report.interface:
        ports = table(interface.HEADERS, (each.row() for each in report.interface), left=3)
        yield from (ports, line(interface.FORMULA), Text())
    yield from map(line, site_lines(report))
    yield from near_miss_text(report)
    yield from (line(note, "yellow") for note in report_notes(report))
    yield from obstacle_text(report)
    if report.quantization and report.comparison:
        yield from quantization_text(
            report.quantization, report.comparison, report.verification, failure(report)
        )
    else:
        yield from verification_text(report.verification, failure(report))


def quantization_text(
    quantized: Quantized, comparison: Comparison, rewrites: Verification, failure: str
) -> Iterator[RenderableType]:
    yield from (line(f"Warning: {warning}", "yellow") for warning in rewrites.warnings)
    yield line(f"The rewrites before and after quantizing: {rewrites.status.replace('_', ' ')}.")
    yield from (Text(), table(["precision", "layers", "weights"], quantized.by_precision()), Text())
    yield from comparison_text(comparison)
    yield line(failure + quantized.verdict(), "yellow" if failure else "green")


def comparison_text(comparison: Comparison) -> Iterator[RenderableType]:
    if layers := comparison.layer_rows():
        yield from (table(LAYER_HEADERS, layers, left=4), Text())
    yield from (table(FIGURE_HEADERS, comparison.rows()), Text())
    yield from (table(OUTPUT_HEADERS, (each.row() for each in comparison.outputs)), Text())
    yield from map(line, comparison.notes)
    yield from (line(f"Warning: {warning}", "yellow") for warning in comparison.warnings)


def gains(report: Report) -> Iterator[tuple[str, int | str, int | str]]:
    """What the user has of the run: each figure with its name, before and after."""
    before, after = report.before, report.after
    yield f"runs on {report._runtime or report.target}", RUNS[before.runs], RUNS[after.runs]
    for name, each in report.models or [("", report)]:
        which = f" of {name}" * (len(report.models) > 1)
        if ratios := [f"{ratio:.2f}x" for ratio in sorted(each.estimated_speedups)]:
            span = " to ".join(dict.fromkeys((ratios[0], ratios[-1])))
            yield f"estimated speed{which}", "1.00x", span
        for label, old, new in each.footprint.rows() if each.footprint else ():
            yield label + which, "-" if old is None else old, "-" if new is None else new
        if report.models:
            yield f"bytes of {name}", each.before.bytes, each.after.bytes
    yield "size in bytes", before.bytes, after.bytes
    yield "all operators", sum(before.operators.values()), sum(after.operators.values())


def listed(faults: Sequence[Fault], but: Sequence[Fault] = ()) -> str:
    """The faults that `but` lacks, as in "2 ADD on int64". Those at the edges are no obstacle."""
    counts, known = Counter[str](), {each.reason for each in but}
    for each in faults:
        if each.effect != "at_edge" and each.reason not in known:
            form = each.reason.partition(f" {each.operator}")[2].partition(", and ")[0]
            wrong = " (miscomputed)" * (each.effect == "miscomputed")
            counts[each.operator + form + wrong] += each.count
    return "; ".join(f"{count} {form}" for form, count in counts.items())


def failure(report: Report) -> str:
    """How the last line starts, if the result is not what the user asked for."""
    name, runs = report._runtime, report.after.runs
    if name and runs in ("no", "once_quantized") and report.obstacles:
        return f"{name} cannot run the result{' until it is quantized' * (runs != 'no')}. "
    # What the real runtime did counts for more than the tables.
    if report.verification.fails_in:
        return f"The result does not run in {report.verification.fails_in}. "
    if report.verification.wrong_in:
        return f"The result is wrong in {report.verification.wrong_in}. "
    for _, each in report.models or [("", report)]:
        if each.footprint and each.footprint.after.error:
            return f"{each.footprint.tool} fails on the result. "
    if not name or not report.obstacles:
        return ""
    if runs == "wrongly":
        return f"{name} may compute the result wrongly. "
    avoided = listed([each for each in report.after.faults if each.effect == "avoided"])
    return avoided and f"The result still holds {avoided}. "


def obstacle_text(report: Report) -> Iterator[Text]:
    yield from (line(each, "yellow") for each in report.obstacles)
    yield from (line(each, "bold") for each in suggestion_lines(report))
    yield from map(line, report.advice)


def suggestion_lines(report: Report) -> list[str]:
    target = report._runtime or report.target
    if report.models:
        return by_name((n, s.sentence(target)) for n, m in report.models for s in m.suggestions)
    return [each.sentence(target) for each in report.suggestions]


def report_notes(report: Report) -> Iterator[str]:
    if gone := listed(report.before.faults, but=report.after.faults):
        yield f"No longer in the way on {report._runtime or report.target}: {gone}."
    if edges := [f"{f.count} {f.operator}" for f in report.after.faults if f.effect == "at_edge"]:
        yield f"Left to the CPU, since inputs and outputs stay as they are: {', '.join(edges)}."
    yield from (f"Input {n!r} now has the shape {s}." for n, s in report.input_shapes.items())
    yield from (note for note in report.notes if note not in report.obstacles)
    if parts := "; ".join(f"{part} ({size:,} bytes)" for part, size in report.stripped.items()):
        yield f"Left out to make the file smaller: {parts}."
    for _, each in report.models or [("", report)]:
        for remark in each.footprint.remarks() if each.footprint else ():
            error = remark.partition(": ")[2][:60]  # The check may have met the same one.
            if not (error and error in "".join(each.verification.warnings)):
                yield remark
    if kinds := ", ".join(report.new_operators):
        yield f"New kinds of operator: {kinds}. Firmware with a fixed list must register them."
    if (change := report.oldest_runtime).rose:
        start = f" from {change.before.version}" if change.before else ""
        hint = " For LiteRT, `--oldest-runtime` sets a limit (2.5 or later)."
        yield f"The oldest runtime for this file rises{start} to {change.after}.{hint}"


def near_miss_text(report: Report) -> Iterator[Text]:
    tensors: dict[tuple[str, str], list[str]] = {}
    for miss in report.near_misses:
        tensors.setdefault((miss.pass_name, miss.reason), []).append(str(miss.tensor))
    for (name, reason), (first, *others) in tensors.items():
        more = f" and {len(others):,} more" * bool(others)
        yield from (line(each, "yellow") for each in _fitted(name, printable(first), more, reason))


def _fitted(name: str, tensor: str, more: str, reason: str) -> list[str]:
    """The reason goes below if it would leave too little of the tensor's name."""
    room = _LINE_WIDTH - len(f"{name}: {more}:")
    if (beside := room - len(f" {reason}")) >= min(len(tensor), _LEAST_NAME_WIDTH):
        return [f"{name}: {_end_of(tensor, beside)}{more}: {reason}"]
    below = textwrap.wrap(reason, _LINE_WIDTH, initial_indent="  ", subsequent_indent="  ")
    return [f"{name}: {_end_of(tensor, max(room, _LEAST_NAME_WIDTH))}{more}:", *below]


def _end_of(name: str, width: int) -> str:
    """Converters put the path first, and join the names of all that they fused."""
    return name if len(name) <= width else f"…{name[1 - width :]}"


def site_lines(report: Report) -> Iterator[str]:
    for kind, total in Counter(site.kind for site in report.sites).items():
        states = Counter(site.state for site in report.sites if site.kind == kind)
        parts = ", ".join(f"{count} {_STATES[state]}" for state, count in states.items())
        yield f"{kind}: {counted(total, 'site')}, {parts}"


def verdict(result: Verification) -> str:
    """The last line of a run."""
    if result.status == "unchanged":
        return "Nothing changed, so there is nothing to verify."
    if result.status == "skipped":
        return "Not verified: the check was turned off, so the outputs were not compared."
    if result.status == "not_verified":
        return f"Not verified: {_movement(result)}."
    counts = {"run": result.trials, "region": result.regions_checked}
    extent = ", ".join(counted(count, what) for what, count in counts.items() if count)
    has_doubts = len(result.warnings) > len(result.left_out)
    status = "Equal where compared" if has_doubts else result.status.replace("_", " ").capitalize()
    kernels = " and ".join(result.kernels)
    is_shipped = result.runtime in (*DESTINATIONS, "onert") and result.runtime != kernels
    where = f"{'litert' if is_shipped else result.runtime} ({kernels} kernels, {extent})"
    return f"{status} in {where}{f' and {result.runtime}' * is_shipped}: {_movement(result)}."


def _movement(result: Verification) -> str:
    largest, share = result.output_change, result.changed_share
    if largest is None:
        moved = "how far the outputs moved could not be measured"
    elif not largest:
        moved = "the outputs did not move"
    else:
        changed = f", and {100 * share:.3g}% of one output changed" if share else ""
        steps, others = result.quantized_change, result.unquantized_change
        amounts = [f"{steps:g} quantization step{'s' * (steps != 1)}"] if steps else []
        amounts += [f"{others:.3g}{' where not quantized' * bool(steps)}"] if others else []
        moved = f"the outputs moved by up to {', or '.join(amounts)}{changed}"
    if result.method != "float_twin":
        return moved
    before, after = result.twin_distance_before, result.twin_distance_after
    return f"{moved}; their distance from the float reference went from {before:.2g} to {after:.2g}"


def verification_text(result: Verification, failure: str = "") -> Iterator[Text]:
    yield from map(line, result.notes)
    yield from (line(f"Warning: {warning}", "yellow") for warning in result.warnings)
    style = {"verified": "green", "unchanged": ""}.get(result.status, "yellow")
    yield line(failure + verdict(result), "yellow" if result.warnings or failure else style)
