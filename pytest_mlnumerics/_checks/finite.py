"""`check_finite`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._compare.margin import Margin
from .._core import scope
from .._core.arguments import checked_grads, checked_int
from .._execution.checking import checking, counted, titled
from .._execution.cotangents import cotangents_of
from .._execution.keys import Kind, Results, keyed
from .._execution.leaves import Leaf, Selectors
from .._execution.plan import make_plan
from .._execution.prepare import Request
from .._execution.program import Program
from .._execution.runs import backward_if_any
from .._judging import wording
from .._judging.backward import broken_form
from .._locating.origins import began_at


@dataclass(frozen=True)
class FiniteResult:
    """What `check_finite` covered.

        assert "gradient of args[0]" in check_finite(torch.tanh, x).checked

    Attributes:
        checked: The outputs and gradients that are finite.
        skipped: What was left out, each with its reason.
    """

    checked: tuple[str, ...]
    skipped: Mapping[str, str]


def check_finite(
    f: Callable[..., Any],
    args: Any,
    *,
    grads: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> FiniteResult:
    """Check that every output and gradient is finite, and name the line at which a NaN or an infinity began.

        check_finite(model, (tokens, mask))

    Args:
        f: The function or module under test.
        args: Its arguments, as a tuple of arrays or trees, or one array.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        kwargs: Its keyword arguments, which are treated like `args`.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        seed: The seed of the cotangents.
        err_msg: Text for the first line of a failure.

    Returns:
        A `FiniteResult`.
    """
    __tracebackhide__ = True
    grads, seed, title = checked_grads(grads, wrt), checked_int("seed", seed, 0), titled("check_finite", err_msg)
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking(title):
        plan = make_plan(request)
        if not plan.first.outputs:
            raise ValueError(f"{title}: f returns no floating array; return its results, even in-place ones")
        checked, skipped = list(keyed(Kind.OUTPUT, plan.first.outputs)), {} if grads is False else plan.skipped
        _require_finite(title, plan.program, keyed(Kind.OUTPUT, plan.first.outputs), {})
        if grads is not False:
            cotangents = cotangents_of(plan.first.outputs, seed)
            if isinstance(run := backward_if_any(plan.program, cotangents), str):
                if grads:
                    raise ValueError(f"grads=True, but {run}")
                skipped = skipped | {"gradients": f"{run}; pass grads=False if that is meant"}
            else:
                checked += keyed(Kind.GRADIENT, run.gradients)
                _require_finite(title, plan.program, keyed(Kind.GRADIENT, run.gradients), cotangents)
                if broken := broken_form(plan.program, cotangents, run):
                    raise AssertionError(f"{title}: {wording.broken_form(*broken)}")
        return FiniteResult(tuple(map(str, checked)), counted(skipped))


def _require_finite(title: str, program: Program, results: Results, cotangents: Mapping[str, Leaf]) -> None:
    __tracebackhide__ = True
    bad = {key: mask for key, leaf in results.items() if (mask := ~np.isfinite(leaf.values)).any()}
    if not bad:
        return
    key, mask = next(iter(bad.items()))
    nans, origin = int(np.isnan(results[key].values).sum()), began_at(program, key, cotangents)
    counts = " and ".join(
        f"{count:,} {what}" for count, what in ((nans, "NaN"), (mask.sum() - nans, "infinite")) if count
    )
    first = list(map(int, np.argwhere(mask)[0]))
    lines = [
        f"{title}: {'the ' * key.is_derivative}{key} has {counts} of {mask.size:,} elements, first at {first}",
        f"began at: {origin.text}",
    ]
    lines += [f"{len(bad) - 1} more results are not finite"] if len(bad) > 1 else []
    if scope.current.recording:
        scope.current.record("check_finite", Margin(failed=True, place={"began_at": origin.text}))
    raise AssertionError("\n  ".join(lines))
