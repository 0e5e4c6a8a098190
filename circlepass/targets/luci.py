"""Every operator that the file format can hold, as luci assumes."""

from circlepass.ir import Node
from circlepass.ir.wiring import Wiring
from circlepass.ops import ERF, data
from circlepass.targets.cost_model import CostModel
from circlepass.targets.litert import cpu as litert
from circlepass.targets.litert.kernels import CPU_KERNELS
from circlepass.targets.tables import Slowdowns
from circlepass.targets.target import Target


class _AnyTarget(Target):
    """Holds to LiteRT's limits only where no accelerator is likely to know better."""

    def has(self, op: str) -> bool:
        return True

    def unsupported(self, node: Node, wiring: Wiring | None = None) -> str | None:
        reason = None if data(node).quantization else super().unsupported(node)
        return reason and reason.replace("any cannot", "no kernel can", 1)


SLOWDOWNS = Slowdowns()
SLOWDOWNS.add(ERF, 100)(lambda *_: True)  # Few runtimes have it, so any builtins are better.

ANY_TARGET = _AnyTarget(
    "any",
    litert.TYPES,
    limits=litert.LIMITS,
    cost=CostModel(slowdowns=SLOWDOWNS),
    verified_in=(CPU_KERNELS,),
)
