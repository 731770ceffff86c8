"""`check_incremental`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.arguments import checked_int
from ..._core.exceptions import Unsupported, adding_to_errors, attempt
from ..._core.findings import Finding, Stop, inconclusive
from ..._core.messages import Message
from ..._core.results import CheckResult
from ..._judge.policy import make_policy
from ..._report.conclusion import checking
from ..._report.words.sequences import Cause, Place, Untestable
from ..._run.elements import picked, same_bits
from ..._run.leaves import Selectors, coarsest
from ..._run.prepare import Request
from .arrangements import STATE, Drafts, WrongShape, call, chunked, whole
from .batch import Batch
from .dependence import first_probe
from .differences import first_difference, wrong_rows
from .failures import stop_at_difference
from .mixing import require_mixing
from .subject import Subject, read

# The sizes of uneven chunks, in turn. For a long sequence, those above 1 are multiplied.
UNEVEN_SIZES = (3, 5, 1, 2, 7)
_SINGLE_POSITIONS = "step raised this for a chunk of several positions. If it takes one at a time, pass chunks=1"


def check_incremental(
    step: Callable[..., Any],
    full: Callable[..., Any],
    args: Any,
    *,
    axis: int | Sequence[int | None] = 1,
    out_axis: int | None = None,
    state: Any = None,
    chunks: int | Sequence[int] | None = None,
    rewind: Callable[[Any, int], Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    grads: bool | None = None,
    precision: Any = None,
    formula_rtol: float | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> CheckResult:
    """Check that a cached or recurrent step, run chunk by chunk, gives the outputs of the full pass.

        def step(cache, ids):
            result = model(ids, cache=cache, use_cache=True)
            return result.cache, result.logits

        check_incremental(step, lambda ids: model(ids).logits, ids)

    Args:
        step: Called as `step(state, *chunk)`, and returns `(state, output)`. It may change the state in place,
            and may return only the last position of a chunk.
        full: The pass over whole sequences, which is called as `full(*args)`.
        args: A batch of whole sequences, of floats or token ids, as a tuple or one array.
        axis: The axis of positions: an int, or an int or None for each argument. Rows are on axis 0.
        out_axis: The axis of positions in the outputs. By default it is the first int in `axis`.
        state: The state before the first chunk. Each run gets it as it is now.
        chunks: The size of every chunk, or a list of their sizes. By default three schedules are tried: one position
            at a time, a long first chunk and then single positions, and uneven chunks.
        rewind: Called as `rewind(state, n)`, and returns the state without its last `n` positions. The check then also
            feeds other values, rewinds them, and goes on, as speculative decoding does.
        kwargs: Keyword arguments for each call. An array with the rows and positions of the sequences is one too.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        grads: True checks gradients too, as `wrt` does. By default they are left out, since caches are for inference.
        precision: The dtype that `step` may round to inside, such as that of a narrower cache, or "tf32".
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
        seed: The seed of the changed values and of the cotangents.
        err_msg: Text for the first line of a failure.

    Returns:
        The outputs that were checked, "gradients" if those were, and what was left out.
    """
    __tracebackhide__ = True
    policy = make_policy(
        "check_incremental",
        err_msg=err_msg,
        seed=seed,
        grads=grads,
        wrt=wrt,
        precision=precision,
        formula_rtol=formula_rtol,
    )
    policy = replace(policy, grads=bool(policy.grads) or wrt is not None)
    if not callable(step):
        raise TypeError(f"step must be a function, not {type(step).__name__}")
    if rewind is not None and not callable(rewind):
        raise TypeError(f"rewind must be a function (state, n) -> state, not {type(rewind).__name__}")
    request = Request.of(full, args, kwargs, wrt, outputs)
    request = replace(
        request, kwargs={**request.kwargs, STATE: state}, held=(step,) if rewind is None else (step, rewind)
    )

    with checking(policy) as report:
        subject = read(request, axis, out_axis, policy, report)
        schedules = _schedules(subject.batch.length, chunks)
        subject.batch = _with_cache_buffers(subject.batch, schedules[0])
        batch = replace(subject.batch.checking(_shared_inputs(subject.batch)), arrange=whole)
        for sizes in schedules:
            is_first = sizes is schedules[0]
            with adding_to_errors([] if is_first else [_SINGLE_POSITIONS]):
                returned = _as_returned(batch, sizes)
            _check_schedule(subject, returned, sizes, None, is_first_schedule=is_first)
        if rewind is not None:
            _check_schedule(subject, _as_returned(batch, schedules[0]), schedules[0], Drafts.APART)
            if chunks is None and returned.real.all():
                _check_schedule(subject, batch, schedules[-1], Drafts.IN_THE_CHUNK)

        first_probe(subject, batch)  # which requires results that depend on the sequences
        if _ignores_state(batch, schedules[0]):
            require_mixing(subject)  # which may name a better axis
            raise Stop(inconclusive(Untestable.NO_STATE()))
        return subject.conclude()


def _as_returned(batch: Batch, sizes: Sequence[int]) -> Batch:
    """With only the last position of each chunk marked as real, if the step returns no others."""
    __tracebackhide__ = True
    if max(sizes) == 1:
        return batch
    try:
        call(_in_chunks(batch, sizes))
    except WrongShape:
        is_last = np.isin(np.arange(1, batch.length + 1), np.cumsum(sizes))
        return replace(batch, real=batch.real & is_last)
    return batch


def _check_schedule(
    subject: Subject, batch: Batch, sizes: Sequence[int], drafts: Drafts | None, *, is_first_schedule: bool = False
) -> None:
    __tracebackhide__ = True
    if finding := first_difference(subject, _in_chunks(batch, sizes, drafts), batch, is_row_by_row=False):
        position = _first_wrong_position(batch, finding)
        place = _place(finding, position, sizes)
        if drafts is not None:
            stop_at_difference(subject, finding, Place.AFTER_REWIND(place=place), [Cause.REWIND()])
        causes = _causes(finding, position, batch, sizes, is_first_schedule=is_first_schedule)
        stop_at_difference(subject, finding, place, causes)


def _schedules(length: int, chunks: Any) -> list[list[int]]:
    __tracebackhide__ = True
    if chunks is None:
        prompt = max(1, 2 * length // 3)
        schedules = [[1] * length, [prompt, *[1] * (length - prompt)], _uneven_chunks(length)]
        return [sizes for index, sizes in enumerate(schedules) if sizes not in schedules[:index]]

    if not isinstance(chunks, list | tuple):
        whole_chunks, rest = divmod(length, checked_int("chunks", chunks, 1, "; or give a list, such as [5, 1, 1]"))
        chunks = [chunks] * whole_chunks + [rest] * bool(rest)
    sizes = [checked_int("each of chunks", size, 1) for size in chunks]
    if sum(sizes) != length:
        raise ValueError(f"chunks add up to {sum(sizes)} positions, and the sequences have {length}")
    if len(sizes) == 1:
        raise Stop(inconclusive(Untestable.ONE_CHUNK()))
    return [sizes]


def _uneven_chunks(length: int) -> list[int]:
    if length <= 4:
        first = max(1, length - 2)
        return [first, length - first]
    factor = 1 + length // 64
    ends = itertools.accumulate(size * factor if size > 1 else 1 for size in itertools.cycle(UNEVEN_SIZES))
    sizes: list[int] = np.diff([0, *itertools.takewhile(lambda end: end < length, ends), length]).tolist()
    return sizes


def _in_chunks(batch: Batch, sizes: Sequence[int], drafts: Drafts | None = None) -> Batch:
    return replace(batch, arrange=functools.partial(chunked, sizes, drafts))


def _with_cache_buffers(batch: Batch, sizes: Sequence[int]) -> Batch:
    """A module may keep its cache in buffers. A narrow one that only the step writes counts as state too."""
    __tracebackhide__ = True
    others = coarsest(leaf for leaf in batch.inputs if leaf.role != "buffer" and leaf.name not in batch.state)
    narrow = {leaf.name for leaf in batch.inputs if leaf.role == "buffer" and leaf.dtype.eps > others.eps}
    if not narrow:
        return batch
    caches = narrow & call(_in_chunks(replace(batch, layouts={}), sizes)).written.keys() - call(batch).written.keys()
    return replace(batch, state=batch.state | caches)


def _shared_inputs(batch: Batch) -> set[str]:
    """The checked inputs that both functions get. Each JAX module among them has its own copy of the parameters."""
    checked = {leaf.name for leaf in batch.inputs if leaf.checked} - batch.state
    if batch.framework == "torch":
        return checked
    return checked & set().union(*batch.names_by_argument().values())


def _ignores_state(batch: Batch, sizes: Sequence[int]) -> bool:
    """Whether the last chunk's outputs stay as they are when all earlier positions change."""
    __tracebackhide__ = True
    is_last = np.broadcast_to(np.arange(batch.length) >= batch.length - sizes[-1], batch.real.shape)
    batch = _as_returned(batch, sizes)
    stepped = _in_chunks(batch, sizes)
    before, after = call(stepped), attempt(call, stepped.changed(~is_last, batch.other_values(0, 1.0)))
    if isinstance(after, Unsupported):
        return False
    for name, output in before.outputs.items():
        entries = batch.entries(is_last, name)
        if not same_bits(picked(output, entries), picked(after.outputs[name], entries)):
            return False
    return True


def _first_wrong_position(batch: Batch, finding: Finding) -> int | None:
    rows = wrong_rows(batch, finding)
    return rows[0].position if rows else None


def _place(finding: Finding, position: int | None, sizes: Sequence[int]) -> Message:
    if position is None:
        return Place.AFTER_CHUNKS(key=finding.key, sizes=sizes)
    chunk = _chunk_of(position, sizes)
    wording = Place.AT_CHUNK_START if position == sum(sizes[:chunk]) else Place.IN_CHUNK
    return wording(position=position, chunk=chunk, sizes=sizes)


def _chunk_of(position: int, sizes: Sequence[int]) -> int:
    return int(np.searchsorted(np.cumsum(sizes), position, side="right"))


def _causes(
    finding: Finding, position: int | None, batch: Batch, sizes: Sequence[int], *, is_first_schedule: bool
) -> list[Message]:
    if _ignores_state(batch, sizes):
        return [Cause.STATELESS()]
    if position is None or (finding.key and finding.key.is_derivative):
        return []
    chunk = _chunk_of(position, sizes)
    if chunk == 0:
        return [Cause.FIRST_CHUNK()]
    if not is_first_schedule:  # so one position at a time was right
        return [Cause.LONG_CHUNKS() if sizes[chunk] > 1 else Cause.AFTER_LONG_CHUNK()]
    if chunk > 1:
        return [Cause.RING_BUFFER(position=position)]
    return [Cause.ANY_STATE()]
