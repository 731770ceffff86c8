"""Hypothesis strategies for tensors."""
