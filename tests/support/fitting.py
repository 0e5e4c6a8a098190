"""Runs models with strips and memory plans in the tflite-micro wheel."""

import random

import numpy as np

from circlepass.formats import load, pack
from circlepass.ir.copying import copy_model
from circlepass.memory.costs import divisions
from circlepass.memory.planner import Planner
from circlepass.memory.stages import stage_of
from circlepass.memory.strips import Strips, Style
from circlepass.memory.tiling import tile
from circlepass.targets.micro.arena import arena_of
from circlepass.verify.device.memory_plan import prove_plan
from tests.support.arena import interpreter


def drawn_inputs(data, batch=1):
    numbers, found = np.random.default_rng(0), []
    for value in load(data).main.inputs:
        shape = [batch if size < 0 else size for size in value.dims]
        spread = 1 if value.dtype.is_float else np.iinfo(value.dtype.numpy).max
        found.append((numbers.uniform(-1, 1, shape) * spread).astype(value.dtype.numpy))
    return found


def bits_in_micro(data):
    """The bytes of each output, from an arena of just the size that we state."""
    model = load(data)
    running = interpreter(data, arena_of(model).enough)
    for place, array in enumerate(drawn_inputs(data)):
        running.set_input(array, place)
    running.invoke()
    return [running.get_output(place).tobytes() for place in range(len(model.main.outputs))]


def planned(model):
    Planner(model).apply()
    prove_plan(model.main)
    return pack(model).to_bytes()


def cut_anywhere(data, seed, tries=12):
    """The model with a random stage cut in a random way, as often as that is possible."""
    pick, original = random.Random(seed), load(data)
    for _ in range(tries):
        model = copy_model(original)
        nodes = model.main.nodes
        start = pick.randrange(len(nodes))
        stage = stage_of(nodes[start : start + pick.randint(1, 8)], pick.choice([1, 1, 1, 2, 3]))
        strips = stage and Strips(stage, Style(*(pick.random() < 0.5 for _ in Style._fields)))
        if found := strips and [*divisions(strips, 0, {})]:
            tile(model.main, [(strips, pick.choice(found).borders)])
            yield planned(model)
