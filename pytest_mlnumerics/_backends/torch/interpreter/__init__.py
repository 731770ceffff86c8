"""Triton's interpreter, which runs a kernel on the CPU, one program after another, in NumPy.

All use of its private parts is in this folder. None of it imports Triton unless the user's code has.
"""
