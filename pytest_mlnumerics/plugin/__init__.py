"""The pytest plugin. What every run loads is listed here and imports no NumPy; the rest loads on first use."""

from __future__ import annotations

import pytest

from . import hookspecs


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)
    # Not through `pytest_plugins`, for each of whose names pytest reads the entry points of every installed package.
    for name in ("options", "markers", "fixtures", "lifecycle"):
        pluginmanager.import_plugin(f"{__name__}.{name}")
