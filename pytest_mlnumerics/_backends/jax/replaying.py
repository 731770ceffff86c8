"""Traces a jaxpr again with every float in float64, through its calls and its control flow."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._core.dtypes import FLOAT16, FLOAT32, DType, as_dtype
from ..._core.exceptions import call_user
from ..operators import SATURATING, UNREPLAYABLE, Family, family_of
from ..records import Fingerprint
from ..rounding import Role, Site
from .jaxprs import bind, called_jaxpr, is_floating, place_of
from .rounder import JaxRounder

_CONTROL_FLOW = ("scan", "while", "cond", "shard_map", "custom_linear_solve")
_COMBINES = re.compile(r"scatter.*|reduce|reduce_window")  # by a function of two scalars, which is a jaxpr
_CALLS_OUT = re.compile(r"(pure|io|buffer)_callback|ffi_call|.*custom_call.*|dot_product_attention.*")
_ONLY_PRINTS = ("debug_callback", "debug_print")
_ROUNDED_LIKE = {(8, 7): as_dtype("bfloat16"), (5, 10): FLOAT16, (8, 10): FLOAT16, (8, 23): FLOAT32}


class Value(NamedTuple):
    array: Any
    varies: bool = False  # whether it depends on an input


class Replay:
    def __init__(self, rounder: JaxRounder | None, captured: Mapping[int, Any], sites: Mapping[int, Site]) -> None:
        """`captured` has a tracer for each floating constant, by its id, and `sites` its site."""
        self._rounder, self._captured, self._sites = rounder, captured, sites

    def input(self, tracer: Any) -> Value:
        array, site = _widened(tracer), Site(Role.INPUT, as_dtype(tracer.dtype).part)
        return Value(self._rounder.rounded(self._rounder.moved(array, site), site) if self._rounder else array, True)

    def constant(self, array: Any) -> Value:
        wide = _widened(self._captured.get(id(array), array))
        if self._rounder is None or id(array) not in self._sites:
            return Value(wide)
        return Value(self._rounder.moved(wide, self._sites[id(array)]))

    def run(self, closed: Any, inputs: Sequence[Value], calls: tuple[Any, ...]) -> list[Value]:
        """`calls` are the equations around this jaxpr, outermost first."""
        jaxpr = getattr(closed, "jaxpr", closed)
        known: dict[Any, Value] = dict(
            zip(jaxpr.constvars, map(self.constant, getattr(closed, "consts", ())), strict=True)
        )
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any, *, may_move: bool = False) -> Value:
            if not isinstance(var, core.Literal):
                return known[var]
            array = _widened(_value_of(var))
            if may_move and self._rounder and (site := literal_site(var)):
                array = self._rounder.moved(array, site)
            return Value(array)

        for equation in jaxpr.eqns:
            if equation.primitive.name not in _ONLY_PRINTS:
                # A threshold must stay, or `>` would pass for `>=`.
                makes_floats = any(is_floating(var.aval) for var in equation.outvars)
                operands = [read(var, may_move=makes_floats) for var in equation.invars]
                known.update(zip(equation.outvars, self._equation(equation, operands, (*calls, equation)), strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _equation(self, equation: Any, inputs: list[Value], calls: tuple[Any, ...]) -> list[Value]:
        name, varies = equation.primitive.name, any(x.varies for x in inputs)
        if (inner := called_jaxpr(equation)) is not None:
            return self.run(inner, inputs, calls)
        if is_opaque(equation):
            own = [_narrowed(x.array, var.aval) for x, var in zip(inputs, equation.invars, strict=True)]
            results = list(map(_widened, bind(equation, own)))
        elif name in _CONTROL_FLOW:
            results = getattr(self, f"_{name}")(equation.params, inputs, calls)
        else:
            results = self._primitive(equation, inputs, calls)
        return [Value(result, varies) for result in results]

    def _primitive(self, equation: Any, inputs: list[Value], calls: tuple[Any, ...]) -> list[Any]:
        arrays, rounder = [x.array for x in inputs], self._rounder
        params = {key: _widened_parameter(key, value) for key, value in equation.params.items()}
        floats = [var.aval for var in (*equation.outvars, *equation.invars) if _is_wide_float(var.aval)]
        cast = _ROUNDED_LIKE.get((params.get("exponent_bits", 0), params.get("mantissa_bits", 0)))
        if rounder is None or not floats:
            return arrays if cast else bind(equation, arrays, params)

        line = place_of(calls)[0]
        site = Site(Role.RESULT, cast or as_dtype(floats[0].dtype).part, any(x.varies for x in inputs), line)
        family = _family(equation)
        if family is Family.ORDERS:
            moved = rounder.moved(arrays[0], site._replace(role=Role.CONTENDER))
            plain, other = (bind(equation, [x, *arrays[1:]], params) for x in (arrays[0], moved))
            return [y if is_floating(y) else index for y, index in zip(plain, other, strict=True)]

        operands = {i: var.aval for i, var in enumerate(equation.invars) if _is_wide_float(var.aval)}
        if operands:
            sites = [Site(Role.RESULT, as_dtype(aval.dtype).part, inputs[i].varies) for i, aval in operands.items()]
            noisy = rounder.with_noise_in_operands(family, [arrays[index] for index in operands], sites, site)
            arrays = list((dict(enumerate(arrays)) | dict(zip(operands, noisy, strict=True))).values())
        results = arrays if cast else bind(equation, arrays, params)
        if equation.primitive.name in SATURATING:
            results = [rounder.unsaturated(y) for y in results]
        return [rounder.result(family, y, site) if _is_wide_float(y) else y for y in results]

    def _arrays(self, closed: Any, arrays: Sequence[Any], varies: bool, calls: tuple[Any, ...]) -> list[Any]:
        return [y.array for y in self.run(closed, [Value(x, varies) for x in arrays], calls)]

    @contextlib.contextmanager
    def _seeded(self, seed: Any) -> Iterator[Any]:
        """Around the body of a loop. It yields the seed of the next step."""
        rounder = self._rounder
        if rounder is None:
            yield seed
            return
        outer, rounder.seed = rounder.seed, seed
        yield rounder.next_seed(seed)
        rounder.seed = outer

    def _first_seed(self) -> Any:
        return self._rounder.seed if self._rounder else np.uint32(0)

    def _scan(self, params: Mapping[str, Any], inputs: list[Value], calls: tuple[Any, ...]) -> list[Any]:
        split, carried = params["num_consts"], params["num_carry"]
        varies, arrays = any(x.varies for x in inputs), [x.array for x in inputs]

        def step(carry: tuple[Any, list[Any]], slices: list[Any]) -> tuple[tuple[Any, list[Any]], list[Any]]:
            with self._seeded(carry[0]) as seed:
                given = [*inputs[:split], *(Value(x, varies) for x in (*carry[1], *slices))]
                found = [y.array for y in self.run(params["jaxpr"], given, calls)]
            return (seed, found[:carried]), found[carried:]

        start, stacked = (self._first_seed(), arrays[split : split + carried]), arrays[split + carried :]
        (_, state), steps = call_user(jax.lax.scan, step, start, stacked, params["length"], params["reverse"])
        return [*state, *steps]

    def _while(self, params: Mapping[str, Any], inputs: list[Value], calls: tuple[Any, ...]) -> list[Any]:
        """A sample takes as many steps as the exact loop does, since with its noise it might never converge."""
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        varies, arrays = any(x.varies for x in inputs), [x.array for x in inputs]
        exact = Replay(None, self._captured, {})

        def goes_on(carry: tuple[Any, list[Any]]) -> Any:
            return exact._arrays(params["cond_jaxpr"], arrays[:split] + carry[1], varies, calls)[0]

        def exact_step(carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            return carry[0] + 1, exact._arrays(params["body_jaxpr"], arrays[split:end] + carry[1], varies, calls)

        def step(_: Any, carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            with self._seeded(carry[0]) as seed:
                return seed, self._arrays(params["body_jaxpr"], arrays[split:end] + carry[1], varies, calls)

        steps, state = call_user(jax.lax.while_loop, goes_on, exact_step, (0, arrays[end:]))
        if self._rounder is not None:
            _, state = call_user(jax.lax.fori_loop, 0, steps, step, (self._first_seed(), arrays[end:]))
        return list(state)

    def _cond(self, params: Mapping[str, Any], inputs: list[Value], calls: tuple[Any, ...]) -> list[Any]:
        def branch(closed: Any) -> Any:
            return lambda: [y.array for y in self.run(closed, inputs[1:], calls)]

        return list(call_user(jax.lax.switch, inputs[0].array, list(map(branch, params["branches"]))))

    def _shard_map(self, params: Mapping[str, Any], inputs: list[Value], calls: tuple[Any, ...]) -> list[Any]:
        def body(*shards: Any) -> tuple[Any, ...]:
            return tuple(self._arrays(params["jaxpr"], shards, any(x.varies for x in inputs), calls))

        options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
        return list(call_user(jax.shard_map(body, **options), *(x.array for x in inputs)))

    def _custom_linear_solve(self, params: Mapping[str, Any], inputs: list[Value], calls: tuple[Any, ...]) -> list[Any]:
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        given = inputs[start : start + lengths.solve] + inputs[sum(lengths) :]
        return [y.array for y in self.run(params["jaxprs"].solve, given, calls)]


def inner_jaxprs(equation: Any) -> list[Any]:
    values = (x for value in equation.params.values() for x in (value if isinstance(value, tuple) else (value,)))
    return [value for value in values if hasattr(value, "eqns")]


def is_opaque(equation: Any) -> bool:
    """Such a primitive runs in its own dtypes, as a Pallas kernel must."""
    name, params = equation.primitive.name, equation.params
    if name == "while":  # under vmap it has one condition for each example
        return bool(params["cond_jaxpr"].out_avals[0].shape)
    if name == "shard_map":
        return "in_specs" not in params  # before JAX 0.6.1
    if name in (*_CONTROL_FLOW, *_ONLY_PRINTS) or called_jaxpr(equation) is not None or _COMBINES.fullmatch(name):
        return False
    if UNREPLAYABLE.fullmatch(name):
        return any(is_floating(var.aval) for var in (*equation.invars, *equation.outvars))
    return bool(inner_jaxprs(equation) or _CALLS_OUT.fullmatch(name))


def literal_site(literal: Any) -> Site | None:
    """None for a number that was surely not rounded, since it has far fewer digits than its dtype."""
    if not _is_wide_float(literal.aval) or literal.aval.shape or literal.aval.dtype.kind == "c":
        return None
    dtype, value = as_dtype(literal.aval.dtype), float(_value_of(literal))
    digits = 3 if dtype.eps > FLOAT32.eps else 11
    if not np.isfinite(value) or np.ldexp(np.frexp(value)[0], digits).is_integer():
        return None
    return Site(Role.LITERAL, dtype, fingerprint=Fingerprint(dtype.name, value))


def _value_of(literal: Any) -> Any:
    return np.asarray(literal.val, literal.aval.dtype)


def _family(equation: Any) -> Family:
    family = family_of(equation.primitive.name) or Family.SUMS
    if family is Family.ORDERS and all(is_floating(var.aval) for var in equation.outvars):
        return Family.MOVES
    return family


def _wide_dtype(dtype: Any) -> Any:
    """A cast to fewer than 16 bits is a quantisation, and so part of the formula."""
    own: DType = as_dtype(dtype)
    return dtype if own.is_narrow else own.widened.numpy


def _is_wide_float(value: Any) -> bool:
    """A ref is none. It is as wide as what it was made of, and is rounded where it is read and written."""
    is_ref = hasattr(getattr(value, "aval", value), "inner_aval")
    return hasattr(value, "dtype") and not is_ref and is_floating(value) and value.dtype.itemsize > 1


def _widened(array: Any) -> Any:
    return jnp.asarray(array).astype(_wide_dtype(array.dtype)) if _is_wide_float(array) else array


def _narrowed(array: Any, aval: Any) -> Any:
    return array.astype(aval.dtype) if _is_wide_float(aval) else array


def _widened_parameter(name: str, value: Any) -> Any:
    if name == "precision":
        return None
    if name == "weak_type":
        return False
    if hasattr(value, "eqns"):
        return _widened_combiner(value)
    is_float_dtype = isinstance(value, np.dtype) and jnp.issubdtype(value, jnp.inexact)
    return _wide_dtype(value) if is_float_dtype else value


def _widened_combiner(combiner: Any) -> Any:
    scalars = [_widened(np.zeros((), var.aval.dtype)) for var in getattr(combiner, "jaxpr", combiner).invars]
    replay = Replay(None, {}, {})
    closed = jax.make_jaxpr(lambda *arrays: replay._arrays(combiner, arrays, True, ()))(*scalars)
    return closed if hasattr(combiner, "consts") else closed.jaxpr
