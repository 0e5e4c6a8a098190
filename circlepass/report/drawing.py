"""Places the operators of a small graph in rows, for the page to draw."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import fmean

from circlepass.ir import Activation, Graph, Node, Value
from circlepass.ir.constants import is_stored

_MAX_NODES = 48
_CHARACTER, _PADDING, _GAP, _ROW, _HEIGHT = 7.3, 20, 16, 50, 26


@dataclass(eq=False)
class Box:
    """An operator, an input, or without a label a point that a long edge passes through."""

    label: str
    row: int
    sources: list[Box] = field(default_factory=list)
    is_input: bool = False
    x: float = 0

    @property
    def width(self) -> float:
        return len(self.label) * _CHARACTER + _PADDING if self.label else 0

    @property
    def top(self) -> float:
        return self.row * _ROW + 2

    @property
    def bottom(self) -> float:
        return self.top + _HEIGHT


@dataclass
class Drawing:
    boxes: list[Box]
    width: float
    height: float
    omitted: int


def drawing(graph: Graph) -> Drawing:
    nodes = [node for node in graph.nodes if not node.output.is_const]
    made: dict[Value, Box] = {}
    rows: dict[int, list[Box]] = {}
    lanes: dict[tuple[Box, int], Box] = {}

    def placed(box: Box) -> Box:
        rows.setdefault(box.row, []).append(box)
        return box

    def source(value: Value) -> Box:
        if value not in made:
            label = _constant(value) if value.is_const else str(list(value.dims))
            made[value] = placed(Box(label, 0, is_input=True))
        return made[value]

    def reaching(box: Box, row: int) -> Box:
        while box.row < row:
            if (box, box.row + 1) not in lanes:
                lanes[box, box.row + 1] = placed(Box("", box.row + 1, [box]))
            box = lanes[box, box.row + 1]
        return box

    for node in nodes[:_MAX_NODES]:
        sources = [source(v) for v in dict.fromkeys(node.inputs) if v and not is_stored(v)]
        row = max((box.row + 1 for box in sources), default=0)
        box = placed(Box(_label(node), row, [reaching(each, row - 1) for each in sources]))
        made.update(dict.fromkeys(node.outputs, box))
    for value in graph.outputs if len(nodes) <= _MAX_NODES else ():
        source(value)
    width = max((sum(box.width + _GAP for box in row) for row in rows.values()), default=0)
    for _, level in sorted(rows.items()):
        level.sort(key=lambda box: fmean([each.x for each in box.sources] or [0]))
        left = (width - sum(box.width + _GAP for box in level) + _GAP) / 2
        for box in level:
            box.x = left + box.width / 2
            left += box.width + _GAP
    boxes = [box for row in rows.values() for box in row]
    height = max((box.bottom + 2 for box in boxes), default=0)
    return Drawing(boxes, width, height, max(0, len(nodes) - _MAX_NODES))


def _constant(value: Value) -> str:
    size = value.size or 0
    if size <= 4096 and value.scalar is not None:
        return f"{value.scalar:.5g}"
    if size <= 5 and value.ints is not None:
        return str(value.ints).replace(",)", ")")
    return "w" + str(list(value.dims))


def _label(node: Node) -> str:
    words = [node.kind[:32], *(_constant(value) for value in node.inputs if is_stored(value))]
    words += [each.name for each in Activation if each and each == node.activation]
    return " ".join(words[:4])
