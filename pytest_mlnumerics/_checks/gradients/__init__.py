"""Gradient checks for torch and JAX on one core."""
