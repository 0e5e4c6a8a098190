"""The Python interface. It raises subclasses of CirclepassError, and never prints or exits."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from circlepass.errors import MismatchError, UsageError
from circlepass.formats import ModelSource, Packed, load, load_any, save, write_file
from circlepass.ir import Model
from circlepass.pipeline import Job, run_job
from circlepass.pipeline.limits import read_limit
from circlepass.quantizer.comparison import compare_job
from circlepass.quantizer.job import Budget, quantize_job
from circlepass.quantizer.measuring import Metric
from circlepass.report import Report
from circlepass.report.comparison import Comparison
from circlepass.rewrite.registry import PassLike
from circlepass.runtime.samples import InputSource
from circlepass.targets.target import Target
from circlepass.verify.bundles import verify_files
from circlepass.verify.verdict import require_proof

__all__ = [
    "Model",
    "Report",
    "Result",
    "assert_parity",
    "compare",
    "load",
    "optimize",
    "quantize",
    "save",
]


class Result:
    """The rewritten model, and the report on it."""

    def __init__(self, packed: Packed, report: Report) -> None:
        self._packed = packed
        self.report = report

    @cached_property
    def data(self) -> bytes:
        """The new file's bytes, made on first use."""
        return self._packed.to_bytes()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stream the new file to `path`, where it appears whole or not at all."""
        write_file(Path(path), self._packed.chunks())


def optimize(
    source: ModelSource | Model,
    passes: Iterable[PassLike] | None = None,
    verify: bool = True,
    *,
    skip: Iterable[PassLike] = (),
    target: str | os.PathLike[str] | Target | None = None,
    inputs: InputSource | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    runtime: str | None = None,
    explain: bool = False,
    stop_after: int | None = None,
    strict: bool = False,
    also: Iterable[PassLike] = (),
    oldest_runtime: str | None = None,
    avoid: Iterable[str] = (),
    input_type: str | None = None,
    output_type: str | None = None,
    max_arena: int | str | None = None,
    max_size: int | str | None = None,
) -> Result:
    """Rewrite a model, and check in the interpreter that it still computes the same.

    `source` is bytes, a path or a Model, and is left as it is. `passes` holds names and Pattern
    classes; None stands for the default pipeline. The keywords are the options of
    `circlepass run`. Raises MismatchError if the results differ, and BudgetError if a limit on the
    arena or the size cannot be met.
    """
    job = Job(
        passes=None if passes is None else _listed(passes),
        also=_listed(also),
        skip=_listed(skip),
        target=os.fspath(target) if isinstance(target, os.PathLike) else target,
        avoid=[avoid] if isinstance(avoid, str) else list(avoid),
        oldest_runtime=oldest_runtime,
        verify=verify,
        inputs=inputs,
        input_shapes=input_shapes or {},
        runtime=runtime,
        explain=explain,
        suggests=True,
        stop_after=stop_after,
        input_type=input_type,
        output_type=output_type,
        strict=strict,
        max_arena=read_limit("max_arena", max_arena),
        max_size=read_limit("max_size", max_size),
    )
    with np.errstate(all="ignore"):  # Models overflow, and the checks look at the values.
        return Result(*run_job(source, job))


def quantize(
    source: ModelSource | Model,
    *,
    inputs: InputSource,
    min_snr: float | None = None,
    max_size: int | None = None,
    max_arena: int | str | None = None,
    metric: Metric | None = None,
    target: str | os.PathLike[str] | Target | None = None,
    oldest_runtime: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    skip: Iterable[PassLike] = (),
    avoid: Iterable[str] = (),
    verify: bool = True,
    strict: bool = False,
    input_type: str | None = None,
    output_type: str | None = None,
) -> Result:
    """Quantize a float model to a budget, which is measured on samples that are held out.

    `min_snr`, in dB, asks for the fastest file that reaches it, and `max_size`, in bytes, for the
    most faithful one that fits. `metric(expected, actual)` stands in for the SNR: it takes two
    lists with a mapping of outputs for each sample, and returns a score of which more is better.
    The other keywords are those of `optimize`. Raises BudgetError if the budget cannot be met.
    """
    job = Job(
        skip=_listed(skip),
        target=os.fspath(target) if isinstance(target, os.PathLike) else target,
        avoid=[avoid] if isinstance(avoid, str) else list(avoid),
        oldest_runtime=oldest_runtime,
        verify=verify,
        input_shapes=input_shapes or {},
        strict=strict,
        input_type=input_type,
        output_type=output_type,
        max_arena=read_limit("max_arena", max_arena),
    )
    with np.errstate(all="ignore"):
        return Result(*quantize_job(source, inputs, Budget(min_snr, max_size, metric), job))


def compare(
    reference: ModelSource | Model,
    other: ModelSource | Model,
    *,
    inputs: InputSource,
    target: str | os.PathLike[str] | Target | None = None,
) -> Comparison:
    """Measure what quantizing the float model `reference` to `other` cost, on real samples."""
    job = Job(target=os.fspath(target) if isinstance(target, os.PathLike) else target)
    return compare_job(reference, other, inputs, job)


def assert_parity(
    before: ModelSource | Model,
    after: ModelSource | Model,
    *,
    inputs: InputSource | None = None,
    runtime: str | None = None,
    strict: bool = False,
) -> None:
    """For test suites: raise an AssertionError unless both models run, and agree.

    A narrower interface draws a UserWarning, or with `strict` the error too.
    """
    with np.errstate(all="ignore"):
        result = verify_files(load_any(before), load_any(after), runtime, inputs)
    if result.status != "verified":
        raise MismatchError(f"parity could not be shown. {' '.join(result.notes)}")
    if strict:
        require_proof(result)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)


def _listed(passes: Iterable[PassLike]) -> list[PassLike]:
    if isinstance(passes, str | type):
        return [passes]
    if not isinstance(passes, Iterable):
        raise UsageError(f"passes are given in a list, not as {passes!r}")
    return list(passes)
