"""What a user can still do for a float model that is on its way to a quantizer."""

from __future__ import annotations

from collections.abc import Iterator

from circlepass.analysis.attention import read_softmax
from circlepass.analysis.fills import filling_steps
from circlepass.ir import Model
from circlepass.targets.target import Target


def advice(model: Model, target: Target) -> Iterator[str]:
    if target.for_model(model) is target:
        return
    if not model.signatures:
        yield "ai-edge-quantizer needs a signature: `--also add_signature` gives the model one."
    if any(filling_steps(each) for node in model.nodes() if (each := read_softmax(node))):
        yield (
            "A mask's fill will take up the range of the quantized scores: "
            "`--also shrink_mask_fills` makes it smaller, and is lossy."
        )
