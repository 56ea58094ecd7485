"""Finds garbage that a forked worker inherited and cannot safely free. docs/fork-crash.md explains the method."""
