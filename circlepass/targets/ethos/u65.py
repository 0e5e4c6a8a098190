"""Arm's Ethos-U65, with the cycles of its configuration of 256 MACs."""

from circlepass.targets.ethos.cycles import U65
from circlepass.targets.ethos.family import SMALL, ethos

TARGET = ethos("ethos-u65", SMALL, U65)
