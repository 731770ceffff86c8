"""`check_causal`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.arguments import checked_grads, checked_int
from ..._core.dtypes import Array
from ..._core.results import CheckResult
from ..._execution.checking import checking, titled
from ..._execution.leaves import Selectors
from ..._execution.prepare import Request
from .arrangements import takes, whole
from .batch import Batch
from .dependence import Leak, find_leak, first_probe
from .probes import Probe
from .reports import leak_failure
from .setup import Subject, read

# A leak from one position to the one before shows only if the sequence is cut just there. Each row of a call can have
# its own cut, so short rows are repeated, until a call is as large as one on rows of this length.
_FULL_LENGTH = 2048
_MOST_ELEMENTS = 1 << 23  # of the outputs of a call on repeated rows
_PROBES = 10  # each takes a forward and a backward pass


def check_causal(
    f: Callable[..., Any],
    args: Any,
    *,
    axis: int | Sequence[int | None] = 1,
    out_axis: int | None = None,
    window: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    grads: bool | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> CheckResult:
    """Check that no output or gradient links a position to a later one.

        check_causal(lambda ids: model(ids).logits, torch.randint(100, (2, 32)))

    Args:
        f: The function or module under test, which is called as `f(*args)`.
        args: A batch of whole sequences, of floats or token ids, as a tuple or one array.
        axis: The axis of positions: an int, or an int or None for each argument. Rows are on axis 0.
        out_axis: The axis of positions in the outputs. By default it is the first int in `axis`.
        window: If given, a position may not see one that is this many or more earlier either.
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
    grads, seed, title = checked_grads(grads, wrt), checked_int("seed", seed, 0), titled("check_causal", err_msg)
    window = None if window is None else checked_int("window", window, 1)
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking(title):
        subject = read(title, request, axis, out_axis, grads, seed)
        batch = subject.batch = _without_pooled(subject)
        if window is not None and window >= batch.length:
            raise subject.inconclusive(f"a window of {window} hides nothing in {batch.length} positions; use more")
        probe = first_probe(subject, replace(batch, arrange=whole))
        leak = _leak(subject, probe, window, _repeats(subject, probe.batch))
        # A statistic over the batch lets rows see each other, so that only a cut which all rows share can judge.
        if leak and leak.probe.batch.rows > 1:
            row = np.argwhere(leak.first_seer())[0, 0]
            shared = probe.at(leak.probe.changed[row], leak.probe.observed[row])
            leak = find_leak(subject, [shared]) or _leak(subject, probe, window, None)
        if leak:
            raise leak_failure(subject, leak, *_described(leak, window))
        return subject.result()


def _without_pooled(subject: Subject) -> Batch:
    out_axes = {name: axis for name, axis in subject.batch.out_axes.items() if axis is not None}
    if pooled := [name for name in subject.batch.out_axes if name not in out_axes]:
        if not out_axes:
            raise ValueError(f"{subject.title}: no output has positions, so none can see a later one; pass out_axis=")
        subject.skipped["pooled outputs"] = f"{', '.join(pooled[:3])}: no positions; select with outputs="
    return replace(subject.batch, out_axes=out_axes)


def _repeats(subject: Subject, batch: Batch) -> int | None:
    """How often the rows may be repeated in one call. None if all rows must share a cut."""
    if not batch.has_rows:
        return None
    wanted = min(_FULL_LENGTH // batch.length, _MOST_ELEMENTS // subject.size, math.ceil(batch.length / batch.rows))
    if wanted <= 1:
        return 1
    return wanted if takes(batch.with_rows(np.tile(np.arange(batch.rows), 2))) else 1


def _leak(subject: Subject, probe: Probe, window: int | None, repeats: int | None) -> Leak | None:
    __tracebackhide__ = True
    probe = probe.with_rows(np.tile(np.arange(probe.batch.rows), repeats)) if repeats else probe
    (rows, length), rng = probe.batch.real.shape, np.random.default_rng(subject.seed)
    positions, each, for_window = np.arange(length), rows if repeats else 1, _PROBES // 3 if window else 0

    def by_probe(cuts: Sequence[int]) -> list[Array]:
        return [np.resize(cuts[start : start + each], rows)[:, None] for start in range(0, len(cuts), each)]

    cuts = _cuts(length - 1, (_PROBES - for_window) * each, rng)
    probes = [probe.at(positions >= cut, positions < cut) for cut in by_probe(cuts)]
    if window:
        starts = by_probe(_cuts(length - window, for_window * each, rng))
        for index, cut in enumerate(starts):  # in turn with the others, of which gradients may try only the first
            probes.insert(2 * index + 1, probe.at(positions < cut, positions >= cut + window - 1))
    if len(cuts) < length - 1:
        why = f"{len(cuts)} of {length - 1} were tried, block boundaries first; use more rows or shorter ones"
        subject.skipped["some cuts between past and future"] = why
    return find_leak(subject, probes, has_separate_rows=probe.batch.has_rows)


def _cuts(last: int, count: int, rng: np.random.Generator) -> list[int]:
    """Up to `count` of the numbers from 1 to `last`: the ends, the boundaries of blocks, and some at random."""
    every = np.arange(1, last + 1)
    first_boundaries = [cut for cut in (64, 128, 32, 16, 256, 512, 1024, 8) if cut <= last]
    roundest = every[np.argsort(-(every & -every), kind="stable")].tolist()
    chosen = list(dict.fromkeys([1, last, *first_boundaries, *roundest]))[: count - count // 8]
    return list(dict.fromkeys([*chosen, *rng.permutation(every).tolist()]))[:count]


def _described(leak: Leak, window: int | None) -> tuple[str, list[str]]:
    positions, observed = np.arange(leak.probe.batch.length), leak.first_seer()
    if window and leak.probe.changed[observed.any(axis=1)][0, 0]:
        seer = int(np.argwhere(observed)[0, 1])
        seen = int(np.argwhere(leak.nearest_seen(positions <= seer - window, observed))[0, 1])
        is_far = leak.shows(positions < seen, observed)
        cause = "Is the window applied at all?" if is_far else "Is the window off by one?"
        place = f"position {seer} depends on position {seen}, which is {seer - seen} earlier, with a window of {window}"
        return place, [cause]
    if leak.shows(positions > 0, first := observed.any(axis=1, keepdims=True) & (positions == 0)):
        observed = first
    row, seer = np.argwhere(observed)[0]
    other_row, seen = np.argwhere(leak.nearest_seen(positions > seer, observed))[0]
    place = f"position {seer} depends on position {seen}" + " of another row" * bool(row != other_row)
    if leak.shows(positions > max(seen, (seer + positions.size) // 2), observed):
        return place, [
            "It sees far ahead. Is the mask missing, or applied after the softmax?"
            " Is a statistic or a scale taken over time?"
        ]
    if seer > 0 and not leak.shows(positions >= seer, positions < seer):
        return place, ["Earlier positions see no later one. Is the mask wrong at the boundary of a block?"]
    return place, ["It sees only a little ahead. Is a mask off by one, or a convolution padded on both sides?"]
