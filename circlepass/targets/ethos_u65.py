"""Arm's Ethos-U65, with the cycles of its configuration of 256 MACs."""

from circlepass.targets.unlisted.ethos import SMALL, ethos
from circlepass.targets.unlisted.ethos_cycles import U65

TARGET = ethos("ethos-u65", SMALL, U65)
