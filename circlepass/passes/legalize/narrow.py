"""Work on int64 in a type that the target has. One CAST stays at each input or output."""

import numpy as np

from circlepass.analysis.ranges import Ranges
from circlepass.ir import DType, Node, Value
from circlepass.ops import COMPARISONS, PADS, REDUCTIONS, names
from circlepass.ops.entry import entry_of
from circlepass.ops.intervals import COPYING
from circlepass.passes.common.low_rank import cast
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage, require
from circlepass.rewrite.region import Region
from circlepass.rewrite.workaround import Workaround

_INDEXED = PADS | REDUCTIONS | names("BROADCAST_TO GATHER GATHER_ND ONE_HOT SLICE TILE")
_ARITHMETIC = names(
    """ADD CUMSUM FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL REDUCE_MAX REDUCE_MIN SELECT SELECT_V2
    SUB SUM"""
)
_ARG_EXTREMES = names("ARG_MAX ARG_MIN")
_READERS = _INDEXED | _ARITHMETIC | _ARG_EXTREMES | COMPARISONS | COPYING | {"CAST"}
_EXACT_IN_FLOAT16 = 2048
_UNPROVEN = "nothing proves that this value fits int32"
_WIDE_OUTPUT = "the target cannot widen int32 for this int64 output, so export it as int32"


class _Converter:
    """Builds wide values anew in other types, from as far up as that gives the same as a CAST."""

    def __init__(self, op: Patch) -> None:
        self._op, self.fits = op, Ranges().fits_int32
        self._done: dict[tuple[Value, DType], Value] = {}

    def converted(self, value: Value, dtype: DType = DType.INT32) -> Value:
        if value.dtype is not DType.INT64:
            return value
        if (value, dtype) not in self._done:
            if (rebuilt := self.rebuilt(value, dtype)) is None:
                self._op.stop_at(value)
            self._done[value, dtype] = rebuilt or cast(self._op, value, dtype)
        return self._done[value, dtype]

    def rebuilt(self, value: Value, dtype: DType = DType.INT32) -> Value | None:
        op, node = self._op, value.producer
        if value.is_const:
            return op.constant(np.asarray(value.const), dtype)
        if node is None or len(node.outputs) != 1:
            return None
        like, wide = Value(dtype, value.shape), [v for v in node.inputs if v.dtype is DType.INT64]
        if node.op == "CAST" and not wide and self.fits(node.inputs[0]):
            result = cast(op, node.inputs[0], dtype)
        elif node.op in COPYING and all(self.fits(v) for v in _indices(node).values() if v in wide):
            operands = [
                self.converted(each, DType.INT32 if place in _indices(node) else dtype)
                for place, each in enumerate(node.inputs)
            ]
            result = op.clone(node, operands, like=like)
        elif dtype is not DType.INT32:
            if node.op not in _ARITHMETIC | _ARG_EXTREMES or not self.fits(value):
                return None
            narrow = self.rebuilt(value)
            return narrow and cast(op, narrow, dtype)
        elif node.op in _ARG_EXTREMES:
            operands = [*map(self.converted, node.inputs)]
            result = op.clone(node, operands, like=like, output_type=dtype)
        elif node.op in _ARITHMETIC and all(map(self.fits, (value, *wide))):
            op.take_activation(node)
            result = op.clone(node, [*map(self.converted, node.inputs)], like=like)
        else:
            return None
        op.keep(value)
        op.stop_at(*(each for each in node.inputs if each.dtype is not DType.INT64))
        return result

    def without_int64(self, node: Node) -> Value | None:
        """The result of `node`, which reads int64 and gives another type."""
        result, wide = node.output, [each for each in node.inputs if each.dtype is DType.INT64]
        if not wide or len(node.outputs) != 1:
            return None
        if node.op == "CAST":
            is_plain = result.dtype in (DType.FLOAT32, DType.INT32) and not wide[0].is_const
            return self.rebuilt(wide[0], result.dtype) if is_plain else None
        dtype = DType.INT32
        if unproven := [each for each in wide if not self.fits(each)]:
            # Rounding keeps the order, and takes no large number to a small one.
            require(node.op in COMPARISONS and any(map(_is_small, wide)), _UNPROVEN, unproven[0])
            dtype = DType.FLOAT32
        operands = [self.converted(each, dtype) for each in node.inputs]
        return self._op.clone(node, operands, like=result)


def _indices(node: Node) -> dict[int, Value]:
    """The inputs that are not its data, by place, since one value may serve as both."""
    places = entry_of(node.op).data_places(node)
    return {place: each for place, each in enumerate(node.inputs) if place not in places}


class Narrow(Workaround):
    """It starts where int64 ends, and what only served that end then goes."""

    roots = _READERS
    materializations = ("CAST",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        result, converter = node.output, _Converter(op)
        if result.dtype is not DType.INT64:
            return converter.without_int64(node)
        if node.op == "CAST" or not result.is_visible:
            return None
        require(converter.fits(result), _UNPROVEN, result)
        narrow = converter.rebuilt(result)
        op.kept.discard(result)
        if narrow is None:
            return None
        widened = cast(op, narrow, DType.INT64)
        target, widening = op.context.target, op.nodes[-1]
        can_widen = target.leaves_to_cpu(widening) or not target.stops_at(widening)
        require(can_widen, _WIDE_OUTPUT, result)
        return widened


class NarrowReaders(Rule):
    """An unsupported operator gives int64 to operators that the target runs. All go together."""

    roots = _ARG_EXTREMES | {"CAST"}
    stage = Stage.LEGALIZE
    numbers = Numbers.EXACT
    shares = True

    def rewrite(self, op: Patch, node: Node) -> None:
        target = op.context.target
        if node.output.dtype is not DType.INT64 or not target.stops_at(node):
            return
        readers, wide = dict[Node, None](), [node.output]
        for value in wide:
            for user in (each for each in value.users if each not in readers):
                readers[user] = None
                wide += [each for each in user.outputs if each.dtype is DType.INT64]
        ends = [each for each in readers if each.outputs and each.output.dtype is not DType.INT64]
        if any(each.is_visible for each in wide) or all(map(target.stops_at, ends)):
            return
        converter = _Converter(op)
        for end in ends:
            narrow = converter.without_int64(end) if end.op in _READERS else None
            op.replace(end.output, require(narrow, f"a {end.kind} needs it in int64", node.output))
        region = Region(op)
        is_gone = node in region.nodes and node not in region.surviving
        require(is_gone, "an operator needs it in int64", node.output)


class CountInFloats(Workaround):
    """Position ids are often the running count of a mask."""

    roots = ("CUMSUM",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, axis = node.inputs
        if x.dtype is not DType.INT32:
            return None
        is_small = max(map(abs, Ranges().of(node.output))) <= _EXACT_IN_FLOAT16
        require(is_small, "nothing proves that floats hold these sums", node.output)
        floats = cast(op, x, DType.FLOAT32)
        return cast(op, op.clone(node, [floats, axis], like=floats), x.dtype)


def _is_small(value: Value) -> bool:
    numbers = value.const
    return numbers is not None and bool((np.abs(numbers.astype(float)) < _EXACT_IN_FLOAT16).all())


PASSES = [
    Pass(
        "narrow_int64",
        "Compute int64 in int32 or in floats, where ranges prove that it fits.",
        *(Narrow, NarrowReaders, CountInFloats),
    )
]
