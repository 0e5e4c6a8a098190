"""Arm's Ethos-U55, with the cycles of its 128-MAC configuration."""

from circlepass.targets.unlisted.ethos import SMALL_TYPES, ethos
from circlepass.targets.unlisted.ethos_cycles import Rates
from circlepass.targets.unlisted.ethos_limits import SMALL

TARGET = ethos("ethos-u55", SMALL_TYPES, SMALL, Rates(1, 1 / 64, 0.9))
