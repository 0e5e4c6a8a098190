"""Linear layers in a row, or side by side under a sum, are one layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from circlepass.analysis.affine import AffineStep, chain
from circlepass.analysis.axes import inverse, permutation
from circlepass.analysis.layers import LINEAR_LAYERS
from circlepass.analysis.precision import require_precision
from circlepass.cost.objective import Objective
from circlepass.ir import DType, Node, Shape, Value
from circlepass.passes.common.views import reshaped
from circlepass.passes.reparameterize.branches import (
    FILTERS,
    Branch,
    affine_link,
    as_layer,
    common_image,
    link_of,
)
from circlepass.passes.reparameterize.kernels import Form, summed, total
from circlepass.passes.reparameterize.projection import PACKED
from circlepass.rewrite import MatchFailure, Pass, Patch, Rule, Stage, require

_SUMS = ("ADD", "ADD_N", "SUB")
_MAX_TERMS = 16
_MAX_STEPS = 4


def _is_worth_working_out(form: Form, branches: Sequence[Branch]) -> bool:
    """Whether the sizes promise a gain. More weights than before are more work, and no miss."""
    nodes = {link.node for each in branches for link in each.links if link.node.op in LINEAR_LAYERS}
    weights, size = {node.inputs[1] for node in nodes}, prod(form.shape)
    if 4 * (size - sum(node.inputs[1].size or 0 for node in nodes)) > Objective.free_bytes:
        return False
    added = 4 * size
    for each in weights:
        stored = require(each.storage, PACKED, each)
        added -= len(stored.buffer or b"") * (each.users.keys() <= nodes)
    require(added <= Objective.free_bytes, f"it would add {added:,} bytes to the file")
    return True


def _sizes(image: Shape | None) -> Shape:
    return image[1:] if image else (1, 1)


class LayersInARow(Rule):
    """Merge two linear layers with nothing between them, where one is faster."""

    name = "merge_consecutive_layers"
    roots = FILTERS
    stage = Stage.POLISH
    is_speculative = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if (last := link_of(node)) is None:
            return None
        longer = Branch(last.source, node.output, (last,)).longer()
        branch = next((each for each in longer if len(each.filters) == 2), None)
        if branch is None or all(each.node.op not in LINEAR_LAYERS for each in branch.filters):
            return None
        image = common_image([branch])
        if not _is_worth_working_out(branch.form(_sizes(image)), [branch]):
            return None
        result = as_layer(
            op, branch.kernel(_sizes(image)), [branch], image, op.take_activation(node)
        )
        return _shaped(op, result, [branch])


def _shaped(op: Patch, result: Value, branches: Sequence[Branch]) -> Value:
    """`result` in the shape in which the branches end."""
    return reshaped(op, result, max((each.end.dims for each in branches), key=len))


def _signed(node: Node) -> Iterator[tuple[Value, int]]:
    for place, value in enumerate(node.inputs):
        yield value, -1 if node.op == "SUB" and place else 1


def _terms(root: Node) -> tuple[list[tuple[Value, int]], set[Node]]:
    """What the sum that ends at `root` adds up, with signs, and its inner operators."""
    pending, terms, inner = [*_signed(root)], [], set[Node]()
    for value, sign in pending:
        node, user = value.made_by(*_SUMS), value.sole_user
        is_inner = user and user.inputs.count(value) == 1 and len(pending) < _MAX_TERMS
        if node is None or not is_inner or node.activation or AffineStep.of(node):
            terms.append((value, sign))
        else:
            inner.add(node)
            pending += [(each, sign * own) for each, own in _signed(node)]
    return terms, inner


def _outline(value: Value) -> Shape:
    """The shape of `value` as broadcasting sees it."""
    shape = value.dims
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape) - 1)
    return shape[first:]


def _forks(terms: Sequence[Value]) -> Iterator[list[Branch]]:
    """The sets of terms that are linear in one value: the largest first, then the shortest."""
    found: dict[tuple[Value, Shape], list[Branch]] = defaultdict(list)
    for term in terms:
        if term.shape and term.shape[-1] > 0 and not term.is_const:
            for branch in (Branch(term, term), *Branch(term, term).longer()):
                if not branch.shifts_first:
                    found[branch.source, _outline(term)].append(branch)
    forks = [each for each in found.values() if len(each) > 1 and any(b.filters for b in each)]
    yield from sorted(forks, key=lambda each: (-len(each), sum(len(b.links) for b in each)))


class SummedBranches(Rule):
    roots = _SUMS
    stage = Stage.POLISH
    is_speculative = shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if node.output.dtype is not DType.FLOAT32 or len(node.inputs) > _MAX_TERMS:
            return None
        if any(each.is_const for each in node.inputs):
            return None
        terms, inner = _terms(node)
        miss = None
        for branches in _forks([value for value, _ in terms]):
            try:
                if (result := _merged(op, branches, terms, inner)) is not None:
                    return result
            except MatchFailure as error:
                miss = miss or error
        if miss is not None:
            raise miss
        return None


def _sum_as_layer(
    op: Patch, branches: Sequence[Branch], signs: Sequence[int], activation: int
) -> Value | None:
    image = common_image(branches)
    form, _ = summed([each.form(_sizes(image)) for each in branches], _sizes(image))
    if not _is_worth_working_out(form, branches):
        return None
    kernel = total([each.kernel(_sizes(image)) for each in branches], signs, _sizes(image))
    return _shaped(op, as_layer(op, kernel, branches, image, activation), branches)


def _merged(
    op: Patch, branches: list[Branch], terms: list[tuple[Value, int]], inner: set[Node]
) -> Value | None:
    root, ends = op.root, {each.end for each in branches}
    rest, activation = _without(op, root, ends, inner), op.take_activation(root)
    signs = [sign for value, sign in terms if value in ends]
    result = _sum_as_layer(op, branches, signs, 0 if rest else activation)
    if result is None or rest is None:
        return result
    for value, _ in terms:
        if value.is_const:
            require_precision(np.asarray(value.const), root.output)
    copies = {each.end for each in branches if not each.filters}
    taken = {-sign for value, sign in terms if value not in ends and not value.is_const}
    may_cancel = any(sign in taken for value, sign in terms if value in copies)
    require(not may_cancel, "the input's difference from another term would lose digits")
    kind = "ADD" if rest[1] > 0 else "SUB"
    return op.call(kind, result, rest[0], like=root.output, fused_activation_function=activation)


def _without(op: Patch, node: Node, ends: set[Value], inner: set[Node]) -> tuple[Value, int] | None:
    """The sum without the terms `ends`, in its old order, and the sign that it still needs."""
    parts = []
    for value, sign in _signed(node):
        if value.producer in inner and value.producer is not None:
            if part := _without(op, value.producer, ends, inner):
                parts.append((part[0], part[1] * sign))
        elif value not in ends:
            parts.append((value, sign))
    if parts == [*_signed(node)]:
        return node.output, 1
    if not parts:
        return None
    result, first = parts[0]
    for value, sign in parts[1:]:
        result = op.call("ADD" if sign == first else "SUB", result, value)
    return result, first


class AroundTransposes(Rule):
    """Exporters leave a scaled identity in NCHW, and transpose only around the convolutions."""

    roots = ("ADD", "SUB")
    stage = Stage.POLISH
    is_speculative = shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        (first, sign), (second, other_sign) = sorted(
            _signed(node), key=lambda term: not term[0].made_by("TRANSPOSE")
        )
        back = first.made_by("TRANSPOSE") if first.sole_user else None
        if back is None or not (order := permutation(back)) or first.shape != second.shape:
            return None
        end, axis = back.inputs[0], order.index(len(order) - 1) - len(order)
        for branch in Branch(end, end).longer():
            there = branch.source.made_by("TRANSPOSE")
            if there is None or permutation(there) != inverse(order) or not branch.filters:
                continue
            steps = chain(second.producer, _MAX_STEPS) if second.producer else []
            places = [*(each.source for each in steps), second]
            is_known = there.inputs[0] in places
            if not is_known or branch.shifts_first or branch.source.shape != end.shape:
                return None
            links = [affine_link(each, axis) for each in steps[places.index(there.inputs[0]) :]]
            if not all(links):
                return None
            identity = Branch(branch.source, end, tuple(filter(None, links)))
            op.stop_at(there.inputs[0])
            activation = op.take_activation(node)
            result = _sum_as_layer(op, [branch, identity], [sign, other_sign], activation)
            return result and op.clone(back, [result, back.inputs[1]], like=node.output)
        return None


PASSES = [
    Pass(
        "merge_parallel_layers",
        "Merge linear branches on one input that are summed, as in RepVGG and low-rank adapters.",
        SummedBranches,
        AroundTransposes,
    )
]
