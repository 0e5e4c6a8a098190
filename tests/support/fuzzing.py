"""What must hold for any bytes at all. tools/fuzz_reader.py uses it too."""

import circlepass


def exercise(data, rewrite=False):
    """Tell whether `data` is a model. Raise on anything but a clean refusal."""
    try:
        result = circlepass.optimize(data, None if rewrite else [], verify=False)
    except circlepass.ModelError:
        return False
    circlepass.load(result.data)
    return True
