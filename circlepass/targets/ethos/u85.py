"""Arm's Ethos-U85, with the cycles of its configuration of 256 MACs."""

from circlepass.targets.ethos.cycles import U85
from circlepass.targets.ethos.family import LARGE, ethos

TARGET = ethos("ethos-u85", LARGE, U85)
