"""The entry point. pytest refuses one module under two names, so this only points at the plugin."""

pytest_plugins = ["pytest_mlnumerics.plugin"]
