"""The bottom layer: plain Python and NumPy, with no knowledge of frameworks or pytest."""
