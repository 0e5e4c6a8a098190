"""Rules propose patches; the engine guards them, applies them and keeps the worklist."""

from circlepass.analysis.failure import MatchFailure, require
from circlepass.rewrite.patch import Patch
from circlepass.rewrite.pattern import Decomposition, Pattern
from circlepass.rewrite.rule import ModelRewrite, Numbers, Pass, Rule, Stage
from circlepass.rewrite.workaround import Workaround

__all__ = [
    "Decomposition",
    "MatchFailure",
    "ModelRewrite",
    "Numbers",
    "Pass",
    "Patch",
    "Pattern",
    "Rule",
    "Stage",
    "Workaround",
    "require",
]
