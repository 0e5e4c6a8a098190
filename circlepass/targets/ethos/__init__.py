"""Arm's Ethos-U NPUs, as their compiler Vela sees them."""
