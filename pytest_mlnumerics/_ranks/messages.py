"""What passes between the caller and a rank, and how it is packed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast
from unittest import SkipTest

import cloudpickle
import numpy as np

from .._backends.torch import distributed
from .._core import scope
from .._core.exceptions import decline, described, is_device_fault
from .patches import Patch, current_patches, sending_monkeypatch

_OUTCOMES = ("skip", "xfail", "fail")  # pytest's functions that end a test. Their exceptions cannot be pickled


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    same_seed: bool = True


@dataclass(frozen=True)
class Job:
    """A call, with what the running test has changed around it."""

    call: Call
    patches: list[Patch]
    warning_filters: list[Any]


@dataclass(frozen=True)
class Randomness:
    python: Any
    numpy: Any
    torch: Any

    @classmethod
    def current(cls, *, on_cuda: bool) -> Randomness:
        return cls(random.getstate(), np.random.get_state(), distributed.random_state(on_cuda=on_cuda))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        distributed.set_random_state(self.torch)


def branch_randomness(rank: int) -> None:
    """Give this process a random state of its own, which follows from the present one."""
    random.seed(f"{random.getrandbits(64)} {rank}")
    np.random.seed([np.random.randint(2**31), rank])
    distributed.branch_random_state(rank)


@dataclass(frozen=True)
class Surroundings:
    """All that a call starts from besides its arguments."""

    folder: str
    path: list[str]
    environment: dict[str, str]
    settings: distributed.Settings
    randomness: Randomness
    test: dict[str, Any]  # the running test's settings

    @classmethod
    def current(cls, *, on_cuda: bool) -> Surroundings:
        states = distributed.Settings.current(), Randomness.current(on_cuda=on_cuda)
        return cls(os.getcwd(), list(sys.path), dict(os.environ), *states, scope.current.settings())


@dataclass(frozen=True)
class Question:
    """A rank asks the caller to run something that needs pytest, and waits for a `Reply`."""

    call: Call


@dataclass(frozen=True)
class Failure:
    """An exception in a form that can always be sent."""

    outcome: str | None  # the name of pytest's function that raised it, if one did
    forms: list[bytes]  # the exception and each of its classes, as far as they can be pickled
    message: str
    traceback: str
    lines: list[tuple[str, int]]
    is_device_fault: bool  # after which its process is of no more use

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        pytest = sys.modules.get("pytest")
        outcome = next((x for x in _OUTCOMES if pytest and isinstance(error, getattr(pytest, x).Exception)), None)
        forms = []
        for form in () if outcome else (error, *type(error).__mro__[:-1]):
            with contextlib.suppress(Exception):
                forms.append(distributed.dumps(form))
        frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(scope.PACKAGE)]
        lines = [(frame.filename, frame.lineno or 0) for frame in frames]
        report = traceback.TracebackException.from_exception(error)
        report.stack = traceback.StackSummary.from_list(frames)
        chained = "".join(report.format())
        text = chained.removesuffix("".join(report.format_exception_only()))
        return cls(outcome, forms, str(error), text, lines, is_device_fault(error))

    @property
    def is_excused(self) -> bool:
        """Whether it ends the test without failing it."""
        return self.is_skip or self.outcome == "xfail"

    @property
    def is_skip(self) -> bool:
        return self.outcome == "skip" or (not self.outcome and isinstance(self.exception(), SkipTest))

    def exception(self) -> BaseException:
        """One whose constructor does not take its own `args` is made without it."""
        if self.outcome:
            return cast(BaseException, getattr(sys.modules["pytest"], self.outcome).Exception(self.message))
        for form in self.forms:
            with contextlib.suppress(Exception):
                value = distributed.loads(form)
                if isinstance(value, type):
                    value = cast(Any, value).__new__(value, self.message)
                str(value)  # its class may need attributes that only the constructor sets
                return cast(BaseException, value)
        return RuntimeError(self.message)

    def raise_in_caller(self, where: str | None) -> NoReturn:
        __tracebackhide__ = True
        error, text = self.exception(), f"{where}: {self.message}\n\n{self.traceback.rstrip()}"
        vars(error)[scope.REMOTE_LINES] = self.lines
        if where and self.outcome == "fail":
            vars(error)["msg"] = text
        elif where and not (self.outcome or self.is_skip):
            if len(error.args) <= 1 and type(error).__str__ is BaseException.__str__:
                error.args = (text,)
            else:  # it words its own message
                error.__cause__ = RuntimeError(text)
        decline(error)


@dataclass
class Reply:
    result: Any = None
    whole: set[str] = field(default_factory=set)  # the paths in `result` of the tensors that were sharded
    failure: Failure | None = None
    progress: tuple[int, ...] | None = None  # of the process group. None if the worker cannot take another call
    randomness: Randomness | None = None
    findings: dict[str, Any] = field(default_factory=dict)  # for the running test
    warnings: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)


def packed(call: Call) -> bytes:
    """Raise an error that names the part which cannot be sent."""
    __tracebackhide__ = True
    with _test_modules_by_value(), sending_monkeypatch():
        patches = current_patches(cloudpickle.list_registry_pickle_by_value())
        try:
            return distributed.dumps(Job(call, patches, list(warnings.filters)))
        except Exception as error:
            name = next((name for name, part in _parts(call) if not _can_be_sent(part)), "the function")
            raise TypeError(
                f"{name} cannot be sent to the ranks ({described(error)}). Make it inside the function, or define it"
                " in a module that the ranks can import, and that is no test module"
            ) from None


def _parts(call: Call) -> Iterator[tuple[str, Any]]:
    yield from ((f"args[{index}]", value) for index, value in enumerate(call.args))
    yield from ((f"the argument {name!r}", value) for name, value in call.kwargs.items())
    function = call.function.func if isinstance(call.function, functools.partial) else call.function
    if inspect.isfunction(function := inspect.unwrap(function)) or inspect.ismethod(function):
        used = inspect.getclosurevars(function)
        for name, value in {**used.nonlocals, **used.globals}.items():
            yield f"{name!r}, which {function.__name__} uses,", value


def _can_be_sent(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(distributed.dumps(value))
    return False


@contextlib.contextmanager
def _test_modules_by_value() -> Iterator[None]:
    """A rank may be unable to import them, and would then lack their rewritten assertions and patched globals."""
    known, running = cloudpickle.list_registry_pickle_by_value(), scope.current.test_module
    with contextlib.ExitStack() as registered:
        for name, module in list(sys.modules.items()):
            last = name.rpartition(".")[2]
            is_test = name == running or last == "conftest" or last.startswith("test_") or last.endswith("_test")
            if is_test and name not in known and inspect.ismodule(module) and module.__name__ == name:
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
