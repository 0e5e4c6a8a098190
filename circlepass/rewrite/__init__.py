"""Rules propose patches; the engine guards them, applies them and keeps the worklist."""

from circlepass.analysis.failure import MatchFailure, require
from circlepass.rewrite.patch import Patch
from circlepass.rewrite.pattern import Lowering, Pattern
from circlepass.rewrite.rule import ModelPass, Numbers, Pass, Rule, Stage
from circlepass.rewrite.workaround import Workaround

__all__ = [
    "Lowering",
    "MatchFailure",
    "ModelPass",
    "Numbers",
    "Pass",
    "Patch",
    "Pattern",
    "Rule",
    "Stage",
    "Workaround",
    "require",
]
