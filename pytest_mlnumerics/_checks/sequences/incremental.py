"""`check_incremental`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.arguments import checked_grads, checked_int
from ..._core.exceptions import Unsupported, attempt
from ..._core.results import CheckResult
from ..._execution.checking import checking, titled
from ..._execution.leaves import Selectors, same_bits
from ..._execution.prepare import Request
from ..._execution.runs import call
from .agreement import Disagreement, find_disagreement
from .arrangements import STATE, chunked, whole
from .batch import Batch
from .dependence import first_probe
from .reports import disagreement_failure
from .setup import Subject, read

_ORDINALS = ("first", "second", "third")
_UNEVEN = (3, 5, 1, 2, 7)  # times a factor, for long sequences
_STATELESS = "The step gives the same results without its state. Is a misspelt keyword swallowed by **kwargs?"


def check_incremental(
    step: Callable[..., Any],
    full: Callable[..., Any],
    args: Any,
    *,
    axis: int | Sequence[int | None] = 1,
    out_axis: int | None = None,
    state: Any = None,
    chunks: Sequence[int] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    grads: bool | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> CheckResult:
    """Check that a cached or recurrent step, run chunk by chunk, gives the outputs of the full pass.

        def step(cache, ids):
            result = model(ids, cache=cache, use_cache=True)
            return result.cache, result.logits

        check_incremental(step, lambda ids: model(ids).logits, ids)

    Args:
        step: Called as `step(state, *chunk)`, and returns `(state, output)`. It may change the state in place.
        full: The pass over whole sequences, which is called as `full(*args)`.
        args: A batch of whole sequences, of floats or token ids, as a tuple or one array.
        axis: The axis of positions: an int, or an int or None for each argument. Rows are on axis 0.
        out_axis: The axis of positions in the outputs. By default it is the first int in `axis`.
        state: The state before the first chunk. Each run gets it as it is now.
        chunks: The sizes of the chunks. By default three schedules are tried: one position at a time, a long first
            chunk and then single positions, and uneven chunks.
        kwargs: Keyword arguments for each call. An array with the rows and positions of the sequences is one too.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        grads: True checks gradients too, as `wrt` does. By default they are left out, since caches are for inference.
        seed: The seed of the changed values and of the cotangents.
        err_msg: Text for the first line of a failure.

    Returns:
        The outputs that were checked, "gradients" if those were, and what was left out.
    """
    __tracebackhide__ = True
    grads = checked_grads(grads, wrt) or wrt is not None
    seed, title = checked_int("seed", seed, 0), titled("check_incremental", err_msg)
    if not callable(step):
        raise TypeError(f"step must be a function, not {type(step).__name__}")
    request = Request.of(full, args, kwargs, wrt, outputs)
    request = replace(request, kwargs={**request.kwargs, STATE: state}, held=(step,))
    with checking(title):
        subject = read(title, request, axis, out_axis, grads, seed)
        schedules = _schedules(subject, chunks)
        batch = replace(subject.batch.checking(_shared_inputs(subject.batch)), arrange=whole)
        stepped = [replace(batch, arrange=functools.partial(chunked, sizes)) for sizes in schedules]
        for index, ours in enumerate(stepped):
            if found := find_disagreement(subject, ours, batch, shifts=False):
                causes = _causes(found, batch, schedules, index)
                raise disagreement_failure(subject, found, (ours, batch), _place(found, schedules[index]), causes)
        first_probe(subject, batch)  # which requires results that depend on the sequences
        if _ignores_state(batch, schedules[0]):
            raise subject.inconclusive(
                "the step gives the same results without its state, and so does the full pass, so no cache is tested"
            )
        return subject.result()


def _schedules(subject: Subject, chunks: Any) -> list[list[int]]:
    length = subject.batch.length
    if chunks is not None:
        if not isinstance(chunks, list | tuple):
            raise TypeError(f"chunks must be a list of sizes, such as [5, 1, 1], not {chunks!r}")
        sizes = [checked_int("each of chunks", size, 1) for size in chunks]
        if sum(sizes) != length:
            raise ValueError(f"chunks add up to {sum(sizes)} positions, and the sequences have {length}")
        if len(sizes) == 1:
            raise subject.inconclusive("a single chunk never uses the state; give two or more")
        return [sizes]
    prompt, factor = max(1, 2 * length // 3), 1 + length // 64
    ends = itertools.accumulate(size * factor if size > 1 else 1 for size in itertools.cycle(_UNEVEN))
    inner = list(itertools.takewhile(lambda end: end < length, ends)) if length > 4 else [max(1, length - 2)]
    found = [[1] * length, [prompt, *[1] * (length - prompt)], np.diff([0, *inner, length]).tolist()]
    return [sizes for index, sizes in enumerate(found) if sizes not in found[:index]]


def _shared_inputs(batch: Batch) -> set[str]:
    """The checked inputs that both functions get. Each JAX module among them has its own copy of the parameters."""
    shared = (x for x in batch.inputs if x.checked and not x.name.startswith(f"kwargs[{STATE!r}]"))
    return {x.name for x in shared if batch.framework == "torch" or x.name.startswith(("args[", "kwargs["))}


def _ignores_state(batch: Batch, sizes: Sequence[int]) -> bool:
    """Whether the last chunk's outputs stay as they are when all earlier positions change."""
    last = np.broadcast_to(np.arange(batch.length) >= batch.length - sizes[-1], batch.real.shape)
    ours = replace(batch, arrange=functools.partial(chunked, sizes))
    before, after = call(ours), attempt(call, ours.changed(~last, batch.other_values(0, 1.0)))
    if isinstance(after, Unsupported):
        return False
    results, changed = before.outputs | before.integers, after.outputs | after.integers
    return all(same_bits(*(side[n].values[batch.entries(last, n)] for side in (results, changed))) for n in results)


def _place(found: Disagreement, sizes: Sequence[int]) -> str:
    schedule = f"chunks of {', '.join(map(str, sizes[:6]))}{', ...' * (len(sizes) > 6)}"
    if not found.places or (position := found.places[0][1]) is None:
        return f"{found.key} is wrong after {schedule}"
    index, offset = _chunk_of(position, sizes)
    chunk = f"the {_ORDINALS[index]} chunk" if index < len(_ORDINALS) else f"chunk {index + 1}"
    return f"first wrong at position {position}, {'in' if offset else 'the first of'} {chunk} ({schedule})"


def _chunk_of(position: int, sizes: Sequence[int]) -> tuple[int, int]:
    index = int(np.searchsorted(np.cumsum(sizes), position, side="right"))
    return index, position - sum(sizes[:index])


def _causes(found: Disagreement, batch: Batch, schedules: Sequence[Sequence[int]], failed: int) -> list[str]:
    sizes = schedules[failed]
    if _ignores_state(batch, sizes):
        return [_STATELESS]
    if found.key.is_derivative or not found.places or (position := found.places[0][1]) is None:
        return []
    index, _ = _chunk_of(position, sizes)
    if not index:
        return ["The state plays no part yet. Is the first state wrong, or does the full pass see later positions?"]
    if sizes[index] > 1 and failed:
        return [
            "It is wrong only in chunks of several positions. Is the causal mask aligned to the top left, where it"
            " must end at the bottom right? Is the state advanced by one position for the whole chunk?"
        ]
    if failed:
        return ["One position at a time is right. Is the state that a long chunk leaves wrong, or its length?"]
    if index > 1:
        return [
            f"The first {position} positions are right. Is {position} the length of a window or of a ring buffer,"
            " which the two passes apply differently?"
        ]
    return ["It is wrong as soon as there is a state. Is a position offset forgotten, or part of the state lost?"]
