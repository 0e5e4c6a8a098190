"""Puts builtins in the place of custom operators."""

from collections.abc import Mapping

from circlepass.ir import Value
from circlepass.ops import completed
from circlepass.rewrite.patch import Patch


def take_over(op: Patch, results: Mapping[Value, Value]) -> None:
    """Replace the results of custom operators by those of new builtins."""
    # One that nothing reads is resolved too, since it keeps a runtime from loading the model.
    needed = [each for each in results if each.users or each.is_visible] or [*results]
    for old, new in results.items():
        if new.producer in op.nodes:
            # Nothing infers a custom operator's shapes, so the file may know more or less of them.
            if completed(old.shape, new.shape) == completed(new.shape, old.shape):
                new.shape = old.shape
            new.quantization = old.quantization
        if old in needed:
            op.replace(old, new)
