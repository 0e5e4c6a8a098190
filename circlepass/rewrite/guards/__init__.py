"""Checks that hold for the patches of every rule, so that no rule can forget one."""
