"""Shows an observer each primitive that meets or makes a NaN or an infinity, by evaluating a jaxpr step by step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._core.frames import first_users
from ..protocols import Flat
from ..watching import Observer, Operation, Origins, Site

_Value: TypeAlias = tuple[Any, Origins]
_CALLS = ("jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr")
_REMATS = ("remat", "remat2", "checkpoint")
_NONE: Origins = frozenset()


def trace(
    function: Flat, inputs: Sequence[Any], origins: Sequence[Origins], observer: Observer, layers: Mapping[int, str]
) -> list[_Value]:
    traced = [i for i, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.inexact)]

    def of_traced(*arrays: Any) -> list[Any]:
        return function(list((dict(enumerate(inputs)) | dict(zip(traced, arrays, strict=True))).values()))

    closed = jax.make_jaxpr(of_traced)(*(inputs[i] for i in traced))
    return _Evaluator(observer).run(closed, [(inputs[i], origins[i]) for i in traced], None, None)


class _Evaluator:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._count = observer, 0

    def run(self, closed: Any, inputs: Sequence[_Value], line: str | None, name: str | None) -> list[_Value]:
        """`line` and `name` are those of the call, for a function of JAX's own."""
        jaxpr = getattr(closed, "jaxpr", closed)
        known = {var: (x, _NONE) for var, x in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)}
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> _Value:
            return (var.val, _NONE) if isinstance(var, core.Literal) else known[var]

        for equation in jaxpr.eqns:
            traceback = equation.source_info.traceback
            frames = [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []
            own = None if name else first_users(frames)  # the trace of a library's function is cached with old lines
            found = self._equation(equation, list(map(read, equation.invars)), own or line, name)
            known.update(zip(equation.outvars, found, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[_Value], line: str | None, name: str | None) -> list[_Value]:
        primitive, params = equation.primitive.name, equation.params
        if primitive in (*_CALLS, *_REMATS):
            inner = next(params[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in params)
            source = str(getattr(getattr(inner, "jaxpr", inner).debug_info, "func_src_info", ""))
            is_jaxs = "name" in params and "/jax/" in source.replace("\\", "/")
            return self.run(inner, inputs, line, name or (params["name"].strip("_") if is_jaxs else None))
        if primitive == "cond":
            branches = params["branches"]
            return self.run(branches[min(max(int(inputs[0][0]), 0), len(branches) - 1)], inputs[1:], line, name)
        if primitive == "while":
            split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            state = inputs[end:]
            while self.run(params["cond_jaxpr"], inputs[:split] + state, line, name)[0][0]:
                state = self.run(params["body_jaxpr"], inputs[split:end] + state, line, name)
            return state
        if primitive == "scan" and params["length"]:
            return self._scan(params, inputs, line, name)
        return self._primitive(equation, inputs, line, name or primitive)

    def _scan(
        self, params: Mapping[str, Any], inputs: list[_Value], line: str | None, name: str | None
    ) -> list[_Value]:
        split, carried = params["num_consts"], params["num_carry"]
        state, stacked, steps = inputs[split : split + carried], inputs[split + carried :], {}
        for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
            slices = [(jnp.asarray(x)[step], origins) for x, origins in stacked]
            found = self.run(params["jaxpr"], inputs[:split] + state + slices, line, name)
            state, steps[step] = found[:carried], found[carried:]
        columns = zip(*(steps[step] for step in sorted(steps)), strict=True)
        return state + [(jnp.stack([x for x, _ in c]), _NONE.union(*(origins for _, origins in c))) for c in columns]

    def _primitive(self, equation: Any, inputs: list[_Value], line: str | None, name: str) -> list[_Value]:
        self._count += 1
        values, params = [x for x, _ in inputs], equation.primitive.get_bind_params(equation.params)
        functions, params = params if isinstance(params, tuple) else ((), params)
        results, found = equation.primitive.bind(*functions, *values, **params), []
        for result in results if equation.primitive.multiple_results else [results]:
            origins = _NONE
            if _is_bad(result):
                inherited = _NONE.union(*(own for x, own in inputs if _is_bad(x)))
                operands = [np.asarray(x) for x in values if _is_floating(x)]
                operands += [equation.params["y"]] if equation.primitive.name == "integer_pow" else []
                operation = Operation(
                    self._count, equation.primitive.name, Site(line), operands, np.asarray(result), name
                )
                origins, heals = self._observer(operation, inherited)
                result = jnp.nan_to_num(result, nan=1.0, posinf=1.0, neginf=-1.0) if heals else result
            found.append((result, origins))
        return found


def _is_floating(value: Any) -> bool:
    return jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.inexact)


def _is_bad(value: Any) -> bool:
    return _is_floating(value) and not np.isfinite(np.asarray(value)).all()


TRACING = trace
