"""What a model itself tells of the runtimes that it will meet beside LiteRT."""

from __future__ import annotations

from dataclasses import replace

from circlepass.ir import DType, Model
from circlepass.targets.litert.float16 import XNNPACK_FLOAT16, is_marked_for_float16
from circlepass.targets.litert.old_runtime import OLD_RUNTIME
from circlepass.targets.micro import kernels as micro
from circlepass.targets.target import Target

_MICRO = Target("tflite-micro", micro.TYPES, (), micro.LIMITS, micro.MISCOMPILES)
"""This target objects only to forms of the operators that it has. New kinds are judged apart."""


def adapt(target: Target, model: Model) -> Target:
    if is_marked_for_float16(model):
        runtimes = (*target.verified_in, XNNPACK_FLOAT16)
        target = replace(target, precision=DType.FLOAT16, verified_in=runtimes)
    if not target.secondary_targets:
        return target
    if all(micro.TARGET.has(n.op) and not _MICRO.unsupported(n) for n in model.nodes()):
        target = replace(target, secondary_targets=(*target.secondary_targets, _MICRO))
    # The old XNNPACK passes over a graph that computes sizes, so folding can expose its faults.
    if any(node.op == "SHAPE" for node in model.nodes()):
        target = target.with_miscompiles_of(OLD_RUNTIME)
    return target
