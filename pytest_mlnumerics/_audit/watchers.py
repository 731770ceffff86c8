"""What stands in for an assertion during an audit: it calls the original, and notes how that went."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Protocol

from .._core.private import convenience
from .source import asserts_call, has_all, is_dropped

_CALL = (lambda call, args, kwargs, __tracebackhide__: call(*args, **kwargs)).__code__


class Audit(Protocol):
    active: bool
    inside: Any  # a thread-local namespace, which is not empty during a watched call
    record: Callable[[str, Any, FrameType], None]
    is_test_code: Any
    unmeasured: int  # calls


class Watcher:
    """Stands in for a function. It equals that function, since dispatch tables are keyed by it."""

    def __init__(self, audit: Audit, name: str, original: Callable[..., Any]) -> None:
        self.audit, self.name, self.original = audit, name, original
        functools.update_wrapper(self, original, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        torch = sys.modules.get("torch")
        if torch is not None and hasattr(torch, "compiler") and torch.compiler.is_compiling():
            return self.original(*args, **kwargs)
        audit, frame = self.audit, sys._getframe(1)
        file, line = frame.f_code.co_filename, frame.f_lineno or 1
        # From a frame that looks like the caller's, so that a warning keeps its file, line and module.
        call = FunctionType(_call_from(file, line), frame.f_globals)
        if not audit.active or vars(audit.inside) or not self._counts(file, line):
            return call(self.original, args, kwargs, True)
        audit.inside.call = True
        try:
            result = call(self.original, args, kwargs, True)
            return self._returned(args, kwargs, result, frame)
        except AssertionError:
            self._note(args, kwargs, False, frame)
            raise
        finally:
            del audit.inside.call

    def _counts(self, file: str, line: int) -> bool:
        """Whether a call from there is an assertion. An `isclose` is one with an `all`, or if it is asserted itself."""
        if self.name.endswith("isclose") and not has_all(file, line) and not asserts_call(file, line, "isclose"):
            return False
        return bool(self.audit.is_test_code(file, line, "assert" in self.name))

    def _returned(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, frame: FrameType) -> Any:
        self._note(args, kwargs, "assert" in self.name or result, frame)
        return result

    def _note(self, args: tuple[Any, ...], kwargs: dict[str, Any], outcome: Any, frame: FrameType) -> None:
        from .audit import measure

        if (margin := measure(self.name, args, kwargs, outcome)) is None:
            self.audit.unmeasured += 1
            return
        where = frame.f_code.co_filename, frame.f_lineno
        if "assert" not in self.name and is_dropped(*where, self.name.rpartition(".")[2]):
            margin.flaw = f"its result{' is false, and' * margin.failed} is dropped; add `assert`"
            margin.failed, margin.heat = False, None
        self.audit.record(self.name, margin, frame)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self.name,)


class ApproxWatcher(Watcher):
    """`approx` compares nothing yet. What it returns does, in its `==`."""

    def _returned(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, frame: FrameType) -> Any:
        compare: Any = type(result).__eq__

        def equals(approx: Any, actual: Any) -> Any:
            __tracebackhide__ = True
            outcome = compare(approx, actual)
            if self.audit.active:
                self._note((actual, *args), kwargs, outcome, sys._getframe(1))
            return outcome

        with convenience("audit pytest.approx"):
            result.__class__ = type(type(result).__name__, (type(result),), {"__eq__": equals, "__hash__": None})
        return result


class HelperWatcher(Watcher):
    """One of the suite's own assertions."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _counts(self, file: str, line: int) -> bool:
        return True

    def _returned(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, frame: FrameType) -> Any:
        from .helpers import is_rejection, measure_helper

        if is_rejection(result):
            self._note(args, kwargs, False, frame)
        elif (margin := measure_helper(self.original, args, kwargs, result)) is not None:
            self.audit.record(self.name, margin, frame)
        return result

    def _note(self, args: tuple[Any, ...], kwargs: dict[str, Any], outcome: Any, frame: FrameType) -> None:
        from .._compare.margin import Margin

        self.audit.record(self.name, Margin(failed=True), frame)


@functools.cache
def _call_from(file: str, line: int) -> CodeType:
    return _CALL.replace(co_filename=file, co_firstlineno=line)
