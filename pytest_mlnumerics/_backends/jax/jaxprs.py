"""Evaluates a JAX function one primitive at a time, through its calls and its control flow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from ..._core.exceptions import call_user
from ..._core.frames import first_users
from ..protocols import Flat

_CALLS = (
    *("jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"),
    *("remat", "remat2", "checkpoint"),
)


class Value(NamedTuple):
    array: Any
    tags: frozenset[int] = frozenset()  # whatever the evaluator follows from one primitive to the next


class Evaluator(ABC):
    """A subclass says what to do at each primitive. `calls` are the equations around it, outermost first."""

    @abstractmethod
    def primitive(self, equation: Any, inputs: list[Value], calls: tuple[Any, ...]) -> list[Value]: ...

    def trace(self, function: Flat, inputs: Sequence[Value]) -> list[Value]:
        closed, traced = jaxpr_of(function, [x.array for x in inputs])
        return self._run(closed, [inputs[index] for index in traced], ())

    def _run(self, closed: Any, inputs: Sequence[Value], calls: tuple[Any, ...]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.constvars, map(Value, getattr(closed, "consts", ())), strict=True))
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> Value:
            return Value(var.val) if isinstance(var, core.Literal) else known[var]

        for equation in jaxpr.eqns:
            found = self._equation(equation, list(map(read, equation.invars)), calls)
            known.update(zip(equation.outvars, found, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Value], calls: tuple[Any, ...]) -> list[Value]:
        name, params, inner_calls = equation.primitive.name, equation.params, (*calls, equation)
        if name in _CALLS:
            return self._run(called_jaxpr(equation), inputs, inner_calls)
        if name == "cond":
            branches = params["branches"]
            return self._run(
                branches[min(max(call_user(int, inputs[0].array), 0), len(branches) - 1)], inputs[1:], inner_calls
            )
        # Under vmap a loop has one condition for each example, and is then taken whole.
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            state = inputs[end:]
            while call_user(bool, self._run(params["cond_jaxpr"], inputs[:split] + state, inner_calls)[0].array):
                state = self._run(params["body_jaxpr"], inputs[split:end] + state, inner_calls)
            return state
        if name == "scan" and params["length"]:
            return self._scan(params, inputs, inner_calls)
        return self.primitive(equation, inputs, calls)

    def _scan(self, params: Mapping[str, Any], inputs: list[Value], calls: tuple[Any, ...]) -> list[Value]:
        split, carried = params["num_consts"], params["num_carry"]
        state, steps = inputs[split : split + carried], {}
        stacked = [(list(jnp.asarray(x.array)), x.tags) for x in inputs[split + carried :]]
        for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
            slices = [Value(rows[step], tags) for rows, tags in stacked]
            found = self._run(params["jaxpr"], inputs[:split] + state + slices, calls)
            state, steps[step] = found[:carried], found[carried:]
        columns = zip(*(steps[step] for step in sorted(steps)), strict=True)
        return state + [Value(jnp.stack([x.array for x in column]), tags_of(column)) for column in columns]


def jaxpr_of(function: Flat, arrays: Sequence[Any]) -> tuple[Any, list[int]]:
    """The jaxpr, and which arrays it takes. Only floats are traced, since others may decide shapes and branches."""
    traced = [index for index, array in enumerate(arrays) if is_floating(array)]

    def of_traced(*tracers: Any) -> list[Any]:
        return function(list((dict(enumerate(arrays)) | dict(zip(traced, tracers, strict=True))).values()))

    return call_user(jax.make_jaxpr(of_traced), *(arrays[index] for index in traced)), traced


def place_of(equations: Sequence[Any]) -> tuple[str | None, str | None]:
    """The user's innermost line, and the name of the function of JAX's own that it calls, if any."""
    line = None
    for equation in equations:
        traceback = equation.source_info.traceback
        line = (
            first_users((frame.file_name, frame.line_num) for frame in (traceback.frames if traceback else ())) or line
        )
        if (inner := called_jaxpr(equation)) is not None and "name" in equation.params:
            source = str(getattr(getattr(inner, "jaxpr", inner).debug_info, "func_src_info", ""))
            if "/jax/" in source.replace("\\", "/"):  # its trace is cached, with the lines of an earlier caller
                return line, equation.params["name"].strip("_")
    return line, None


def called_jaxpr(equation: Any) -> Any:
    """None if the equation is no call."""
    keys = ("jaxpr", "call_jaxpr", "fun_jaxpr") if equation.primitive.name in _CALLS else ()
    return next((equation.params[key] for key in keys if key in equation.params), None)


def bind(equation: Any, arrays: Sequence[Any], params: Mapping[str, Any] | None = None) -> list[Any]:
    """The results of one equation, with its own parameters unless others are given."""
    found = equation.primitive.get_bind_params(params or equation.params)
    functions, found = found if isinstance(found, tuple) else ((), found)
    results = call_user(equation.primitive.bind, *functions, *arrays, **found)
    return list(results) if equation.primitive.multiple_results else [results]


def tags_of(values: Sequence[Value]) -> frozenset[int]:
    return frozenset[int]().union(*(value.tags for value in values))


def is_floating(value: Any) -> bool:
    return bool(jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.inexact))
