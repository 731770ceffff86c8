"""The JAX backend. Importing any module here imports JAX."""
