"""`check_causal`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.arguments import checked_int
from ..._core.dtypes import Array
from ..._core.findings import Finding, Stop, inconclusive
from ..._core.messages import Message
from ..._core.results import CheckResult
from ..._judge.policy import make_policy
from ..._report.conclusion import checking
from ..._report.text import word
from ..._report.words.sequences import Cause, Place, Untestable
from ..._report.words.skips import Part, Why
from ..._run.leaves import Selectors
from ..._run.prepare import Request
from .arrangements import takes, whole
from .batch import Batch
from .dependence import Locator, find_leak, first_probe
from .failures import stop_at_leak
from .mixing import require_mixing
from .probes import Probe
from .subject import Subject, read
from .windows import require_reach

# A leak from one position to the one before shows only if the sequence is cut just there. Each row of a call can have
# its own cut, so short rows are repeated, until a call is as large as one on rows of this length.
FULL_LENGTH = 2048
# Rows are not repeated past this many elements in the outputs of a call.
MAX_ELEMENTS = 1 << 23
# Up to this length every cut is tried.
EXHAUSTIVE_LENGTH = 512
# Beyond it there are only this many probes, each of which takes a forward and a backward pass.
MAX_PROBES = 10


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
    precision: Any = None,
    formula_rtol: float | None = None,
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
        window: If given, a position sees those up to `window - 1` earlier, and no others.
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
        "check_causal", err_msg=err_msg, seed=seed, grads=grads, wrt=wrt, precision=precision, formula_rtol=formula_rtol
    )
    window = None if window is None else checked_int("window", window, 1)
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking(policy) as report:
        subject = read(request, axis, out_axis, policy, report, is_cut=False)
        batch = subject.batch = _without_pooled(subject)
        if window is not None and window >= batch.length:
            raise Stop(inconclusive(Untestable.LONG_WINDOW(window=window, length=batch.length)))

        probe = first_probe(subject, replace(batch, arrange=whole))
        leak = _leak_across_cuts(subject, probe, window, _repeats(subject, probe.batch))
        if leak is not None:
            leak = _with_a_shared_cut(subject, probe, window, *leak)
        if leak is not None:
            finding, locator = leak
            place, cause = _described(locator, window)
            stop_at_leak(subject, finding, locator, place, [cause])
        require_mixing(subject)
        if window is not None:
            require_reach(subject, probe, window)
        return subject.conclude()


def _without_pooled(subject: Subject) -> Batch:
    layouts = {name: layout for name, layout in subject.batch.layouts.items() if layout.positions}
    if not layouts:
        title = word(subject.policy.title)
        raise ValueError(f"{title}: no output has positions, so none can see a later one; pass out_axis=")
    if pooled := [name for name in subject.batch.layouts if name not in layouts]:
        subject.report.skip(Part.POOLED_OUTPUTS(), Why.NO_POSITIONS(names=pooled))
    return replace(subject.batch, layouts=layouts)


def _repeats(subject: Subject, batch: Batch) -> int | None:
    """How often the rows may be repeated in one call. None if all rows must share a cut."""
    if not batch.has_rows:
        return None
    wanted = min(FULL_LENGTH // batch.length, MAX_ELEMENTS // subject.size, math.ceil(batch.length / batch.rows))
    if wanted > 1 and takes(batch.with_rows(np.tile(np.arange(batch.rows), 2))):
        return wanted
    return 1


def _with_a_shared_cut(
    subject: Subject, probe: Probe, window: int | None, finding: Finding, locator: Locator
) -> tuple[Finding, Locator] | None:
    """A statistic over the batch lets rows see each other, so only a cut that all rows share can confirm a leak."""
    __tracebackhide__ = True
    if locator.probe.batch.rows == 1:
        return finding, locator
    row = np.argwhere(locator.first_affected_position())[0, 0]
    shared = probe.at(locator.probe.changed[row], locator.probe.observed[row])
    return find_leak(subject, [shared]) or _leak_across_cuts(subject, probe, window, None)


def _leak_across_cuts(
    subject: Subject, probe: Probe, window: int | None, repeats: int | None
) -> tuple[Finding, Locator] | None:
    __tracebackhide__ = True
    cuts_per_probe = 1
    if repeats:
        probe = probe.with_rows(np.tile(np.arange(probe.batch.rows), repeats))
        cuts_per_probe = probe.batch.rows
    rows, length = probe.batch.real.shape
    positions, rng = np.arange(length), np.random.default_rng(subject.policy.seed)

    def by_probe(cuts: Sequence[int]) -> list[Array]:
        """For each probe, a column with the cut of each row."""
        starts = range(0, len(cuts), cuts_per_probe)
        return [np.resize(cuts[start : start + cuts_per_probe], rows)[:, None] for start in starts]

    window_probes = MAX_PROBES // 3 if window else 0
    future_probes = MAX_PROBES - window_probes
    if length <= EXHAUSTIVE_LENGTH:
        future_probes = window_probes = length
    cuts = _cuts(length - 1, future_probes * cuts_per_probe, rng)
    probes = [probe.at(positions >= cut, positions < cut) for cut in by_probe(cuts)]
    if window:
        # These take turns with the others, of which gradients may try only the first few.
        for index, cut in enumerate(by_probe(_cuts(length - window, window_probes * cuts_per_probe, rng))):
            probes.insert(2 * index + 1, probe.at(positions < cut, positions >= cut + window - 1))
    if len(cuts) < length - 1:
        subject.report.skip(Part.SOME_CUTS(), Why.TOO_MANY_CUTS(tried=len(cuts), total=length - 1))
    return find_leak(subject, probes, has_separate_rows=probe.batch.has_rows, tries_all=length <= EXHAUSTIVE_LENGTH)


def _cuts(last: int, count: int, rng: np.random.Generator) -> list[int]:
    """Up to `count` of the numbers from 1 to `last`: the ends, the boundaries of blocks, and some at random."""
    every = np.arange(1, last + 1)
    first_boundaries = [cut for cut in (64, 128, 32, 16, 256, 512, 1024, 8) if cut <= last]
    roundest = every[np.argsort(-(every & -every), kind="stable")].tolist()
    chosen = list(dict.fromkeys([1, last, *first_boundaries, *roundest]))[: count - count // 8]
    return list(dict.fromkeys([*chosen, *rng.permutation(every).tolist()]))[:count]


def _described(locator: Locator, window: int | None) -> tuple[Message, Message]:
    """The two positions of a leak, and its likely cause."""
    positions, observed = np.arange(locator.probe.batch.length), locator.first_affected_position()
    in_affected_row = observed.any(axis=1, keepdims=True)
    if window and (locator.probe.changed & in_affected_row)[:, 0].any():  # the past was changed
        return _described_for_window(locator, observed, window)

    if locator.shows(positions > 0, in_affected_row & (positions == 0)):
        observed = in_affected_row & (positions == 0)
    row, position = np.argwhere(observed)[0]
    seen_row, seen = np.argwhere(locator.nearest_seen_position(positions > position, observed))[0]
    wording = Place.SEES_FUTURE if row == seen_row else Place.SEES_OTHER_ROW
    place = wording(position=position, seen=seen)

    if locator.shows(positions > max(seen, (position + positions.size) // 2), observed):
        return place, Cause.SEES_FAR()
    if position > 0 and not locator.shows(positions >= position, positions < position):
        return place, Cause.BLOCK_BOUNDARY()
    return place, Cause.SEES_NEAR()


def _described_for_window(locator: Locator, observed: Array, window: int) -> tuple[Message, Message]:
    positions, position = np.arange(locator.probe.batch.length), int(np.argwhere(observed)[0, 1])
    seen = int(np.argwhere(locator.nearest_seen_position(positions <= position - window, observed))[0, 1])
    place = Place.SEES_PAST_WINDOW(position=position, seen=seen, distance=position - seen, window=window)
    if locator.shows(positions < seen, observed):
        return place, Cause.NO_WINDOW()
    return place, Cause.WINDOW_OFF_BY_ONE()
