"""What models for microcontrollers hold: functions of one tensor, dilation, explicit padding."""

from circlepass.ir import Padding
from tests.support.random_graphs.arithmetic import CLAMP_OPS, step
from tests.support.random_graphs.draft import motif, need
from tests.support.random_graphs.layers import UNIT_STRIDES

_FUNCTIONS = *CLAMP_OPS, "ABS", "ELU", "GELU", "HARD_SWISH", "LOGISTIC", "NEG", "SQUARE", "TANH"


@motif(2)
def chain(g, x):
    """Each element of the result follows from that of `x`."""
    known = [x]
    for _ in range(g.pick(1, 2, 3, 4)):
        y, kind = known[-1], g.pick("function", "function", "number", "join", "select")
        if kind == "function":
            y = g.call(g.pick(*_FUNCTIONS), y) if g.chance(0.9) else g.LEAKY_RELU(y, alpha=0.2)
        elif kind == "number":
            number = g.number(g.pick(0.5, 2.0, -1.0, 3.0, 0.3))
            y = g.call(g.pick("ADD", "MUL", "SUB", "MAXIMUM", "MINIMUM"), y, number)
        elif kind == "join":
            y = g.call(g.pick("ADD", "MUL", "MUL", "SUB", "MAXIMUM"), y, g.pick(*known))
        else:
            other = g.pick(g.number(g.pick(0, 1.5)), g.pick(*known))
            test = g.call(g.pick("GREATER", "LESS", "GREATER_EQUAL"), y, other)
            y = g.SELECT_V2(test, *g.random.sample([y, other], 2))
        known.append(y)
    return known[-1]


@motif()
def self_gated(g, x):
    if g.chance():
        return g.MUL(x, g.LOGISTIC(x))
    with g.unspoilt():
        return g.MUL(x, g.TANH(g.LOG(g.ADD(g.EXP(g.MINIMUM(x, g.number(4))), g.number(1)))))


def _convolved(g, x, size, **options):
    channels = x.shape[3]
    if g.chance(0.3):
        kernel = g.weights(1, *size, channels, axis=3)
        return g.DEPTHWISE_CONV_2D(x, kernel, g.floats(channels), depth_multiplier=1, **options)
    return g.CONV_2D(x, g.weights(3, *size, channels), g.floats(3), **options)


@motif(2)
def dilated(g, x):
    x = g.with_rank(x, 4)
    need(min(x.shape[1:]) > 0)
    rates, size = g.pick([2, 2], [1, 2], [3, 1], [2, 3]), (g.pick(1, 2, 3), g.pick(2, 3))
    margins, crops = [], []
    for length, rate, taps in zip(x.shape[1:3], rates, size, strict=True):
        reach = rate * (taps - 1)
        first = g.pick(reach // 2, reach // 2, reach)
        extra = -(length + reach) % rate
        margins.append([first, reach - first + extra])
        crops.append([0, extra])
    y = g.SPACE_TO_BATCH_ND(x, rates, margins)
    y = _convolved(g, y, size, padding=Padding.VALID, **UNIT_STRIDES)
    y = g.BATCH_TO_SPACE_ND(step(g, y) if g.chance(0.1) else y, rates, crops)
    return step(g, y) if g.chance() else y


@motif(2)
def padded_convolution(g, x):
    size, stride = (g.pick(2, 3, 3), g.pick(1, 3, 3)), g.pick(1, 1, 2)
    margins = [
        g.pick([(n - 1) // 2, n // 2], [(n - 1) // 2, n // 2], [n - 1, 0], [0, 1]) for n in size
    ]
    y = g.PAD(g.with_rank(x, 4), g.ints([[0, 0], *margins, [0, 0]], wide=0.1))
    return _convolved(g, y, size, padding=Padding.VALID, stride_h=stride, stride_w=stride)
