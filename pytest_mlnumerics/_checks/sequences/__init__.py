"""Checks of how a function treats the positions of a sequence. Each compares two ways to call it."""
