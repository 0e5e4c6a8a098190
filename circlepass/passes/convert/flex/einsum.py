"""Einsum, as sums, transpositions and one BATCH_MATMUL."""

from __future__ import annotations

import re
from typing import NamedTuple

from circlepass.ir import Value
from circlepass.passes.convert.flex.moves import transposed
from circlepass.passes.convert.flex.sizes import apart, cast, reshaped, shape_of, sizes_of
from circlepass.rewrite import Patch, require

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_ELLIPSIS = "9876543210"
"""Labels for the axes that an ellipsis stands for, which line up from the right."""


class _Term(NamedTuple):
    value: Value
    labels: str

    def summed(self, op: Patch, kept: str) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        require(not axes or len(self.labels) <= 6, "XNNPACK fails on a SUM above rank 6")
        return _Term(op.SUM(self.value, axes), _among(self.labels, kept)) if axes else self

    def ordered(self, op: Patch, labels: str) -> Value:
        order = [self.labels.index(label) for label in labels]
        return self.value if labels == self.labels else transposed(op, self.value, order)

    def as_matrices(self, op: Patch, batch: str, rows: str, columns: str) -> Value:
        value = self.ordered(op, batch + rows + columns)
        if len(rows) == len(columns) == 1:
            return value
        size = dict(zip(self.labels, sizes_of(op, self.value), strict=True))
        groups = (*batch, rows, columns)
        return reshaped(op, value, *([size[label] for label in group] for group in groups))


def einsum(op: Patch, first: Value, second: Value | None = None, *, equation: bytes = b"") -> Value:
    operands, text = [first, second] if second else [first], equation.decode("latin1")
    form = ",".join([_TERM] * len(operands)) + "->" + _TERM
    require(re.fullmatch(form, text), "the equation is malformed")
    *given, wanted = re.split(",|->", text)
    terms = [_term(value, labels) for value, labels in zip(operands, given, strict=True)]
    used = "".join(each.labels for each in terms)
    spread = _among(_ELLIPSIS, used)
    wanted = wanted.replace("...", spread)
    is_sound = len(set(wanted)) == len(wanted) and set(spread) <= set(wanted) <= set(used)
    require(is_sound, "the result repeats a label, or does not fit the operands")
    result = _product(op, terms[0], terms[1], wanted) if second else terms[0].summed(op, wanted)
    value = result.ordered(op, wanted)
    return cast(op, value, value.dtype) if value is first else value


def _term(value: Value, labels: str) -> _Term:
    rank = len(shape_of(value))
    count = rank - len(labels.replace("...", ""))
    labels = labels.replace("...", _ELLIPSIS[-count:] if count > 0 else "")
    require(len(labels) == rank, "the equation does not fit this value's rank", value)
    require(len(set(labels)) == rank, "no builtin takes a diagonal", value)
    return _Term(value, labels)


def _among(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _product(op: Patch, left: _Term, right: _Term, wanted: str) -> _Term:
    left, right = left.summed(op, wanted + right.labels), right.summed(op, wanted + left.labels)
    shared = _among(left.labels, right.labels)
    batch = _among(wanted, shared)
    inner, rows, columns = (
        "".join(label for label in labels if label not in taken)
        for labels, taken in ((shared, batch), (left.labels, shared), (right.labels, shared))
    )
    product = op.BATCH_MATMUL(
        left.as_matrices(op, batch, rows, inner), right.as_matrices(op, batch, inner, columns)
    )
    if not len(rows) == len(columns) == 1:
        sizes = sizes_of(op, product)[:-2]
        for term, labels in ((left, rows), (right, columns)):
            known = sizes_of(op, term.value)
            sizes += [known[term.labels.index(label)] for label in labels]
        product = reshaped(op, product, *apart(sizes))
    return _Term(product, batch + rows + columns)
