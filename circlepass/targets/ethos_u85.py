"""Arm's Ethos-U85, with the cycles of its 256-MAC configuration."""

from circlepass.targets.unlisted.ethos import LARGE_TYPES, ethos
from circlepass.targets.unlisted.ethos_cycles import Rates
from circlepass.targets.unlisted.ethos_limits import LARGE

TARGET = ethos("ethos-u85", LARGE_TYPES, LARGE, Rates(0.4, 1 / 128, 0.02))
