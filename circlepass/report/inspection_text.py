"""An inspection for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from circlepass.ir import Model
from circlepass.report.oldest_runtime import OldestRuntime
from circlepass.report.placement import RUNS, Fault
from circlepass.report.text import line, listed, table
from circlepass.targets import target_names
from circlepass.wording import counted, printable

_AT_PEAK = 4
_LONG_NAME = 60


def inspection_text(name: str, facts: dict[str, Any]) -> Iterator[RenderableType]:
    operators = facts["operators"]
    total = sum(each["count"] for each in operators.values())
    yield line(
        f"{name}: {facts['format']}, {facts['bytes']:,} bytes, "
        f"{counted(total, 'operator')} in {counted(facts['subgraphs'], 'subgraph')}",
        "bold",
    )
    yield Text()
    roles = [(role, each) for role in ("input", "output") for each in facts[f"{role}s"]]
    yield table(["", "name", "type"], [(role, v["name"], _type(v)) for role, v in roles], left=3)
    yield Text()
    work = sum(each["multiply_adds"] for each in operators.values()) or 1
    yield table(
        ["operator", "count", "weight bytes", "multiply-adds", "share"],
        [
            (kind, *(n or None for n in each.values()), _share(each["multiply_adds"] / work))
            for kind, each in operators.items()
        ],
    )
    yield Text()
    for each in facts["signatures"]:
        inputs, outputs = (", ".join(str(v["key"]) for v in each[k]) for k in ("inputs", "outputs"))
        yield line(f"Signature {each['key']}: ({inputs}) -> ({outputs})")
    parts = [f"{size:,} on {part}" for part, size in facts["bytes_by_purpose"].items()]
    yield line(f"Bytes spent: {', '.join(parts)}")
    sizes = [f"{size:,} bytes of {dtype}" for dtype, size in facts["constant_bytes"].items()]
    yield line(f"Constants: {', '.join(sizes) or 'none'}")
    yield line(f"Quantization: {facts['quantization']}")
    yield line(f"Metadata: {', '.join(str(each['name']) for each in facts['metadata']) or 'none'}")
    if facts["associated_files"]:
        yield line(f"Associated files: {', '.join(facts['associated_files'])}")
    if facts["oldest_runtime"]:
        yield line(f"Oldest runtime: {OldestRuntime(**facts['oldest_runtime'])}")
    yield Text()
    yield from _memory(facts["arena"])
    yield Text()
    yield _targets(facts["targets"])


def _memory(arena: dict[str, Any]) -> Iterator[RenderableType]:
    planned = "placed by the file's plan" if arena["has_plan"] else "for tensors and scratch"
    parts = {planned: "planned", "persistent": "persistent", "more while loading": "loading"}
    sizes = [f"{n:,} {label}" for label, key in parts.items() if (n := arena[f"{key}_bytes"])]
    size = f"{arena['bytes']:,} bytes, set by {arena['build']}"
    yield line(f"Arena in tflite-micro: {size} ({', '.join(sizes)})")
    if kinds := ", ".join(arena["unknown_kernels"]):
        yield line(f"That leaves out what the kernels need for {kinds}.")
    if peak := arena["peak"]:
        scratch = f", of which {peak['scratch_bytes']:,} are scratch" * bool(peak["scratch_bytes"])
        place = f"at operator {peak['position']}, {peak['operator']}"
        yield line(f"Peak memory: {peak['bytes']:,} bytes {place}{scratch}")
        shown, others = peak["tensors"][:_AT_PEAK], peak["tensors"][_AT_PEAK:]
        rows = [(_start(v["name"]), f"{v['type']}{v['shape']}", v["bytes"]) for v in shown]
        if others:
            rows.append((f"{len(others):,} more", "", sum(each["bytes"] for each in others)))
        yield table(["alive there", "type", "bytes"], rows, left=2)


def _start(name: str | None) -> str | None:
    """A converter joins the names of all that it fuses."""
    return name if name is None or len(name) <= _LONG_NAME else name[: _LONG_NAME - 3] + "..."


def _share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.005 else ""


def _type(tensor: dict[str, Any]) -> str:
    text = f"{tensor['type']}{'[?]' if tensor['shape'] is None else tensor['shape']}"
    if "scale" in tensor:
        text += f", scale {tensor['scale']:.4g}, zero point {tensor['zero_point']}"
    return text


def _targets(targets: dict[str, Any]) -> Table:
    rows, firsts = [], dict[str, str]()
    for name in target_names():
        if now := targets.get(name):
            after = now["after_default_pipeline"]
            old, new = ([Fault(**each) for each in side["faults"]] for side in (now, after))
            parts = {"Stays": listed(new), "`run` removes": listed(old, but=new)}
            text = " ".join(f"{label}: {each}." for label, each in parts.items() if each)
            row = name, RUNS[now["runs"]], RUNS[after["runs"]]
        else:
            text, row = "It runs only integers.", (name, "no", RUNS["once_quantized"])
        first = firsts.setdefault(text, name)
        rows.append((*row, f"As for {first}." if len(text) > 30 and first != name else text))
    result = table(["target", "runs now", "after `run --target`", "in the way"], rows, left=4)
    result.columns[-1].max_width = 60
    return result


def listing(model: Model) -> Iterator[str]:
    """One line for each operator, with the names that `extract` takes."""
    for number, graph in enumerate(model.graphs):
        yield printable(f"subgraph {number} {graph.name or ''}")
        for node in graph.nodes:
            results = ", ".join(f"{value.name} {list(value.dims)}" for value in node.outputs)
            operands = ", ".join(value.name or "-" for value in node.inputs)
            yield printable(f"  {results} = {node.kind}({operands})")
