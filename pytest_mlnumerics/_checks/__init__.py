"""The checks. None imports another."""
