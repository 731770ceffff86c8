"""The hooks that a conftest.py or another plugin can implement."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .._backends.general.arrays import Backend
    from .._core.tolerances import Tolerance


@pytest.hookspec(firstresult=True)
def pytest_mlnumerics_tolerance(
    dtype: str, device: str
) -> Tolerance | Mapping[str, float] | tuple[float, float | None] | None:
    """The default tolerance for a dtype on a kind of device.

        def pytest_mlnumerics_tolerance(dtype, device):
            return Tolerance(rtol=1e-3) if (dtype, device) == ("float32", "cuda") else None

    Args:
        dtype: A full name, such as "bfloat16".
        device: A kind, such as "cuda".

    Returns:
        A `Tolerance`, a mapping of the `tolerance` marker's keywords, `(rtol, atol)`, or None to pass.
    """


@pytest.hookspec(firstresult=True)
def pytest_mlnumerics_backend(array_type: type) -> Backend | None:
    """How to read arrays of a type that the plugin does not know. It is asked once for each type.

        def pytest_mlnumerics_backend(array_type):
            return Backend("ragged", Ragged.padded) if array_type is Ragged else None

    Args:
        array_type: The class of a value that is compared.

    Returns:
        A `Backend`, or None to pass.
    """


@pytest.hookspec
def pytest_mlnumerics_capabilities(config: pytest.Config) -> Mapping[str, bool | Callable[[], bool]] | None:
    """Further names for `requires` and `available`.

        def pytest_mlnumerics_capabilities():
            return {"nvcc": lambda: shutil.which("nvcc") is not None}

    Args:
        config: pytest's configuration.

    Returns:
        Booleans by name, or functions that return one. Each is called once, when a test first asks.
    """
