"""Reads a call of a sequence check into a batch, and finds out which of its outputs have positions."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ..._core.axes import Axes
from ..._core.dtypes import FLOAT32, DType
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Report, Stop, inconclusive
from ..._core.results import CheckResult
from ..._core.under_hypothesis import in_example
from ..._judge.policy import Policy
from ..._report.conclusion import conclude
from ..._report.text import word
from ..._report.words.sequences import Untestable
from ..._report.words.skips import Part, Why
from ..._run.cotangents import cotangents_of
from ..._run.derivatives import why_not_differentiable
from ..._run.elements import has_nan, largest_finite_size
from ..._run.leaves import Leaf
from ..._run.plan import is_random, make_plan
from ..._run.prepare import Request
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Results, Run
from ..common.backward import gradients_if_wanted
from .arrangements import STATE, Extra, call, first_row, no_extra
from .batch import Batch, sequence_axes

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

# A call on this many positions shows which axes follow the length. Few other axes have this size.
SHORT_LENGTH = 7


@dataclass
class Subject:
    """The function under test, and what the check has found out about it."""

    policy: Policy
    report: Report
    batch: Batch
    extra: Extra
    size: int  # of the first call's outputs, in elements
    is_random: bool
    has_gradients: bool = False
    takes_float32: bool = False

    @property
    def dtypes(self) -> list[DType | None]:
        """In which it runs: None for the arguments' own, and then float32 if f takes that in place of 16 bits."""
        if self.takes_float32 and self.batch.input_dtype.eps > FLOAT32.eps:
            return [None, FLOAT32]
        return [None]

    def conclude(self) -> CheckResult:
        __tracebackhide__ = True
        self.report.checked += self.batch.out_axes
        if self.has_gradients:
            self.report.checked.append(Part.GRADIENTS())
        return conclude(self.policy, self.report)


def read(
    request: Request, axis: Any, out_axis: Any, policy: Policy, report: Report, extra: Extra = no_extra
) -> Subject:
    """A function that takes `extra` arguments is first called on one row, and any other on the whole batch."""
    __tracebackhide__ = True
    if axis is None:
        raise TypeError("axis must be an int, or an int or None for each argument, not None")
    if out_axis is not None and type(out_axis) is not int:
        raise TypeError(f"out_axis must be an int, not {out_axis!r}")
    axis = Axes.of("axis", axis)
    stateless = {keyword: value for keyword, value in request.kwargs.items() if keyword != STATE}
    axes, size = sequence_axes(replace(request, kwargs=stateless), axis)
    if extra is not no_extra and not all(axes.values()):
        raise ValueError("axis 0 is for the rows of the batch, so positions need another; add one with x[None]")
    if size.length < 2 or not size.rows:
        raise Stop(inconclusive(Untestable.TOO_SHORT(length=size.length)))

    def as_batch(program: Program) -> Batch:
        arrange = functools.partial(first_row, size.length, extra)
        real, state = np.ones(size, bool), _state_of(program)
        return Batch(**program.parts(), axes=axes, real=real, arrange=arrange, out_axes={}, state=state)

    plan = make_plan(request.holding_captured_modules(), adapt=as_batch)
    report.skips += plan.skips
    batch, outputs = as_batch(plan.program), plan.first.outputs
    out_axis = axis.first if out_axis is None else out_axis
    batch = replace(batch, out_axes=_out_axes(batch, extra, outputs, out_axis, report))
    if not batch.out_axes:
        returned = ", ".join(leaf.described() for leaf in outputs.values()) or "no array"
        raise ValueError(
            f"{word(policy.title)}: no output has {size.length} positions on axis {out_axis}; f returns {returned}"
        )
    if any(has_nan(leaf) for name, leaf in plan.first.floating_outputs.items() if name in batch.out_axes):
        raise Stop(inconclusive(Untestable.NAN()))

    observed = [outputs[name] for name in batch.out_axes]
    if all(leaf.dtype.inexact and not largest_finite_size(leaf) for leaf in observed) and not in_example():
        raise Stop(inconclusive(Untestable.ALL_ZERO()))

    elements = sum(leaf.size for leaf in outputs.values()) or 1
    subject = Subject(policy, report, batch, extra, elements, is_random(batch, plan.first))
    subject.takes_float32 = batch.input_dtype.eps > FLOAT32.eps and _takes_float32(subject)
    subject.has_gradients = _has_gradients(subject, plan.first)
    return subject


def shortened(batch: Batch, extra: Extra) -> Batch:
    return replace(batch, arrange=functools.partial(first_row, _short_length(batch), extra))


def following_axes(batch: Batch, long: Shapes, short: Shapes) -> dict[str, list[int]]:
    """For each output, the axes whose size is the length. An output with another axis that changes is left out."""
    lengths, following = (batch.length, _short_length(batch)), {}
    for name, shape in long.items():
        if name not in short or len(short[name]) != len(shape):
            continue
        changed = [axis for axis, side in enumerate(shape) if side != short[name][axis]]
        if all((shape[axis], short[name][axis]) == lengths for axis in changed):
            following[name] = changed
    return following


def shapes(outputs: Mapping[str, Leaf]) -> Shapes:
    return {name: leaf.shape for name, leaf in outputs.items()}


def _short_length(batch: Batch) -> int:
    return min(SHORT_LENGTH, batch.length - 1)


def _state_of(program: Program) -> frozenset[str]:
    names = program.names_by_argument()
    return frozenset(names.pop(STATE, ())).difference(*names.values())


def _out_axes(
    batch: Batch, extra: Extra, outputs: Mapping[str, Leaf], axis: int, report: Report
) -> dict[str, int | None]:
    """A pooled vector may be as long as the sequence by chance, so a shorter call tells them apart."""
    __tracebackhide__ = True
    long = shapes(outputs)
    short = attempt(call, shortened(batch, extra))
    if isinstance(short, Unsupported):  # it is a kernel for whole blocks, so the shapes alone must tell
        following: dict[str, list[int]] = {name: [] for name in long}
        for name, shape in long.items():
            if shape[axis:][:1] == (batch.length,):
                following[name] = [axis % len(shape)]
    else:
        following = following_axes(batch, long, shapes(short.outputs))

    rows = batch.rows if extra is no_extra else 1
    out_axes: dict[str, int | None] = {}
    for name, shape in long.items():
        if batch.has_rows and shape[:1] != (rows,):
            continue
        if -len(shape) <= axis < len(shape) and following.get(name) == [axis % len(shape)]:
            out_axes[name] = axis % len(shape)
        elif following.get(name) == [] and outputs[name].size:
            out_axes[name] = None
    if others := [name for name in long if name not in out_axes]:
        report.skip(Part.SOME_OUTPUTS(), Why.NO_KNOWN_AXES(names=others, axis=axis))
    return out_axes


def _takes_float32(subject: Subject) -> bool:
    __tracebackhide__ = True
    short = attempt(execute, Run(shortened(subject.batch, subject.extra), FLOAT32))
    if isinstance(short, Unsupported) and isinstance(attempt(execute, Run(subject.batch, FLOAT32)), Unsupported):
        subject.report.skip(Part.FLOAT32_RUN(), Why.NO_FLOAT32(error=short))
        return False
    return True


def _has_gradients(subject: Subject, first: Results) -> bool:
    __tracebackhide__ = True
    policy = subject.policy
    # Nobody expects gradients of a function of token ids or of NumPy arrays, so that is no skip.
    if policy.grads is False or (policy.grads is None and why_not_differentiable(subject.batch)):
        return False
    batch = shortened(subject.batch, subject.extra)
    called = attempt(call, batch)
    if isinstance(called, Unsupported):
        batch, called = subject.batch, first
    run = Run(batch).with_cotangents(cotangents_of(called.floating_outputs, 0))
    return gradients_if_wanted(run, policy, subject.report) is not None
