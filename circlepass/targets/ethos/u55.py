"""Arm's Ethos-U55, with the cycles of its configuration of 128 MACs."""

from circlepass.targets.ethos.cycles import U55
from circlepass.targets.ethos.family import SMALL, ethos

TARGET = ethos("ethos-u55", SMALL, U55)
