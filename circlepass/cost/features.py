"""What a runtime must have to run some operators. Firmware registers a fixed list of these."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from circlepass.ir import ACTIVATION, Activation, Node
from circlepass.ir.options import OPTION_DEFAULTS
from circlepass.ops import names

_MODES = names("""
batch_dims beta dilation_h_factor dilation_w_factor ellipsis_mask new_axis_mask shrink_axis_mask
""")
"""Like the boolean options, these ask for another path through a kernel. Others only give sizes."""

Feature: TypeAlias = str
"""A kind of operator, or an option of one, as a sentence names it."""


def features(nodes: Iterable[Node]) -> set[Feature]:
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
