"""Gives the reference the random draws of the function under test, where one seed does not."""

from __future__ import annotations

from dataclasses import replace

from ... import _backends
from ..._backends.protocols import Draws
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Report, inconclusive
from ..._report.words.reference import Reference
from ..._run.plan import is_random
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run


def with_draws_of(f: Results, reference: Program) -> tuple[Program, str | None]:
    """The reference to run, and why its draws are not those of f, if that is so. `f` is the caller's own call."""
    __tracebackhide__ = True
    program = f.run.program
    if program.framework != reference.framework or not is_random(program, f):
        return reference, None
    if (ours := _recorded(program)) is None or (theirs := _recorded(reference)) is None or ours.are_those_of(theirs):
        return reference, None
    return replace(reference, draws=ours), ours.why_unfit_for(theirs)


def doubting_failures(report: Report, why: str | None) -> None:
    """Other draws would explain any difference in values."""
    for index, finding in enumerate(report.findings):
        if why and finding.is_wrong and finding.measurement:
            report.findings[index] = replace(inconclusive(Reference.OTHER_DRAWS(why=why)), blames_arguments=False)


def _recorded(program: Program) -> Draws | None:
    __tracebackhide__ = True
    if (draws := _backends.state(program.framework).new_draws()) is None:
        return None
    with draws.recording():
        result = attempt(execute, Run(program, mode=Mode.AS_GIVEN))
    return None if isinstance(result, Unsupported) else draws
