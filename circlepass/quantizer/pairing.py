"""Pairs the inputs and outputs of a float model with those of any quantizer's result."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.errors import UsageError
from circlepass.ir import DYNAMIC, Graph, Model, Signature, Value
from circlepass.ir.copying import copy_model
from circlepass.ops.quantization import quant_params
from circlepass.runtime.inputs import Entry, entries


def called_like(reference: Model, other: Model) -> Model:
    """Return `other` with the signatures of `reference`, and their tensors in its order."""
    own, paired = entries(other), _paired_entries(reference, other)
    if [*map(_call, own)] == [*map(_call, paired)]:
        return other
    other = copy_model(other)
    main, *others = _paired_entries(reference, other)
    main.graph.set_interface(main.inputs.values(), main.outputs.values())
    if main.graph is not other.main:
        other.graphs.sort(key=lambda graph: graph is not main.graph)
        other.metadata = []  # It goes by the numbers of the subgraphs.
    other.signatures = [
        Signature(each.signature, each.graph, _by_name(each.inputs), _by_name(each.outputs))
        for each in others
    ]
    return other


def _by_name(values: dict[int | str, Value]) -> list[tuple[str | None, Value]]:
    return [(str(name), value) for name, value in values.items()]


def _call(entry: Entry) -> object:
    return entry.signature, entry.graph, [*entry.inputs.items()], [*entry.outputs.items()]


def _paired_entries(reference: Model, other: Model) -> list[Entry]:
    found = []
    for entry in entries(reference):
        ours, theirs = _signatures(reference, other, entry)
        graph = theirs.graph if theirs else other.main
        sides = []
        for role, tensors in (("input", entry.inputs), ("output", entry.outputs)):
            names = [dict(getattr(each, f"{role}s")) if each else {} for each in (ours, theirs)]
            values = _paired([*tensors.values()], _side(graph, role), names[0], names[1], role)
            sides.append(dict(zip(tensors, values, strict=True)))
        found.append(Entry(graph, other.graphs.index(graph), entry.signature, *sides))
    return found


def _side(graph: Graph, role: str) -> Sequence[Value]:
    return graph.inputs if role == "input" else graph.outputs


def _signatures(
    reference: Model, other: Model, entry: Entry
) -> tuple[Signature | None, Signature | None]:
    ours = [each for each in reference.signatures if each.graph is entry.graph]
    for signature in ours:
        for each in other.signatures:
            if each.key == signature.key:
                return signature, each
    if entry.signature is not None:
        raise UsageError(f"the second model has no signature {entry.signature!r}")
    return next(iter(ours), None), next(
        (s for s in other.signatures if s.graph is other.main), None
    )


def _paired(
    ours: Sequence[Value],
    theirs: Sequence[Value],
    our_names: dict[str | None, Value],
    their_names: dict[str | None, Value],
    role: str,
) -> list[Value]:
    """Pair by the signature's names, or else by the tensors' names, or else in order by shape."""
    if len(ours) != len(theirs):
        raise UsageError(
            f"the models do not have the same number of {role}s: {len(ours)} against {len(theirs)}"
        )
    by_signature = {value: their_names.get(name) for name, value in our_names.items()}
    by_name = {value.name: value for value in theirs}
    for named in ([*map(by_signature.get, ours)], [by_name.get(each.name) for each in ours]):
        found = [each for each in named if each is not None]
        is_whole = len(found) == len(ours) and set(found) == set(theirs)
        if is_whole and all(map(_fits, ours, found)):
            return found
    found, left = [], list(theirs)
    for value in ours:
        other = next((each for each in left if _fits(value, each)), None)
        if other is None:
            raise UsageError(f"the second model has no {role} like {value!r}, but {left}")
        found.append(other)
        left.remove(other)
    return found


def _fits(ours: Value, theirs: Value) -> bool:
    if ours.dtype is not theirs.dtype and not (ours.dtype.is_float and quant_params(theirs)):
        return False
    if not ours.shape or not theirs.shape:  # A file need not declare an output's shape.
        return True
    sizes = zip(ours.shape, theirs.shape, strict=False)
    is_alike = ours.rank == theirs.rank and all(a == b or DYNAMIC in (a, b) for a, b in sizes)
    return is_alike or (ours.is_output and ours.size is not None and ours.size == theirs.size)
