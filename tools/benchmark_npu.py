"""Integer models in tflite-micro and in Vela, before and after. It needs both extras.

    python -m tools.benchmark_npu [--target ethos-u55] [--no-micro] FILE_OR_FOLDER...

Models that are not integer, or are already compiled for an accelerator, are passed over.
"""

import argparse
import math
from collections import Counter
from pathlib import Path

from circlepass.analysis.edges import is_edge
from circlepass.errors import CirclepassError, MismatchError
from circlepass.formats import load
from circlepass.pipeline import Job, run_job
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.footprint import compiled
from circlepass.targets import named_target


def integer_models(paths):
    for path in (each for p in paths for each in (sorted(p.rglob("*.tflite")) or [p])):
        try:
            nodes = list(load(path).nodes())
        except CirclepassError:
            continue
        is_compiled = any("ethos-u" in node.op or "edgetpu" in node.op for node in nodes)
        if not is_compiled and any(v.is_quantized for node in nodes for v in node.outputs):
            yield path


def in_micro(source):
    """Whether tflite-micro gives what LiteRT does."""
    try:
        check = run_job(source, Job(passes=[], runtime="micro"))[1].verification
    except MismatchError:
        return "wrong"
    return "right" if check.runtime == "micro" else "fails"


def in_vela(vela, source, target):
    """The CPU's operators, those of them that are no edges, and the cycles. None if it fails."""
    model = load(source)
    try:
        left, cycles, _ = compiled(vela, model, target.backend.accelerator)
    except RunFailure:
        return None
    edges = Counter(node.kind for node in model.nodes() if is_edge(node))
    return len(left), (Counter(node.kind for node in left) - edges).total(), cycles


def pair(before, after, place):
    return " → ".join("fails" if each is None else f"{each[place]:,}" for each in (before, after))


def accuracy(check):
    if check.method == "float_twin":
        return f"{check.twin_distance_before:.2g} → {check.twin_distance_after:.2g}"
    return check.status.replace("_", " ")


def summary(results):
    """Cycles compare only where the CPU, for which Vela counts none, has the same work."""
    both = [(name, old, new) for name, old, new in results if old and new]
    same = [(name, old[2], new[2]) for name, old, new in both if old[0] == new[0] and old[2]]
    before, after = (sum(each[place] for each in same) for place in (1, 2))
    mean = math.exp(sum(math.log(new / old) for _, old, new in same) / max(len(same), 1))
    for label, place in (("before", 1), ("after", 2)):
        whole = sum(bool(each[place]) and not each[place][1] for each in results)
        yield f"Wholly on the NPU {label}: {whole} of {len(results)}"
    yield "CPU operators: {:,} → {:,}".format(*(sum(e[p][0] for e in both) for p in (1, 2)))
    yield f"Cycles of the {len(same)} with the same CPU operators: {before:,} → {after:,}"
    yield f"Geometric mean of their ratios: {mean:.3f}"
    worse = [name for name, old, new in results if old and (not new or new[0] > old[0])]
    worse += [name for name, old, new in same if new > old]
    yield f"Slower: {', '.join(worse) or 'none'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--target", default="ethos-u55")
    parser.add_argument("--no-micro", action="store_true")
    arguments = parser.parse_args()
    target, results, refused = named_target(arguments.target), [], []
    print("| Model | tflite-micro | CPU operators | Not edges | Cycles | Distance from the twin |")
    print("|---|---|--:|--:|--:|---|")
    with Child("vela") as vela:
        for path in integer_models(arguments.paths):
            try:
                packed, report = run_job(path, Job(target=target.name))
                for_micro = None if arguments.no_micro else run_job(path, Job(target="micro"))[0]
            except MismatchError as error:
                refused.append(f"{path.stem}: {error}")
                continue
            micro = for_micro and f"{in_micro(path)} → {in_micro(for_micro.to_bytes())}"
            old, new = (in_vela(vela, each, target) for each in (path, packed.to_bytes()))
            results.append((path.stem, old, new))
            cells = [pair(old, new, place) for place in range(3)]
            row = [f"`{path.stem}`", micro or "", *cells, accuracy(report.verification)]
            print(f"| {' | '.join(row)} |", flush=True)
    print("", *summary(results), f"Less accurate: {'; '.join(refused) or 'none'}", sep="\n")


if __name__ == "__main__":
    main()
