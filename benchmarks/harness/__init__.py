"""Runs the benchmarks, keeps their record, and writes their tables."""
