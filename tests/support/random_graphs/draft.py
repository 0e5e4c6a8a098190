"""A graph under construction, whose operators and constants vary at random."""

import random
from contextlib import contextmanager

import numpy as np

from circlepass.ir import ACTIVATION, DYNAMIC, DType, Quantization, Value
from circlepass.ops import CLAMPS, COMMUTATIVE, Builder, ShapeError, names

_HOSTS = names(
    "ADD AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D DIV FULLY_CONNECTED MAX_POOL_2D MUL SUB"
)

_MAX_ELEMENTS = 2000

MOTIFS = []


def motif(weight=1):
    """Registers `function(g, x)`, which adds operators on a float32 `x` and returns the result."""

    def register(function):
        MOTIFS.extend([function] * weight)
        return function

    return register


class Unfit(Exception):
    """The motif cannot be built on this value."""


def need(condition):
    if not condition:
        raise Unfit


class Draft(Builder):
    def __init__(self, seed):
        super().__init__()
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.storage = self.pick(*["float32"] * 6, "float16", "int8")
        self._spoils = self.pick(0, 0.03, 0.1)
        self.restart()

    def restart(self):
        self.nodes, self.inputs, self.outputs, self.disguises = [], [], [], {}
        self.tame = []
        """The motifs' results: values of moderate size, on which any motif can be built."""
        self._shared = {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def input(self, shape, dtype=DType.FLOAT32, quantization=None):
        self.inputs.append(Value(dtype, tuple(shape), None, quantization, is_input=True))
        return self.inputs[-1]

    def typed(self, dtype=DType.FLOAT32, quantization=None):
        """For `like=`."""
        return Value(dtype, None, None, quantization)

    def disguise(self, value, name, **attributes):
        """Perhaps write the operator that computes `value` as the custom operator `name`."""
        if value.dtype is DType.FLOAT32 and self.chance(0.3):
            self.disguises[value.producer] = name, attributes
        return value

    def call(self, op, *operands, like=None, **options):
        """Now and then with swapped operands, or an activation that spoils the motif."""
        is_float = any(isinstance(x, Value) and x.dtype is DType.FLOAT32 for x in operands)
        if op in COMMUTATIVE and self.chance(0.3):
            operands = operands[::-1]
        if op in _HOSTS and is_float and self.chance(self._spoils):
            options.setdefault(ACTIVATION, self.pick(*CLAMPS))
        return super().call(op, *operands, like=like, **options)

    @contextmanager
    def unspoilt(self):
        """For steps where a clamp could lead to a division by 0, or to NaN."""
        spoils, self._spoils = self._spoils, 0
        try:
            yield
        finally:
            self._spoils = spoils

    def stored(self, numbers):
        numbers = np.asarray(numbers, np.float32)
        if self.storage == "float16" and np.abs(numbers).max() < 6e4:
            return self.DEQUANTIZE(numbers.astype(np.float16))
        return self.constant(numbers)

    def _maybe_shared(self, key, make):
        value = self._shared.get(key)
        is_live = value is not None and (value.producer is None or value.producer in self.nodes)
        if not is_live or self.chance(0.6):
            value = self._shared[key] = make()
        return value

    def number(self, number):
        shape = self.pick(*[()] * 30, *[(1,)] * 8, (1, 1), (1, 1, 1, 1))
        return self._maybe_shared(number, lambda: self.stored(np.full(shape, number)))

    def ints(self, numbers, wide=0.0):
        dtype = DType.INT64 if self.chance(wide) else DType.INT32
        return self._maybe_shared((repr(numbers), dtype), lambda: self.constant(numbers, dtype))

    def floats(self, *shape, positive=False):
        """Of sizes from 0.5 to 1.5, so that they can be divided by."""

        def make():
            signs = 1 if positive else self.rng.choice([-1, 1], shape)
            return self.stored(self.rng.uniform(0.5, 1.5, shape) * signs)

        return self._maybe_shared((shape, positive), make)

    def weights(self, *shape, axis=0):
        def make():
            numbers = self.rng.standard_normal(shape) * (shape[axis] / np.prod(shape)) ** 0.5
            if self.storage != "int8":
                return self.stored(numbers)
            across = tuple(each for each in range(len(shape)) if each != axis)
            scale = np.abs(numbers).max(across, keepdims=True) / 127
            quantization = Quantization.of(scale, axis=axis)
            return self.constant(np.rint(numbers / scale), DType.INT8, quantization)

        return self._maybe_shared(("weights", shape, axis), make)

    def operand(self, x, positive=False):
        """A constant for `x`: mostly one number for each channel, or else any broadcast."""
        shape = [1 if size == DYNAMIC else size for size in x.shape]
        if self.chance(0.65):
            shape = [1] * self.pick(0, 0, max(0, len(shape) - 1)) + shape[-1:]
        else:
            shape = [self.pick(1, size) for size in shape][self.random.randint(0, len(shape)) :]
            if len(shape) == x.rank < 4 and self.chance(0.3):
                shape.insert(0, self.pick(1, 2))
        return self.floats(*shape, positive=positive)

    def axis(self, x, axis=None):
        """An axis of `x`, in either spelling."""
        axis = self.random.randrange(x.rank) if axis is None else axis % x.rank
        return self.pick(axis, axis - x.rank)

    def reshape(self, x, shape):
        need(list(shape).count(DYNAMIC) <= 1)
        return self.RESHAPE(x, self.ints(list(shape)))

    def with_rank(self, x, rank):
        """`x` with leading axes merged, or axes of size 1 put in. The last size is known."""
        need(x.shape and x.shape[-1] > 0)
        shape = list(x.shape)
        while len(shape) > rank:
            shape[:2] = [DYNAMIC if DYNAMIC in shape[:2] else shape[0] * shape[1]]
        while len(shape) < rank:
            shape.insert(self.random.randrange(len(shape)), 1)
        return x if len(shape) == x.rank else self.reshape(x, shape)

    def static(self, x, rank):
        need(x.static_shape)
        return self.with_rank(x, rank)


def planted(g, x, motifs=MOTIFS):
    while True:
        marks = [(each, len(each)) for each in (g.nodes, g.inputs, g.outputs)]
        try:
            y = g.pick(*motifs)(g, x)
            results = [value for node in g.nodes[marks[0][1] :] for value in node.outputs]
            need(results and y.dtype is DType.FLOAT32 and y.shape)
            need(all(map(_is_runnable, results)))
        except (Unfit, ShapeError):
            for each, length in marks:
                del each[length:]
        else:
            g.tame.append(y)
            return y


def _is_runnable(value):
    count = 1
    for size in value.shape or ():
        count *= 3 if size == DYNAMIC else size
    return value.shape is not None and value.rank <= 5 and 0 < count <= _MAX_ELEMENTS


def needed(nodes, outputs):
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            needed.append(node)
            wanted.update(node.inputs)
    return needed[::-1]
