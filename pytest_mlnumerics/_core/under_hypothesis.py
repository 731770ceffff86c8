"""How checks and strategies behave inside a Hypothesis example. All use of its private parts is here."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from . import scope
from .errors import InconclusiveCheck
from .private import convenience


def _build_context() -> Any:
    control = sys.modules.get("hypothesis.control")
    if control is None or not control.currently_in_test_context():  # public, and asked by every comparison
        return None
    with convenience("reach Hypothesis's running example"):
        return control.current_build_context()
    return None


def in_example() -> bool:
    return _build_context() is not None


def relax_deadline() -> None:
    """Switch off the running test's deadline, unless the user set it: JIT compilation would trip it."""
    context = _build_context()
    if context is None or getattr(context, "mlnumerics_relaxed", False):
        return
    with convenience("lift Hypothesis's deadline"):
        context.mlnumerics_relaxed = True
        _lift_default_deadline()


def _lift_default_deadline() -> None:
    settings = sys.modules["hypothesis"].settings
    # A deadline that was inherited is this very object, and one that was asked for never is.
    default = settings.get_profile("default").deadline
    # Settings are shared between tests, so replace them on the objects that run this one.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_theirs = frame.f_globals.get("__name__", "").startswith("hypothesis.")
        if is_theirs and frame.f_code.co_name in ("execute_once", "test_function"):
            runner: Any = frame.f_locals.get("self")
            if default is not None and runner.settings.deadline is default:
                runner.settings = settings(runner.settings, deadline=None)
        frame = frame.f_back


def print_as(value: object, code: Callable[[], str]) -> None:
    """Have a failing example show `value` as `code()`."""
    with convenience("print a drawn array as code"):
        from hypothesis.vendor.pretty import IDKey

        printers = _build_context().known_object_printers
        printers[IDKey(value)] = _Printers([lambda _value, printer, _cycle: printer.text(code())])


class _Printers(list[Any]):
    """Hypothesis adds a printer for each strategy that a value passes through, and uses none if they differ."""

    def append(self, printer: Any) -> None:
        pass


@contextlib.contextmanager
def counted_example() -> Iterator[None]:
    """Around a check that may be inconclusive. Under `@given` that discards the example, and is counted."""
    __tracebackhide__ = True
    relax_deadline()
    running, context = scope.current, _build_context()
    if context is None or not running.tallies_examples:
        yield
        return
    if running.last_example is not context:
        running.last_example = context
        running.examples += 1
    try:
        yield
    except InconclusiveCheck as error:
        if not error._blames_arguments:
            raise
        running.inconclusive[running.examples] = str(error)
        sys.modules["hypothesis"].reject()


class _TorchGenerators:
    """torch's global generators as a `random.Random`. It neither loads torch nor starts an accelerator."""

    def _generators(self) -> list[Any]:
        if (torch := sys.modules.get("torch")) is None:
            return []
        started = [module for module in (torch.cuda, torch.xpu) if module.is_initialized()]
        return [torch.default_generator, *(each for module in started for each in module.default_generators)]

    def seed(self, seed: int) -> None:
        for generator in self._generators():
            generator.manual_seed(seed % 2**64)

    def getstate(self) -> list[tuple[Any, Any]]:
        return [(generator, generator.get_state()) for generator in self._generators()]

    def setstate(self, states: list[tuple[Any, Any]]) -> None:
        for generator, state in states:
            generator.set_state(state)


@functools.cache
def replay_torchs_draws() -> None:
    """Hypothesis seeds Python and NumPy for each example, and then puts them back. Have it do so for torch."""
    from hypothesis import register_random

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # after `gc.freeze()` it cannot see that this module keeps the object alive
        register_random(_TORCH_GENERATORS)


_TORCH_GENERATORS = _TorchGenerators()
