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

_PAIRS_OF_CALLS = 8
# Opposite draws, as from `1 - u` in place of `u`, put two results the root of two times as far apart as new ones do.
_SCATTER_FACTOR = 1.6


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
    """Two samplers may take the same draws and use them differently, or draw in a framework that hides how.

    Then each wrong output is as far from the reference as two calls of either side are from each other. With the
    same mask and a wrong scale it is nearer or farther, and a side that has lost its randomness has no such distance.
    """
    __tracebackhide__ = True
    program = f.run.program
    outputs = {x.key: x.measurement for x in report.wrong if x.key and not x.key.is_derivative}
    if not outputs or _backends.is_distributed():  # ranks must all call f equally often
        return None
    if not is_random(program, f):
        return None
    scatter, theirs = attempt(_scatter, program), attempt(_scatter, reference)
    if isinstance(scatter, Unsupported) or isinstance(theirs, Unsupported) or not any(map(any, theirs.values())):
        return None
    for key, measurement in outputs.items():
        if measurement is None or key.name not in scatter:
            return None
        distance = _distance(measurement.actual.values, measurement.expected.values)
        for least, most in scatter[key.name], theirs.get(key.name, scatter[key.name]):
            if not least / _SCATTER_FACTOR <= distance <= most * _SCATTER_FACTOR:
                return None
    return Reference.DRAWN_OTHERWISE(key=next(iter(outputs)))


def _scatter(program: Program) -> dict[str, tuple[float, float]]:
    """By output, the least and the largest distance between two calls with new draws."""
    __tracebackhide__ = True
    distances: dict[str, list[float]] = {}
    request = Request(program.function, program.args, program.kwargs, outputs=program.select)
    with fresh_calls(request, 0) as call:
        for _ in range(_PAIRS_OF_CALLS):
            first = {name: values.copy() for name, values in call(request.function).items()}
            for name, values in call(request.function).items():
                distances.setdefault(name, []).append(_distance(values, first[name]))
    return {name: (min(each), max(each)) for name, each in distances.items()}


def _distance(first: Array, second: Array) -> float:
    first, second = widen(first), widen(second)
    return float(np.linalg.norm(np.where(first == second, 0, first - second)))


def _recorded(program: Program) -> Draws | None:
    __tracebackhide__ = True
    if (draws := _backends.state(program.framework).new_draws()) is None:
        return None
    with draws.recording():
        result = attempt(execute, Run(program, mode=Mode.AS_GIVEN))
    return None if isinstance(result, Unsupported) else draws
