"""Measures the verifier as one measures a test suite: plants faults in the models under FOLDERS.

Four mutants in five have a fault in the model, and go to `verify`. The fifth has it in a rule, and
goes to `run`. Lists each that is not refused, and exits with 1 if more than 1% are not.
"""

import sys
from collections import Counter
from itertools import count
from pathlib import Path

import click
from rich.progress import Progress

sys.path.insert(0, str(Path(__file__).parents[1]))

from circlepass.runtime.child import Child
from tests.support import mutants


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--count", "wanted", default=1000, help="How many mutants must change the function.")
@click.option("--seed", "first", default=0, help="The first mutant's seed.")
@click.option("--max-bytes", default=1 << 20, help="Larger models are left out.")
@click.option("--target", help="Plant among its integer rewrites, and half of the time in a rule.")
def main(folders, wanted, first, max_bytes, target):
    found = (path for folder in folders for path in sorted(folder.rglob("*")))
    paths = [
        p for p in found if p.suffix in (".tflite", ".circle") and p.stat().st_size <= max_bytes
    ]
    planted, refused = Counter(), Counter()
    with Child() as child, Progress(transient=True) as progress:
        task = progress.add_task("Mutants", total=wanted)
        for seed in count(first):
            path = paths[seed % len(paths)]
            is_in_model = (seed + seed // len(paths)) % (2 if target else 5)
            plant = mutants.in_a_model if is_in_model else mutants.in_a_rule
            mutant = plant(child, path, seed, target)
            if mutant.answer is not None:
                progress.advance(task)
                planted[mutant.asked, mutant.fault] += 1
                refused[mutant.asked, mutant.fault] += mutant.answer == "refused"
            if mutant.answer not in (None, "refused"):
                print(f"seed {seed}, {path.name}: {mutant}", flush=True)
            if planted.total() == wanted:
                break
    print(f"{seed + 1 - first} were planted in {len(paths)} models.\n")
    print("| Asked | Fault | Change the function | Refused |\n|---|---|---|---|")
    for key in sorted(planted):
        print(f"| `{key[0]}` | {key[1].replace('_', ' ')} | {planted[key]} | {refused[key]} |")
    print(f"| | all | {planted.total()} | {refused.total()} |")
    sys.exit(refused.total() < 0.99 * wanted)


if __name__ == "__main__":
    main()
