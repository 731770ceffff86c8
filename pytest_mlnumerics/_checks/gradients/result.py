"""Ends a gradient check: a failure gets its circumstances and its hints, and a pass its figures."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..._compare.margin import Margin
from ..._core.dtypes import widen
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Finding, Location, Stop
from ..._core.keys import Key, Kind
from ..._core.messages import Message
from ..._core.results import CheckResult
from ..._locating.origins import began_at
from ..._report.conclusion import conclude
from ..._report.words.gradients import Derivative, Undecided
from ..._run.cotangents import cotangents_of
from ..._run.leaves import Leaf
from ..._run.runner import execute
from ..._run.runs import Results
from .one_derivative import Sharpness
from .orders import GradientCheck

# A matrix counts as symmetric if it is so to within this many eps of its largest element.
SYMMETRY_EPS = 16


@dataclass(frozen=True)
class GradResult(CheckResult):
    """What a gradient check covered, and how sharply.

        assert check_grads(torch.tanh, x).resolution < 1e-3

    Attributes:
        checked: The gradients, named as the other checks name them.
        skipped: What was left out, each with its reason.
        arguments: The names of the arguments and parameters whose gradients were checked.
        order: The highest order.
        modes: "fwd", "rev", and chains such as "fwd of rev".
        dtype: The dtype in which the finite differences were taken.
        resolution: The smallest relative error of a whole derivative that the check could have seen.
    """

    arguments: tuple[str, ...]
    order: int
    modes: tuple[str, ...]
    dtype: str
    resolution: float


def run_and_explain(check: GradientCheck, first: Results) -> Sharpness:
    __tracebackhide__ = True
    try:
        return check.run(first)
    except Stop as stop:
        failure = stop.finding
    if failure.is_wrong or failure.says(Undecided.INFINITE_OUTPUT) or failure.says(Undecided.INFINITE_SLOPE):
        check.report.location = Location(_origin_of_nan(first))
    raise Stop(_explained(failure, check, first) if failure.is_wrong else failure)


def conclude_gradients(check: GradientCheck, first: Results, sharpness: Sharpness) -> GradResult:
    __tracebackhide__ = True
    arguments = tuple(leaf.name for leaf in first.run.program.inputs if leaf.checked)
    check.report.checked += [Key(Kind.GRADIENT, name) for name in arguments]
    check.report.margin = Margin(used=check.used, tolerance="its measured tolerance")
    result = conclude(check.policy, check.report)
    modes = tuple(" of ".join(chain) for chain in check.checked_chains)
    return GradResult(
        result.checked, result.skipped, arguments, check.order, modes, sharpness.dtype.name, sharpness.resolution
    )


def _explained(failure: Finding, check: GradientCheck, first: Results) -> Finding:
    problem, notes = failure.problem, list(failure.notes)
    if failure.reason is not None:
        mode = failure.reason.facts["mode"]
        modes = (mode, *check.chain)
        problem = Derivative.WITH_ORDER(problem=problem, mode=mode, modes=modes, order=len(modes))

    if len(first.floating_outputs) > 1:
        if check.detached:
            notes.append(Derivative.DETACHED(names=check.detached))
        elif failure.says(Derivative.GIVES_ZERO):
            notes.append(Derivative.MAYBE_DETACHED())
    for leaf in first.run.program.inputs:
        if failure.says(Derivative.WRONG) and failure.key == Key(Kind.GRADIENT, leaf.name) and _is_symmetric(leaf):
            notes.append(Derivative.SYMMETRIC(name=leaf.name))
    return replace(failure, problem=problem, notes=tuple(notes), reason=None)


def _origin_of_nan(first: Results) -> Message | None:
    """Where a NaN or an infinity began, if an output or a gradient has one. An output of -inf is a mask."""
    for name, output in first.floating_outputs.items():
        is_masked = output.values == -np.inf
        if not (np.isfinite(output.values) | is_masked).all():
            return began_at(first.run, Key(Kind.OUTPUT, name), is_masked)

    run = first.run.with_cotangents(cotangents_of(first.floating_outputs, 0))
    try:
        backward = attempt(execute, run)
    except Stop:  # a malformed gradient, which is the failure that is being reported
        return None
    if not isinstance(backward, Unsupported):
        for key, gradient in backward.derivatives.items():
            if not np.isfinite(gradient.values).all():
                return began_at(run, key)
    return None


def _is_symmetric(leaf: Leaf) -> bool:
    values = widen(leaf.values)
    if values.ndim < 2 or not 1 < values.shape[-1] == values.shape[-2]:
        return False
    asymmetry = np.abs(values - values.swapaxes(-1, -2).conj()).max()
    return bool(asymmetry <= SYMMETRY_EPS * leaf.dtype.eps * np.abs(values).max())
