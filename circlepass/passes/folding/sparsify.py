"""Stores a named constant in TFLite's sparse form, as luci's `--sparsify_*` flags ask."""

from __future__ import annotations

from dataclasses import dataclass

from circlepass.errors import UsageError
from circlepass.graph import Buffer, DType, Graph, Model, Node, Value
from circlepass.graph.sparsity import Tiling, to_sparse
from circlepass.rewrite import Edit, Miss
from circlepass.rewrite.surgery import Namer

_TYPES = (DType.FLOAT32, DType.FLOAT16, DType.INT8)
"""Those that DENSIFY has a kernel for."""


@dataclass(eq=False)
class Sparsify(Edit):
    """Its users read it through a DENSIFY, since hardly any kernel takes sparse data."""

    tensor: str
    traversal_order: tuple[int, ...] = (0, 1, 2, 3)
    formats: tuple[str, ...] = ("d", "s")
    """For each dimension of the tensor: dense or sparse."""
    block_size: tuple[int, ...] = ()
    block_map: tuple[int, ...] = (0, 1)

    def __post_init__(self) -> None:
        if not set(self.formats) <= {"d", "s"}:
            raise UsageError(f"a sparse format is d or s, not {','.join(self.formats)}")

    def apply(self, model: Model) -> bool:
        named = [
            (graph, value)
            for graph in model.graphs
            for value in graph.values
            if value.name == self.tensor and value.buffer is not None and value.users
        ]
        if not named:
            raise Miss(f"no operator reads a constant named {self.tensor!r}", is_unsupported=True)
        dense = [(graph, value) for graph, value in named if not value.sparsity]
        for graph, value in dense:
            self._sparsify(graph, value)
        return bool(dense)

    def _sparsify(self, graph: Graph, value: Value) -> None:
        try:
            dense, tiling = value.array, self._tiling(value)
            if dense is None or not dense.size:
                raise ValueError("it is empty, compressed or stored in another file")
        except ValueError as error:
            raise UsageError(f"cannot sparsify {self.tensor!r}: {error}") from None
        compressed = [axis for axis, format in enumerate(self.formats) if format == "s"]
        kept, value.sparsity = to_sparse(dense, tiling, compressed)
        value.buffer = Buffer.of(kept)
        result = Value(value.dtype, value.shape, None, value.quantization)
        Namer(graph).name(result, f"{self.tensor}/dense")
        position = min(user.position for user in value.users)
        graph.redirect(value, result)
        graph.add(Node("DENSIFY", [value], [result]), position)

    def _tiling(self, value: Value) -> Tiling:
        if value.dtype not in _TYPES:
            raise ValueError(f"no runtime reads sparse {value.dtype.name.lower()} tensors")
        if value.is_visible:
            raise ValueError("it is an output, or metadata refers to it")
        if len(self.formats) != value.rank:
            raise ValueError(f"it has {value.rank} dimensions, and the format {len(self.formats)}")
        return Tiling(value.shape or (), self.traversal_order, self.block_map, self.block_size)
