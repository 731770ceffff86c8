"""Acts on a test's markers, before its fixtures are set up."""

from __future__ import annotations

import pytest

from .._capabilities import machine
from .._capabilities.requirements import requirement
from .._core import scope
from . import matrix, ranks, requires, switches, tolerances
from .markers import arguments, refuse_contradictions
from .outcomes import failed_lines
from .running import Running, skipped


def prepare(item: pytest.Item, running: Running) -> None:
    """Every marker is read before anything is probed, so that a mistake is an error on any machine."""
    __tracebackhide__ = True
    marks = running.marks
    running.must_fail = True
    try:
        refuse_contradictions(item)
        running.marker_layers, running.check_dtype = tolerances.read_markers(
            marks.get("tolerance", ()), running.check_dtype
        )
        if "gradcheck" in marks:
            from .gradcheck import marker_options

            running.gradcheck_defaults = marker_options(marks["gradcheck"])
        for mark in marks.get("guard_memory", ()):
            arguments(mark, ())
        if "ranks" in marks:
            ranks.check_test(item)
        case = matrix.Case.of(item, marks)
        settings = switches.Switches.of(marks, case.device)
        present, absent = requires.read(marks)
    except (TypeError, ValueError) as error:
        # Our frames would bury the message. Those of a project's hook are kept.
        if all(file.startswith((scope.PACKAGE, "<")) for file, _ in failed_lines(error)):  # "<": a dataclass
            raise error.with_traceback(None) from None
        raise
    running.must_fail = False

    for unwanted in absent:
        if unwanted.problem(machine.current) is None:
            reason = f"needs a machine without {unwanted.needs}; found that this one has it"
            raise skipped(unwanted.with_reason(reason))
    needs = [*present, *case.requirements(), *settings.requirements()]
    needs += [requirement("torch")] if "ranks" in marks else []
    problems = [(needed, problem) for needed in needs if (problem := needed.problem(machine.current))]
    # One that is required must not hide behind one that may be skipped.
    problems.sort(key=lambda pair: not requires.is_required(pair[0], running.shared.required))
    if problems:
        running.skip(*problems[0])
    running.device, running.displaced = case.device, matrix.displaced_fixtures(item, marks)
    case.hand_over(item, running, settings.x64)
    running.switches, running.autocasts = settings.global_switches(), settings.autocasts()
