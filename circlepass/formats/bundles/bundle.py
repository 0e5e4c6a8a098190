"""What all kinds of bundle have in common."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from circlepass.errors import ModelError
from circlepass.formats.packing import Packed
from circlepass.formats.reader import read
from circlepass.formats.source import Source
from circlepass.ir import Model


@dataclass(frozen=True, eq=False)
class Member:
    name: str
    source: Source
    is_model: bool = False
    inner: Bundle | None = None

    def model(self) -> Model:
        try:
            return read(self.source)
        except ModelError as error:
            raise ModelError(f"{self.name}: {error}") from None


class Bundle(ABC):
    format: ClassVar[str]
    magic: ClassVar[bytes]
    members: list[Member]
    trailer: Source
    """The bytes that follow the bundle's own end, such as a signature."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @classmethod
    def starts(cls, source: Source) -> bool:
        return re.match(cls.magic, bytes(source.data[:64])) is not None

    def leaves(self) -> Iterator[Member]:
        """The members, with those of an inner bundle in its place."""
        for member in self.members:
            yield from member.inner.leaves() if member.inner else [member]

    def packed(self, models: Mapping[Member, Packed]) -> Packed:
        """Pack the bundle with `models` in place of those members. With none, its bytes stay."""
        if models.keys().isdisjoint(self.leaves()):
            return Packed.of(self.source)
        packed = self._laid_out(
            [
                each.inner.packed(models)
                if each.inner
                else models.get(each) or Packed.of(each.source)
                for each in self.members
            ]
        )
        packed.append(self.trailer.buffer)
        return packed

    @abstractmethod
    def _laid_out(self, contents: Sequence[Packed]) -> Packed: ...
