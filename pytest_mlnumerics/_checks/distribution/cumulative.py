"""Tests a result against an object with a `cdf`, such as those of `torch.distributions` and `scipy.stats`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import _backends
from ..._backends import NUMPY, owner
from ..._core.dtypes import FLOAT32, Array, as_dtype, coarser
from ..._core.exceptions import call_user
from ..._core.tolerances import default_rtol
from .draws import Output, typical_sizes
from .evidence import Family, Shares
from .quantiles import Quantiles

_LEAST_ATOM = 1e-5  # a smaller step in a cdf may be its own rounding
_CDF_ROUNDINGS = 8  # absolute, in eps. Near 1, and wherever it adds 1 to `erf`, a cdf has no more digits than that


class Cumulative:
    def __init__(self, output: Output, distribution: Any, rng: np.random.Generator) -> None:
        self._output, self._distribution, self._rng = output, distribution, rng
        self._quantiles = Quantiles(output, of_classes=False)
        self._is_torchs = any(kind.__module__.startswith("torch.") for kind in type(distribution).__mro__)
        self._low, self._high = self._support()
        self._typical: Array | None = None
        self._is_discrete, self._error = False, 0.0
        self.expects_variation = False

    def add(self, batch: Array) -> None:
        __tracebackhide__ = True
        values = self._output.of(batch)
        self._quantiles.refuse(values, np.isnan(values))
        if self._typical is None:
            self._typical = typical_sizes(values)
            self._is_discrete = bool(((values % 1 == 0) & (self._atoms(values)[1] > _LEAST_ATOM)).any())

        slack = np.zeros(()) if self._is_discrete else self._rounding(values, self._typical)
        self._quantiles.refuse(values, (values + slack < self._low) | (values - slack > self._high))
        if self._is_discrete:
            below, atoms = self._atoms(values)
            if hasattr(self._distribution, "pmf"):
                self._quantiles.refuse(values, self._evaluated("pmf", values) == 0)
            # A value covers an interval of quantiles. A random place in that makes them uniform.
            lowest = highest = below + self._rng.random(values.shape) * atoms
            self.expects_variation |= bool((atoms < 1).any())
        else:
            lowest, highest = self._cdf(values - slack), self._cdf(values + slack)
            self.expects_variation = True
        self._quantiles.add(lowest - self._error, highest + self._error)

    def families(self) -> Iterator[Family]:
        return self._quantiles.families()

    def resolution(self, shares: Shares) -> float:
        return self._quantiles.resolution(shares)

    def _rounding(self, values: Array, typical: Array) -> Array:
        """One step of the result's grid. A small value may be a difference of typical ones, and has their step."""
        dtype = coarser(self._output.dtype, FLOAT32)
        sizes = np.maximum(np.nan_to_num(np.abs(values), posinf=0), np.maximum(typical, dtype.smallest_normal))
        if dtype is FLOAT32:
            return np.asarray(sizes * default_rtol(self._output.dtype if self._output.dtype.inexact else dtype))
        return np.asarray(np.ldexp(dtype.eps / 2, np.frexp(sizes)[1]))

    def _atoms(self, values: Array) -> tuple[Array, Array]:
        """The probability of all that is less than each whole value, and of that value itself."""
        below = self._cdf(np.nextafter(values, -np.inf))
        return below, self._cdf(values) - below

    def _cdf(self, values: Array) -> Array:
        """torch raises for a value outside the support, or on an open end of it."""
        inside = np.clip(values, np.nextafter(self._low, np.inf), np.nextafter(self._high, -np.inf))
        quantiles = self._evaluated("cdf", inside)
        if not ((quantiles >= -self._error) & (quantiles <= 1 + self._error)).all():
            raise ValueError("the cdf of expected gives NaN, or a number that is no probability; check its parameters")
        return np.where(values < self._low, 0, np.where(values >= self._high, 1, quantiles))

    def _evaluated(self, method: str, values: Array) -> Array:
        __tracebackhide__ = True
        argument: Any = values.reshape(len(values), *self._output.shape)
        if self._is_torchs:
            argument = _backends.arrays("torch").from_numpy(argument, self._device())
        try:
            result = _as_numpy(call_user(getattr(self._distribution, method), argument))
        except NotImplementedError:
            name = type(self._distribution).__name__
            raise TypeError(
                f"{name} has no cdf; pass its probabilities, its twin in scipy.stats, or a sampler"
            ) from None
        if result.shape != tuple(argument.shape):
            raise self._other_shape(result.shape)
        self._error = _CDF_ROUNDINGS * as_dtype(result.dtype).eps
        return result.astype(float).reshape(values.shape)

    def _device(self) -> str:
        """That of the parameters, which a transformed distribution keeps in its base."""
        holder = self._distribution
        while hasattr(holder, "base_dist"):
            holder = holder.base_dist
        devices = (backend.describe(x)[1] for x in vars(holder).values() if (backend := owner(x)))
        return next(devices, None) or "cpu"

    def _support(self) -> tuple[Array, Array]:
        support = getattr(self._distribution, "support", None)
        ends = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
        ends = support() if callable(support) else ends
        low, high = (_as_numpy(end).astype(float) for end in ends)
        batch_shape = tuple(getattr(self._distribution, "batch_shape", ()))
        for shape in low.shape, high.shape, batch_shape:
            sides = zip(shape[::-1], self._output.shape[::-1], strict=False)
            if len(shape) > len(self._output.shape) or any(side not in (1, own) for side, own in sides):
                raise self._other_shape(shape)
        return np.broadcast_to(low, self._output.shape).ravel(), np.broadcast_to(high, self._output.shape).ravel()

    def _other_shape(self, shape: tuple[int, ...]) -> ValueError:
        output = self._output
        return ValueError(
            f"expected must describe each element of {output.name}, {output.shape}, and has shape {shape}"
        )


def _as_numpy(value: Any) -> Array:
    return (owner(value) or NUMPY).to_numpy(value if owner(value) else np.asarray(value))
