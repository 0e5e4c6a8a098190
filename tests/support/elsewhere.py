"""Judges a rewrite in the runtimes that a .tflite file may meet when no target is given."""

import re
from typing import NamedTuple

import numpy as np

from circlepass.formats import load, pack
from circlepass.rewrite.size_checks import is_size_check
from tests.support.parity import random_inputs, run_passes
from tests.support.random_graphs import random_model
from tests.support.runtimes import Refused, run_all

RUNTIMES = ("gpu", "android", "android tasks", "2.14", "2.14 plain")
GPUS = RUNTIMES[:3]

_CODES = np.int8, np.uint8, np.int16
_TOLERANCE, _QUANTIZED = 1e-3, 0.03
"""Of an output's largest magnitude, or of 1. Runtimes round quantized models each in its own way,
so there a rewrite is judged by whether the error grows."""


class Standing(NamedTuple):
    """How one model fares in one runtime."""

    error: float
    """Against LiteRT's plain kernels on the same file. Infinite if it does not run. NaN if its
    values cannot be seen: MediaPipe passes none to or from what the delegate leaves to the CPU."""
    refusals: tuple[str, ...] = ()
    """Why it does not run, or why the GPU leaves operators to the CPU."""
    gives_codes: bool = False
    """Then an error of _TOLERANCE stands for _QUANTIZED of the codes' range."""
    on_gpu: int = 0
    on_cpu: int = 0
    """The numbers of operators, where the GPU does not take all."""
    order: tuple[int, ...] = ()
    """Which output comes at each place. MediaPipe's tasks have an order of their own."""

    @property
    def is_right(self):
        return self.error <= (2 * _TOLERANCE if self.gives_codes else _QUANTIZED)

    @property
    def is_whole(self):
        return not self.refusals


def standings(runtime, jobs, run=run_all):
    """A Standing for each (data, inputs), or None where LiteRT itself cannot run it."""
    expected = run("litert", jobs)
    found = iter(run(runtime, [j for j, e in zip(jobs, expected, strict=True) if _ran(e)]))
    judge = _in_any_order if runtime == "android tasks" else standing
    results = [judge(each, next(found)) if _ran(each) else None for each in expected]
    if runtime == "android":
        return [_unseen(each, job[1]) for each, job in zip(results, jobs, strict=True)]
    return results


def _unseen(found, inputs):
    if not (found and found.on_cpu):
        return found
    # OpenGL starts on a batch, and computes only its first element. Apps' delegates, unlike
    # MediaPipe's, take quantized operators, and so have other partitions.
    has_batch = any(each.shape[:1] != (1,) for each in inputs)
    is_quantized = "QUANTIZE: Operation is not supported." in found.refusals
    return found._replace(error=np.inf if has_batch or is_quantized else np.nan)


def _ran(result):
    return not isinstance(result, Refused)


def standing(expected, found):
    if not _ran(found):
        complaints = [
            line for line in str(found).splitlines() if not re.match("INFO|I0|WARN|└", line)
        ]
        return Standing(np.inf, tuple(complaints) or ("it crashed",))
    listed = re.search(r"not supported by GPU delegate:\n(.*?)\n(\d+|No) op", found.log, re.DOTALL)
    errors = [_error(old, new) for old, new in zip(expected, found, strict=True)]
    refusals = tuple(listed[1].splitlines()) if listed else ()
    counts = re.search(r"(\d*) operations will run on the GPU, and \D+(\d+)", found.log)
    return Standing(
        max(errors, default=0),
        refusals,
        all(each.dtype in _CODES for each in expected),
        *(int(count or 0) for count in (counts.groups() if counts else ())),
    )


def _in_any_order(expected, found):
    left, order = list(range(len(expected))), []
    for new in found if _ran(found) else ():
        order.append(min(left, key=lambda n, new=new: max(_error(expected[n], new), _TOLERANCE)))
        left.remove(order[-1])
    return standing([expected[n] for n in order], found)._replace(order=tuple(order))


def _error(old, new):
    if old.size != new.size:
        return np.inf
    is_code = old.dtype in _CODES
    size = (
        (np.iinfo(old.dtype).max - np.iinfo(old.dtype).min) * _QUANTIZED / _TOLERANCE
        if is_code
        else 1
    )
    # Some kernels clamp infinities and others do not, so all masks count as one value.
    old, new = (np.clip(each.ravel().astype(np.float64), -1e8, 1e8) for each in (old, new))
    gaps = np.where(np.isnan(old), 0, np.nan_to_num(np.abs(new - old), nan=np.inf))
    return gaps.max(initial=0) / np.abs(old[np.abs(old) < 1e8]).max(initial=size)


def loss(before, after):
    """What the rewritten model has lost in a runtime, if anything."""
    if before is None or before.error == np.inf:
        return None
    if after is None or (after.error == np.inf and after.refusals):
        return f"it no longer runs: {after and ' '.join(after.refusals)}"
    if before.is_right and after.error > _TOLERANCE + 4 * before.error:
        return f"it is off by {after.error:.2g}, and was off by {before.error:.2g}"
    if before.is_right and after.order != before.order:
        return f"its outputs come in the order {after.order}, and came in {before.order}"
    if before.is_right and before.is_whole and not after.is_whole:
        return f"it is no longer whole: {' '.join(after.refusals)}"
    works = before.is_right or np.isnan(before.error)
    if works and after.on_cpu > before.on_cpu and after.on_gpu < before.on_gpu:
        return f"{after.on_cpu} operators are on the CPU, and {before.on_cpu} were"
    return None


def compare(models, run=run_all, runtimes=RUNTIMES, target=None):
    """(name, runtime, before, after) for each named model that the default pipeline changes."""
    names, jobs = [], []
    for name, data in models.items():
        if any(value.dtype.numpy is None for value in load(data).main.inputs):
            continue
        after, outcome = run_passes(data, None, target)
        if outcome.rewrites:
            # A file declares 1 for a dynamic size, and the GPU takes only what is declared.
            inputs = random_inputs(data, dynamic_size=1)
            names.append(name)
            jobs += [(data, inputs), (after, inputs)]
    for runtime in runtimes:
        befores = standings(runtime, jobs[::2], run)
        # Most graphs never ran on OpenGL, and the result of such a one need not be run.
        ran = [n for n, each in enumerate(befores) if each and each.error != np.inf]
        afters = standings(runtime, [jobs[2 * n + 1] for n in ran], run)
        found = dict(zip(ran, afters, strict=True))
        for place, (name, before) in enumerate(zip(names, befores, strict=True)):
            if before is None and runtime == "android tasks":
                yield (
                    name,
                    runtime,
                    *_against_itself(*run(runtime, jobs[2 * place : 2 * place + 2])),
                )
            else:
                yield (
                    name,
                    runtime,
                    before,
                    _but_size_checks(found.get(place), jobs[2 * place + 1][0]),
                )


def _but_size_checks(after, data):
    """They compute nothing, wherever they run."""
    count = sum(map(is_size_check, load(data).main.nodes))
    return after and after._replace(on_cpu=max(0, after.on_cpu - count))


def _against_itself(before, after):
    """For a model with MediaPipe's own operators, which LiteRT cannot run."""
    return [_in_any_order(before, each) if _ran(before) else None for each in (before, after)]


def random_tflite(seed):
    """A random graph in builtins, as a .tflite file."""
    model = load(random_model(seed).reference)
    model.format = "tflite"
    return pack(model).to_bytes()
