"""How long pytest takes for one empty test, with and without the plugin, and with bytecode caching on."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ..harness.timing import best_times, duration


def run_pytest(folder, *options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-m", "pytest", "-p", "no:randomly", *options]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)


def tables():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text("def test_it(): pass")
        run = functools.partial(run_pytest, folder)
        times = best_times(run, functools.partial(run, "-p", "no:mlnumerics"), rounds=40)
    return {"start-up": [["pytest with the plugin", "without it"], list(map(duration, times))]}
