"""The runtimes that a model can be meant for."""

from circlepass.targets.target import (
    ANY_TARGET,
    GPU,
    GPU_FLOAT16,
    OLD_RUNTIME,
    TARGETS,
    Target,
    find_target,
)

__all__ = ["ANY_TARGET", "GPU", "GPU_FLOAT16", "OLD_RUNTIME", "TARGETS", "Target", "find_target"]
