"""Operators that give the same numbers another type, or expand a compact way to store them."""

import numpy as np

from circlepass.ir import Array, DType, Node, Shape
from circlepass.ir.constants import dequantized
from circlepass.ir.sparsity import to_dense
from circlepass.ops.entry import Operator, entry
from circlepass.ops.evaluation import expect
from circlepass.ops.indexing_map import Axes
from circlepass.ops.partial import Partial, Tracer
from circlepass.ops.shapes import dims


class SameShape(Operator):
    copies_sizes = True

    def shape(self, node: Node) -> Shape:
        return dims(node.inputs[0])


@entry("FAKE_QUANT", "2@1.10 narrow_range; 1@1.5")
@entry("BUCKETIZE", "1@2.8", result_type=DType.INT32)
class Conversion(SameShape):
    axes = Axes()


Conversion(
    "QUANTIZE",
    """5@2.21 uint4|out:uint4; 4@2.21 int4|out:int4; 3@2.7 per_channel; 2@1.15 out:int16; 1@1.14;
    6@2.21""",
    rounds_by_place=True,  # Its vector loop and the rest differ.
)


@entry("CAST", type_option="out_data_type", result_type=DType.FLOAT32)
class Cast(Conversion):
    versions = """9@2.23 float8|out:float8; 8@2.21 int2|out:int2|uint4|out:uint4;
    7@2.17 bfloat16|out:bfloat16; 6@2.15 int4; 5@2.12 float16|out:float16|float64|out:float64;
    4@2.9 uint16|out:uint16; 3@2.8 int8|out:int8; 2@2.7 uint32|out:uint32; 1@1.5"""

    def evaluate(self, node: Node, x: Array) -> Array:
        dtype = np.dtype(node.output.dtype.numpy)
        expect("c" not in (x.dtype.kind, dtype.kind))
        if x.dtype.kind == "f" and dtype.kind in "iu":
            whole, limits = np.trunc(x.astype(np.float64)), np.iinfo(dtype.name)
            expect(((whole >= limits.min) & (whole < limits.max + 1)).all())
        return x.astype(dtype)

    def trace(self, tracer: Tracer, node: Node) -> Partial | None:
        return tracer.elements(node.inputs[0])


@entry("COMPLEX_ABS IMAG REAL", "1@2.5")
class ToReal(Conversion):
    def dtype(self, node: Node) -> DType:
        return DType.FLOAT64 if node.inputs[0].dtype is DType.COMPLEX128 else DType.FLOAT32


@entry("DEQUANTIZE", result_type=DType.FLOAT32)
class Dequantize(Conversion):
    versions = """9@2.23 float8; 8@2.22 uint4; 7@2.21 int2; 6@2.18 int4; 3@1.15 int16|float16;
    5@2.7 int8 per_channel; 2@1.14 int8; 1@1.13.1; 4@2.2"""

    def evaluate(self, node: Node, quantized: Array) -> Array | None:
        stored = node.inputs[0]
        expect(not stored.sparsity and not (stored.quantization and stored.quantization.details))
        numbers = dequantized(quantized, stored.quantization)
        expect(numbers is not None)
        return numbers


@entry("DENSIFY", "1@2.2")
class Densify(SameShape):
    def evaluate(self, node: Node, kept: Array) -> Array:
        return to_dense(kept, node.inputs[0].dims, node.inputs[0].sparsity or {})


Operator("BITCAST", "1@2.13")
