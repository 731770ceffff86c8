"""NumPy runs functions, but differentiates none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..protocols import Autodiff, Flat, Pullback


class NoAutodiff(Autodiff):
    differentiates = False
    differentiates_numbers = True

    def vjp(self, function: Flat, inputs: Sequence[Any], *, twice: bool = False) -> tuple[list[Any], Pullback]:
        raise NotImplementedError("NumPy cannot differentiate")

    def jvp(self, function: Flat, inputs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        raise NotImplementedError("NumPy cannot differentiate")

    def lacks_mode(self, error: Exception) -> bool:
        return isinstance(error, NotImplementedError)

    def is_differentiable(self, output: Any) -> bool:
        return False


AUTODIFF = NoAutodiff()
