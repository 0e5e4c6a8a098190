"""Whether two models take and give the same tensors."""

from __future__ import annotations

from circlepass.graph import DYNAMIC, Model, Value
from circlepass.runtime.inputs import entries


def interface_change(first: Model, second: Model) -> str | None:
    """What keeps the two from being run on the same inputs and compared."""
    ours, theirs = ({each.signature: each for each in entries(model)} for model in (first, second))
    if ours.keys() != theirs.keys():
        return "the signatures are not the same"
    for signature, entry in ours.items():
        other = theirs[signature]
        for role, old, new in (
            ("input", entry.inputs, other.inputs),
            ("output", entry.outputs, other.outputs),
        ):
            if old.keys() != new.keys():
                return f"the {role}s are not the same: {len(old)} against {len(new)}"
            for key, value in old.items():
                if not _compatible(value, new[key], role == "input"):
                    return f"{role} {value!r} became {new[key]!r}"
    return None


def _compatible(old: Value, new: Value, is_input: bool) -> bool:
    if old.dtype is not new.dtype or (
        old.quantization != new.quantization and not old.dtype.is_float
    ):
        return False
    if not is_input or old.shape is None or new.shape is None:
        return True  # The shapes of outputs are compared as they come out.
    sizes = zip(old.shape, new.shape, strict=False)
    return old.rank == new.rank and all(a == b or DYNAMIC in (a, b) for a, b in sizes)


def narrower(first: Model, second: Model) -> Model:
    """The one whose input shapes both can take."""

    def open_dimensions(model: Model) -> int:
        return sum((v.shape or ()).count(DYNAMIC) for g in model.entry_graphs for v in g.inputs)

    return min(first, second, key=open_dimensions)
