"""Runs a check once for each configuration of the Triton kernels under `@triton.autotune`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock


def in_each_configuration(check: Callable[[], object]) -> None:
    """Several kernels take their configurations in step, so it takes as many rounds as the longest list has."""
    __tracebackhide__ = True
    autotuner = sys.modules.get("triton.runtime.autotuner")
    if autotuner is None:
        check()
        return
    run, too_large = autotuner.Autotuner.run, autotuner.OutOfResources
    number, count, chosen = 0, 1, dict[str, str]()

    def run_chosen(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal count
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
        count, start = max(count, len(configs)), number % len(configs)
        in_turn = configs[start:] + configs[:start]
        for config in in_turn:
            chosen[tuner.base_fn.__name__] = str(config)
            try:
                with mock.patch.object(tuner, "configs", [config]):
                    return run(tuner, *args, **kwargs)
            except too_large:  # the tuner passes over those too
                if config is in_turn[-1]:
                    raise

    with mock.patch.object(autotuner.Autotuner, "run", run_chosen):
        while number < count:
            try:
                check()
            except Exception as error:
                if chosen and error.args and isinstance(error.args[0], str):
                    lines = "".join(f"\nwith {kernel} configured as {config}" for kernel, config in chosen.items())
                    error.args = (error.args[0] + lines, *error.args[1:])
                raise
            number += 1
