"""`check_padding`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ..._core.arguments import check_name
from ..._core.findings import Finding
from ..._core.messages import Message
from ..._core.results import CheckResult
from ..._judge.policy import make_policy
from ..._report.conclusion import checking
from ..._report.words.sequences import Cause, Place
from ..._run.leaves import Selectors
from ..._run.prepare import Request
from .arrangements import full_mask, padded, row_by_row
from .batch import Batch
from .dependence import Locator, find_leak, first_probe
from .differences import first_difference, has_wrong_nan, wrong_rows
from .failures import stop_at_difference, stop_at_leak
from .losses import check_losses
from .mixing import require_mixing
from .ragged import affected_result, with_equal_lengths, with_usual_lengths, without_rows
from .subject import Subject, read

_SIDES = {"left": ["left"], "right": ["right"], "both": ["right", "left"]}


def check_padding(
    f: Callable[..., Any],
    args: Any,
    *,
    axis: int | Sequence[int | None] = 1,
    batch_axis: int | Sequence[int | None] | None = None,
    out_axis: int | None = None,
    side: str = "both",
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    grads: bool | None = None,
    precision: Any = None,
    formula_rtol: float | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> CheckResult:
    """Check that each row of a padded batch has the outputs and gradients of that row alone.

        check_padding(lambda ids, mask: model(ids, attention_mask=mask).logits, ids, side="right")

    Args:
        f: Called as `f(*padded, mask)`. The mask is boolean, rows by positions, and true where a position is real.
        args: A batch of whole sequences, of floats or token ids. The check cuts them to different lengths.
        axis: The axis of positions: an int, or an int or None for each argument. Rows are on axis 0.
        batch_axis: The axis of rows of the arguments that have no positions and are not padded, such as a decoder's
            target: an int, or an int or None for each argument.
        out_axis: The axis of positions in the outputs. By default it is the first int in `axis`.
        side: Where the padding goes: "left", "right", or "both" for each in turn.
        kwargs: Keyword arguments for each call. An array with the rows and positions of the sequences is one too.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        precision: The dtype that `f` may round to inside, or "tf32".
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
        seed: The seed of the changed values and of the cotangents.
        err_msg: Text for the first line of a failure.

    Returns:
        The outputs that were checked, "gradients" if those were, and what was left out.
    """
    __tracebackhide__ = True
    policy = make_policy(
        "check_padding",
        err_msg=err_msg,
        seed=seed,
        grads=grads,
        wrt=wrt,
        precision=precision,
        formula_rtol=formula_rtol,
    )
    side = side.strip().lower() if isinstance(side, str) else side
    check_name("side", side, _SIDES)
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking(policy) as report:
        subject = read(request, axis, out_axis, policy, report, full_mask, batch_axis=batch_axis)
        first, *others = _SIDES[side]
        uneven = with_usual_lengths(subject.batch)
        _check_batch(subject, uneven, first, [])
        for other in others:
            _check_batch(subject, uneven, other, [Cause.ONE_SIDE(side=other)])
        for is_full in False, True:
            _check_batch(subject, with_equal_lengths(subject.batch, is_full=is_full), first, [Cause.EQUAL_LENGTHS()])
        require_mixing(subject)
        return subject.conclude()


def _check_batch(subject: Subject, batch: Batch, side: str, known_causes: Sequence[Message]) -> None:
    __tracebackhide__ = True
    batch = replace(batch, arrange=padded, real=batch.real[:, ::-1].copy() if side == "left" else batch.real)
    if batch.layouts:
        _check_outputs(subject, batch, side, known_causes)
    check_losses(subject, batch, Place.LENGTHS(lengths=batch.real.sum(axis=1).tolist(), side=side))


def _check_outputs(subject: Subject, batch: Batch, side: str, known_causes: Sequence[Message]) -> None:
    __tracebackhide__ = True
    alone = replace(batch, arrange=functools.partial(row_by_row, full_mask))
    probe = first_probe(subject, alone)

    # Zeros are the usual fill, and the one at which a norm's gradient is NaN.
    zeros = {leaf.name: np.zeros_like(leaf.values) for leaf in batch.sequences if leaf.dtype.inexact}
    batch, alone = batch.changed(~batch.real, zeros), alone.changed(~batch.real, zeros)
    difference = first_difference(subject, batch, alone, is_row_by_row=True)

    # A leak says more about the cause than a difference does, unless the difference is a NaN.
    is_nan = difference is not None and has_wrong_nan(difference)
    if (
        not is_nan
        and not batch.real.all()
        and (leak := find_leak(subject, [replace(probe, batch=batch).at(~batch.real, batch.real)]))
    ):
        _stop_at_leak(subject, *leak, side, known_causes)
    if difference is not None:
        place, cause = _described(batch, difference, side)
        stop_at_difference(subject, difference, place, [*known_causes, cause])


def _stop_at_leak(
    subject: Subject, finding: Finding, locator: Locator, side: str, known_causes: Sequence[Message]
) -> NoReturn:
    __tracebackhide__ = True
    batch, observed = locator.probe.batch, locator.first_affected_position()
    row, position = np.argwhere(observed)[0]
    _, seen = np.argwhere(locator.nearest_seen_position(~batch.real, observed))[0]
    place = Place.SEES_PADDING(result=affected_result(batch, finding, position), seen=seen, row=_row(batch, row, side))
    stop_at_leak(subject, finding, locator, place, [*known_causes, Cause.MASK_IS_IGNORED()])


def _described(batch: Batch, difference: Finding, side: str) -> tuple[Message, Message]:
    """Where a row differs from itself alone, and the likely cause."""
    rows = wrong_rows(batch, difference)
    has_positions = bool(rows) and rows[0].position is not None
    if not rows:
        place = Place.PADDED(place=without_rows(difference), row=Place.SIDE(side=side))
    elif has_positions:
        place = Place.PADDED(place=Place.FIRST_WRONG(position=rows[0].position), row=_row(batch, rows[0].row, side))
    else:
        place = Place.PADDED(place=Place.POOLED(key=difference.key), row=_row(batch, rows[0].row, side))

    if has_wrong_nan(difference):
        return place, Cause.NAN_FROM_PADDING()
    if batch.real.all():
        return place, Cause.ROWS_MIX()
    if side == "left" and has_positions:
        return place, Cause.POSITIONS_FROM_START()
    return place, Cause.PADDED_LENGTH()


def _row(batch: Batch, row: int, side: str) -> Message:
    return Place.ROW(row=row, real=batch.real[row].sum(), length=batch.length, side=side)
