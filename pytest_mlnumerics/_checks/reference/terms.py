"""What the caller of a reference check asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..._compare.options import Options
from ..._core.dtypes import DType, coarser
from ..._core.tolerances import resolve
from ..._execution.leaves import Leaf, coarsest
from ..._judging.findings import Allowance, Standard


@dataclass(frozen=True)
class Terms:
    check: str
    title: str  # with the caller's message
    options: Options
    grads: bool | None = None
    factor: float = 2.0
    unbiased: bool = False
    precision: DType | None = None
    mutates: Any = None
    layers: Mapping[str, Any] | None = None
    autocast: DType | None = None
    seed: int = 0
    parameters: Callable[..., Any] | None = None
    mode: str = "rev"  # or "fwd", for a function that has no reverse mode

    def allowance(self, leaf: Leaf) -> Allowance:
        options, device = self.options, leaf.device or "cpu"
        if not leaf.dtype.inexact:  # a tolerance that a whole suite has is not meant for indices
            return Allowance(
                leaf.dtype, resolve(leaf.dtype, device, [options.layer]), not options.is_explicit(leaf.dtype)
            )
        dtype = coarser(leaf.dtype, self.autocast or leaf.dtype)
        return Allowance(dtype, options.tolerance(dtype, device), not options.is_explicit(dtype))

    def standard(self, leaves: Iterable[Leaf]) -> Standard:
        """`leaves` go into f or come out of it."""
        working = coarsest(leaves)
        return Standard(
            self.allowance,
            coarser(working, self.autocast or working),
            self.autocast or self.precision,
            self.factor,
            self.options.equal_nan,
            self.options.outliers_among,
            self.unbiased,
            is_autocast=self.autocast is not None,
            doubts_tails=not (self.autocast or self.precision),
        )
