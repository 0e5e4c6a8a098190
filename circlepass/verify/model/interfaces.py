"""Checks that two models take and give the same tensors, under the same names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from circlepass.errors import MismatchError
from circlepass.ir import DYNAMIC, Model, Signature, Value
from circlepass.ir.copying import copy_model
from circlepass.runtime.inputs import Entry, entries
from circlepass.verify.regions.identity import scheme

_Named = Sequence[tuple[str | None, Value]]


@dataclass
class Interfaces:
    pairs: list[tuple[Entry, Entry]] = field(default_factory=list)
    """The entry points that both models have. The tensors of a pair are in the same order."""
    losses: list[str] = field(default_factory=list)
    """What a caller of the first can do, and one of the second cannot."""


def compare_interfaces(first: Model, second: Model) -> Interfaces:
    """Raise MismatchError if a caller would get other tensors than before."""
    result = Interfaces()
    ours, theirs = ({each.graph: each for each in entries(model)} for model in (first, second))
    graphs = {} if _mains_are_keyed(first, second) else {first.main: second.main}
    for old, new in _signature_pairs(first, second, result.losses):
        other = graphs.setdefault(old.graph, new.graph)
        if other is not new.graph:
            raise _differ(f"signature {old.key!r} leads to another subgraph")
        for role, a, b in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
            if lost := dict(a).keys() - dict(b).keys():
                result.losses.append(f"signature {old.key!r} has no {role} {min(map(str, lost))!r}")
        if old.graph is first.main and new.graph is second.main:
            _check_names(old.inputs, first.main.inputs, new.inputs, second.main.inputs)
            _check_names(old.outputs, first.main.outputs, new.outputs, second.main.outputs)
        else:
            result.pairs.append(
                (_called_by(ours[old.graph], old, old), _called_by(theirs[new.graph], new, old))
            )
    if graphs.get(first.main) is second.main:
        result.pairs.insert(0, (ours[first.main], theirs[second.main]))
        for role in ("inputs", "outputs"):
            a, b = getattr(first.main, role), getattr(second.main, role)
            _check_names([(v.name, v) for v in a], a, [(v.name, v) for v in b], b)
    else:
        result.losses.append("the main graphs differ")
    for old_entry, new_entry in result.pairs:
        _check_types(old_entry, new_entry, result.losses)
    if not result.pairs:
        raise _differ("they have no signature in common")
    return result


def _mains_are_keyed(first: Model, second: Model) -> bool:
    """Whether signatures that both have already say what either main graph corresponds to."""
    keys = {s.key for s in first.signatures} & {s.key for s in second.signatures}
    return any(s.key in keys and s.graph is m.main for m in (first, second) for s in m.signatures)


def _signature_pairs(
    first: Model, second: Model, losses: list[str]
) -> Iterable[tuple[Signature, Signature]]:
    """Pair the signatures by key. One that was renamed is matched by its position."""
    by_key, keys = {each.key: each for each in second.signatures}, {s.key for s in first.signatures}
    for place, old in enumerate(first.signatures):
        new = by_key.get(old.key)
        if new is None:
            new = next((s for s in second.signatures[place : place + 1] if s.key not in keys), None)
            fate = "is gone" if new is None else f"is now {new.key!r}"
            losses.append(f"signature {old.key!r} {fate}")
        if new is not None:
            yield old, new


def _check_names(
    old_names: _Named,
    old: Sequence[Value],
    new_names: _Named,
    new: Sequence[Value],
) -> None:
    """A name that both have must lead to the same place."""
    places: list[dict[str | None, set[int]]] = [{}, {}]
    for found, named, values in zip(places, (old_names, new_names), (old, new), strict=True):
        for name, value in named:
            found.setdefault(name, set()).update(n for n, v in enumerate(values) if v is value)
    for name, before in places[0].items():
        if name and before and before.isdisjoint(places[1].get(name, before)):
            raise _differ(f"the name {name!r} leads to another tensor")


def _called_by(entry: Entry, own: Signature, order: Signature) -> Entry:
    inputs, outputs = _in_order(own.inputs, order.inputs), _in_order(own.outputs, order.outputs)
    return replace(entry, signature=own.key or "", inputs=inputs, outputs=outputs)


def _in_order(pairs: _Named, order: _Named) -> dict[int | str, Value]:
    """Order the tensors by the names of `order`, if it has the same names."""
    values = dict(pairs)
    names = dict(order) if values.keys() == dict(order).keys() else values
    return {name or "": values[name] for name in names}


def _check_types(old: Entry, new: Entry, losses: list[str]) -> None:
    for role, ours, theirs in (
        ("input", old.inputs, new.inputs),
        ("output", old.outputs, new.outputs),
    ):
        if len(ours) != len(theirs):
            raise _differ(f"the {role}s are not the same: {len(ours)} against {len(theirs)}")
        for a, b in zip(ours.values(), theirs.values(), strict=True):
            # The shapes of outputs are compared as they come out.
            is_shaped = role == "input" and a.shape is not None and b.shape is not None
            sizes = list(zip(a.dims, b.dims, strict=False)) if is_shaped else []
            if (
                (a.dtype, scheme(a)) != (b.dtype, scheme(b))
                or (is_shaped and a.rank != b.rank)
                or any(m != n and DYNAMIC not in (m, n) for m, n in sizes)
            ):
                raise _differ(f"{role} {a!r} became {b!r}")
            if any(m == DYNAMIC != n for m, n in sizes):
                losses.append(f"input {a!r} takes only {list(b.dims)}")


def _differ(problem: str) -> MismatchError:
    return MismatchError(f"the interfaces differ: {problem}")


def narrowed(first: Model, second: Model) -> tuple[Model, Model]:
    """Return both models with only the input sizes that both take. The stored bytes stay."""
    if all(a.shape == b.shape for a, b in _input_pairs(first, second)):
        return first, second
    first, second = copy_model(first), copy_model(second)
    for a, b in _input_pairs(first, second):
        known = [each.shape for each in (a, b) if each.shape is not None]
        a.shape = b.shape = tuple(map(max, known[0], known[-1])) if known else None
    return first, second


def _input_pairs(first: Model, second: Model) -> Iterable[tuple[Value, Value]]:
    for old, new in compare_interfaces(first, second).pairs:
        yield from zip(old.inputs.values(), new.inputs.values(), strict=True)
