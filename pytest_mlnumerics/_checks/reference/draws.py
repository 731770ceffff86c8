"""Gives the reference the random draws of the function under test, where one seed does not."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ... import _backends
from ..._backends.protocols import Draws
from ..._core.dtypes import Array, widen
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Report, inconclusive
from ..._core.messages import Message
from ..._report.words.reference import Reference
from ..._run.fresh_calls import fresh_calls
from ..._run.plan import is_random
from ..._run.prepare import Request
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run

_CALLS = 12
# Opposite draws, as from `1 - u` in place of `u`, put two results the root of two times as far apart as new ones do.
_FACTOR = 1.6
_CLEAR_CORRELATION = 0.4  # in a result of 8 elements, that is four standard errors


def with_draws_of(f: Results, reference: Program) -> tuple[Program, str | None]:
    """The reference to run, and why its draws are not those of f, if that is so. `f` is the caller's own call."""
    __tracebackhide__ = True
    program = f.run.program
    if program.framework != reference.framework or not is_random(program, f):
        return reference, None
    if (ours := _recorded(program)) is None or (theirs := _recorded(reference)) is None or ours.are_those_of(theirs):
        return reference, None
    return replace(reference, draws=ours), ours.why_unfit_for(theirs)


def doubting_failures(report: Report, why: str | Message | None) -> None:
    """Other draws would explain any difference in values."""
    for index, finding in enumerate(report.findings):
        if why and finding.is_wrong and finding.measurement:
            report.findings[index] = replace(inconclusive(Reference.OTHER_DRAWS(why=why)), blames_arguments=False)


def why_draws_explain(report: Report, f: Results, reference: Program) -> Message | None:
    """Two samplers may take the same draws and use them differently, or draw in a framework that hides how."""
    __tracebackhide__ = True
    program = f.run.program
    outputs = {x.key: x.measurement for x in report.wrong if x.key and not x.key.is_derivative}
    if not outputs or _backends.is_distributed():  # ranks must all call f equally often
        return None
    if not is_random(program, f) or reference.draws is not None:  # the latter were recorded, and compared already
        return None
    ours, theirs = attempt(_with_new_draws, program), attempt(_with_new_draws, reference)
    if isinstance(ours, Unsupported) or isinstance(theirs, Unsupported):
        return None
    theirs = {reference.output_names.get(name, name): calls for name, calls in theirs.items()}
    for key, measurement in outputs.items():
        if measurement is None or key.name not in ours.keys() & theirs.keys():
            return None
        difference = _as_row(measurement.actual.values) - _as_row(measurement.expected.values)
        if not _differ_as_draws_do(float(np.linalg.norm(difference)), ours[key.name], theirs[key.name]):
            return None
    return Reference.DRAWN_OTHERWISE(key=next(iter(outputs)))


def _with_new_draws(program: Program) -> dict[str, Array]:
    """For each output whose size stays the same, a row for each call."""
    __tracebackhide__ = True
    rows: dict[str, list[Array]] = {}
    request = Request(program.function, program.args, program.kwargs, outputs=program.select)
    with fresh_calls(request, 0) as call:
        for _ in range(_CALLS):
            for name, values in call(request.function).items():
                rows.setdefault(name, []).append(_as_row(values))
    return {name: np.stack(each) for name, each in rows.items() if len({row.size for row in each}) == 1}


def _differ_as_draws_do(distance: float, ours: Array, theirs: Array) -> bool:
    """Whether the two sides are as far apart as two calls of either are, and do not vary together from call to call.

    Both began with the same random state. With the same mask and a wrong scale, or with the same random weights and a
    lost term, they vary together.
    """
    if ours.shape != theirs.shape:
        return False
    for calls in ours, theirs:
        distances = np.linalg.norm(np.diff(calls, axis=0), axis=1)
        if not distances.min() / _FACTOR <= distance <= distances.max() * _FACTOR:
            return False
    ours, theirs = ours - ours.mean(0), theirs - theirs.mean(0)
    return bool(np.vdot(ours, theirs) < _CLEAR_CORRELATION * np.linalg.norm(ours) * np.linalg.norm(theirs))


def _as_row(values: Array) -> Array:
    row: Array = np.nan_to_num(widen(values).real.ravel(), posinf=0, neginf=0)
    return row


def _recorded(program: Program) -> Draws | None:
    __tracebackhide__ = True
    if (draws := _backends.state(program.framework).new_draws()) is None:
        return None
    with draws.recording():
        result = attempt(execute, Run(program, mode=Mode.AS_GIVEN))
    return None if isinstance(result, Unsupported) else draws
