"""Kernels and models, correct and with planted faults. The tests use some of them too."""
