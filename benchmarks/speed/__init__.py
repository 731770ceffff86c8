"""One module for each benchmark of time and memory.

A module's `tables()` takes the measurements, and returns its tables in docs/benchmarks.md, by name.
"""
