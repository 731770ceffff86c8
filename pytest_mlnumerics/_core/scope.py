"""The seam between the plugin and the checks: settings go down, records come back."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

if TYPE_CHECKING:
    from .dtypes import DType
    from .tolerances import Layer, Tolerance

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
REMOTE_LINES = "mlnumerics_lines"  # the attribute of an exception from a rank that holds its traceback's lines
# The attributes of a scope that a rank gets from its caller.
_SETTINGS = ("is_test", "recording", "framework", "check_dtype", "gradcheck_defaults", "test_name", "audited_files")


class Shards(NamedTuple):
    """How the ranks' parts of a result were concatenated."""

    axis: int
    sizes: list[int]


class Line:
    """Where a call was made. Each call has its own, which equals no other."""

    def __init__(self, file: str, number: int) -> None:
        self.file, self.number = file, number

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Scope:
    """What a check may know about the running test. This base class is the scope outside pytest."""

    is_test = False
    recording = False
    framework: str | None = None  # the default of that keyword in the markers, if a setting gives one
    check_dtype: bool | None = None  # the default of that keyword, if a setting gives one
    tallies_examples = False  # whether someone will judge the count of inconclusive ones when the test ends
    test_name = ""
    test_module: str | None = None
    audited_files: Sequence[str] | None = None  # the patterns of test files, if other libraries' assertions are audited
    rank: int | None = None  # while this process runs as one

    def __init__(self) -> None:
        self.resolved: dict[Any, Tolerance] = {}
        self.gradcheck_defaults: dict[str, Any] = {}
        self.gradient_checks = 0
        # Under Hypothesis: how many examples reached a check, and why some could not be judged.
        self.last_example: object = None
        self.examples = 0
        self.inconclusive: dict[int, str] = {}
        self.left_out: dict[str, str] = {}  # what the checks went without, with the reason and the remedy
        self.unread_rejections: dict[Line | None, str] = {}  # the report of each false `allclose` that nobody looked at
        # The last false `allclose`: where it was tested, its repr and its report.
        self.last_rejection: tuple[tuple[str, int], str, str] | None = None
        self.shards: dict[str, Shards] = {}  # of the last result of `on_ranks`, by output
        self.has_used_ranks = False  # in the running check

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS}

    def findings(self) -> dict[str, Any]:
        """What a rank's checks have noted, for its caller's `add_findings`."""
        return {
            name: getattr(self, name) for name in ("gradient_checks", "left_out", "unread_rejections", "last_rejection")
        }

    def add_findings(self, findings: dict[str, Any]) -> None:
        self.gradient_checks += findings.get("gradient_checks", 0)
        self.left_out |= findings.get("left_out", {})
        self.unread_rejections |= findings.get("unread_rejections", {})
        self.last_rejection = findings.get("last_rejection") or self.last_rejection

    def in_caller(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `function` in the process in which pytest runs."""
        return function(*args, **kwargs)

    def tolerance_layers(self, dtype: DType, device: str) -> Sequence[Layer]:
        """The settings below a call's own, strongest first."""
        return ()

    def backend_for(self, kind: type) -> Any:
        """The backend that the project has registered for a type of array."""
        return None

    def patched(self) -> list[tuple[Any, Any, bool]]:
        """What the test's `monkeypatch` has changed: each object, its key, and whether that is an item's."""
        return []

    def capabilities(self) -> dict[str, Any]:
        return {}

    def skip(self, needed: Any, reason: str) -> NoReturn:
        """Skip the running test, for a requirement that this machine does not meet."""
        import unittest

        raise unittest.SkipTest(reason)

    def show_progress(self, text: str) -> None:
        """Show `text` in place of the last one, on a terminal alone. Empty text clears it."""
        if sys.stderr.isatty():
            print(f"{text}\x1b[K\x1b[{len(text)}D" if text else "\x1b[K", end="", file=sys.stderr, flush=True)

    def record(self, check: str, margin: Any) -> None:
        """Take what one check used of its tolerance. Called only while `recording`."""


# A global rather than a ContextVar, which is empty in the threads that a test starts.
current = Scope()


def caller() -> FrameType:
    """The innermost frame outside this package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return frame
