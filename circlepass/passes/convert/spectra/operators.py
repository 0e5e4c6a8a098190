"""What each operator on complex tensors computes, in terms of their pairs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from circlepass.analysis.attributes import require_expressed
from circlepass.ir import FLEX, DType, Node, Value
from circlepass.ops import MOVEMENT, names
from circlepass.passes.convert.flex.resolve import as_builtins
from circlepass.passes.convert.spectra import fourier, pairs
from circlepass.passes.convert.spectra.fourier import FORWARD, INVERSE
from circlepass.passes.convert.spectra.pairs import Pair
from circlepass.rewrite import Patch, require

Operand: TypeAlias = Pair | Value
"""A complex tensor is a Pair, and any other a Value."""


def _spelled(text: str) -> list[str]:
    """Builtins are in capitals. TensorFlow's own names have the prefix of Flex operators."""
    return [each.replace("Flex", FLEX) for each in text.split()]


def _complex_transform(rank: int, sign: int, op: Patch, x: Pair) -> Pair:
    lengths = x.some.dims[-rank:]
    require(len(lengths) == rank, "the rank of this value is too low or not known", x.some)
    return fourier.transform(op, x, lengths, sign, is_real=False)


def _real_transform(rank: int, op: Patch, x: Value, lengths: Value) -> Pair:
    sizes = _lengths(lengths, rank)
    require(sizes[-1] > 1, "RFFT2D's kernel gives other values at a length of 1", lengths)
    return fourier.transform(op, Pair(x, None), sizes, FORWARD, is_real=True)


def _real_inverse(rank: int, op: Patch, x: Pair, lengths: Value) -> Value:
    return fourier.transform(op, x, _lengths(lengths, rank), INVERSE, is_real=True).filled(op)[0]


def _lengths(lengths: Value, rank: int) -> Sequence[int]:
    require(len(lengths.ints or ()) == rank, "the transform's length is not constant", lengths)
    return lengths.ints or ()


def _cast(op: Patch, x: Operand, dtype: DType) -> Operand:
    if isinstance(x, Pair):
        return x if dtype is DType.COMPLEX64 else x.filled(op)[0]
    require(not x.is_quantized, "this is quantized", x)
    is_float = x.dtype is DType.FLOAT32
    return Pair(x if is_float else op.CAST(x, like=Value(DType.FLOAT32, x.shape)), None)


_Formulas: TypeAlias = dict[str, tuple[str, Callable[..., Operand]]]
"""Each formula comes with NumPy's letter for the kind of each operand."""


def _by_operator(table: _Formulas) -> _Formulas:
    return {name: entry for text, entry in table.items() for name in _spelled(text)}


TRANSFORMS = _by_operator(
    {
        "FlexRFFT": ("fi", partial(_real_transform, 1)),
        "RFFT2D FlexRFFT2D": ("fi", partial(_real_transform, 2)),
        "FlexIRFFT": ("ci", partial(_real_inverse, 1)),
        "FlexIRFFT2D": ("ci", partial(_real_inverse, 2)),
        "FlexFFT": ("c", partial(_complex_transform, 1, FORWARD)),
        "FlexFFT2D": ("c", partial(_complex_transform, 2, FORWARD)),
        "FlexIFFT": ("c", partial(_complex_transform, 1, INVERSE)),
        "FlexIFFT2D": ("c", partial(_complex_transform, 2, INVERSE)),
    }
)
_FORMULAS = TRANSFORMS | _by_operator(
    {
        "ADD FlexAdd FlexAddV2": ("cc", pairs.plus),
        "SUB FlexSub": ("cc", pairs.minus),
        "MUL FlexMul": ("cc", pairs.times),
        "DIV FlexDiv FlexRealDiv": ("cc", pairs.over),
        "FlexSquare": ("c", lambda op, x: pairs.times(op, x, x)),
        "FlexExp": ("c", pairs.exponential),
        "FlexConj": ("c", pairs.conjugate),
        "FlexComplex": ("ff", pairs.joined),
        "COMPLEX_ABS FlexComplexAbs": ("c", pairs.magnitude),
        "REAL FlexReal": ("c", lambda op, x: x.filled(op)[0]),
        "IMAG FlexImag": ("c", lambda op, x: x.filled(op)[1]),
        "FlexAngle": ("c", lambda op, x: op.ATAN2(*reversed(x.filled(op)))),
        "FlexIdentity": ("c", lambda op, x: x),
    }
)
_CASTS = frozenset(_spelled("CAST FlexCast"))
_LINEAR = MOVEMENT.union(
    names("ADD_N CUMSUM MEAN NEG SELECT SELECT_V2 SHAPE SUM ZEROS_LIKE"),
    _spelled(
        """FlexAddN FlexConcatV2 FlexCumsum FlexExpandDims FlexGather FlexGatherNd FlexGatherV2
        FlexMean FlexMirrorPad FlexNeg FlexPack FlexPad FlexPadV2 FlexReshape FlexReverseV2 FlexRoll
        FlexSelect FlexSelectV2 FlexShape FlexSlice FlexSplit FlexSqueeze FlexStridedSlice FlexSum
        FlexTile FlexTranspose FlexUnpack FlexZerosLike"""
    ),
)
"""These do the same to both parts."""

OPERATORS = _LINEAR.union(_CASTS, _FORMULAS)


def on_pairs(op: Patch, node: Node, operands: Sequence[Operand]) -> Sequence[Operand]:
    """Build the results of `node`."""
    if node.op in _LINEAR:
        return _on_each_part(op, node, operands)
    require_expressed(node, ["Truncate"])
    if node.op in _CASTS:
        return [_cast(op, operands[0], node.output.dtype)]
    kinds, formula = _FORMULAS[node.op]
    given = "".join(each.dtype.numpy.kind if each.dtype.numpy else "?" for each in node.inputs)
    require(given == kinds, f"this {node.kind} has the wrong operands")
    return [formula(op, *operands)]


def _on_each_part(op: Patch, node: Node, operands: Sequence[Operand]) -> Sequence[Operand]:
    def results(side: int) -> Sequence[Value | None]:
        if not any(each[side] for each in operands if isinstance(each, Pair)):
            return [None] * len(node.outputs)
        parts = [each.filled(op)[side] if isinstance(each, Pair) else each for each in operands]
        if node.is_custom:
            return as_builtins(op, node, parts)
        like = [Value(DType.FLOAT32 if is_complex(v) else v.dtype, v.shape) for v in node.outputs]
        return op.node(node.op, parts, node.options, like).outputs

    found = [*map(Pair, results(0), results(1))]
    return found if is_complex(node.output) else [each.some for each in found]


def is_complex(value: Value) -> bool:
    return value.dtype is DType.COMPLEX64
