"""What the caller of a gradient check has asked of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..._core.dtypes import DType
from ..._core.tolerances import Amount, amount_for
from ..._run.forms import Form


@dataclass(frozen=True)
class Settings:
    """A tolerance applies to one element of a derivative, never to a sum of them."""

    atol: Amount
    rtol: Amount
    eps: float | None
    rng: np.random.Generator
    formula_rtol: float = 0.0  # of an element's own size plus a typical one's. The outputs' dtypes may raise it
    repeat_atol: float = 0.0  # by how much a second backward pass may differ, if that is more than rounding
    tries: Callable[[Form], bool] = lambda _: True  # whether the backward pass must take a form of incoming gradient

    def explicit(self, dtype: DType) -> tuple[float, float]:
        return amount_for(self.atol, dtype) or 0.0, amount_for(self.rtol, dtype) or 0.0
