"""Words a failed gradient check, with the hints that its circumstances give."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..._core.dtypes import widen
from ..._core.exceptions import Unsupported, attempt
from ..._execution.cotangents import cotangents_of
from ..._execution.keys import Key, Kind
from ..._execution.leaves import Leaf
from ..._execution.plan import Plan
from ..._execution.runs import backward
from ..._judging.wording import precision_hint
from ..._locating.origins import began_at
from .failures import CannotTell, WrongDerivative
from .orders import MODES, GradientCheck


def nan_origin(plan: Plan) -> str | None:
    """Where a NaN or an infinity began, if an output or a gradient has one. An output of -inf is a mask."""
    program, outputs = plan.program, plan.first.outputs
    for name, y in outputs.items():
        if not (np.isfinite(y.values) | (masked := y.values == -np.inf)).all():
            return began_at(program, Key(Kind.OUTPUT, name), {}, masked).text
    run = attempt(backward, program, cotangents := cotangents_of(outputs, 0))
    for name, gradient in () if isinstance(run, Unsupported) else run.gradients.items():
        if not np.isfinite(gradient.values).all():
            return began_at(program, Key(Kind.GRADIENT, name), cotangents).text
    return None


def wrong(title: str, failure: WrongDerivative, plan: Plan, check: GradientCheck, origin: str | None) -> str:
    headline, lines = failure.headline, [*failure.lines, *precision_hint(failure.explained_by)]
    if failure.mode:
        path = " of ".join((failure.mode, *check.chain))
        headline += f", in {MODES[failure.mode]} mode ({path}), at order {len(check.chain) + 1}"
    if len(plan.first.outputs) > 1 and (check.detached or failure.is_zero):
        which = f"{', '.join(check.detached[:4])} has no gradient" if check.detached else "An output may be detached"
        lines.append(f"{which}. If that is meant, pick the others with outputs=.")
    for leaf in (x for index, x in enumerate(plan.program.inputs) if index == failure.index and _is_symmetric(x)):
        lines.append(
            f"{leaf.name} is symmetric. If f reads one triangle, as cholesky and eigh do, its gradient holds only for"
            " symmetric changes: check lambda a: f((a + a.mT.conj()) / 2)."
        )
    return "\n  ".join([f"{title}: {headline}", *lines, *([f"began at: {origin}"] if origin else [])])


def inconclusive(title: str, doubt: CannotTell, skipped: Mapping[str, str], origin: str | None) -> str:
    lines = [f"began at: {origin}"] if origin else []
    lines += [f"Left out: {what}, as {why}." for what, why in skipped.items()]
    return "\n  ".join([f"{title} is inconclusive: {doubt.reason}.", *lines])


def _is_symmetric(leaf: Leaf) -> bool:
    values = widen(leaf.values)
    if values.ndim < 2 or not 1 < values.shape[-1] == values.shape[-2]:
        return False
    return bool(np.abs(values - values.swapaxes(-1, -2).conj()).max() <= 16 * leaf.dtype.eps * np.abs(values).max())
