"""Rules propose patches; the engine guards them, applies them and keeps the worklist."""

from circlepass.rewrite.patch import Miss, Patch, require
from circlepass.rewrite.pattern import Pattern
from circlepass.rewrite.rule import Edit, Numbers, Pass, Rule, Stage

__all__ = ["Edit", "Miss", "Numbers", "Pass", "Patch", "Pattern", "Rule", "Stage", "require"]
