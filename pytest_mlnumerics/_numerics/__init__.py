"""Pure functions of arrays: the error model, and finite differences."""
