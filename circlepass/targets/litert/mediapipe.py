"""How far XNNPACK runs MediaPipe's pooling pair. LiteRT's plain kernels have neither."""

from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.mediapipe import POOL, UNPOOL, Pooling
from circlepass.ir import Node, Padding
from circlepass.ir.wiring import Wiring
from circlepass.targets.tables import Faults

LIMITS, MISCOMPILES = Faults(), Faults()


@LIMITS.add([POOL], "unless its window is its stride")
@LIMITS.add([UNPOOL], "unless its window is its stride, with VALID padding")
def _is_refused(node: Node, _: Wiring) -> bool:
    try:
        pooling = Pooling.of(node)
    except MatchFailure:
        return True
    return not pooling.tiles or (node.op == UNPOOL and pooling.padding != Padding.VALID)


@LIMITS.add([POOL], "whose indices nothing reads")
def _has_idle_indices(node: Node, wiring: Wiring) -> bool:
    return not any(wiring.readers(each) or wiring.is_output(each) for each in node.outputs[1:])


@MISCOMPILES.add([POOL], "whose indices leave XNNPACK, which writes them in its own way")
def _shows_indices(node: Node, wiring: Wiring) -> bool:
    """It stores the bits of an integer in the float, and counts column by column."""
    return any(
        wiring.is_output(indices) or any(each.op != UNPOOL for each in wiring.readers(indices))
        for indices in node.outputs[1:]
    )


@MISCOMPILES.add([UNPOOL], "on indices that XNNPACK did not write")
def _reads_other_indices(node: Node, wiring: Wiring) -> bool:
    pool = node.input(1).made_by(POOL)
    return pool is None or bool(_is_refused(pool, wiring))
