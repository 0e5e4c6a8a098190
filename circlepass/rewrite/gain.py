"""Whether a right rewrite is worth making. A pass that the user named is not asked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.resizing import swapped
from circlepass.ir import ACTIVATION, Activation, Node
from circlepass.ir.options import OPTION_DEFAULTS
from circlepass.ops import names
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Numbers, Rule, Stage

CLEAR_GAIN = 0.75
"""A form is surely faster if its estimated time stays under this share of the old one's."""
REQUANTIZING_GAIN = 0.05
"""The share of the whole model's cycles that a pass must save an NPU, if it requantizes."""
_NOTICEABLE = 0.01
"""The share of the whole model's time that pays for a new kind of operator."""

_MODES = names("""
batch_dims beta dilation_h_factor dilation_w_factor ellipsis_mask new_axis_mask shrink_axis_mask
""")
"""Like the boolean options, these ask for another path through a kernel. Others only give sizes."""

Feature: TypeAlias = str
"""A kind of operator, or an option of one, as a sentence names it."""


class Requantizes(MatchFailure):
    """The rewrite saves an NPU cycles, and only the whole pass's saving can justify it."""


def features(nodes: Iterable[Node]) -> set[Feature]:
    """What a runtime must have to run `nodes`."""
    found = set()
    for node in nodes:
        found.add(node.kind)
        for name, setting in node.options.items():
            if name == ACTIVATION and setting:
                activation = next((each.name for each in Activation if each == setting), setting)
                found.add(f"{node.kind} with a fused {activation}")
            elif setting is True or (name in _MODES and setting != OPTION_DEFAULTS.get(name, 0)):
                found.add(f"{node.kind} with {name}")
    return found


def check_gain(region: Region, rule: Rule, known: set[Feature], may_requantize: bool) -> None:
    """Raise a MatchFailure unless the patch pays for its drawbacks, or the target needs it.

    `known` holds the features that the model uses already.
    """
    # The legalizer has chosen among the lowerings, and a late rule prepares for the target.
    new = features(region.new_nodes) - known if rule.stage < Stage.LOWER else set()
    requantizes = rule.numbers is Numbers.REQUANTIZED
    if not (new or requantizes or rule.may_slow) or _is_needed(region):
        return
    target = region.patch.context.target
    before, after = region.times()
    if requantizes and not (target.is_npu and after <= CLEAR_GAIN * before):
        raise MatchFailure("it would requantize: name the pass to get it")
    if requantizes and not may_requantize:
        raise Requantizes(
            f"it would requantize, and the pass saves less than {REQUANTIZING_GAIN:.0%} of the "
            "model's cycles: name the pass to get it"
        )
    if rule.may_slow and after > before:
        raise MatchFailure(f"{target.name} runs the new form slower: name the pass to get it")
    if new and not _is_clear_gain(region, rule, new, before, after):
        raise MatchFailure(
            f"it gains too little to bring in {min(new)}, which the model does not use: "
            "name the pass to get it"
        )


def _is_needed(region: Region) -> bool:
    """An edge that is merely built anew, as an NPU's first QUANTIZE, is no need."""
    target = region.patch.context.target
    sides = region.wiring.removed, region.new_nodes
    faults, kept = (Counter(map(target.fault, nodes)) for nodes in sides)
    return any(faults - kept)


def _is_clear_gain(
    region: Region, rule: Rule, new: set[Feature], before: float, after: float
) -> bool:
    context = region.patch.context
    if rule.spends and context.target.uses_xnnpack:
        return True  # It keeps XNNPACK's partition whole, which no region's time shows.
    is_across_transpose = any(node.op == "TRANSPOSE" for node in region.nodes)
    if is_across_transpose and rule.stage is Stage.POLISH and context.target.uses_xnnpack:
        return True  # That TRANSPOSE can then cancel, as it does around a group norm.
    # Fewer operators are a gain, unless only views go and a new kind comes for them.
    is_shorter = len(region.new_nodes) < len(region.wiring.removed)
    if is_shorter and (before or new.isdisjoint(node.kind for node in region.new_nodes)):
        return True
    return before - after > _NOTICEABLE * context.remembered(whole_time)


def whole_time(context: Context) -> float:
    """The estimate for the graph at its declared sizes."""
    with swapped(context.declared):
        return context.target.total_time(context.graph.nodes)
