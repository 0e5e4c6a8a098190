"""Stores a named constant in TFLite's sparse form, as luci's `--sparsify_*` flags ask."""

from __future__ import annotations

from dataclasses import dataclass

from circlepass.errors import UsageError
from circlepass.ir import Buffer, DType, Format, Graph, Model, Node, Value
from circlepass.ir.sparsity import Tiling, to_sparse
from circlepass.rewrite import MatchFailure, ModelPass
from circlepass.rewrite.surgery import Namer

_TYPES = (DType.FLOAT32, DType.FLOAT16, DType.INT8)
"""DENSIFY has a kernel for these types."""

_LITERT_BLOCKS = [((), ()), ((1,), (4,))]
"""The block maps and sizes that FULLY_CONNECTED takes as they are."""
_ONERT_BLOCKS = (0, 1), (16, 1)
"""onert's kernel for these blocks gives wrong results from the second row on."""


@dataclass(eq=False)
class Sparsify(ModelPass):
    """Users whose kernel cannot take sparse data read it through a DENSIFY."""

    tensor: str
    traversal_order: tuple[int, ...] = (0, 1, 2, 3)
    formats: tuple[str, ...] = ("d", "s")
    """Each dimension of the tensor is dense (d) or sparse (s)."""
    block_size: tuple[int, ...] = ()
    block_map: tuple[int, ...] = (0, 1)

    waits = True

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
            raise MatchFailure(
                f"no operator reads a constant named {self.tensor!r}", is_unsupported=True
            )
        dense = [(graph, value) for graph, value in named if not value.sparsity]
        for graph, value in dense:
            self._sparsify(graph, value, model.format)
        return bool(dense)

    def _sparsify(self, graph: Graph, value: Value, format: Format) -> None:
        try:
            dense, tiling = value.array, self._tiling(value)
            if dense is None or not dense.size:
                raise ValueError("it is empty, compressed or stored in another file")
        except ValueError as error:
            raise UsageError(f"cannot sparsify {self.tensor!r}: {error}") from None
        compressed = [axis for axis, letter in enumerate(self.formats) if letter == "s"]
        kept, value.sparsity = to_sparse(dense, tiling, compressed)
        value.buffer, graph.changed = Buffer.of(kept), True
        value.pinned = True  # So that fold_densify, named in the same run, leaves it sparse.
        if all(self._has_kernel(user, value, format) for user in value.users):
            for user in value.users:
                user.version = None  # Sparse weights need a later one.
            return
        result = Value(value.dtype, value.shape, None, value.quantization)
        Namer(graph).name(result, f"{self.tensor}/dense")
        position = min(user.position for user in value.users)
        graph.redirect(value, result)
        graph.add(Node("DENSIFY", [value], [result]), position)

    def _has_kernel(self, user: Node, weights: Value, format: Format) -> bool:
        is_in_order = list(self.traversal_order) == sorted(self.traversal_order)
        if not is_in_order or self.formats != ("d", "s") or not _is_float_layer(user, weights):
            return False
        blocks = self.block_map, self.block_size
        is_one_row = (user.output.size,) == weights.dims[:1]
        return blocks in _LITERT_BLOCKS or (
            blocks == _ONERT_BLOCKS and format == "circle" and is_one_row
        )

    def _tiling(self, value: Value) -> Tiling:
        if value.dtype not in _TYPES:
            raise ValueError(f"no runtime reads sparse {value.dtype.name.lower()} tensors")
        if value.is_visible:
            raise ValueError("it is an output, or metadata refers to it")
        if len(self.formats) != value.rank:
            raise ValueError(f"it has {value.rank} dimensions, and the format {len(self.formats)}")
        return Tiling(value.dims, self.traversal_order, self.block_map, self.block_size)


def _is_float_layer(node: Node, weights: Value) -> bool:
    places = [place for place, value in enumerate(node.inputs) if value is weights]
    is_float = all(value.dtype is DType.FLOAT32 for value in node.inputs)
    is_plain = node.op == "FULLY_CONNECTED" and not node.option("weights_format")
    return is_plain and is_float and places == [1]
