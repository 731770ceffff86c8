"""The entry point. pytest refuses one module under two names, so this only points at the plugin."""

import pytest


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.import_plugin("pytest_mlnumerics.plugin")
