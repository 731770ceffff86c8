"""The pytest plugin. What every run loads is listed here and imports no NumPy; the rest loads on first use."""

from __future__ import annotations

import pytest

from . import hookspecs

pytest_plugins = [f"{__name__}.{name}" for name in ("options", "markers", "fixtures", "lifecycle")]


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
