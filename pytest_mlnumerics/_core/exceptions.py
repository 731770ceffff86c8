"""Decides, in one place, what an exception from a user's function means."""

from __future__ import annotations

import contextlib
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from .errors import DeviceFault
from .scope import PACKAGE

_T = TypeVar("_T")
_S = TypeVar("_S")

# Neither torch nor JAX has a type for every such error, so their wording counts too.
_OUT_OF_MEMORY = re.compile(r"out of memory|RESOURCE_EXHAUSTED|can't allocate memory|ALLOC_FAILED|bad_alloc", re.I)
_DEVICE_FAULT = re.compile(
    r"\b(CUDA|HIP)( error|_ERROR_)|Triton Error \[(CUDA|HIP)\]|device-side assert|illegal (memory access|instruction)"
    r"|misaligned address|_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)|DEVICE_LOST|NCCL error"
)
# These come under the same headings, but nothing has run, and the device still works.
_DECLINED = re.compile(r"NOT_SUPPORTED|invalid (configuration )?argument|too many resources requested|INVALID_VALUE")


def call_user(function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """Every call of the user's code, or of a framework on its behalf, goes through here, so a traceback shows it."""
    __tracebackhide__ = True
    return function(*args, **kwargs)


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error))))


def is_device_fault(error: BaseException) -> bool:
    """After one of these, every later call on the device raises too."""
    if isinstance(error, DeviceFault):
        return True
    if not isinstance(error, RuntimeError) or is_out_of_memory(error):
        return False
    is_declined = bool(_DECLINED.search(str(error)))
    return not is_declined and (type(error).__name__ == "AcceleratorError" or bool(_DEVICE_FAULT.search(str(error))))


def decline(error: BaseException) -> NoReturn:
    """Raise `error` from code that is not ours, so that a check takes it for the function's own exception."""
    __tracebackhide__ = True
    failed: Future[NoReturn] = Future()
    failed.set_exception(error)
    call_user(failed.result)
    raise error


def is_unsupported(error: BaseException) -> bool:
    """Whether the user's function declined what it was given: a dtype, a layout, a size or some values.

    Out of memory, a device fault, a warning and an error in our own code say nothing about that.
    """
    if not isinstance(error, Exception) or isinstance(error, Warning):
        return False
    if is_out_of_memory(error) or is_device_fault(error) or type(error).__name__.startswith("FailOn"):  # dynamo's limit
        return False
    frames = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    ours = [code for code in frames if code.co_filename.startswith(PACKAGE)]
    return bool(ours) and ours[-1] is call_user.__code__


@dataclass(frozen=True)
class Unsupported:
    """What `attempt` returns in place of a result."""

    error: Exception

    def __str__(self) -> str:
        return described(self.error)


@contextlib.contextmanager
def unasked() -> Iterator[None]:
    """Around runs that the caller never asked for, whose warnings are therefore not theirs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def attempt(run: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T | Unsupported:
    """Try something that the caller never asked the function to do."""
    __tracebackhide__ = True
    try:
        with unasked():
            return run(*args, **kwargs)
    except Exception as error:
        if not is_unsupported(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold the run's arrays
        return Unsupported(error)


def first_supported(
    candidates: Iterable[_S], run: Callable[[_S], _T], goes_on: Callable[[Exception], bool] = lambda _: True
) -> _T:
    """If no candidate works, the exception of the first, which is the one that the caller would have seen."""
    __tracebackhide__ = True
    errors = []
    for candidate in candidates:
        try:
            return run(candidate)
        except Exception as error:
            if not is_unsupported(error):
                raise
            errors.append(error)
            if not goes_on(errors[0]):
                break
    raise errors[0]


@contextlib.contextmanager
def adding_to_errors(lines: Iterable[str]) -> Iterator[None]:
    """The lines are read when an exception passes, and end its message."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        if error.args and isinstance(error.args[0], str):
            error.args = ("\n".join([error.args[0], *lines]), *error.args[1:])
        raise


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"
