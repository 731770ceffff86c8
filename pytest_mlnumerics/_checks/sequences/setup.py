"""Reads a call of a sequence check into a batch, and finds out which of its outputs have positions."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..._core.dtypes import FLOAT32, DType
from ..._core.errors import InconclusiveCheck
from ..._core.exceptions import Unsupported, attempt
from ..._core.results import CheckResult
from ..._execution.checking import counted
from ..._execution.cotangents import cotangents_of
from ..._execution.leaves import Leaf, coarsest
from ..._execution.plan import is_random, make_plan
from ..._execution.prepare import Request
from ..._execution.program import Program
from ..._execution.runs import backward_if_any, call
from .arrangements import STATE, Extra, first_row, no_extra
from .batch import Batch, sequence_axes

Shapes = Mapping[str, tuple[int, ...]]
_SHORT = 7  # positions of the call that shows which axes follow the length. Few other axes have this size


@dataclass
class Subject:
    """The function under test, and what the check has found out about it."""

    title: str
    batch: Batch
    extra: Extra
    seed: int
    precisions: list[DType | None]  # None for the arguments' own, and then float32 if f takes that in place of 16 bits
    size: int  # of the first call's outputs, in elements
    is_random: bool
    has_gradients: bool
    skipped: dict[str, str] = field(default_factory=dict)

    def inconclusive(self, why: str) -> InconclusiveCheck:
        return InconclusiveCheck(f"{self.title} is inconclusive: {why}")

    def result(self) -> CheckResult:
        return CheckResult((*self.batch.out_axes, *["gradients"] * self.has_gradients), counted(self.skipped))


def read(
    title: str, request: Request, axis: Any, out_axis: Any, grads: bool | None, seed: int, extra: Extra = no_extra
) -> Subject:
    """A function that takes `extra` arguments is first called on one row, and any other on the whole batch."""
    __tracebackhide__ = True
    own = {key: value for key, value in request.kwargs.items() if key != STATE}
    axes, (rows, length) = sequence_axes(replace(request, kwargs=own), axis)
    if out_axis is not None and type(out_axis) is not int:
        raise TypeError(f"out_axis must be an int, not {out_axis!r}")
    if extra is not no_extra and not all(axes.values()):
        raise ValueError("axis 0 is for the rows of the batch, so positions need another; add one with x[None]")
    if length < 2 or not rows:
        raise InconclusiveCheck(f"{title} is inconclusive: it needs a row of two positions or more, and has {length}")

    def adapt(program: Program) -> Batch:
        arrange = functools.partial(first_row, length, extra)
        return Batch(**program.parts(), axes=axes, real=np.ones((rows, length), bool), arrange=arrange, out_axes={})

    plan = make_plan(request.holding_captured_modules(), adapt=adapt)
    batch, outputs = adapt(plan.program), plan.first.outputs | plan.first.integers
    if out_axis is None:
        out_axis = axis if isinstance(axis, int) else next(entry for entry in axis if entry is not None)
    out_axes, skipped = _out_axes(batch, extra, outputs, out_axis)
    if not out_axes:
        found = ", ".join(y.described() for y in outputs.values()) or "no array"
        raise ValueError(f"{title}: no output has {length} positions on axis {out_axis}; f returns {found}")
    batch = replace(batch, out_axes=out_axes)
    size = sum(y.values.size for y in outputs.values()) or 1
    subject = Subject(
        title, batch, extra, seed, [None], size, is_random(batch, plan.first), False, plan.skipped | skipped
    )
    if any(np.isnan(y.values).any() for name, y in plan.first.outputs.items() if name in out_axes):
        raise subject.inconclusive("f returns NaN for these arguments; check_finite names the line that makes it")
    if coarsest(batch.inputs).eps > FLOAT32.eps:
        if isinstance(wide := attempt(call, shortened(batch, extra), FLOAT32), Unsupported) and isinstance(
            attempt(call, batch, FLOAT32), Unsupported
        ):
            subject.skipped["a run in float32"] = no_float32(wide)
        else:
            subject.precisions.append(FLOAT32)
    if grads is not False:
        _find_gradients(subject, plan.first.outputs, required=bool(grads))
    return subject


def no_float32(outcome: object) -> str:
    return f"f does not support it ({outcome}); let it follow its arguments' dtype, and smaller faults will show"


def shortened(batch: Batch, extra: Extra) -> Batch:
    return replace(batch, arrange=functools.partial(first_row, _short_length(batch), extra))


def following_axes(batch: Batch, long: Shapes, short: Shapes) -> dict[str, list[int]]:
    """For each output, the axes whose size is the length. Those with another axis that changes are left out."""
    found = {}
    for name in (name for name in long if len(short.get(name, ())) == len(long[name]) and name in short):
        changed = {
            axis: sides for axis, sides in enumerate(zip(long[name], short[name], strict=True)) if sides[0] != sides[1]
        }
        if all(sides == (batch.length, _short_length(batch)) for sides in changed.values()):
            found[name] = list(changed)
    return found


def shapes(outputs: Mapping[str, Leaf]) -> Shapes:
    return {name: y.values.shape for name, y in outputs.items()}


def _short_length(batch: Batch) -> int:
    return min(_SHORT, batch.length - 1)


def _out_axes(
    batch: Batch, extra: Extra, outputs: Mapping[str, Leaf], axis: int
) -> tuple[dict[str, int | None], dict[str, str]]:
    """A pooled vector may be as long as the sequence by chance, so a shorter call tells them apart."""
    long, rows = shapes(outputs), batch.rows if extra is no_extra else 1
    if isinstance(short := attempt(call, shortened(batch, extra)), Unsupported):  # a kernel for whole blocks
        following = {
            name: [axis % len(shape)] if shape[axis:][:1] == (batch.length,) else [] for name, shape in long.items()
        }
    else:
        following = following_axes(batch, long, shapes(short.outputs | short.integers))
    found: dict[str, int | None] = {}
    for name, shape in long.items():
        has_rows = shape[:1] == (rows,) or not batch.has_rows
        if has_rows and -len(shape) <= axis < len(shape) and following.get(name) == [axis % len(shape)]:
            found[name] = axis % len(shape)
        elif has_rows and following.get(name) == [] and outputs[name].values.size:
            found[name] = None
    others = [name for name in long if name not in found]
    named = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
    why = f"{named}: neither positions on axis {axis} nor one value for each row; select with outputs= or out_axis="
    return found, {"some outputs": why} if others else {}


def _find_gradients(subject: Subject, outputs: Mapping[str, Leaf], *, required: bool) -> None:
    __tracebackhide__ = True
    batch = shortened(subject.batch, subject.extra)
    if isinstance(short := attempt(call, batch), Unsupported):
        batch = subject.batch
    run = backward_if_any(batch, cotangents_of(outputs if isinstance(short, Unsupported) else short.outputs, 0))
    subject.has_gradients = not isinstance(run, str)
    if isinstance(run, str) and required:
        raise ValueError(f"grads=True, but {run}")
    if isinstance(run, str) and batch.checked and batch.autodiff.differentiates:
        subject.skipped["gradients"] = f"{run}; pass grads=False if that is meant"
