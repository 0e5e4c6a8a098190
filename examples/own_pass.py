"""A pass of one's own: circlepass run IN -o OUT --plugin own_pass.py --pass sigmoid_for_tanh"""

from circlepass.patterns import Pattern, ops


class SigmoidForTanh(Pattern):
    """Spell TANH through LOGISTIC, for a device that has only the latter."""

    def pattern(self, x):
        return ops.TANH(x)

    def replacement(self, op, x):
        return op.SUB(op.MUL(op.LOGISTIC(op.MUL(x, 2)), 2), 1)
