"""Lets rules see some input sizes that nothing enforces, and enforces those that they rely on.

A rewrite near such a size, unless it is proved right at other sizes, is replayed without the
assumption. If its rule then builds another patch, it relies on the size, and the result has to
refuse other sizes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from circlepass.analysis.enforced import Bound, InputBound, SizeBounds
from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.resizing import Shapes, producers, reinferred, resizable
from circlepass.analysis.sizes import is_small_integer
from circlepass.ir import Graph, Value
from circlepass.ir.copying import reachable_graphs
from circlepass.rewrite.other_sizes import holds_at_other_sizes
from circlepass.rewrite.region import Region
from circlepass.rewrite.replay import replayed_patches, replayed_shapes
from circlepass.rewrite.rule import Rule
from circlepass.rewrite.shape_views import at_declared_sizes, at_shapes
from circlepass.rewrite.size_checks import (
    add_size_check,
    can_check_size,
    is_checked_everywhere,
    is_size_check,
    runs_check,
)
from circlepass.targets.target import InputSizes, Target

RESIZABLE = (
    "a caller can resize the input, and this holds only at the declared sizes: "
    "fix those with --input-shape, or name the pass"
)


class ReliesOnSize(MatchFailure):
    """The patch gains too little to pay for a check. Its rule may have a form for any size."""


class AssumedSizes:
    """Follows the rewrites of one entry graph, and of the graphs that it calls."""

    def __init__(self, graph: Graph, target: Target, may_check: bool) -> None:
        self._graph, self._target, self._may_check = graph, target, may_check
        self._can_split = target.has("SPLIT_V")
        self._assumes_all = target.input_sizes is InputSizes.COMPILED
        self._known: set[InputBound] = set()
        """What is proved of the inputs, or will be enforced in the end."""
        self._original: set[InputBound] | None = None
        """What was proved when a rewrite first relied on an assumption. None until then."""
        self._assumed: set[InputBound] = set()
        self._checked: set[Value] = set()
        """The values that the graph's size checks read."""
        self.doubtful: Shapes = {}
        """The shapes without the assumptions, where they differ from those that rules see."""

    def shapes_for_rules(self) -> Shapes:
        """Find the shapes that stay dynamic when all sizes are assumed, or the nearly enforced."""
        found = resizable(self._graph, self._known)
        self._known = found.bounds
        self._checked = {node.inputs[0] for node in filter(is_size_check, self._graph.nodes)}
        for value, axis in self._checkable_axes():
            if self._assumes_all or (value, axis) in found.nearly_enforced:
                self._assumed |= _both_bounds(value, axis)
        shown = found.shapes
        if not self._assumed <= self._known:
            shown = resizable(self._graph, self._known | self._assumed).shapes
        self.doubtful = _differing(found.shapes, shown)
        return shown

    def admit(self, region: Region, rule: Rule | None) -> None:
        """Note the sizes that a patch relies on, or raise ReliesOnSize if it may not.

        Without its `rule`, the patch is taken to hold at every size.
        """
        values = [value for node in region.nodes for value in (*node.inputs, *node.outputs)]
        doubts = self._doubts_above([*values, *region.read])
        if doubts or self._checked or self._original is not None:
            # A check stands between an input and its readers, so an input has to keep one.
            protected = self._checked.union(value for value, _, _ in self._assumed)
            if not protected.isdisjoint(self._unread_after(region)):
                raise ReliesOnSize("an input's size could then not be checked")
        if not doubts:
            return
        operands = (v for node in (*region.nodes, *region.new_nodes) for v in node.inputs)
        assumed = {value: value.shape for value in operands}
        with at_shapes(self.doubtful):
            shapes = _shapes_if_independent(region, rule, assumed)
        if shapes is not None:
            self.doubtful |= _differing(shapes)
            return
        needed, shapes = self._needed(doubts)
        # Without SPLIT_V a check holds every axis, which only a need justifies: see `fix_for`.
        is_harmless = self._can_split and all(is_checked_everywhere(v) for v, _, _ in needed)
        is_wanted = self._assumes_all or (is_harmless and _is_worth_a_check(region))
        if not (is_wanted or self._enforces(region, needed)):
            result = next(iter(region.patch.replacements))
            raise ReliesOnSize(RESIZABLE, result)
        self._rely_on(needed)
        self.doubtful = _differing(shapes)

    def fix_for(self, region: Region, rule: Rule) -> bool:
        """Fix as few input sizes as let `rule` rewrite the region's root. Tell if any were new."""
        context, root = region.patch.context, region.patch.root
        if self._assumes_all or context.graph not in reachable_graphs([self._graph]):
            return False
        if any(value.is_input for value in self._unread_after(region)):
            return False
        is_called = context.graph is not self._graph
        sources = set(self._graph.inputs) if is_called else _sources(root.inputs, {})
        free = [_both_bounds(v, axis) for v, axis in self._checkable_axes() if v in sources]
        free = [bounds for bounds in free if not bounds <= self._known]

        def applies(fixed: list[set[InputBound]]) -> bool:
            with at_shapes(resizable(self._graph, self._known.union(*fixed)).shapes):
                patches = replayed_patches(context, rule, root)
                results = (patch.replacements.items() for patch in patches)
                return any(all(old.shape == new.shape for old, new in each) for each in results)

        if not free or not applies(free):
            return False
        # If the rule has a form for any size, a guard has refused that one.
        for bounds in () if applies([]) else [*free]:
            if applies(others := [each for each in free if each is not bounds]):
                free = others
        self._assumed.update(*free)
        self._rely_on(set().union(*free))
        return True

    def _checkable_axes(self) -> Iterator[tuple[Value, int]]:
        for value in self._graph.inputs if self._may_check else ():
            for axis, size in enumerate(value.dims):
                # A delegate leaves a check that it does not support to the CPU.
                has_cpu = self._assumes_all and self._can_split and can_check_size(value)
                if size > 0 and (has_cpu or runs_check(self._target, value, axis)):
                    yield value, axis

    def _rely_on(self, bounds: set[InputBound]) -> None:
        if self._original is None:
            self._original = set(self._known)
        self._known |= bounds

    def add_checks(self) -> bool:
        """Enforce each size that was relied on, unless the original or the result does so.

        The result may do anything at a size that the original refused.
        """
        if self._original is None:
            return False
        missing = self._known - resizable(self._graph, self._original).bounds
        is_changed = False
        for value in self._graph.inputs:
            facts = [_both_bounds(value, axis) for axis in range(value.rank or 0)]
            axes = [n for n, both in enumerate(facts) if both <= self._known and both & missing]
            if axes and value.users:
                add_size_check(self._graph, value, axes, self._assumes_all, self._can_split)
                is_changed = True
        self._original = None
        return is_changed

    def _unread_after(self, region: Region) -> set[Value]:
        """The values that no output and no side effect needs once the patch is applied."""
        made = {value for node in region.nodes for value in node.outputs}
        computed = (v for node in region.nodes for v in node.inputs if v and not v.is_const)
        if all(value in made or value in region.read for value in computed):
            return set()
        graph, replacements = self._graph, region.patch.replacements
        effects = [value for node in graph.nodes if node.is_stateful for value in node.inputs]
        needed = [*graph.outputs, *effects]
        return _sources(needed, {}) - _sources(needed, replacements)

    def _doubts_above(self, values: Iterable[Value]) -> set[Value]:
        """Those of `values`, and of what they are computed from, whose shapes are only assumed."""
        pending, seen = [*values], set[Value]()
        while pending:
            value = pending.pop()
            if value in self.doubtful and value not in seen:
                seen.add(value)
                pending += value.producer.inputs if value.producer else ()
        return {value for value in seen if value.shape != self.doubtful[value]}

    def _needed(self, doubts: set[Value]) -> tuple[set[InputBound], Shapes]:
        """The assumptions that settle these `doubts`, and the shapes that can then still change."""
        nearest = {fact for fact in self._assumed if fact[0] in doubts}
        for needed in (nearest, self._assumed):
            shapes = resizable(self._graph, self._known | needed).shapes
            if all(shapes.get(value, value.shape) == value.shape for value in doubts):
                break
        return needed - self._known, shapes

    def _enforces(self, region: Region, needed: set[InputBound]) -> bool:
        """Whether the new nodes refuse the other sizes that the old ones took."""
        with at_shapes(self.doubtful):
            nodes = [*self._graph.nodes, *producers(reinferred(region.new_nodes).values())]
            bounds = SizeBounds(self._graph.inputs, nodes, self._known)
            return needed.issubset(bounds.of_inputs())


def _both_bounds(value: Value, axis: int) -> set[InputBound]:
    return {(value, axis, bound) for bound in Bound}


def _sources(values: Iterable[Value], replacements: Mapping[Value, Value]) -> set[Value]:
    """`values`, and all that they are computed from."""
    pending, seen = [*values], set[Value]()
    for value in pending:
        if (value := replacements.get(value, value)) not in seen:
            seen.add(value)
            pending += value.producer.inputs if value.producer else ()
    return seen


def _differing(shapes: Shapes, shown: Shapes | None = None) -> Shapes:
    """Those of `shapes` that rules do not see, and the small integers, which may hold a size."""
    shown = shown or {}
    return {v: s for v, s in shapes.items() if s != shown.get(v, v.shape) or is_small_integer(v)}


def _shapes_if_independent(region: Region, rule: Rule | None, assumed: Shapes) -> Shapes | None:
    """The shapes of the new values, if the patch is right without the `assumed` shapes."""
    if rule is None or holds_at_other_sizes(region, assumed):
        return {value: copy.shape for value, copy in reinferred(region.new_nodes).items()}
    if (shapes := replayed_shapes(region, rule)) is None:
        return None
    pairs = region.patch.replacements.items()
    return shapes if all(old.shape == shapes.get(new, new.shape) for old, new in pairs) else None


def _is_worth_a_check(region: Region) -> bool:
    """Whether the target needs the patch, or it makes the whole graph clearly faster."""
    context = region.patch.context
    with at_declared_sizes([*context.graph.nodes, *region.new_nodes]):
        if any(map(context.target.fault, region.wiring.removed)):
            return True
        before, after = region.times()
        whole = context.target.cost.total(context.graph.nodes)
        return context.objective.is_clear_gain(whole, whole - before + after)
