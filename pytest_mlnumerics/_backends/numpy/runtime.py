"""NumPy has the CPU alone, and no settings."""

from __future__ import annotations

import numpy as np

from ..protocols import Runtime


class NumpyRuntime(Runtime):
    def version(self) -> str:
        return np.__version__


RUNTIME = NumpyRuntime()
