"""Arm's Ethos-U65, with the cycles of its 256-MAC configuration."""

from circlepass.targets.unlisted.ethos import SMALL_TYPES, ethos
from circlepass.targets.unlisted.ethos_cycles import Rates
from circlepass.targets.unlisted.ethos_limits import SMALL

TARGET = ethos("ethos-u65", SMALL_TYPES, SMALL, Rates(0.5, 1 / 128, 0.5))
