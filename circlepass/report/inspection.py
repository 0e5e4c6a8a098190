"""What a model holds, and what stands between it and each runtime."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from circlepass.formats import associated_files, source_size
from circlepass.formats.byte_account import byte_account
from circlepass.ir import Buffer, DType, Model, Node, Value
from circlepass.ir.copying import copy_model
from circlepass.ops import MOVEMENT, ShapeError, settle_shapes
from circlepass.report.oldest_runtime import OldestRuntime
from circlepass.report.placement import Placement
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.rewrite.registry import select
from circlepass.targets import all_targets
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.target import Target

FORMAT_VERSION = 1

_LARGEST = 5


def inspection(model: Model) -> dict[str, Any]:
    """As schema/inspect.schema.json describes it."""
    inputs, outputs = ([*map(_tensor, each)] for each in (model.main.inputs, model.main.outputs))
    constants = {
        v.buffer: v for graph in model.graphs for v in graph.values if v.buffer is not None
    }
    by_type: Counter[str] = Counter()
    for buffer, value in constants.items():
        by_type[value.dtype.name.lower()] += len(buffer)
    largest = sorted(constants.items(), key=lambda pair: -len(pair[0]))[:_LARGEST]
    size, oldest, arena = source_size(model), OldestRuntime.of(model), _arena(model)
    return {
        "format_version": FORMAT_VERSION,
        "format": model.format,
        "bytes": size,
        "bytes_by_purpose": byte_account(model, size) if size else {},
        "subgraphs": len(model.graphs),
        "inputs": inputs,
        "outputs": outputs,
        "signatures": [
            {
                "key": each.key,
                "inputs": [_tensor(value) | {"key": key} for key, value in each.inputs],
                "outputs": [_tensor(value) | {"key": key} for key, value in each.outputs],
            }
            for each in model.signatures
        ],
        "operators": _operators(model),
        "constant_bytes": dict(by_type.most_common()),
        "largest_constants": [_tensor(v) | {"bytes": len(buffer)} for buffer, v in largest],
        "quantization": _quantization(model, list(constants.values())),
        "metadata": [{"name": each.name, "bytes": len(each.buffer)} for each in model.metadata],
        "associated_files": associated_files(model),
        "oldest_runtime": None if oldest is None else asdict(oldest),
        "arena": arena,
        "targets": {
            each.name: _readiness(model, each.adapted(model))
            for each in all_targets()
            if each.for_model(model) is each
        },
    }


def _tensor(value: Value) -> dict[str, Any]:
    shape = None if value.shape is None else list(value.shape)
    fields: dict[str, Any] = {"name": value.name, "type": value.dtype.name.lower(), "shape": shape}
    quantization = value.quantization
    if (
        quantization is not None
        and quantization.per_tensor
        and math.isfinite(quantization.scale[0])
    ):
        fields["scale"] = float(quantization.scale[0])
        fields["zero_point"] = int(quantization.zero_point[:1].sum())
    return fields


def _arena(model: Model) -> dict[str, Any]:
    arena = arena_of(model)
    layout, peak = arena.largest, arena.peak
    return {
        "bytes": arena.enough,
        "build": layout.kernels.name,
        "planned_bytes": layout.planned,
        "persistent_bytes": layout.persistent,
        "loading_bytes": max(layout.loading - layout.used, 0),
        "wheel_bytes": arena.wheel,
        "has_plan": bool(model.memory_plan),
        "unknown_kernels": list(arena.unknown),
        "peak": peak
        and {
            "bytes": peak.size,
            "position": [*arena.spans].index(peak.node),
            "operator": peak.node.kind,
            "scratch_bytes": peak.scratch,
            "tensors": [_tensor(value) | {"bytes": size} for value, size in peak.tensors],
        },
    }


def _operators(model: Model) -> dict[str, dict[str, int]]:
    for graph in model.graphs:
        with suppress(ShapeError):
            settle_shapes(graph)
    kinds: dict[str, dict[str, int]] = {}
    seen: set[Buffer] = set()
    for node in model.nodes():
        entry = kinds.setdefault(node.kind, {"count": 0, "weight_bytes": 0, "multiply_adds": 0})
        entry["count"] += 1
        entry["multiply_adds"] += _multiply_adds(node)
        for value in node.inputs if node.op != "DEQUANTIZE" else ():
            stored = value.made_by("DEQUANTIZE")
            buffer = (value if stored is None else stored.input(0)).buffer
            if buffer is not None and buffer not in seen:
                seen.add(buffer)
                entry["weight_bytes"] += len(buffer)
    return dict(sorted(kinds.items(), key=lambda pair: (-pair[1]["count"], pair[0])))


def _multiply_adds(node: Node) -> int:
    """With dynamic dimensions at 1. An operator that is no product counts one for each element."""

    def count(value: Value, axes: slice = slice(None)) -> int:
        return abs(math.prod(value.dims[axes]))

    if node.op in MOVEMENT or not node.outputs or node.output.is_const:
        return 0
    results, weights = count(node.output), node.input(1)
    match node.op:
        case "FULLY_CONNECTED" | "CONV_2D":
            return results * count(weights, slice(1, None))
        case "DEPTHWISE_CONV_2D":
            return results * count(weights, slice(1, 3))
        case "TRANSPOSE_CONV":
            return count(node.input(2)) * count(weights, slice(3))
        case "BATCH_MATMUL":
            return results * count(
                weights, slice(-1, None) if node.option("adj_y") else slice(-2, -1)
            )
    return max(results, count(node.input(0)))


def _quantization(model: Model, constants: list[Value]) -> str:
    def quantized(values: list[Value]) -> list[str]:
        return sorted({v.dtype.name.lower() for v in values if v.is_quantized})

    weights = [name for name in quantized(constants) if name not in ("int32", "int64")]
    activations = quantized([value for node in model.nodes() for value in node.outputs])
    weights += ["float16"] * any(value.dtype is DType.FLOAT16 for value in constants)
    parts = [
        f"{' and '.join(types)} {role}"
        for role, types in (("weights", weights), ("activations", activations))
        if types
    ]
    return ", ".join(parts) or "none"


def _readiness(model: Model, target: Target) -> dict[str, Any]:
    optimized = copy_model(model)
    outcome = rewrite(optimized, select(None, target), Settings(target))
    effect = {
        "operators": sum(map(len, optimized.graphs)),
        "rewrites_by_pass": dict(Counter(each.pass_name for each in outcome.rewrites)),
    }
    return _faults(model, target) | {"after_default_pipeline": effect | _faults(optimized, target)}


def _faults(model: Model, target: Target) -> dict[str, Any]:
    placement = Placement(model, target)
    faults = [asdict(each) for each in placement.faults]
    refused = [each for each in faults if each["effect"] != "miscomputed"]
    return {"runs": placement.runs, "faults": faults, "cannot_run": refused}
