"""Every error that circlepass raises on purpose."""


class CirclepassError(Exception):
    """The base of all errors. The message is one line that names the cause."""


class ModelError(CirclepassError):
    """The model is missing, damaged, foreign, past a limit, or holds what cannot be carried."""


class UsageError(CirclepassError):
    """An argument is wrong: an unknown pass, target or tensor, or inputs that do not fit."""


class OutputError(CirclepassError):
    """A file could not be written. What stood at its path is untouched."""


class PassError(CirclepassError):
    """A pass failed, or several passes undo each other."""


class MismatchError(CirclepassError, AssertionError):
    """Two models that should compute the same do not."""


class BudgetError(MismatchError):
    """No file was found that meets the budget. The message says what can be had."""
