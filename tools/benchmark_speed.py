"""Times the whole command against its baselines, and prints the table in docs/benchmarks.md.

Needs Linux, about 12 GB of free disk, and a few minutes. Exits with 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from circlepass import load, save
from circlepass.ir import DType, Graph, Model, Quantization, Signature, Value
from circlepass.ir.copying import model_of
from circlepass.ops import Builder

CIRCLEPASS = str(Path(sys.executable).with_name("circlepass"))

REPACK = """
import sys, flatbuffers
from ai_edge_litert.schema_py_generated import ModelT
model = ModelT.InitFromPackedBuf(open(sys.argv[1], "rb").read())
builder = flatbuffers.Builder()
builder.Finish(model.Pack(builder), b"TFL3")
open(sys.argv[2], "wb").write(builder.Output())
"""

RUN_ONCE = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
model = Interpreter(model_path=sys.argv[1])
model.allocate_tensors()
(x,) = model.get_input_details()
model.set_tensor(x["index"], np.random.randn(*x["shape"]).astype("f"))
model.invoke()
"""

# A fresh, small process starts each command, since a child's peak memory starts at its parent's.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


def measure(*commands, repeats=3):
    """The best of several rounds, in each of which the commands take turns."""

    def once(command):
        words = [sys.executable, "-c", MEASURE, *map(str, command)]
        return Cost(*map(float, subprocess.check_output(words).split()))

    rounds = [[once(command) for command in commands] for _ in range(repeats)]
    return [min(costs) for costs in zip(*rounds, strict=True)]


def tree_peak(command):
    """The most bytes that a command and its children hold together."""

    def resident(pid):
        with suppress(OSError):
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident, children))
        return 0

    peak = 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident(process.pid))
            time.sleep(0.02)
    return peak


def written(path, body, shape):
    op, x = Builder(), Value(DType.FLOAT32, shape, "x")
    graph = Graph([x], body(op, x), op.nodes)
    for number, value in enumerate(graph.values):
        value.name = f"tensor{number}"
    save(model_of(graph, path.suffix[1:]), path)
    return path


def stack(path, blocks, width, rows=1, gate="CUSTOM:Erf"):
    """FULLY_CONNECTED and a GELU chain, 6 operators a block; with TANH as the gate, 9."""
    rng = np.random.default_rng(0)

    def body(op, x):
        for _ in range(blocks):
            weights = rng.standard_normal((width, width), np.float32) * (1.5 * width**-0.5)
            x = op.FULLY_CONNECTED(x, weights, 0.3 * rng.standard_normal(width, np.float32))
            if gate == "TANH":
                z = op.MUL(op.ADD(x, op.MUL(op.POW(x, 3), 0.044715)), 0.7978846)
            else:
                z = op.MUL(x, 0.5**0.5)
            x = op.MUL(op.MUL(x, op.ADD(op.call(gate, z), 1)), 0.5)
        return [x]

    return written(path, body, (rows, width))


def chain(path, depth):
    def body(op, x):
        for step in range(depth // 4):
            x = op.RESHAPE(op.RESHAPE(op.TANH(op.MUL(x, 1 + step % 7 / 8)), [2, 4]), [1, 8])
        return [x]

    return written(path, body, (1, 8))


def fan(path, users):
    def body(op, x):
        shared = op.TANH(op.RESHAPE(x, [1, 8]))
        return [op.ABS(op.ADD(shared, step // 2)) for step in range(users)]

    return written(path, body, (1, 8))


def decoder(path, layers=12, width=640, words=131_072):
    """Dynamic-range int8, with a prefill and a decode signature that share all their weights."""
    rng, model = np.random.default_rng(0), Model("tflite", [])

    def stored(rows, depth):
        codes = rng.integers(-127, 128, (rows, depth), np.int8)
        scales = rng.uniform(0.5, 1.5, rows) / 73 / depth**0.5
        return Value.constant(codes, quantization=Quantization.of(scales))

    shapes = [(width, width)] * 4 + [(2560, width), (width, 2560)]
    table, blocks = stored(words, width), [[stored(*s) for s in shapes] for _ in range(layers)]
    for key, length in (("prefill", 128), ("decode", 1)):
        op, ids = Builder(), Value(DType.INT32, (length,), "ids")

        def layer(x, weights, op=op):
            return op.FULLY_CONNECTED(x, weights.detached(), None)

        x = op.EMBEDDING_LOOKUP(ids, table.detached(), like=Value(DType.FLOAT32, (length, width)))
        for query, keys, values, joined, up, down in blocks:
            y = op.MUL(x, op.RSQRT(op.ADD(op.MEAN(op.MUL(x, x), [1], keep_dims=True), 1e-6)))
            scores = op.BATCH_MATMUL(layer(y, query), op.TRANSPOSE(layer(y, keys), [1, 0]))
            shares = op.SOFTMAX(op.MUL(scores, width**-0.5), beta=1.0)
            x = op.ADD(x, layer(op.BATCH_MATMUL(shares, layer(y, values)), joined))
            y = layer(x, up)
            gate = op.TANH(op.MUL(op.ADD(y, op.MUL(op.POW(y, 3), 0.044715)), 0.7978846))
            x = op.ADD(x, layer(op.MUL(op.MUL(y, op.ADD(gate, 1)), 0.5), down))
        y = layer(x, table) if length == 1 else x
        model.graphs.append(Graph([ids], [y], op.nodes))
        model.signatures.append(Signature(key, model.graphs[-1], [("ids", ids)], [("y", y)]))
    save(model, path)
    return path


def many_signatures(path, count):
    model = Model("tflite", [])
    for number in range(count):
        op, x = Builder(), Value(DType.FLOAT32, (1, 8), "x")
        y = op.TANH(op.MUL(op.MUL(x, 2 + number), 0.25))
        model.graphs.append(Graph([x], [y], op.nodes))
        model.signatures.append(Signature(f"key{number}", model.graphs[-1], [("x", x)], [("y", y)]))
    save(model, path)
    return path


class Bench:
    def __init__(self, folder):
        self.folder, self.out, self.missed = folder, folder / "out.tflite", False

    def run(self, model, *flags):
        return [CIRCLEPASS, "run", model, "-o", self.out, *(flags or ["--no-verify"])]

    def row(self, work, ours, baseline, against, target, unit="s"):
        met = target is None or ours / baseline <= target
        self.missed |= not met
        goal = "" if target is None else f"{target:.3g}" + ("" if met else " (missed)")
        cells = (
            work,
            f"{ours:.3g} {unit}",
            f"{against}: {baseline:.3g} {unit}",
            f"{ours / baseline:.2f}",
        )
        print(f"| {' | '.join(cells)} | {goal} |", flush=True)

    def operators(self):
        small = stack(self.folder / "small.tflite", 1000, 16)
        large = stack(self.folder / "large.tflite", 10_000, 16)
        repack = [sys.executable, "-c", REPACK, small, self.out]
        ours, bindings, tenfold = measure(self.run(small), repack, self.run(large))
        self.row("6,000 operators", ours.seconds, bindings.seconds, "unpack and pack", 2)
        self.row("60,000 operators", tenfold.seconds, ours.seconds, "6,000", 12)

    def shapes(self):
        for work, make, size in (
            ("A chain {:,} deep", chain, 100_000),
            ("{:,} users", fan, 10_000),
        ):
            paths = [make(self.folder / f"{n}.tflite", n) for n in (size, size // 10)]
            whole, tenth = measure(*map(self.run, paths), repeats=1)
            self.row(work.format(size), whole.seconds, tenth.seconds, "a tenth of it", 12)

    def weights(self):
        light, heavy = (stack(self.folder / f"{w}.tflite", 100, w) for w in (16, 1024))
        copy = ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', heavy, self.out]
        os.sync()
        base, ours, synced = measure(self.run(light), self.run(heavy), copy, repeats=5)
        added, size = ours.seconds - base.seconds, heavy.stat().st_size
        self.row("400 MB of weights add", added, synced.seconds, "synced `cp`", 2)
        self.row("400 MB, peak memory", ours.peak_bytes / 1e6, size / 1e6, "the file", 1 / 3, "MB")
        huge = stack(self.folder / "huge.tflite", 100, 2800)
        (cost,) = measure(self.run(huge), repeats=1)
        measure([sys.executable, "-c", RUN_ONCE, self.out], repeats=1)
        assert sum(node.op == "GELU" for node in load(self.out).nodes()) == 100
        peaks = cost.peak_bytes / 1e6, ours.peak_bytes / 1e6
        self.row("3 GB, peak memory; the result runs", *peaks, "400 MB", 1.1, "MB")

    def outgrowing(self):
        def body(op, x):
            rng = np.random.default_rng(0)
            for _ in range(18):
                weights = (rng.standard_normal((5600, 5600), np.float32) / 75).astype(np.float16)
                x = op.FULLY_CONNECTED(x, op.DEQUANTIZE(weights), None)
            return [x]

        half = written(self.folder / "half.tflite", body, (1, 5600))
        measure(self.run(half, "--pass", "fold_dequantize", "--verify"), repeats=1)
        assert "buffer_location" in [entry.name for entry in load(self.out).metadata]
        sizes = (path.stat().st_size / 1e9 for path in (self.out, half))
        self.row("Widened past 2 GB, and verified", *sizes, "the input", None, "GB")

    def start(self):
        ours, bare = measure(
            [CIRCLEPASS, "--help"], [sys.executable, "-c", "import click"], repeats=15
        )
        self.row("`--help`", ours.seconds, bare.seconds, "`import click`", 3)

    def verification(self):
        for work, sizes in (("100 MB", (24, 1024, 128)), ("6,000 operators", (667, 16, 1))):
            self.verified(work, stack(self.folder / "verified.tflite", *sizes, gate="TANH"))
        self.verified("A 145 MB int8 decoder", decoder(self.folder / "decoder.tflite"), 5)
        peak = tree_peak(self.run(self.folder / "decoder.tflite", "--verify"))
        self.row("The same, peak memory with the interpreter", peak / 1e6, 145, "the file", 8, "MB")
        paths = [many_signatures(self.folder / f"{count}.tflite", count) for count in (400, 40)]
        whole, tenth = measure(*(self.run(path, "--verify") for path in paths))
        self.row("400 signatures, verified", whole.seconds, tenth.seconds, "40", 12)

    def verified(self, work, model, target=None):
        without, both = measure(self.run(model), self.run(model, "--verify"), repeats=5)
        self.row(f"{work}, verified", both.seconds, without.seconds, "unverified", target)

    def peer(self, tico, limit=90):
        for blocks in (100, 300):
            model = stack(self.folder / "peer.circle", blocks, 16)
            (ours,), start = measure(self.run(model)), time.perf_counter()
            try:
                words = [tico, "optimize", model, "-o", self.out, "--preset", "o1"]
                subprocess.run(words, check=True, capture_output=True, timeout=limit)
                against = "`tico-circle`"
            except subprocess.TimeoutExpired:
                against = "`tico-circle`, stopped after"
            self.row(
                f"{6 * blocks:,} operators",
                ours.seconds,
                time.perf_counter() - start,
                against,
                None,
            )


PARTS = ("operators", "shapes", "weights", "outgrowing", "start", "verification")


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--tico", help="The path of tico-circle, to time it too.")
@click.option("--model", "models", multiple=True, type=Path, help="Time verifying this file too.")
def main(parts, tico, models):
    print("| Work | circlepass | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for part in parts or PARTS:
            getattr(bench, part)()
        for model in models:
            bench.verified(f"`{model.stem}`", model, 5)
        if tico:
            bench.peer(tico)
    sys.exit(bench.missed)


if __name__ == "__main__":
    main()
