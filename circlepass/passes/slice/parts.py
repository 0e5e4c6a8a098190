"""The part of a tensor that is read, and where it lies in another shape of the same elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import prod
from typing import NamedTuple, TypeAlias

from circlepass.analysis.sizes import Sizes
from circlepass.analysis.symbols import plain_shape
from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import FIRST_SYMBOL
from circlepass.rewrite.patch import Context, Patch

FIRST, LAST = (0,), (-1,)
"""Only a dynamic length is counted from its end."""


@dataclass(frozen=True)
class Lookup:
    """Places that the graph computes: all of `indices`, or one column along their last axis."""

    indices: Value
    column: int | None = None

    def __len__(self) -> int:
        return prod(self.indices.dims[: None if self.column is None else -1])


Picks: TypeAlias = tuple[int, ...] | Lookup


@dataclass(frozen=True)
class Part:
    """Some places along `axis`, which is read as any number of rounds of [length, inner].

    So the first token stays one part where batch and tokens are flattened into rows.
    Dynamic sizes are symbols.
    """

    axis: int
    length: int
    picks: Picks
    inner: int = 1

    @property
    def is_everything(self) -> bool:
        return len(self.picks) >= self.length

    def spans(self, sizes: Shape) -> bool:
        """Whether its picks count along the axis itself."""
        return self.inner == 1 and self.length == sizes[self.axis]

    def stride(self, sizes: Shape) -> int:
        """The number of elements from one place to the next."""
        return self.inner * prod(sizes[self.axis + 1 :])

    def sizes_in(self, sizes: Shape) -> Shape:
        """The sizes of the part alone. One is DYNAMIC where the rounds cannot be counted."""
        others, rest = divmod(sizes[self.axis], self.length)
        size = DYNAMIC if rest or others < 0 else others * len(self.picks)
        return (*sizes[: self.axis], size, *sizes[self.axis + 1 :])

    def shape_in(self, sizes: Shape) -> Shape:
        return plain_shape(self.sizes_in(sizes))

    def within(self, larger: Part) -> Part:
        """The same elements, in a tensor that holds only the `larger` part."""
        picks = tuple(range(len(self.picks)))
        if isinstance(self.picks, tuple) and isinstance(larger.picks, tuple):
            places = {pick: place for place, pick in enumerate(larger.picks)}
            picks = tuple(places[pick] for pick in self.picks)
        return replace(self, length=len(larger.picks), picks=picks)


class Extent(Enum):
    NOTHING = auto()
    ALL = auto()


Need: TypeAlias = Part | Extent


class SliceStep(NamedTuple):
    needs: Sequence[Need]
    """There is one need for each input."""
    build: Callable[[Patch, list[Value], list[Value]], list[Value]]
    """It builds the results from the needed parts of the inputs and the results' types."""


def only(node: Node, place: int, need: Need, others: Extent = Extent.ALL) -> list[Need]:
    """The needs of a node that reads a part of one input."""
    return [need if each == place else others for each in range(len(node.inputs))]


def together(needs: Iterable[Need]) -> Need:
    """What serves all these readers. Its constant picks are in order, and each is there once."""
    wanted = [each for each in needs if each is not Extent.NOTHING]
    parts = [each for each in wanted if isinstance(each, Part)]
    if len(parts) < len(wanted) or len({replace(each, picks=()) for each in parts}) != 1:
        return Extent.ALL if wanted else Extent.NOTHING
    part, listed = parts[0], [each.picks for each in parts if isinstance(each.picks, tuple)]
    if len(listed) == len(parts):
        picks = tuple(sorted(set().union(*listed)))
        part, is_one = replace(part, picks=picks), picks[0] >= 0 or picks == LAST
    else:
        is_one = len(set(parts)) == 1
    return part if is_one and not part.is_everything else Extent.ALL


def is_dynamic(size: int) -> bool:
    return size >= FIRST_SYMBOL


def sizes_of(context: Context, value: Value) -> Shape:
    """The shape of `value`, with a symbol for each dynamic size."""
    if value.shape is None or DYNAMIC not in value.shape:
        return value.dims
    sizes = context.remembered(Sizes)
    sizes.is_trusted(value)  # It gives the symbols out from the top.
    return sizes.shape(value) or ()


def regrouped(part: Part, stride: int, sizes: Shape) -> Part | None:
    """`part`, whose places lie `stride` elements apart, in a tensor of these `sizes`."""
    for axis, size in enumerate(sizes):
        step = prod(sizes[axis + 1 :])
        found = _in_blocks(part, step // stride) if step > stride and not step % stride else part
        if found is None or size == 1:
            continue
        inner, rest = divmod(stride * (part.length // found.length), step)
        # The elements come in whole rounds, so the outermost axis fits whatever its size.
        if not rest and (prod(sizes[:axis]) == 1 or not size % (inner * found.length)):
            return replace(found, axis=axis, inner=inner)
    return None


def _in_blocks(part: Part, block: int) -> Part | None:
    """The same part by the blocks of `block` places, if it takes each whole or not at all."""
    if isinstance(part.picks, Lookup) or part.length % block or part.picks == LAST:
        return None
    blocks = tuple(dict.fromkeys(pick // block for pick in part.picks))
    if len(blocks) * block != len(part.picks):
        return None
    return replace(part, length=part.length // block, picks=blocks)
