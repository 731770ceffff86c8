"""The `requires_*` markers as names to import."""

from __future__ import annotations

from typing import Any

import pytest

from .._core.private import convenience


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


requires = pytest.mark.requires
requires_amp = _taking_dtype(pytest.mark.requires_amp)
requires_api = pytest.mark.requires_api
requires_cuda = pytest.mark.requires_cuda
requires_dtype = _taking_dtype(pytest.mark.requires_dtype)
requires_gpu = pytest.mark.requires_gpu
requires_jax = pytest.mark.requires_jax
requires_mps = pytest.mark.requires_mps
requires_torch = pytest.mark.requires_torch
requires_tpu = pytest.mark.requires_tpu
