"""Passes that turn Flex, custom and composite operators into builtins, or change the interface."""
