"""`check_grads`, `check_jvp` and `check_vjp`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import _backends
from ..._compare.engine import compare, make_options
from ..._compare.margin import Margin
from ..._compare.report import report
from ..._core import scope
from ..._core.arguments import check_name, checked_int, checked_number
from ..._core.dtypes import as_precision
from ..._core.errors import InconclusiveCheck
from ..._core.exceptions import described, first_supported
from ..._core.tolerances import Amount, checked_amount
from ..._execution.checking import checking, counted
from ..._execution.cotangents import cotangents_of
from ..._execution.keys import Key, Kind
from ..._execution.leaves import Selectors
from ..._execution.plan import Plan, make_plan
from ..._execution.prepare import Request, Way
from ..._execution.program import named_leaves
from ..._execution.runs import backward
from ..._locating.origins import began_at
from .derived import WithRule
from .orders import MODES, GradientCheck, GradResult
from .point import Point
from .rules import CannotTell, Settings, WrongDerivative

OPTIONS = {"order": 1, "modes": None, "atol": None, "rtol": None, "eps": None, "seed": 0, "precision": None}
_UNSET: Any = object()  # so that a marker's options can be the defaults


def check_grads(
    f: Callable[..., Any],
    args: Any,
    order: int = _UNSET,
    modes: Sequence[str] | None = _UNSET,
    atol: Amount = _UNSET,
    rtol: Amount = _UNSET,
    eps: float | None = _UNSET,
    *,
    seed: int = _UNSET,
    precision: Any = _UNSET,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
) -> GradResult:
    """Check the derivatives of a torch or JAX function against finite differences.

        check_grads(Swish.apply, (torch.randn(64, 64, dtype=torch.bfloat16),), order=2)

    It covers every floating leaf of `args` and every trainable parameter, up to `order` (default 1), in each
    of `modes` (default: whichever of "fwd" and "rev" `f` supports). It raises `AssertionError` for a wrong
    derivative, and `InconclusiveCheck` if it cannot tell. A `gradcheck` marker's options replace the defaults.
    """
    __tracebackhide__ = True
    given = {
        "order": order,
        "modes": modes,
        "atol": atol,
        "rtol": rtol,
        "eps": eps,
        "seed": seed,
        "precision": precision,
    }
    options = OPTIONS | scope.current.gradcheck_defaults | {k: v for k, v in given.items() if v is not _UNSET}
    order, modes, settings = checked_options(**options)
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking("check_grads"):
        scope.current.gradient_checks += 1
        plan = _differentiable_plan(request)
        result = _run("check_grads", plan, GradientCheck(settings, order, modes))
        if plan.program.has_aliases:  # gradients that are swapped between two arguments add up to the right one
            apart = _run(
                "check_grads, with equal arguments passed apart",
                plan.unaliased(),
                GradientCheck(settings, order, modes),
            )
            resolution = max(result.resolution, apart.resolution)
            result = replace(apart, resolution=resolution, skipped={**result.skipped, **apart.skipped})
        return replace(result, skipped=counted(result.skipped))


def check_jvp(
    f: Callable[..., Any],
    f_jvp: Callable[..., Any],
    args: Any,
    atol: Amount = None,
    rtol: Amount = None,
    eps: float | None = None,
    err_msg: str = "",
) -> GradResult:
    """Check a hand-written forward rule, `f_jvp(primals, tangents) -> (output, tangent)`."""
    __tracebackhide__ = True
    return _check_rule("fwd", f, f_jvp, args, checked_options(1, None, atol, rtol, eps, 0)[2], err_msg)


def check_vjp(
    f: Callable[..., Any],
    f_vjp: Callable[..., Any],
    args: Any,
    atol: Amount = None,
    rtol: Amount = None,
    eps: float | None = None,
    err_msg: str = "",
) -> GradResult:
    """Check a hand-written reverse rule, `f_vjp(*primals) -> (output, pullback)`."""
    __tracebackhide__ = True
    return _check_rule("rev", f, f_vjp, args, checked_options(1, None, atol, rtol, eps, 0)[2], err_msg)


def checked_options(
    order: Any, modes: Any, atol: Any, rtol: Any, eps: Any, seed: Any, precision: Any = None
) -> tuple[int, tuple[str, ...] | None, Settings]:
    order, seed = checked_int("order", order, 1), checked_int("seed", seed, 0)
    if modes is not None:
        modes = (modes,) if isinstance(modes, str) else tuple(dict.fromkeys(modes))
        if not modes:
            raise ValueError("modes is empty; pass 'fwd', 'rev', both, or None")
        for mode in modes:
            check_name("mode", mode, MODES)
    if eps is not None and not (eps := checked_number("eps", eps)):
        raise ValueError("eps must be above 0; leave it out to have the step chosen")
    rng = np.random.default_rng(seed)
    return (
        order,
        modes,
        Settings(checked_amount("atol", atol), checked_amount("rtol", rtol), eps, rng, as_precision(precision)),
    )


def _check_rule(mode: str, f: Any, rule: Any, args: Any, settings: Settings, err_msg: str) -> GradResult:
    __tracebackhide__ = True
    name, request = "check_vjp" if mode == "rev" else "check_jvp", Request.of(f, args)
    title = f"{err_msg}\n{name}" if err_msg else name

    def with_rule(way: Way) -> tuple[Plan, dict[str, Any]]:
        __tracebackhide__ = True
        plan = make_plan(request, way)
        plan = replace(plan, program=WithRule.of(_with_inputs(plan).program, rule))
        return plan, {name: y.values for name, y in Point(plan.program, None).answer(mode, {}).outputs.items()}

    with checking(name):
        scope.current.gradient_checks += 1
        in_jax = request.framework != "torch" and _backends.installed("jax")
        way = Way(request.framework, numbers=request.framework != "torch", unaliased=True)
        plan, returned = first_supported([way, replace(way, framework="jax", convert=True)][: 1 + in_jax], with_rule)
        result = _run(title, plan, GradientCheck(settings, 1, (mode,)))
        expected = {name: y.values for name, y in plan.first.outputs.items()}
        options = make_options(settings.rtol, settings.atol, check_dtype=False)
        if (comparison := compare(returned, expected, options)).mismatches:
            raise AssertionError(report(comparison, f"{title}: the rule's own output is not f's"))
        return replace(result, skipped=counted(result.skipped))


def _differentiable_plan(request: Request) -> Plan:
    __tracebackhide__ = True
    if request.framework == "torch":
        return _with_inputs(make_plan(request))
    if not _backends.installed("jax"):
        raise TypeError(
            "args hold no torch tensor, so they are for JAX, which is not installed; pass tensors or install it"
        )
    _backends.arrays("jax")  # loads it
    if not any(type(leaf) in (float, complex) for _, leaf in named_leaves(request.args, request.kwargs)):
        return _with_inputs(make_plan(request, Way("jax")))
    try:
        plan = make_plan(request, Way("jax", numbers=True))
        first_supported(MODES, lambda mode: Point(plan.program, None).answer(mode, {}))
        return _with_inputs(plan)
    except Exception as error:  # the Python floats may be settings, which the function cannot take as arrays
        plan = make_plan(request, Way("jax"))
        if not plan.program.checked:
            raise
        why = f"the function cannot take them as arrays ({described(error)})"
        return _with_inputs(replace(plan, skipped=plan.skipped | {"Python floats": why}))


def _with_inputs(plan: Plan) -> Plan:
    if not any(plan.program.inputs[index].values.size for index in plan.program.checked):
        raise ValueError("nothing to differentiate: args hold no floating element, and there is no trainable parameter")
    return plan


def _origin(plan: Plan) -> str | None:
    """Where a NaN or an infinity began, if an output or a gradient has one. An output of -inf is a mask."""
    program, outputs = plan.program, plan.first.outputs
    for name, y in outputs.items():
        if not (np.isfinite(y.values) | (masked := y.values == -np.inf)).all():
            return began_at(program, Key(Kind.OUTPUT, name), {}, masked).text
    cotangents = cotangents_of(outputs)
    with contextlib.suppress(Exception):  # there may be no backward pass
        for name, gradient in backward(program, cotangents).gradients.items():
            if not np.isfinite(gradient.values).all():
                return began_at(program, Key(Kind.GRADIENT, name), cotangents).text
    return None


def _run(title: str, plan: Plan, check: GradientCheck) -> GradResult:
    __tracebackhide__ = True
    running, name = scope.current, title.rpartition("\n")[2].partition(",")[0]
    try:
        result = check.run(plan.program, plan.first)
    except WrongDerivative as error:
        origin = _origin(plan)
        error.lines += (f"began at: {origin}",) if origin else ()
        if running.recording:
            running.record(name, Margin(failed=True, place={"began_at": origin} if origin else None))
        raise AssertionError("\n  ".join([f"{title}: {error.headline}", *error.lines])) from error.__cause__
    except CannotTell as error:
        notes = (f"\n  Left out: {what}, as {why}." for what, why in (plan.skipped | check.skipped).items())
        began = f"\n  began at: {origin}" if "infinite" in str(error) and (origin := _origin(plan)) else ""
        raise InconclusiveCheck(f"{title} is inconclusive: {error}.{began}" + "".join(notes)) from None
    if running.recording:
        running.record(name, Margin(used=check.used, tolerance="its measured tolerance"))
    return replace(result, skipped=plan.skipped | check.skipped)
