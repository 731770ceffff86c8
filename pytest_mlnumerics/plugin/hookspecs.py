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
    """The tolerance for a dtype name, such as "float32", on a kind of device, such as "cuda".

    Return a `Tolerance`, a mapping of the `tolerance` marker's keywords, `(rtol, atol)`, or None to pass.
    """


@pytest.hookspec(firstresult=True)
def pytest_mlnumerics_backend(array_type: type) -> Backend | None:
    """How to read arrays of a type that the plugin does not know, or None to pass. It is asked once for each type."""


@pytest.hookspec
def pytest_mlnumerics_capabilities(config: pytest.Config) -> Mapping[str, bool | Callable[[], bool]] | None:
    """Further names for `requires` and `available`. A function is called once, when a test first asks."""
