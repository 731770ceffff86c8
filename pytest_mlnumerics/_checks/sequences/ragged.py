"""`check_padding` and `check_packing`: sequences of different lengths in one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.arguments import check_name, checked_grads, checked_int
from ..._core.dtypes import Array
from ..._core.exceptions import first_supported
from ..._core.results import CheckResult
from ..._execution.checking import checking, titled
from ..._execution.leaves import Selectors
from ..._execution.prepare import Request
from ..._execution.runs import call
from .agreement import Disagreement, find_disagreement
from .arrangements import full_mask, one_segment, packed, padded, row_by_row
from .batch import Batch
from .dependence import Leak, find_leak, first_probe
from .reports import disagreement_failure, leak_failure
from .setup import Subject, read

_SIDES = {"left": ["left"], "right": ["right"], "both": ["right", "left"]}


def check_padding(
    f: Callable[..., Any],
    args: Any,
    *,
    axis: int | Sequence[int | None] = 1,
    out_axis: int | None = None,
    side: str = "both",
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    grads: bool | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> CheckResult:
    """Check that each row of a padded batch has the outputs and gradients of that row alone.

        check_padding(lambda ids, mask: model(ids, attention_mask=mask).logits, ids, side="right")

    Args:
        f: Called as `f(*padded, mask)`. The mask is boolean, rows by positions, and true where a position is real.
        args: A batch of whole sequences, of floats or token ids. The check cuts them to different lengths.
        axis: The axis of positions: an int, or an int or None for each argument. Rows are on axis 0.
        out_axis: The axis of positions in the outputs. By default it is the first int in `axis`.
        side: Where the padding goes: "left", "right", or "both" for each in turn.
        kwargs: Keyword arguments for each call. An array with the rows and positions of the sequences is one too.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        seed: The seed of the changed values and of the cotangents.
        err_msg: Text for the first line of a failure.

    Returns:
        The outputs that were checked, "gradients" if those were, and what was left out.
    """
    __tracebackhide__ = True
    grads, seed, title = checked_grads(grads, wrt), checked_int("seed", seed, 0), titled("check_padding", err_msg)
    check_name("side", side := side.strip().lower() if isinstance(side, str) else side, _SIDES)
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking(title):
        subject = read(title, request, axis, out_axis, grads, seed, full_mask)
        for own in _SIDES[side]:
            _check_side(subject, own, is_other_side_right=own != _SIDES[side][0])
        return subject.result()


def check_packing(
    f: Callable[..., Any],
    args: Any,
    *,
    axis: int | Sequence[int | None] = 1,
    out_axis: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    grads: bool | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> CheckResult:
    """Check that each of several sequences packed into one row has the outputs and gradients of that one alone.

        check_packing(lambda q, k, v, offsets: varlen_attention(q, k, v, cu_seqlens=offsets), (q, k, v))

    Args:
        f: Called as `f(*packed, offsets)`, with one row, and int32 boundaries from 0 to its length.
        args: A batch of whole sequences, of floats or token ids. The check cuts them to different lengths.
        axis: The axis of positions: an int, or an int or None for each argument. Rows are on axis 0.
        out_axis: The axis of positions in the outputs. By default it is the first int in `axis`.
        kwargs: Keyword arguments for each call. An array with the rows and positions of the sequences is one too.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        seed: The seed of the changed values and of the cotangents.
        err_msg: Text for the first line of a failure.

    Returns:
        The outputs that were checked, "gradients" if those were, and what was left out.
    """
    __tracebackhide__ = True
    grads, seed, title = checked_grads(grads, wrt), checked_int("seed", seed, 0), titled("check_packing", err_msg)
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking(title):
        subject = read(title, request, axis, out_axis, grads, seed, one_segment)
        batch = first_supported(_packings(subject.batch), _tried)
        rows = np.arange(batch.rows)[:, None]
        # Any two sequences are apart in one of these halves.
        halves = [rows >> bit & 1 == half for bit in range((batch.rows - 1).bit_length()) for half in (0, 1)]
        probe = first_probe(subject, batch)
        if leak := find_leak(subject, [probe.at(batch.real & half, batch.real & ~half) for half in halves]):
            raise leak_failure(subject, leak, *_packing_leak(leak))
        alone = replace(batch, arrange=functools.partial(row_by_row, one_segment))
        if found := find_disagreement(subject, batch, alone, shifts=True):
            is_first_right = bool(found.places) and all(row for row, _ in found.places)
            cause = (
                "The first sequence is right, and none sees another. Do the positions restart at each boundary?"
                if is_first_right
                else "No sequence sees another's values. Does something depend on the packed length, or on the offsets?"
            )
            place = _place(found, "sequence") + f" (offsets {_offsets(batch)})"
            raise disagreement_failure(subject, found, (batch, alone), place, [cause])
        return subject.result()


def _ragged(batch: Batch, lengths: Sequence[int], rows: int, side: str = "right") -> Batch:
    """Few lengths repeat, since JAX compiles for each."""
    batch = batch.with_rows(np.resize(np.arange(batch.rows), rows))
    real = np.arange(batch.length) < np.resize(lengths, rows)[:, None]
    return replace(batch, real=real if side == "right" else real[:, ::-1].copy())


def _lengths(length: int) -> list[int]:
    return [min((length // 2) | 1, length - 1), 1, length, length - 1]


def _check_side(subject: Subject, side: str, *, is_other_side_right: bool) -> None:
    __tracebackhide__ = True
    lengths = _lengths(subject.batch.length)
    batch = replace(_ragged(subject.batch, lengths, max(subject.batch.rows, len(lengths)), side), arrange=padded)
    alone = replace(batch, arrange=functools.partial(row_by_row, full_mask))
    probe = first_probe(subject, alone)
    # Zeros are the usual fill, and the one at which a norm's gradient is NaN.
    zeros = {x.name: np.zeros_like(x.values) for x in batch.sequences if x.dtype.inexact}
    batch, alone = (arranged.changed(~batch.real, zeros) for arranged in (batch, alone))
    only = [f"Padding on the right is handled correctly, so the fault is only on the {side}."] * is_other_side_right
    found = find_disagreement(subject, batch, alone, shifts=True)
    is_nan = found is not None and found.is_nan
    if not is_nan and (leak := find_leak(subject, [replace(probe, batch=batch).at(~batch.real, batch.real)])):
        observed = leak.first_seer()
        (row, seer), (_, seen) = np.argwhere(observed)[0], np.argwhere(leak.nearest_seen(~batch.real, observed))[0]
        seeing = f"position {seer}" if batch.out_axes.get(leak.key.name, 0) is not None else leak.key.name
        place = f"{seeing} depends on the padding at position {seen} {_row(batch, row, side)}"
        cause = "Does the mask reach every attention, convolution, recurrence and mean?"
        raise leak_failure(subject, leak, place, [*only, cause])
    if found:
        if is_nan:
            cause = "Does a padded position see no key at all, or is a row of zeros normalised?"
        elif side == "left" and any(position is not None for _, position in found.places):
            cause = "The padding's values play no part. Are positions counted from the start of the row, not the mask?"
        else:
            cause = "The padding's values play no part. Is a mean or a scale taken over the padded length?"
        where = _row(batch, found.places[0][0], side) if found.places else f"(padded on the {side})"
        raise disagreement_failure(subject, found, (batch, alone), f"{_place(found)} {where}", [*only, cause])


def _row(batch: Batch, row: int, side: str) -> str:
    return f"(row {row}, with {batch.real[row].sum()} of {batch.length} positions real, padded on the {side})"


def _place(found: Disagreement, unit: str = "") -> str:
    if not found.places:
        return f"the {found.key} is {'not finite' if found.is_nan else 'wrong'}"
    row, position = min(found.places) if unit else found.places[0]
    where = f"{found.key} is wrong" if position is None else f"first wrong at position {position}"
    return f"{where} {'for' if position is None else 'of'} {unit} {row}" if unit else where


def _packings(batch: Batch) -> list[Batch]:
    """The second is for a function that takes no row longer than those that it was given."""
    lengths = _lengths(batch.length)
    short = [size for size in (batch.length // 3, 1, batch.length - batch.length // 3 - 1) if size]
    found = _ragged(batch, lengths, max(batch.rows, len(lengths))), _ragged(batch, short, len(short))
    return [replace(each, arrange=packed) for each in found]


def _tried(batch: Batch) -> Batch:
    __tracebackhide__ = True
    call(batch)
    return batch


def _offsets(batch: Batch) -> str:
    offsets: Array = np.cumsum([0, *batch.real.sum(axis=1)])
    return f"{', '.join(map(str, offsets[:9]))}{', ...' * (offsets.size > 9)}"


def _packing_leak(leak: Leak) -> tuple[str, list[str]]:
    batch, observed = leak.probe.batch, leak.first_seer()
    row, seer = np.argwhere(observed)[0]
    outside = batch.real & (np.arange(batch.rows)[:, None] != row)
    other, seen = np.argwhere(changed := leak.nearest_seen(outside, observed))[0]
    seeing = f"position {seer}" if batch.out_axes.get(leak.key.name, 0) is not None else leak.key.name
    place = f"{seeing} of sequence {row} depends on position {seen} of sequence {other} (offsets {_offsets(batch)})"
    if leak.shows(outside & ~changed, observed):
        return place, ["It sees other positions outside too. Does every mask, convolution and state use the offsets?"]
    return place, ["It sees no other position outside. Is a boundary off by one?"]
