"""Large values may overflow a reference too. An op is judged only where they do not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._core.exceptions import Unsupported, attempt
from .._run.checking import running_check
from .._run.cotangents import cotangents_of
from .._run.derivatives import try_derivative
from .._run.elements import non_finite_positions
from .._run.leaves import Leaf
from .._run.plan import make_plan
from .._run.prepare import CallStyle, Request
from .._run.runs import Results


def where_reference_is_finite(call: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The arguments of `check_reference`: as they are, without gradients, or None if the outputs overflow."""
    request = Request.of(call["reference"], call["args"], call.get("kwargs"), call.get("wrt"), call.get("outputs"))
    framework = call.get("reference_in")
    with running_check("op_suite"):
        plan = attempt(make_plan, request, framework and CallStyle(framework, convert=True, device="cpu"))
        if isinstance(plan, Unsupported) or not _are_finite(plan.first.values()):
            return None
        if call.get("grads") is False:
            return call
        cotangents = cotangents_of(plan.first.floating_outputs, call.get("seed", 0))
        backward = attempt(try_derivative, plan.first.run.with_cotangents(cotangents))
    if isinstance(backward, Results) and not _are_finite(backward.derivatives.values()):
        return {**call, "grads": False, "wrt": None}
    return call


def _are_finite(leaves: Iterable[Leaf]) -> bool:
    return not any(non_finite_positions(leaf).size for leaf in leaves if leaf.dtype.inexact)
