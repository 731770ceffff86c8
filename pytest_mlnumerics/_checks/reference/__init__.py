"""Checks against a reference: a function, the CPU, a run without autocast, or a stored file."""
