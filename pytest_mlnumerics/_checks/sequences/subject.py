"""Reads a call of a sequence check into a batch, and finds out which of its outputs have positions."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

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
from ..._run.plan import is_random, make_plan
from ..._run.prepare import Request
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Results, Run
from ..common.backward import gradients_if_wanted
from .arrangements import STATE, Extra, call, first_row, no_extra
from .batch import Batch, axes_of_rows, sequence_axes
from .outputs import output_layouts, shortened


@dataclass
class Subject:
    """The function under test, and what the check has found out about it."""

    policy: Policy
    report: Report
    batch: Batch
    extra: Extra
    size: int  # of the first call's outputs, in elements
    is_random: bool
    losses: list[str]  # the outputs that are one number for the whole call. The batch has the others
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
        self.report.checked += [*self.batch.layouts, *self.losses]
        if self.has_gradients:
            self.report.checked.append(Part.GRADIENTS())
        return conclude(self.policy, self.report)


def read(
    request: Request,
    axis: Any,
    out_axis: Any,
    policy: Policy,
    report: Report,
    extra: Extra = no_extra,
    *,
    batch_axis: Any = None,
    is_cut: bool = True,
) -> Subject:
    """A function that takes `extra` arguments is first called on one row, and any other on the whole batch.

    With `is_cut`, the check goes on to call it on fewer positions.
    """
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
    row_axes = axes_of_rows(request, Axes.of("batch_axis", batch_axis), axes, size.rows)

    def as_batch(program: Program) -> Batch:
        arrange = functools.partial(first_row, size.length, extra)
        real, state = np.ones(size, bool), _state_of(program)
        return Batch(
            **program.parts(), axes=axes, real=real, arrange=arrange, layouts={}, row_axes=row_axes, state=state
        )

    plan = make_plan(request.holding_captured_modules(), adapt=as_batch)
    report.skips += plan.skips
    batch, outputs = as_batch(plan.program), plan.first.outputs
    if out_axis is not None and not any(-len(leaf.shape) <= out_axis < len(leaf.shape) for leaf in outputs.values()):
        raise ValueError(f"{word(policy.title)}: no output has {size.length} positions on axis {out_axis}")
    out_axis = (axis.first or 0) if out_axis is None else out_axis
    layouts = output_layouts(batch, extra, outputs, out_axis, report, is_cut=is_cut)
    losses = [name for name, layout in layouts.items() if layout.is_loss]
    batch = replace(batch, layouts={name: layout for name, layout in layouts.items() if name not in losses})
    if losses and extra is no_extra:  # it has no positions that could be too early, and no chunks
        report.skip(Part.POOLED_OUTPUTS(), Why.NO_POSITIONS(names=losses))
        losses = []
    if not batch.layouts and not losses:
        returned = ", ".join(leaf.described() for leaf in outputs.values()) or "no array"
        raise ValueError(f"{word(policy.title)}: no output has {size.length} positions; f returns {returned}")

    observed = [outputs[name] for name in (*batch.layouts, *losses)]
    if any(has_nan(leaf) for leaf in observed if leaf.dtype.inexact):
        raise Stop(inconclusive(Untestable.NAN()))
    if all(leaf.dtype.inexact and not largest_finite_size(leaf) for leaf in observed) and not in_example():
        raise Stop(inconclusive(Untestable.ALL_ZERO()))

    elements = sum(leaf.size for leaf in outputs.values()) or 1
    subject = Subject(policy, report, batch, extra, elements, is_random(batch, plan.first), losses)
    subject.takes_float32 = batch.input_dtype.eps > FLOAT32.eps and _takes_float32(subject)
    subject.has_gradients = _has_gradients(subject, plan.first)
    return subject


def _state_of(program: Program) -> frozenset[str]:
    names = program.names_by_argument()
    return frozenset(names.pop(STATE, ())).difference(*names.values())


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
