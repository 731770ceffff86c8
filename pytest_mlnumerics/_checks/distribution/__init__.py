"""`check_distribution`. Each of its tests is a count, which `_numerics/chernoff.py` bounds."""
