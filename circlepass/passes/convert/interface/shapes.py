"""Fixes the shapes of inputs, and writes down the shapes that follow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from circlepass.errors import UsageError
from circlepass.ir import DYNAMIC, Model, Value
from circlepass.limits import MAX_DIMENSION, MAX_RANK
from circlepass.ops import ShapeError, commit_shapes, settle_shapes


def fix_input_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """A name is a tensor's, or an input's in a signature. -1 leaves a dimension dynamic."""
    if not shapes:
        return
    if model.frozen:
        raise UsageError(f"the model's input shapes cannot be changed: {model.frozen}")
    inputs = [(value.name, value) for graph in model.entry_graphs for value in graph.inputs]
    inputs += [pair for signature in model.signatures for pair in signature.inputs]
    for name, shape in shapes.items():
        values = [value for known, value in inputs if known == name]
        if not values:
            known = ", ".join(dict.fromkeys(repr(known) for known, _ in inputs))
            raise UsageError(f"the model has no input {name!r}; it has {known}")
        for value in values:
            _fix(value, name, tuple(map(int, shape)))
    for graph in model.entry_graphs:
        graph.changed = True
        try:
            settle_shapes(graph)
        except ShapeError as error:
            raise UsageError(f"the model does not take these input shapes: {error}") from None


def _fix(value: Value, name: str, shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK or not all(n == DYNAMIC or 0 < n <= MAX_DIMENSION for n in shape):
        raise UsageError(
            f"{list(shape)} is no valid shape for input {name!r}: "
            f"up to {MAX_RANK} sizes, each from 1 to {MAX_DIMENSION:,}, or -1 to stay dynamic"
        )
    declared = value.shape or (DYNAMIC,) * len(shape)
    if len(declared) != len(shape) or any(
        old not in (DYNAMIC, new) for old, new in zip(declared, shape, strict=True)
    ):
        raise UsageError(
            f"input {name!r} has the shape {list(declared)}, which {list(shape)} does not fit: "
            "only dimensions of -1 can be set"
        )
    value.resize(shape)


def declare_shapes(model: Model) -> None:
    """Write inferred shapes over declared ones, in each graph that is consistent."""
    if model.frozen:
        return
    for graph in model.graphs:
        with suppress(ShapeError):
            settle_shapes(graph)
            commit_shapes(graph)
