"""Chooses the configurations of the Triton kernels under `@triton.autotune`, for the runs of a check."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from .._core.exceptions import adding_to_errors, call_user


class Tuners:
    """Several kernels take their configurations in step, so there are as many rounds as the longest list has."""

    def __init__(self) -> None:
        self.rounds = 0  # none until a tuned kernel has run

    def in_each_configuration(self, check: Callable[[], object]) -> None:
        __tracebackhide__ = True
        self.rounds, number = 0, 0
        while number < max(self.rounds, 1):
            self.in_configuration(number, check)
            number += 1

    def in_configuration(self, number: int, check: Callable[[], object]) -> None:
        __tracebackhide__ = True
        chosen: dict[str, str] = {}

        def run_chosen(run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            configs = _distinct(tuner, tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
            self.rounds, start = max(self.rounds, len(configs)), number % len(configs)
            in_turn = configs[start:] + configs[:start]
            for config in in_turn:
                chosen[tuner.base_fn.__name__] = f"with {tuner.base_fn.__name__} configured as {config}"
                try:
                    with mock.patch.object(tuner, "configs", [config]):
                        return call_user(run, tuner, *args, **kwargs)
                except _passed_over():
                    if config is in_turn[-1]:
                        raise

        with _around_each_tuner(run_chosen), adding_to_errors(chosen.values()):
            check()

    def while_tuning(self, check: Callable[[], object]) -> None:
        """The tuner's trial runs are what shows a missing `reset_to_zero`. It makes them only for a new key."""
        __tracebackhide__ = True
        chosen: dict[str, str] = {}
        tuners: list[Any] = []

        def run_anew(run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if tuner not in tuners:
                tuners.append(tuner)
                caches.enter_context(mock.patch.multiple(tuner, cache={}, cache_results=False, create=True))
                name = tuner.base_fn.__name__
                chosen[name] = f"while {name} was tuned; its trial runs may need reset_to_zero= or restore_value="
            return call_user(run, tuner, *args, **kwargs)

        with contextlib.ExitStack() as caches, _around_each_tuner(run_anew), adding_to_errors(chosen.values()):
            check()


@contextlib.contextmanager
def _around_each_tuner(around: Callable[..., Any]) -> Iterator[None]:
    __tracebackhide__ = True
    autotuner = sys.modules.get("triton.runtime.autotuner")
    if autotuner is None:
        yield
        return
    run = autotuner.Autotuner.run
    with mock.patch.object(autotuner.Autotuner, "run", lambda *args, **kwargs: around(run, *args, **kwargs)):
        yield


def _distinct(tuner: Any, configs: Any) -> list[Any]:
    """Warps and stages mean nothing to the interpreter, unless the kernel takes them as arguments."""
    kernel = tuner.fn
    while hasattr(kernel, "fn") and type(kernel).__name__ in ("Heuristics", "Autotuner"):
        kernel = kernel.fn
    if type(kernel).__name__ != "InterpretedFunction":
        return list(configs)
    distinct: dict[object, Any] = {}
    for config in configs:
        arguments = [(name, value) for name, value in config.all_kwargs().items() if name in tuner.arg_names]
        distinct.setdefault((repr(arguments), config.pre_hook), config)
    return list(distinct.values())


def _passed_over() -> tuple[type[Exception], ...]:
    """What makes the autotuner itself try another configuration."""
    runtime, compiler = sys.modules["triton.runtime.errors"], sys.modules["triton.compiler.errors"]
    return runtime.OutOfResources, runtime.PTXASError, compiler.CompileTimeAssertionFailure
