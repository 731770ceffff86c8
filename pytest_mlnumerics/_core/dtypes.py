"""One description of a dtype, whatever framework spelled it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .arguments import unknown

Array: TypeAlias = NDArray[Any]

FLOATS = ("float32", "float64", "float16", "bfloat16")
NARROW_FLOATS = (
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz"),
    *("float8_e4m3", "float8_e3m4", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
)
COMPLEX = ("complex64", "complex128")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64")
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64", "complex256": "float128"}
_NAMES = (*FLOATS, *NARROW_FLOATS, *_PARTS, *INTEGERS, "int4", "uint4", "int2", "uint2", "float128", "bool")
_ALIASES = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "single", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("c64", "cfloat"), "complex64"),
    **dict.fromkeys(("c128", "cdouble"), "complex128"),
    **{"bf16": "bfloat16", "chalf": "complex32", "long": "int64", "short": "int16", "bool_": "bool"},
}


@dataclass(frozen=True, eq=False)
class DType:
    """There is one instance for each name. A complex dtype has the limits of its parts."""

    name: str
    inexact: bool = False
    eps: float = 0.0
    subnormal: float = 0.0
    smallest_normal: float = 0.0
    largest: float = 0.0

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "TF32" if self.name == "tf32" else (as_dtype, (self.name,))

    @property
    def is_complex(self) -> bool:
        return self.name in _PARTS

    @property
    def is_narrow(self) -> bool:
        return self.name in NARROW_FLOATS

    @property
    def part(self) -> DType:
        return as_dtype(_PARTS[self.name]) if self.is_complex else self

    @property
    def widened(self) -> DType:
        return as_dtype("complex128" if self.is_complex else "float64")

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype that holds these values."""
        return _numpy_dtype("complex64" if self.name == "complex32" else self.name)

    def in_precision(self, precision: DType | None) -> DType:
        """Widened to float32 or float64, or to their complex kin. It is never narrowed."""
        if precision is None or precision.eps >= self.eps:
            return self
        return as_dtype("complex64" if precision is FLOAT32 else "complex128") if self.is_complex else precision

    def with_parts(self, part: DType) -> DType:
        """`part` itself, or for a complex dtype the nearest that has such parts."""
        return part if not self.is_complex else as_dtype("complex128" if part is FLOAT64 else "complex64")

    def round(self, values: Array) -> Array:
        """Wide `values`, moved to the nearest that this dtype holds."""
        if self.eps <= FLOAT64.eps:
            return values
        return self.store(values).astype(values.dtype)

    def store(self, values: Array) -> Array:
        """`values` in this dtype. They are not copied if they have it already."""
        with np.errstate(all="ignore"):
            return np.asarray(values).astype(self.numpy, copy=False)


def as_dtype(spelling: Any) -> DType:
    """The dtype for a name, or for a NumPy, ml_dtypes, torch or JAX object."""
    if isinstance(spelling, DType):
        return spelling
    try:
        return _lookup(spelling)
    except TypeError:
        raise TypeError(f"{spelling!r} is not a dtype; pass a name such as 'float32', or a dtype") from None


def as_precision(spelling: Any) -> DType | None:
    """The value of a check's `precision=`: None, a floating dtype, or "tf32"."""
    if isinstance(spelling, str) and spelling.strip().lower() in ("tf32", "tensorfloat32"):
        return TF32
    if spelling is None or (dtype := as_dtype(spelling)).name in FLOATS:
        return None if spelling is None else dtype
    raise ValueError(unknown("precision", spelling, (*FLOATS, "tf32")))


def coarser(first: DType, second: DType) -> DType:
    """The dtype whose rounding decides a comparison. Integers do not round."""
    return second if second.eps > first.eps else first


def widen(values: Array) -> Array:
    """As float64 or complex128, or as they are if already that wide."""
    if values.dtype.char in "dDgG":
        return values
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def finite_size(values: Array) -> Array:
    """Magnitudes, with 0 for NaN and infinity."""
    size = np.abs(values)
    return np.where(size < np.inf, size, 0)


def largest_finite(values: Array) -> float:
    """The largest finite magnitude, or 0."""
    return float(finite_size(values).max(initial=0))


@functools.cache
def _lookup(spelling: Any) -> DType:
    if spelling is None:
        raise TypeError  # NumPy would read it as float64
    if isinstance(spelling, str) or type(spelling).__module__ == "torch":
        name = str(spelling).strip().lower().rpartition(".")[2]
    else:
        name = np.dtype(spelling).name
    name = _ALIASES.get(name, name)
    if name not in _NAMES:
        raise ValueError(unknown("dtype", spelling, _NAMES))
    return _describe(name)


@functools.cache
def _describe(name: str) -> DType:
    if "float" not in name and name not in _PARTS:
        return DType(name)
    part = _PARTS.get(name, name)
    if part in ("float16", "float32", "float64", "float128"):
        info: Any = np.finfo(np.dtype(part))
    else:
        import ml_dtypes

        info = ml_dtypes.finfo(_numpy_dtype(part))
    limits = (info.eps, info.smallest_subnormal, info.smallest_normal, info.max)
    with np.errstate(all="ignore"):
        return DType(name, True, *map(float, limits))


@functools.cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # slow to import, so only for the dtypes that need it

    found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return found


FLOAT64, FLOAT32, FLOAT16, BOOL = map(as_dtype, ("float64", "float32", "float16", "bool"))
TF32 = DType("tf32", True, FLOAT16.eps, FLOAT32.subnormal, FLOAT32.smallest_normal, FLOAT32.largest)  # no array has it
