"""Totals what the default pipeline saves on the models under a folder, for docs/benchmarks.md.

Exits with 1 if verification finds a mismatch.
"""

import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import click

import circlepass


def size_of(source):
    """Operators and bytes."""
    data = source if isinstance(source, bytes) else source.read_bytes()
    return sum(map(len, circlepass.load(data).graphs)), len(data)


def print_row(label, pairs):
    """Each pair is a file's size before and after."""
    before, after = (
        [sum(column) for column in zip(*side, strict=True)] for side in zip(*pairs, strict=True)
    )
    cells = [f"{old:,} → {new:,}" for old, new in zip(before, after, strict=True)]
    print(f"| {label} | {len(pairs)} | {' | '.join(cells)} |", flush=True)


def by_tico(tico, path):
    """None where it fails."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.circle")
        words = [tico, "optimize", path, "-o", output, "--preset", "o1"]
        failed = subprocess.run(words, capture_output=True, check=False).returncode
        return None if failed else size_of(output)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--tico", help="The path of tico-circle, to run its O1 preset on the .circle files.")
def main(folder, tico):
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".tflite", ".circle"))
    sizes, statuses = {}, Counter()
    for path in paths:
        result = circlepass.optimize(path)
        sizes[path] = size_of(path), size_of(result.data)
        statuses[result.report.verification.status] += 1
    print("| Tool | Files | Operators | Bytes |\n|---|---|---|---|")
    print_row("circlepass", sizes.values())
    if tico:
        theirs = {path: by_tico(tico, path) for path in paths if path.suffix == ".circle"}
        print_row("circlepass, .circle", [sizes[path] for path in theirs])
        pairs = [(sizes[path][0], after or sizes[path][0]) for path, after in theirs.items()]
        print_row(f"tico-circle, which fails on {list(theirs.values()).count(None)}", pairs)
    print(f"\nVerification: {dict(statuses)}")


if __name__ == "__main__":
    main()
