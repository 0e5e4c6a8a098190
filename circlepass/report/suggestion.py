"""Options that were tried on a model, and that bring more of it to its target."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from circlepass.wording import counted

_OUTCOMES = {
    "once_quantized": "only {left} would be in the way on {target}",
    "wrongly": "{target} runs the result, maybe wrongly, with {left} in the way",
    "partly": "{target} runs the result, with {left} on the CPU",
    "yes": "{target} runs the result, with {left} on the CPU",
}


@dataclass(frozen=True)
class Suggestion:
    options: list[str]
    """The words to add to the command."""
    runs: str
    """How well the target then runs the result, as a key of `RUNS`."""
    operators_left: int
    """How many operators then have a fault there. Those at the edges count too."""
    costs: list[str]
    """A sentence for each thing that the user gives up."""

    def sentence(self, target: str) -> str:
        if self.operators_left:
            left = counted(self.operators_left, "operator")
            outcome = _OUTCOMES[self.runs].format(target=target, left=left)
        else:
            outcome = f"{target} runs the whole model" + " once quantized" * (self.runs != "yes")
        return " ".join([f"With `{shlex.join(self.options)}`, {outcome}.", *self.costs])
