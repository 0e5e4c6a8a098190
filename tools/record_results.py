"""Shows where the default pipeline's results on the sample models differ from those recorded.

With WORDS, only for the models whose path holds one of them. Record only what got better.
"""

import sys
from collections import Counter
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.results import Result, cases, optimized, record, recorded, result_of


def difference(old, new):
    before, after = old.operators, new.operators
    changes = [
        f"{op} {after[op] - before[op]:+}" for op in before | after if after[op] != before[op]
    ]
    ratio = f" (time x{new.time / old.time:.3f})" if old.time else ""
    return f"{before.total()} -> {after.total()}{ratio}: {', '.join(changes)}"


@click.command(help=__doc__)
@click.argument("words", nargs=-1)
@click.option("--target", "targets", multiple=True, help="Only for this target, or 'default'.")
@click.option("--write", is_flag=True, help="Record the new results.")
@click.option("--keep", type=click.Path(path_type=Path), help="Save each as FOLDER/TARGET/PATH.")
def main(words, targets, write, keep):
    results = dict(recorded())
    for case in cases():
        is_chosen = not words or any(word in case.path for word in words)
        if not is_chosen or (targets and case.target not in targets):
            continue
        outcome = optimized(case)
        if keep:
            (path := keep / case.target / case.path).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(outcome.data)
        old, new = results.get(case, Result(Counter(), 0)), result_of(case, outcome)
        if new != old:
            print(*case, difference(old, new), flush=True)
        results[case] = new
    if write:
        record(results)


if __name__ == "__main__":
    main()
