"""Keeps a rewrite right for callers who resize an input of fixed shape.

During the sweeps each size that can change in that way is dynamic in `Value.shape`, so no rule can
rely on it, and `Value.declared_shape` holds what the file says. assumed_sizes.py has the
exceptions: sizes that rules see, and that the result then enforces.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice

from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.litert_lm import is_for_litert_lm
from circlepass.analysis.resizing import Shapes, producers, reinferred
from circlepass.analysis.sizes import Sizes
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.copying import reachable_graphs
from circlepass.ops import ShapeError, completed, inferred_shapes, refine
from circlepass.rewrite.assumed_sizes import RESIZABLE, AssumedSizes, ReliesOnSize
from circlepass.rewrite.guards.magic_sizes import check_magic_sizes
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Rule
from circlepass.rewrite.shape_views import at_shapes, declared_shapes
from circlepass.rewrite.size_checks import is_size_check
from circlepass.targets.target import InputSizes, Target

_RULE_REACH = 16
"""How many operators above its root a rule that `trusts_sizes` sees them."""
_MAX_USERS = 32


class Resizing:
    """Follows the resizable sizes of a model through one run of the engine."""

    def __init__(self) -> None:
        self._loose: Shapes = {}
        """The shapes that rules see in place of the declared ones."""
        self._assumed: dict[Graph, AssumedSizes] = {}
        self._is_dynamic = False
        """Whether any value now has a declared shape other than its shape."""
        self._has_relied = self._has_retried = False
        self._blocked: list[tuple[Region, Rule]] | None = None
        """During a trial at the declared sizes, the needed patches that only resizing prevents."""
        self.has_refused = False
        """A rewrite can leave the shapes below it too loose, so a fresh look may allow more."""

    def survey(self, model: Model, target: Target, graphs: list[Graph]) -> bool:
        """Look at the entry `graphs`, and tell whether rules can now rely on more sizes."""
        before, self._loose = self._loose, {}
        if target.input_sizes is InputSizes.FIXED:
            return bool(before)  # That runtime has no way to resize an input.
        # LiteRT-LM sets sizes itself, and hands over a cache that no check may copy.
        may_check = not is_for_litert_lm(model)
        for graph in graphs:
            sizes = self._assumed.setdefault(graph, AssumedSizes(graph, target, may_check))
            self._loose |= sizes.shapes_for_rules()
        return any(
            self._loose.get(value, value.shape) != shape
            for value, shape in before.items()
            if value.producer or value.is_input
        )

    def admit(
        self, region: Region, rule: Rule, is_requested: bool, guards: Callable[[], None]
    ) -> None:
        """Raise a MatchFailure unless the patch passes the `guards`, and is safe to resize."""
        self._run_guards(region, guards)
        for node in () if is_requested else filter(is_size_check, region.nodes):
            raise MatchFailure("this operator makes the model refuse other sizes", node.output)
        for old, new in region.patch.replacements.items():
            if old.is_visible and new.producer and is_size_check(new.producer):
                # A check is known by its result's name, which would become that of the output.
                raise MatchFailure("a size check cannot be an output", old)
        check_magic_sizes(region, rule)
        if self._blocked is not None:
            root = region.patch.root
            if _removes_fault(region) or _speeds_up_volumes(region):
                self._blocked.append((region, rule))
            elif region.patch.context.target.fault(root):
                raise MatchFailure("the new form has the same fault", root.output)
            raise MatchFailure(RESIZABLE, next(iter(region.patch.replacements)))
        is_resizable = region.patch.context.target.input_sizes is InputSizes.RESIZABLE
        is_trusted = is_resizable and (is_requested or rule.trusts_sizes)
        try:
            for sizes in self._assumed.values():
                sizes.admit(region, None if is_trusted else rule)
        except ReliesOnSize:
            self._has_relied = True
            raise

    def fix_needed_sizes(self, sweep: Callable[[], None]) -> bool:
        """Fix the input sizes that keep a needed lowering away. Tell if there were any.

        `sweep` runs rules at the declared sizes. No patch is admitted meanwhile, so each near miss
        then gives either a reason that holds for the fixed shapes, or resizing as its reason.
        """
        if not (self._loose or self._has_retried):
            return False
        self._blocked = blocked = list[tuple[Region, Rule]]()
        sweep()
        self._blocked = None
        return any(
            sizes.fix_for(region, rule)
            for region, rule in blocked
            for sizes in self._assumed.values()
        )

    def add_size_checks(self) -> bool:
        """Have the result refuse the sizes at which it is wrong, and tell if that changed it."""
        added = [sizes.add_checks() for sizes in self._assumed.values()]
        return any(added)

    @contextmanager
    def as_dynamic(self) -> Iterator[None]:
        """Show the rules each resizable size as dynamic, for some sweeps."""
        self.has_refused = False
        for value, shape in self._loose.items():
            value.shape, value.declared = shape, value.shape
        self._is_dynamic = bool(self._loose)
        try:
            yield
        finally:
            graphs = reachable_graphs(self._assumed if self._is_dynamic else ())
            self._is_dynamic = False
            for value in chain(self._loose, *(graph.values for graph in graphs)):
                value.shape, value.declared = completed(value.declared, value.shape), None
            for node in chain.from_iterable(graph.nodes for graph in graphs):
                with suppress(ShapeError):
                    refine(node)

    def run_rule(
        self, context: Context, root: Node, is_trusted: bool, propose: Callable[[], Region | None]
    ) -> Region | None:
        """Have a rule `propose` a patch at `root`. A trusted one sees the declared sizes.

        Any other runs again without the assumed sizes, if it has relied on them and may not.
        """
        if is_trusted and self._is_dynamic and (shapes := declared_shapes(_above(root))):
            region = _proposed_at(shapes, context, propose)
            # Other rules see its new values as dynamic again.
            for value, copy in reinferred(region.new_nodes if region else ()).items():
                value.shape, value.declared = copy.shape, copy.declared
            return region
        self._has_relied = False
        if (region := propose()) or is_trusted or not self._has_relied:
            return region
        self._is_dynamic = self._has_retried = True
        context.memory.pop(Sizes, None)
        shapes = {v: s for sizes in self._assumed.values() for v, s in sizes.doubtful.items()}
        return _proposed_at(shapes, context, propose)

    def _run_guards(self, region: Region, guards: Callable[[], None]) -> None:
        """Run the `guards` at the declared sizes, and give the new values their declared shapes."""
        if not (near := self._is_dynamic and declared_shapes(_touched(region))):
            guards()
            return
        made = {value: value.shape for node in region.new_nodes for value in node.outputs}
        with at_shapes(near | made):
            _declare(region)
            guards()
            declared = {v: v.shape for v, shape in made.items() if shape != v.shape}
        for old, new in region.patch.replacements.items():
            if old.shape != new.shape:
                self.has_refused = True
                raise MatchFailure(RESIZABLE, old)
        for value, shape in declared.items():
            value.declared = shape


def _proposed_at(
    shapes: Shapes, context: Context, propose: Callable[[], Region | None]
) -> Region | None:
    """The work that rules share holds only for the shapes that it was done at."""
    context.scratch.clear()
    with at_shapes(shapes):
        region = propose()
    context.scratch.clear()
    return region


def _above(root: Node) -> set[Value]:
    """The results of `root`, and the values of the operators up to `_RULE_REACH` above them."""
    values = fresh = {*root.outputs}
    for _ in range(_RULE_REACH):
        fresh = {v for node in producers(fresh) for v in (*node.inputs, *node.outputs)} - values
        values = values | fresh
    return values


def _removes_fault(region: Region) -> bool:
    fault = region.patch.context.target.fault
    old, new = (Counter(map(fault, nodes)) for nodes in (region.wiring.removed, region.new_nodes))
    return any(old - new)


def _speeds_up_volumes(region: Region) -> bool:
    """Whether lowering each slow operator like the root makes the whole graph clearly faster.

    Callers often resize images and sequences, but hardly clips or scans, which have rank 5.
    """
    context, root = region.patch.context, region.patch.root
    cost, nodes = context.target.cost, context.graph.nodes
    if not (cost.is_slow(root) and all(each.rank == 5 for each in context.graph.inputs)):
        return False
    before, after = region.times()
    alike = cost.total(each for each in nodes if each.op == root.op and cost.is_slow(each))
    whole = cost.total(nodes)
    return context.objective.is_clear_gain(whole, whole - alike * (1 - after / max(before, 1)))


def _touched(region: Region) -> set[Value]:
    """List the operands and results of the region, of what feeds it, and of its fellow readers."""
    ends = (*region.read, *region.patch.replacements)
    nodes = chain(
        region.nodes,
        (value.producer for value in region.read if value.producer),
        *(islice(value.users, _MAX_USERS) for value in ends if value.buffer is None),
    )
    return {*region.read, *(v for node in nodes for v in (*node.inputs, *node.outputs))}


def _declare(region: Region) -> None:
    """Infer the shapes of the new values from the declared shapes of what they read."""
    olds = {new: old for old, new in region.patch.replacements.items()}
    for node in region.new_nodes:
        try:
            shapes = inferred_shapes(node)
        except ShapeError as error:
            raise MatchFailure(f"the replacement does not fit: {error}") from None
        for value, shape in zip(node.outputs, shapes, strict=True):
            hint = olds[value].shape if value in olds else None
            value.shape = value.declared = completed(completed(value.shape, shape), hint)
