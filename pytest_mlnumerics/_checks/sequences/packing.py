"""`check_packing`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ..._core.exceptions import first_supported
from ..._core.findings import Finding
from ..._core.results import CheckResult
from ..._judge.policy import make_policy
from ..._report.conclusion import checking
from ..._report.words.sequences import Cause, Place
from ..._run.leaves import Selectors
from ..._run.prepare import Request
from .arrangements import call, one_segment, packed, row_by_row
from .batch import Batch
from .dependence import Locator, find_leak, first_probe
from .differences import first_difference, wrong_rows
from .failures import stop_at_difference, stop_at_leak
from .losses import check_losses, halves_of_rows
from .mixing import require_mixing
from .ragged import affected_result, ragged, with_equal_lengths, with_usual_lengths, without_rows
from .subject import Subject, read


def check_packing(
    f: Callable[..., Any],
    args: Any,
    *,
    axis: int | Sequence[int | None] = 1,
    batch_axis: int | Sequence[int | None] | None = None,
    out_axis: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    grads: bool | None = None,
    precision: Any = None,
    formula_rtol: float | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> CheckResult:
    """Check that each of several sequences packed into one row has the outputs and gradients of that one alone.

        check_packing(lambda q, k, v, offsets: varlen_attention(q, k, v, cu_seqlens=offsets), (q, k, v))

    Args:
        f: Called as `f(*packed, offsets)`, with one row, and int32 boundaries from 0 to its length.
        args: A batch of whole sequences, of floats or token ids. The check cuts them to different lengths.
        axis: The axis of positions: an int, or an int or None for each argument. Rows are on axis 0.
        batch_axis: The axis of rows of the arguments that have no positions and are not packed, such as a decoder's
            target: an int, or an int or None for each argument.
        out_axis: The axis of positions in the outputs. By default it is the first int in `axis`.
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
        "check_packing",
        err_msg=err_msg,
        seed=seed,
        grads=grads,
        wrt=wrt,
        precision=precision,
        formula_rtol=formula_rtol,
    )
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking(policy) as report:
        subject = read(request, axis, out_axis, policy, report, one_segment, batch_axis=batch_axis)
        for packings in _packings(subject.batch):
            batch = first_supported([replace(each, arrange=packed) for each in packings], _after_a_call)
            if batch.layouts:
                _check_outputs(subject, batch)
            check_losses(subject, batch, Place.OFFSETS(offsets=_offsets(batch)))
        require_mixing(subject)
        return subject.conclude()


def _packings(batch: Batch) -> list[list[Batch]]:
    """Uneven lengths, and equal ones. The second of each is for a function that takes no longer rows than its own."""
    third = batch.length // 3
    lengths = [length for length in (third, 1, batch.length - third - 1) if length]
    uneven = [with_usual_lengths(batch), ragged(batch, lengths, len(lengths))]
    equal = [with_equal_lengths(batch), ragged(batch, [batch.length // 2], 2)]
    has_fixed_length = any(layout.fixed_length for layout in batch.layouts.values())
    return [uneven[has_fixed_length:], equal[has_fixed_length:]]


def _check_outputs(subject: Subject, batch: Batch) -> None:
    __tracebackhide__ = True
    probe = first_probe(subject, batch)
    if leak := find_leak(subject, [probe.at(half, batch.real & ~half) for half in halves_of_rows(batch)]):
        _stop_at_leak(subject, *leak)

    alone = replace(batch, arrange=functools.partial(row_by_row, one_segment))
    if difference := first_difference(subject, batch, alone, is_row_by_row=True):
        _stop_at_difference(subject, batch, difference)


def _after_a_call(batch: Batch) -> Batch:
    __tracebackhide__ = True
    call(batch)
    return batch


def _offsets(batch: Batch) -> list[int]:
    return [0, *map(int, np.cumsum(batch.real.sum(axis=1)))]


def _stop_at_leak(subject: Subject, finding: Finding, locator: Locator) -> NoReturn:
    __tracebackhide__ = True
    batch, observed = locator.probe.batch, locator.first_affected_position()
    row, position = np.argwhere(observed)[0]
    outside = batch.real & (np.arange(batch.rows)[:, None] != row)
    nearest = locator.nearest_seen_position(outside, observed)
    other_row, seen = np.argwhere(nearest)[0]

    result = affected_result(batch, finding, position)
    place = Place.SEES_OTHER_SEQUENCE(result=result, row=row, seen=seen, other_row=other_row, offsets=_offsets(batch))
    cause = Cause.OFFSETS_ARE_IGNORED() if locator.shows(outside & ~nearest, observed) else Cause.BOUNDARY_OFF_BY_ONE()
    stop_at_leak(subject, finding, locator, place, [cause])


def _stop_at_difference(subject: Subject, batch: Batch, difference: Finding) -> NoReturn:
    __tracebackhide__ = True
    place, cause = without_rows(difference), Cause.PACKED_LENGTH()
    if rows := wrong_rows(batch, difference):
        row, position = min(rows)
        if position is None:
            place = Place.POOLED_SEQUENCE(key=difference.key, row=row)
        else:
            place = Place.FIRST_WRONG_OF_SEQUENCE(position=position, row=row)
        if row > 0:
            cause = Cause.POSITIONS_DO_NOT_RESTART()
    stop_at_difference(subject, difference, Place.PACKED(place=place, offsets=_offsets(batch)), [cause])
