"""Shows where the default pipeline's results on the sample models differ from those recorded.

With WORDS, only for the models whose path holds one of them. Record only what got better.
"""

import sys
from collections import Counter
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.results import cases, record, recorded, result_of


@click.command(help=__doc__)
@click.argument("words", nargs=-1)
@click.option("--write", is_flag=True, help="Record the new results.")
def main(words, write):
    results = dict(recorded())
    for case in cases():
        if not words or any(word in case.path for word in words):
            old, new = results.get(case, Counter()), result_of(case)
            if new != old:
                changes = [f"{op} {new[op] - old[op]:+}" for op in old | new if new[op] != old[op]]
                print(*case, f"{old.total()} -> {new.total()}:", ", ".join(changes), flush=True)
            results[case] = new
    if write:
        record(results)


if __name__ == "__main__":
    main()
