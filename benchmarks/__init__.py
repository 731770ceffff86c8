"""The benchmarks. `python -m benchmarks --help` says how to run them, and docs/benchmarks.md has their results."""
