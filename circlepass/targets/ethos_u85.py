"""Arm's Ethos-U85, with the cycles of its configuration of 256 MACs."""

from circlepass.targets.unlisted.ethos import LARGE, ethos
from circlepass.targets.unlisted.ethos_cycles import U85

TARGET = ethos("ethos-u85", LARGE, U85)
