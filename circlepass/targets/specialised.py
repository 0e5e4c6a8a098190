"""What a model itself tells of where it will run."""

from __future__ import annotations

from dataclasses import replace

from circlepass.ir import Model
from circlepass.targets.litert.float16 import XNNPACK_FLOAT16, is_marked_for_float16
from circlepass.targets.micro import kernels as micro
from circlepass.targets.target import Target

_MICRO = Target("tflite-micro", micro.TYPES, (), micro.LIMITS, micro.MISCOMPILES)
"""It objects only to forms of the operators that it has. The engine judges new kinds."""


def specialised(target: Target, model: Model) -> Target:
    """`target`, with the further runtimes in which `model` must not get worse."""
    if target.uses_xnnpack and is_marked_for_float16(model):
        runtimes = (*target.verified_in, XNNPACK_FLOAT16)
        target = replace(target, computes_in_float16=True, verified_in=runtimes)
    nodes = model.nodes()
    is_open = target.secondary_targets and not target.takes_one_partition
    if is_open and all(micro.TARGET.has(n.op) and not _MICRO.unsupported(n) for n in nodes):
        target = replace(target, secondary_targets=(*target.secondary_targets, _MICRO))
    return target
