"""`check_finite`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._compare.margin import Margin
from .._core import scope
from .._core.exceptions import described
from .._execution.checking import checking, counted
from .._execution.cotangents import cotangents_of
from .._execution.keys import Key, Kind
from .._execution.leaves import Leaf, Selectors
from .._execution.plan import Plan, make_plan
from .._execution.prepare import Request
from .._execution.runs import backward
from .._locating.origins import began_at


def check_finite(
    f: Callable[..., Any],
    args: Any,
    *,
    grads: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
) -> None:
    """Check that every output and gradient is finite, and name the line at which a NaN or an infinity began.

        check_finite(model, (tokens, mask))

    `grads=None` checks the gradients if there are any. True insists, and False leaves them out.
    """
    __tracebackhide__ = True
    if grads not in (None, True, False):
        raise TypeError(f"grads must be None, True or False, not {grads!r}")
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking("check_finite"):
        plan = make_plan(request)
        if not plan.first.outputs:
            raise ValueError("check_finite: f returns no floating array; return its results, even in-place ones")
        _require_finite(plan, plan.first.outputs, {})
        lacking = _check_gradients(plan) if grads is not False else None
        if lacking and grads:
            raise ValueError(f"grads=True, but {lacking}")
        counted(plan.skipped | ({"gradients": lacking} if lacking else {}))


def _check_gradients(plan: Plan) -> str | None:
    """Return why there are none, if so."""
    __tracebackhide__ = True
    program = plan.program
    if not program.checked or not program.autodiff.differentiates:
        return "there is nothing to differentiate in torch or JAX"
    cotangents = cotangents_of(plan.first.outputs)
    try:
        run = backward(program, cotangents)
    except Exception as error:
        if not program.autodiff.lacks_mode(error):
            raise
        return f"f is not differentiable ({described(error)})"
    _require_finite(plan, run.gradients, cotangents)
    return None if run.differentiable else "no output has a gradient"


def _require_finite(plan: Plan, results: Mapping[str, Leaf], cotangents: Mapping[str, Any]) -> None:
    __tracebackhide__ = True
    bad = {name: mask for name, leaf in results.items() if (mask := ~np.isfinite(leaf.values)).any()}
    if not bad:
        return
    name, mask = next(iter(bad.items()))
    nans, origin = (
        int(np.isnan(results[name].values).sum()),
        began_at(plan.program, Key(Kind.GRADIENT if cotangents else Kind.OUTPUT, name), cotangents),
    )
    counts = " and ".join(
        f"{count:,} {what}" for count, what in ((nans, "NaN"), (mask.sum() - nans, "infinite")) if count
    )
    first = list(map(int, np.argwhere(mask)[0]))
    result = f"the gradient of {name}" if cotangents else name
    lines = [
        f"check_finite: {result} has {counts} of {mask.size:,} elements, first at {first}",
        f"began at: {origin.text}",
    ]
    lines += [f"{len(bad) - 1} more results are not finite"] if len(bad) > 1 else []
    if scope.current.recording:
        scope.current.record("check_finite", Margin(failed=True, place={"began_at": origin.text}))
    raise AssertionError("\n  ".join(lines))
