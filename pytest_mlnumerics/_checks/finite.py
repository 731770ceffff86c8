"""`check_finite`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.findings import Location, Report, Stop, wrong
from .._core.keys import Key, Kind
from .._core.results import CheckResult
from .._judge.policy import make_policy
from .._locating.origins import began_at
from .._report.conclusion import checking, conclude
from .._report.text import word
from .._report.words.common import Finite
from .._run.cotangents import cotangents_of
from .._run.elements import non_finite_positions
from .._run.leaves import Leaf, Selectors
from .._run.plan import make_plan
from .._run.prepare import Request
from .._run.runs import Run, keyed
from .common.backward import broken_form, gradients_if_wanted


@dataclass(frozen=True)
class FiniteResult(CheckResult):
    """What `check_finite` covered.

        assert "gradient of args[0]" in check_finite(torch.tanh, x).checked

    Attributes:
        checked: The outputs and gradients that are finite.
        skipped: What was left out, each with its reason.
    """


def check_finite(
    f: Callable[..., Any],
    args: Any,
    *,
    grads: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    precision: Any = None,
    formula_rtol: float | None = None,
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
        precision: The dtype that `f` may round to inside, or "tf32".
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
        seed: The seed of the cotangents.
        err_msg: Text for the first line of a failure.

    Returns:
        A `FiniteResult`.
    """
    __tracebackhide__ = True
    policy = make_policy(
        "check_finite", err_msg=err_msg, seed=seed, grads=grads, wrt=wrt, precision=precision, formula_rtol=formula_rtol
    )
    request = Request.of(f, args, kwargs, wrt, outputs).holding_captured_modules()
    with checking(policy) as report:
        plan = make_plan(request)
        floating_outputs = plan.first.floating_outputs
        if not floating_outputs:
            raise ValueError(
                f"{word(policy.title)}: f returns no floating array; return its results, even in-place ones"
            )
        _require_finite(plan.first.run, keyed(Kind.OUTPUT, floating_outputs), report)

        if policy.grads is not False:
            report.skips += plan.skips
        run = plan.first.run.with_cotangents(cotangents_of(floating_outputs, policy.seed))
        if (backward := gradients_if_wanted(run, policy, report)) is not None:
            _require_finite(run, backward.derivatives, report)
            if finding := broken_form(backward, policy, report):
                raise Stop(finding)
        return FiniteResult(**vars(conclude(policy, report)))


def _require_finite(run: Run, leaves: Mapping[Key, Leaf], report: Report) -> None:
    __tracebackhide__ = True
    broken = [key for key, leaf in leaves.items() if non_finite_positions(leaf).size]
    if not broken:
        report.checked += leaves
        return

    key = broken[0]
    leaf, positions = leaves[key], non_finite_positions(leaves[key])
    nans = int(np.isnan(leaf.take(positions)).sum())
    counts = [Finite.NANS(count=nans), Finite.INFINITIES(count=positions.size - nans)]
    index = [int(i) for i in np.unravel_index(positions[0], leaf.shape)]
    problem = Finite.NOT_FINITE(key=key, counts=[x for x in counts if x.facts["count"]], size=leaf.size, index=index)

    report.location = Location(began_at(run, key))
    if len(broken) > 1:
        report.notes.append(Finite.MORE(count=len(broken) - 1))
    raise Stop(wrong(problem, key=key))
