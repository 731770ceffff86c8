"""The `requires_*` markers as names to import."""

from __future__ import annotations

from typing import Any

import pytest

from .._core.private import convenience
from .marker_help import BY_NAME
from .markers import IMPORTED


class _TakesDtype(pytest.MarkDecorator):
    """`np.float32` and `jnp.bfloat16` are classes, which pytest would take for the test to mark."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_class = len(args) == 1 and isinstance(args[0], type)
        if is_class and args[0].__module__.partition(".")[0] in ("numpy", "ml_dtypes", "jax", "builtins"):
            return self.with_args(*args, **kwargs)
        return super().__call__(*args, **kwargs)


def _taking_dtype(plain: pytest.MarkDecorator) -> pytest.MarkDecorator:
    with convenience("take a NumPy or JAX dtype as a marker's only argument"):
        return _TakesDtype(plain.mark, _ispytest=True)
    return plain


def _ours(name: str, *, takes_dtype: bool = False) -> pytest.MarkDecorator:
    marker: pytest.MarkDecorator = getattr(pytest.mark, name).with_args(**{IMPORTED: True})
    marker = _taking_dtype(marker) if takes_dtype else marker
    marker.__doc__ = BY_NAME[name]
    return marker


requires = _ours("requires")
requires_amp = _ours("requires_amp", takes_dtype=True)
requires_api = _ours("requires_api")
requires_cuda = _ours("requires_cuda")
requires_dtype = _ours("requires_dtype", takes_dtype=True)
requires_gpu = _ours("requires_gpu")
requires_jax = _ours("requires_jax")
requires_mps = _ours("requires_mps")
requires_torch = _ours("requires_torch")
requires_tpu = _ours("requires_tpu")
