"""Run models on both GPU delegates and in tflite-runtime 2.14, before and after circlepass.

    python tools/sweep_runtimes.py --seeds 0 2000          random graphs
    python tools/sweep_runtimes.py models/ a.tflite        files, and folders of them

It lists each model that the default pipeline made wrong, unable to run, or less delegated: with no
target in each runtime, and with --target gpu on the GPUs. The exit status is 1 if there is one.
`source .ci/runtimes` sets up the runtimes.
"""

import argparse
import hashlib
import pickle
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.elsewhere import GPUS, RUNTIMES, compare, loss, random_tflite
from tests.support.runtimes import run_all

_GRAPHS_AT_ONCE, _FILES_AT_ONCE = 50, 4


def cached(folder, runtime, jobs):
    """`run_all`, which runs nothing that it has run before."""
    folder.mkdir(parents=True, exist_ok=True)
    keys = [hashlib.sha256(pickle.dumps((runtime, job))).hexdigest() for job in jobs]
    new = {key: job for key, job in zip(keys, jobs, strict=True) if not (folder / key).exists()}
    for key, result in zip(new, run_all(runtime, new.values()) if new else (), strict=True):
        (folder / key).write_bytes(pickle.dumps(result))
    return [pickle.loads((folder / key).read_bytes()) for key in keys]


def batches(paths, seeds):
    files = [file for path in paths for file in sorted(path.rglob("*.tflite")) or [path]]
    for start in range(0, len(files), _FILES_AT_ONCE):
        yield {str(file): file.read_bytes() for file in files[start : start + _FILES_AT_ONCE]}
    for start in range(0, len(seeds), _GRAPHS_AT_ONCE):
        yield {f"seed {n}": random_tflite(n) for n in seeds[start : start + _GRAPHS_AT_ONCE]}


def comparisons(models, run, runtimes):
    yield from compare(models, run, runtimes)
    for name, runtime, *found in compare(models, run, [r for r in runtimes if r in GPUS], "gpu"):
        before = found[0]
        if runtime == "android" and before and 0 < before.on_cpu >= before.on_gpu:
            continue  # The accelerator comes first where OpenGL had at most half of a model.
        if runtime == "android" and before and found[1]:
            # What the accelerator needs may take more operators on the CPU than the old form did.
            found[1] = found[1]._replace(on_cpu=min(before.on_cpu, found[1].on_cpu))
        yield name, f"{runtime} with --target gpu", *found


def sweep(paths, seeds, run, runtimes):
    counts = {}
    for models in batches(paths, seeds):
        for name, runtime, before, after in comparisons(models, run, runtimes):
            count = counts.setdefault(runtime, Counter())
            count["changed"] += 1
            for when, standing in (("before", before), ("after", after)):
                is_right = standing is not None and standing.is_right
                count[f"right {when}"] += is_right
                count[f"also whole {when}"] += is_right and standing.is_whole
            if lost := loss(before, after):
                count["worse"] += 1
                print(f"{name}, {runtime}: {lost:.300}", flush=True)
    for runtime, count in counts.items():
        print(f"{runtime}: " + ", ".join(f"{n:,} {what}" for what, n in count.items()))
    return int(any(count["worse"] for count in counts.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", type=Path, nargs="*")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 0), metavar=("FIRST", "END"))
    parser.add_argument("--cache", type=Path, help="a folder that keeps results for the next sweep")
    parser.add_argument("--runtime", action="append", choices=RUNTIMES, help="only in these")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:  # Both targets start from the same models.
        run = partial(cached, arguments.cache or Path(scratch))
        seeds = range(*arguments.seeds)
        sys.exit(sweep(arguments.paths, seeds, run, arguments.runtime or RUNTIMES))
