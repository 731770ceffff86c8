"""The one comparison of two runs. `compare.py` is the way in, and docs/error-model.md explains the method."""
