"""An inspection for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from circlepass.ir import Model
from circlepass.report.oldest_runtime import OldestRuntime
from circlepass.report.text import line, table
from circlepass.wording import counted, printable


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
    sizes = [f"{size:,} bytes of {dtype}" for dtype, size in facts["constant_bytes"].items()]
    yield line(f"Constants: {', '.join(sizes) or 'none'}")
    yield line(f"Quantization: {facts['quantization']}")
    yield line(f"Metadata: {', '.join(str(each['name']) for each in facts['metadata']) or 'none'}")
    if facts["associated_files"]:
        yield line(f"Associated files: {', '.join(facts['associated_files'])}")
    if facts["oldest_runtime"]:
        yield line(f"Oldest runtime: {OldestRuntime(**facts['oldest_runtime'])}")
    for target, readiness in facts["targets"].items():
        yield Text()
        yield from _readiness(target, readiness, total)


def _share(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.005 else ""


def _type(tensor: dict[str, Any]) -> str:
    text = f"{tensor['type']}{'[?]' if tensor['shape'] is None else tensor['shape']}"
    if "scale" in tensor:
        text += f", scale {tensor['scale']:.4g}, zero point {tensor['zero_point']}"
    return text


def _listed(objections: list[dict[str, Any]]) -> str:
    return "; ".join(_objection(**each) for each in objections)


def _objection(operator: str, count: int, reason: str) -> str:
    is_plain = reason.endswith(f" has no {operator}")
    return f"{count} {operator}" + ("" if is_plain else f" ({reason})")


def _readiness(target: str, readiness: dict[str, Any], total: int) -> Iterator[Text]:
    blocked, after = readiness["cannot_run"], readiness["after_default_pipeline"]
    if blocked:
        yield line(f"{target} cannot run {_listed(blocked)}", "yellow")
    else:
        yield line(f"{target} has every operator", "green")
    passes = ", ".join(f"{name} ({count})" for name, count in after["rewrites_by_pass"].items())
    effect = f"take {total:,} operators to {after['operators']:,}: {passes}"
    yield line(f"  run --target {target} would {effect if passes else 'change nothing'}")
    if after["cannot_run"]:
        yield line(f"  and still leave {_listed(after['cannot_run'])}", "yellow")
    elif blocked:
        yield line(f"  and {target} would then have every operator", "green")


def listing(model: Model) -> Iterator[str]:
    """One line for each operator, with the names that `extract` takes."""
    for number, graph in enumerate(model.graphs):
        yield printable(f"subgraph {number} {graph.name or ''}")
        for node in graph.nodes:
            results = ", ".join(f"{value.name} {list(value.shape or ())}" for value in node.outputs)
            operands = ", ".join(value.name or "-" for value in node.inputs)
            yield printable(f"  {results} = {node.kind}({operands})")
