"""One module for each benchmark of verdicts.

A module has two functions. `groups()` returns a dict from a tuple of labels to a function that declares that group's
cases with `case`. `tables(outcomes)` returns the module's tables in docs/benchmarks.md, by name.
"""
