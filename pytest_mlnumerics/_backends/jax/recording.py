"""The record of a JAX function is its jaxpr. A replay is compiled once, and takes its noise as an argument."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..._core.dtypes import FLOAT16, Array, DType, as_dtype
from ..._core.exceptions import call_user, first_supported
from ..protocols import Flat
from ..records import Fingerprint, Gap, Record, fingerprint
from ..rounding import Role, Rounding, Site
from .arrays import ARRAYS
from .jaxprs import is_floating, jaxpr_of
from .replaying import Replay, Value, inner_jaxprs, is_opaque, literal_site
from .rounder import JaxRounder, noise_tables

# A replay runs a few times at most, so compiling it well would take longer than it saves. Not every version
# of XLA knows the second option.
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
_QUICKEST_FIRST = (_UNOPTIMISED | {"xla_cpu_use_fusion_emitters": False}, _UNOPTIMISED)


class JaxRecord(Record):
    def __init__(self, function: Flat, arrays: Sequence[Any], stored_as: Sequence[DType | None]) -> None:
        __tracebackhide__ = True
        self._closed, traced = jaxpr_of(function, arrays)
        self._positions = traced
        self._on_float64: Any = None  # the replay for other values, once it has been compiled
        self._inputs = [Value(arrays[index], stored_as[index] is None) for index in traced]
        self._captured = {id(x.array): x.array for x in self._inputs if not x.varies}
        self._stored_as = {id(arrays[index]): stored_as[index] for index in traced}
        self._literals: set[Fingerprint | None] = set()
        self._sites: list[Site] = []  # known once the noisy replay has been traced
        self.dtypes, self.largest_array = set(), 0
        self._survey(self._closed, [x.varies for x in self._inputs])
        self._has_float16 = FLOAT16 in self.dtypes

        copies = ARRAYS.replicas([jax.numpy.asarray(x.array) for x in self._inputs])  # a jitted call may donate them
        self.results = list(call_user(core.jaxpr_as_fun(self._closed), *copies))

    @property
    def lines(self) -> list[str | None]:  # type: ignore[override]
        self._noisy  # noqa: B018
        return list(dict.fromkeys(site.line for site in self._sites))

    def replay(self, wanted: Sequence[int], rounding: Rounding | None = None) -> list[Any]:
        with ARRAYS.wide():
            if rounding is None:
                results = call_user(self._exact, *self._arguments)
            else:
                noisy = self._noisy
                results = call_user(noisy, *self._arguments, noise_tables(rounding, self._sites))
            return [results[index] for index in wanted]

    def replay_on(self, wanted: Sequence[int], values: Mapping[int, Array]) -> list[Any]:
        inputs, captured = self._arguments
        with ARRAYS.wide():
            for place, (index, own) in enumerate(zip(self._positions, inputs, strict=True)):
                wide = np.asarray(values.get(index, own), as_dtype(own.dtype).widened.numpy)
                inputs[place] = jax.device_put(wide, getattr(own, "sharding", None))
            self._on_float64 = self._on_float64 or _compiled(functools.partial(self._run, None), inputs, captured)
            results = call_user(self._on_float64, inputs, captured)
            return [results[index] for index in wanted]

    def repeat(self) -> list[Any]:
        return self.results  # a JAX function writes nothing

    def constants(self) -> set[Fingerprint | None]:
        return self._literals | {site.fingerprint for site in self._constants.values()}

    @functools.cached_property
    def _constants(self) -> dict[int, Site]:
        sites = {}
        for key, array in self._captured.items():
            if array.dtype.itemsize > 1:
                dtype = self._stored_as.get(key) or as_dtype(array.dtype)
                sites[key] = Site(Role.CONSTANT, dtype.part, fingerprint=fingerprint(np.asarray(array)))
        return sites

    @property
    def _arguments(self) -> tuple[list[Any], list[Any]]:
        """What the function captures is an argument too, or XLA would compute with it while it compiles."""
        return [x.array for x in self._inputs], list(self._captured.values())

    @functools.cached_property
    def _exact(self) -> Any:
        return _compiled(functools.partial(self._run, None), *self._arguments)

    @functools.cached_property
    def _noisy(self) -> Any:
        def run(inputs: list[Any], captured: list[Any], tables: Any) -> list[Any]:
            rounder = JaxRounder(tables, has_float16=self._has_float16)
            results = self._run(rounder, inputs, captured)
            self._sites = list(rounder.sites)
            return results

        with ARRAYS.wide():
            return _compiled(run, *self._arguments, noise_tables(Rounding(), []))

    def _run(self, rounder: JaxRounder | None, inputs: list[Any], captured: list[Any]) -> list[Any]:
        replay = Replay(rounder, dict(zip(self._captured, captured, strict=True)), self._constants if rounder else {})
        pairs = zip(self._inputs, inputs, strict=True)
        values = [replay.input(tracer) if x.varies else replay.constant(x.array) for x, tracer in pairs]
        return [value.array for value in replay.run(self._closed, values, ())]

    def _survey(self, closed: Any, varies: Sequence[bool]) -> None:
        """Find the dtypes, the constants and any gap."""
        jaxpr = getattr(closed, "jaxpr", closed)
        self._captured |= {id(x): x for x in getattr(closed, "consts", ()) if is_floating(x) and hasattr(x, "dtype")}
        varying = {var for var, does in zip(jaxpr.invars, varies, strict=True) if does}
        for equation in jaxpr.eqns:
            literals = [var for var in equation.invars if isinstance(var, core.Literal)]
            self._literals |= {site.fingerprint for site in map(literal_site, literals) if site}
            operands = [not isinstance(var, core.Literal) and var in varying for var in equation.invars]
            if any(operands):
                varying.update(equation.outvars)
                floats = [var.aval for var in equation.outvars if is_floating(var.aval)]
                self.dtypes |= {as_dtype(aval.dtype).part for aval in floats}
                self.largest_array = max([self.largest_array, *(aval.size for aval in floats)])
            if is_opaque(equation):
                self.gap = Gap.KERNEL if any(operands) else self.gap
                continue
            for inner in inner_jaxprs(equation):
                count = len(getattr(inner, "jaxpr", inner).invars)
                is_call = count == len(operands) and equation.primitive.name not in ("scan", "while")
                self._survey(inner, operands if is_call else [any(operands)] * count)


def _compiled(function: Any, *arguments: Any) -> Any:
    lowered = call_user(jax.jit(function).lower, *arguments)
    return first_supported(_QUICKEST_FIRST, functools.partial(call_user, lowered.compile))


RECORDING = JaxRecord
