"""One array, described completely: checks a request, builds the array, and prints the code for it."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from hypothesis.errors import InvalidArgument

from .. import _backends
from .._capabilities import machine
from .._capabilities.machine import Missing
from .._capabilities.requirements import on_device
from .._core.arguments import check_keywords, check_name, checked_int
from .._core.dtypes import DType, as_dtype, widen
from .._core.layouts import LAYOUTS, named_layout
from .._numerics.grids import Blocks, checked_block, format_name
from . import exact, structured
from .elements import Elements
from .ranges import Range
from .unique import capacity

MOST_ELEMENTS = 1 << 27
EXACT_KEYWORDS = ("exact_in", "block", "all_levels")
_LITERAL = 64  # up to this size an example is printed value by value


@contextlib.contextmanager
def as_invalid_argument() -> Iterator[None]:
    try:
        yield
    except InvalidArgument:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgument(str(error)) from None


def _changed(described: Recipe | Values) -> dict[str, Any]:
    """The plain settings that are not at their default."""
    defaults = {f.name: f.default for f in fields(described) if isinstance(f.default, str | bool | None)}
    return {name: getattr(described, name) for name, default in defaults.items() if getattr(described, name) != default}


@dataclass(frozen=True)
class Values:
    """The arguments of `tensors` that say what the elements may be."""

    min_value: Any = None
    max_value: Any = None
    exclude_min: bool = False
    exclude_max: bool = False
    values: str = "typical"
    allow_nan: bool = False
    allow_infinity: bool = False
    unique: bool = False
    exact_in: str | None = None
    block: int | tuple[int, ...] | None = None
    all_levels: bool = False

    def __post_init__(self) -> None:
        check_name("kind of values", self.values, ("typical", "edge", "sorted", *structured.KINDS))
        for name in ("exclude_min", "exclude_max", "allow_nan", "allow_infinity", "unique", "all_levels"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        for end in ("min", "max"):
            bound = getattr(self, f"{end}_value")
            if getattr(bound, "shape", None) == ():
                object.__setattr__(self, f"{end}_value", bound := bound.item())
            if bound is None and getattr(self, f"exclude_{end}"):
                raise ValueError(f"exclude_{end}=True needs a {end}_value")
            if bound is not None and (not isinstance(bound, numbers.Real) or bound != bound):
                raise ValueError(f"{end}_value must be a real number or None, not {bound!r}")
        if None not in (self.min_value, self.max_value) and self.min_value > self.max_value:
            raise ValueError(f"min_value={self.min_value} is above max_value={self.max_value}; swap them")
        object.__setattr__(self, "block", checked_block(self.block))
        if self.exact_in is not None:
            object.__setattr__(self, "exact_in", format_name(self.exact_in))
            if others := sorted(_changed(self).keys() - set(EXACT_KEYWORDS)):
                raise ValueError(f"exact_in does not go with {', '.join(others)}; drop one of them")
        elif self.block is not None or self.all_levels:
            raise ValueError("block and all_levels describe exact_in, and have no effect without it")
        refused = (
            _changed(self).keys() - {"values"}
            if self.values in structured.KINDS
            else {"allow_nan"} & _changed(self).keys()
        )
        if refused and self.is_structured:
            raise ValueError(f"values={self.values!r} does not go with {', '.join(sorted(refused))}; drop one of them")

    @property
    def is_structured(self) -> bool:
        """Whether the elements depend on each other."""
        return self.values not in ("typical", "edge") or self.exact_in is not None


@functools.lru_cache(maxsize=256)
def elements_for(values: Values, dtype: DType, flushes_subnormals: bool) -> Elements:
    low, high = values.min_value, values.max_value
    if dtype.name in ("complex32", "complex256", "float128"):
        raise ValueError(f"{dtype} cannot be drawn; use float64, complex64 or complex128")
    if values.values in structured.KINDS:
        structured.check_dtype(values.values, dtype)
    if values.exact_in:
        exact.check_dtype(values.exact_in, dtype)
    if values.values == "sorted" and dtype.is_complex:
        raise ValueError("complex numbers have no order; use a real dtype with values='sorted'")
    allowed = Range.within(dtype.part, low, high, values.exclude_min, values.exclude_max)
    if allowed.count > 0 and 0 < dtype.smallest_normal < 1e-30:
        normal = allowed.without_subnormal_ends()
        allowed = normal if flushes_subnormals or (normal.count > 0 and (normal.low or normal.high)) else allowed
    if allowed.count < 1:
        raise ValueError(
            f"no {dtype} value lies between min_value={low} and max_value={high}; widen them, or use a wider dtype"
        )
    unbounded = [
        sign * math.inf
        for sign, bound, excluded in ((1, high, values.exclude_max), (-1, low, values.exclude_min))
        if bound is None or (bound == sign * math.inf and not excluded)
    ]
    if values.allow_infinity and not unbounded:
        raise ValueError("allow_infinity=True, but both bounds exclude infinity; drop one, or allow_infinity")
    non_finite = []
    for name, wanted in (("allow_nan", [math.nan]), ("allow_infinity", unbounded)):
        if getattr(values, name):
            with np.errstate(all="ignore"):
                held = dtype.inexact and str(float(np.array(wanted[0]).astype(dtype.part.numpy))) == str(wanted[0])
            if not held:
                raise ValueError(f"{name}=True, but {dtype} has no such value; drop {name}, or use another dtype")
            non_finite += wanted
    bounded = (low is not None and low > -math.inf, high is not None and high < math.inf)
    return Elements(dtype, allowed, values.values == "edge", tuple(non_finite), values.unique, bounded)


def checked_shape(shape: Any) -> tuple[int, ...]:
    sides = (shape,) if isinstance(shape, numbers.Integral) else shape
    if not isinstance(sides, tuple | list) or not all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in sides):
        raise ValueError(f"shape must be a tuple of ints from 0 up, or a strategy for one, not {shape!r}")
    sides = tuple(map(int, sides))
    if math.prod(max(side, 1) for side in sides) > MOST_ELEMENTS or len(sides) > 32:
        raise ValueError(
            f"shape {sides} is past the limit of {MOST_ELEMENTS:,} elements in 32 dimensions; use a smaller one"
        )
    return sides


def checked_framework(name: str) -> machine.Framework:
    framework = machine.current.framework(str(name))
    try:
        framework.probe("loading", lambda runtime: None)
    except Missing as found:
        raise ValueError(f"this strategy needs {name}, but found {found}; mark the test requires_{name}") from None
    return framework


def checked_device(framework: str, device: Any) -> str:
    name = machine.device_name(device)
    if problem := on_device(name, checked_framework(framework).name).problem(machine.current):
        raise ValueError(
            f"there is no device {name!r}: this strategy {problem}."
            " Skip with a requires_* marker, or draw from devices()"
        )
    return name


def checked_layout(framework: str, layout: Any, values: Values) -> list[str]:
    """The layouts that `layout` stands for."""
    check_name("layout", layout, (*LAYOUTS, "any"))
    possible = LAYOUTS if _backends.arrays(framework).has_layouts else LAYOUTS[:1]
    if layout == "any":
        return [name for name in possible if not (name == "expanded" and (values.unique or values.is_structured))]
    if layout not in possible:
        raise ValueError(f"{framework} arrays have no layout {layout!r}; use 'contiguous' or 'any'")
    if layout == "expanded" and (values.unique or values.is_structured):
        wanted = "unique" if values.unique else "exact" if values.exact_in else values.values
        raise ValueError(f"layout='expanded' repeats elements, so they cannot be {wanted}; drop one of the two")
    return [layout]


def check_requires_grad(framework: str, dtype: DType | None, requires_grad: Any) -> None:
    if not isinstance(requires_grad, bool):
        raise TypeError(f"requires_grad must be True, False or a strategy for those, not {requires_grad!r}")
    if requires_grad and framework != "torch":
        raise ValueError(f"only torch has requires_grad; leave it out for {framework}")
    if requires_grad and dtype is not None and not dtype.inexact:
        raise ValueError(f"requires_grad=True needs a floating or complex dtype, not {dtype}")


def check_capacity(elements: Elements, shape: tuple[int, ...]) -> None:
    if elements.unique and math.prod(shape) > (most := capacity(elements.range)):
        raise ValueError(
            f"unique=True needs {math.prod(shape):,} values for shape {shape}, but only {most:,} of {elements.dtype}"
            " are within the bounds; use a smaller shape, wider bounds or a wider dtype"
        )


@dataclass(frozen=True)
class Recipe:
    shape: tuple[int, ...]
    dtype: DType
    seed: int
    edits: Mapping[int, Any] = field(default_factory=dict)
    framework: str = "torch"
    device: str = "cpu"
    layout: str = "contiguous"
    requires_grad: bool = False
    values: Values = Values()

    def build(self) -> Any:
        layout = None if self.layout == "contiguous" else named_layout(self.layout, self.shape)
        array = _backends.arrays(self.framework).from_numpy(self._values(), self.device, layout)
        return _backends.autodiff(self.framework).tracked(array) if self.requires_grad else array

    def code(self) -> str:
        if 0 < math.prod(self.shape) <= _LITERAL and self.layout == "contiguous":
            values = self._values()
            # As float64 or Python ints, which every dtype converts from exactly.
            exact = values.astype(self.dtype.widened.numpy) if self.dtype.inexact else values
            literal = _backends.arrays(self.framework).literal(_code(exact.tolist()), self.dtype, self.device)
            return f"{literal}.requires_grad_()" if self.requires_grad else literal
        settings = _changed(self) | _changed(self.values)
        edits = ", ".join(f"{position}: {_code(value)}" for position, value in self.edits.items())
        keywords = [
            f"seed={self.seed}",
            *([f"edits={{{edits}}}"] if edits else []),
            *(f"{k}={_code(v)}" for k, v in settings.items()),
        ]
        return f"pytest_mlnumerics.strategies.rebuild({self.shape}, {self.dtype.name!r}, {', '.join(keywords)})"

    def _values(self) -> Any:
        elements = elements_for(self.values, self.dtype, _backends.arrays(self.framework).flushes_subnormals)
        if name := self.values.exact_in:
            blocks = Blocks.of(self.shape, self.values.block)
            return exact.build(name, blocks, self.dtype, self.seed, all_levels=self.values.all_levels)
        if self.values.values in structured.KINDS:
            with np.errstate(all="ignore"):
                return structured.build(self.values.values, self.shape, self.dtype, self.seed)
        values = elements.build(self.shape, self.seed, self.edits)
        if self.values.values == "sorted":
            values = np.take_along_axis(values, np.argsort(widen(values) if self.dtype.inexact else values), -1)
        return values


def rebuild(
    shape: Any,
    dtype: Any,
    *,
    seed: int,
    edits: Mapping[int, Any] | None = None,
    framework: str = "torch",
    device: Any = "cpu",
    layout: str = "contiguous",
    requires_grad: bool = False,
    **values: Any,
) -> Any:
    """The array that a failing example names. Paste the call into a test, or into `@example`.

        x = rebuild((63, 128), "bfloat16", seed=703906150, layout="transposed")

    Args:
        shape: Its shape.
        dtype: Its dtype, or the name of that.
        seed: The seed from which it is filled.
        edits: Values for single elements, by row-major position.
        framework: "torch", "jax" or "numpy".
        device: A device or its name.
        layout: Its layout, as for `tensors`.
        requires_grad: Whether it asks for a gradient.
        **values: The keywords of `tensors` that say what the elements may be.
    """
    with as_invalid_argument():
        check_keywords(values, [f.name for f in fields(Values)])
        shape, dtype, device = checked_shape(shape), as_dtype(dtype), checked_device(framework, device)
        seed, edits, allowed = checked_int("seed", seed, 0), edits or {}, Values(**values)
        check_name("layout", layout, LAYOUTS)
        checked_layout(framework, layout, allowed)
        structured.check_shape(allowed.values, shape)
        check_requires_grad(framework, dtype, requires_grad)
        for position in edits:
            if not -math.prod(shape) <= position < math.prod(shape):
                raise ValueError(f"edits names position {position}, which shape {shape} does not have")
        return Recipe(shape, dtype, seed, edits, framework, device, layout, requires_grad, allowed).build()


def _code(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_code, value))}]"
    if isinstance(value, complex):
        return f"complex({_code(value.real)}, {_code(value.imag)})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
