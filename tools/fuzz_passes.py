"""Run the passes on random graphs, and compare before and after in LiteRT.

    python tools/fuzz_passes.py 20000              seeds 0 to 19999
    python tools/fuzz_passes.py 500 --first 7000   seeds 7000 to 7499
    python tools/fuzz_passes.py 500 --quantized    integer graphs
    python tools/fuzz_passes.py --show 7123        one seed's graph, before and after

Each graph meets the default pipeline and a random set of the passes that are not lossy. The exit
status is 1 if any seed fails.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from circlepass.formats import load
from circlepass.rewrite.engine import rewrite
from tests.support.random_graphs import integer_trial, random_model, trial
from tests.support.random_graphs.quantized import random_quantized
from tests.support.random_graphs.supervisor import verdicts
from tests.support.random_graphs.trial import sound_passes


def print_graph(title, model):
    print(f"\n{title}: outputs {[value.name for value in model.main.outputs]}")
    for node in model.nodes():
        small = [v.array.tolist() for v in node.inputs if v.array is not None and v.size <= 8]
        options = {name: item for name, item in node.options.items() if item}
        coded = [v.quantization for v in (*node.inputs, *node.outputs) if v.is_quantized]
        schemes = [f"{each.scale[0]:.4g}/{each.zero_point[0]}" for each in coded]
        print(" ", node, *small, options or "", *schemes)


def show(kind, data, seed):
    print_graph(load(data).format, load(data))
    for label, passes, settings in kind.pipelines(seed, load(data).format):
        model = load(data)
        rewrites = rewrite(model, passes, settings).rewrites
        print_graph(f"{label} {[each.rule for each in rewrites]}", model)


def fuzz(kind, seeds):
    start, rewrites, failed, compared = time.monotonic(), Counter(), [], 0
    for verdict in verdicts(kind.judge, seeds):
        rewrites += verdict.rewrites
        compared += verdict.is_compared
        failed += [verdict.seed] * bool(verdict.faults)
        for fault in verdict.faults:
            print(f"seed {verdict.seed}: {fault}", flush=True)
    for name in sorted(sound_passes(), key=lambda name: -rewrites[name]):
        print(f"{rewrites[name]:9,} {name}")
    print(
        f"{len(seeds):,} graphs in {time.monotonic() - start:.0f} s, of which LiteRT ran "
        f"{compared:,}; {rewrites.total():,} rewrites; failing seeds: {failed or 'none'}"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("count", type=int, nargs="?", default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--show", type=int, metavar="SEED")
    parser.add_argument("--quantized", action="store_true")
    arguments = parser.parse_args()
    kind, draw = (integer_trial, random_quantized) if arguments.quantized else (trial, random_model)
    if arguments.show is not None:
        show(kind, draw(arguments.show).data, arguments.show)
    else:
        sys.exit(fuzz(kind, range(arguments.first, arguments.first + arguments.count)))
