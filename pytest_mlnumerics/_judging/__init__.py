"""Applies the error model to the results of runs, and words its findings."""
