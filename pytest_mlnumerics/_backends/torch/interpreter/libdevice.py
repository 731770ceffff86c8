"""Gives the interpreter the usual functions of `libdevice`, which return None there, or raise."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import re
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from ...._core.dtypes import Array
from ...._core.exceptions import call_user
from .patching import Patches

_AS_IN_NUMPY = (
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sqrt", "cbrt", "hypot", "floor", "ceil", "trunc", "rint", "fabs", "abs", "fmod", "copysign", "ldexp"),
    *("isnan", "isinf", "signbit"),
)
_erfc = np.vectorize(math.erfc, otypes=[float])
# Each is computed in float64, and rounded once.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), lambda x: np.trunc(x + np.copysign(np.nextafter(0.5, 0), x))),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("div", "fdivide"), np.divide),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda x, y, z: x * y + z,
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp10": lambda x: 10**x,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": _erfc,
    "normcdf": lambda x: _erfc(-x / math.sqrt(2)) / 2,
}


def repair(patches: Patches) -> None:
    interpreter = patches.interpreter
    if redirections := _redirections(interpreter):
        patches.replace(interpreter.InterpreterBuilder, "create_extern_elementwise", _by_symbol(interpreter))
        _rewrite(redirections)
        patches.callback(_rewrite, [(x.function, *x.original) for x in redirections])


class _Redirection(NamedTuple):
    """Kernels import these functions by name, so the function object itself has to change."""

    function: Any
    code: CodeType
    keywords: Any
    original: tuple[CodeType, Any]


def _rewrite(changes: Sequence[Any]) -> None:
    for function, code, keywords, *_ in changes:
        function.__code__, function.__kwdefaults__ = code, keywords


@functools.cache
def _redirections(interpreter: Any) -> list[_Redirection]:
    """To CUDA's definitions, which check dtypes and broadcast as on a GPU, and end in a call by a symbol."""
    generic = importlib.import_module("triton.language.extra.libdevice")
    cuda = importlib.import_module("triton.language.extra.cuda.libdevice")
    if generic.tanh(interpreter.interpreter_semantic.to_tensor(0.5)) is not None:
        return []

    found = []
    for name, builtin in vars(cuda).items():
        if not (inspect.isfunction(builtin) and hasattr(builtin, "__wrapped__")):
            continue
        definition = functools.partial(call_user, builtin.__wrapped__, _semantic=interpreter.interpreter_semantic)
        for function in filter(None, [builtin, getattr(generic, name, None)]):
            code = (_in_a_closure() if function.__closure__ else _forward).__code__
            found.append(
                _Redirection(function, code, {"_run": definition}, (function.__code__, function.__kwdefaults__))
            )
    return found


def _forward(*args: Any, _run: Any, **kwargs: Any) -> Any:
    return _run(*args, **kwargs)


def _in_a_closure(cell: None = None) -> Callable[..., Any]:
    """A function takes only code that has as many free variables as its own."""

    def forward(*args: Any, _run: Any, **kwargs: Any) -> Any:
        _ = cell
        return _run(*args, **kwargs)

    return forward


def _by_symbol(interpreter: Any) -> Callable[..., Any]:
    def call(builder: Any, library: str, path: str, symbol: str, operands: Any, result_type: Any, pure: bool) -> Any:
        arrays = (x.data.astype(np.float64) if x.dtype.scalar.is_floating() else x.data for x in operands)
        values = _function(symbol)(*arrays)
        return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(result_type)), result_type.scalar)

    return call


def _function(symbol: str) -> Callable[..., Array]:
    """A symbol marks its precision with a letter at either end, as in `__nv_tanhf` and `__nv_dadd_rn`."""
    stem = re.sub(r"^__nv_(fast_)?|_rn$", "", symbol)
    for name in stem, re.sub("[fd]$", "", stem), re.sub("^[fd]", "", stem):
        if name in _FUNCTIONS:
            return _FUNCTIONS[name]
    raise NotImplementedError(f"libdevice's {symbol.removeprefix('__nv_')}")
