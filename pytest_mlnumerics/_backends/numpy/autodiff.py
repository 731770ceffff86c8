"""NumPy runs functions, but differentiates none."""

from __future__ import annotations

import copy
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..protocols import Autodiff, Flat, Pullback, Randomness


class NoAutodiff(Autodiff):
    differentiates = False
    differentiates_numbers = True

    def vjp(self, function: Flat, inputs: Sequence[Any], *, twice: bool = False) -> tuple[list[Any], Pullback]:
        raise NotImplementedError("NumPy cannot differentiate")

    def jvp(self, function: Flat, inputs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        raise NotImplementedError("NumPy cannot differentiate")

    def generator_copy(self, value: Any) -> Any:
        is_generator = isinstance(value, np.random.Generator | np.random.RandomState) or type(value) is random.Random
        return copy.deepcopy(value) if is_generator else None

    def randomness(self, devices: Sequence[str]) -> Randomness:
        """Python's generator too, which any framework's code may draw from."""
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

    def lacks_mode(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError)

    def is_differentiable(self, output: Any) -> bool:
        return False


AUTODIFF = NoAutodiff()
