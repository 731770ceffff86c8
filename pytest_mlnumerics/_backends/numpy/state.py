"""NumPy's random generators, and Python's, which any framework's code may draw from."""

from __future__ import annotations

import copy
import random
from typing import Any

import numpy as np

from ..protocols import Randomness, State


class NumpyState(State):
    def generator_copy(self, value: Any) -> Any:
        is_generator = isinstance(value, np.random.Generator | np.random.RandomState) or type(value) is random.Random
        return copy.deepcopy(value) if is_generator else None

    def randomness(self) -> Randomness:
        python = random.getstate()
        numpy: Any = np.random.get_state()

        def numpy_has_moved() -> bool:
            now: Any = np.random.get_state()
            return bool(isinstance(now, dict) or now[2:] != numpy[2:] or now[1][0] != numpy[1][0])

        def rewind() -> None:
            random.setstate(python)
            if numpy_has_moved():  # setting it is slow
                np.random.set_state(numpy)

        return Randomness(rewind, lambda: random.getstate() != python or numpy_has_moved(), is_slow=True)


STATE = NumpyState()
