"""Asks the tflite-micro wheel about its arena, in this process: use models that it runs."""

import re

import numpy as np
import pytest

from circlepass.formats import load


def interpreter(data, size=64 << 20):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    return runtime.Interpreter.from_bytes(data, arena_size=size)


def reported(data, capfd):
    """The bytes of the whole arena, and of its planned part."""
    capfd.readouterr()
    interpreter(data).print_allocations()
    total, head, _ = re.findall(r"Arena allocation \w+ (\d+)", "".join(capfd.readouterr()))
    return int(total), int(head)


def outputs_within(data, size):
    """The bytes of each output, from an arena of that size. Every input is all ones."""
    running, graph = interpreter(data, size), load(data).main
    for place in range(len(graph.inputs)):
        details = running.get_input_details(place)
        running.set_input(np.ones(details["shape"], details["dtype"]), place)
    running.invoke()
    return [running.get_output(place).tobytes() for place in range(len(graph.outputs))]
