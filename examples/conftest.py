import os

# JAX would take 75% of a GPU's memory, which torch and the other xdist workers need too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
