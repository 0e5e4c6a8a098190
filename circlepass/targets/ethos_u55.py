"""Arm's Ethos-U55, with the cycles of its configuration of 128 MACs."""

from circlepass.targets.unlisted.ethos import SMALL, ethos
from circlepass.targets.unlisted.ethos_cycles import U55

TARGET = ethos("ethos-u55", SMALL, U55)
