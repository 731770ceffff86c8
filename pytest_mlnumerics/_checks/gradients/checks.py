"""`check_grads`, `check_jvp` and `check_vjp`."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import _backends
from ..._compare.engine import compare
from ..._compare.margin import Margin
from ..._compare.options import make_options
from ..._compare.report import report
from ..._core import scope
from ..._core.arguments import check_name, checked_int, checked_number
from ..._core.dtypes import as_precision
from ..._core.errors import InconclusiveCheck, NothingToDifferentiate
from ..._core.exceptions import Unsupported, attempt, first_supported
from ..._core.tolerances import Amount, checked_amount
from ..._execution.checking import checking, counted, titled
from ..._execution.cotangents import cotangents_of
from ..._execution.leaves import Selectors
from ..._execution.plan import Plan, make_plan
from ..._execution.prepare import Request, Way
from ..._execution.program import named_leaves
from ..._execution.runs import differentiate
from .derived import WithRule
from .failures import CannotTell, WrongDerivative
from .orders import MODES, GradientCheck, GradResult
from .report import inconclusive, nan_origin, wrong
from .rules import Settings

OPTIONS = {"order": 1, "modes": None, "atol": None, "rtol": None, "eps": None, "seed": 0, "precision": None}


class _Default(enum.Enum):
    """Stands for the `gradcheck` marker's option, or else for the value in `OPTIONS`."""

    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "default"


_DEFAULT: Any = _Default.DEFAULT


def check_grads(
    f: Callable[..., Any],
    args: Any,
    order: int = _DEFAULT,
    modes: Sequence[str] | None = _DEFAULT,
    atol: Amount = _DEFAULT,
    rtol: Amount = _DEFAULT,
    eps: float | None = _DEFAULT,
    *,
    seed: int = _DEFAULT,
    precision: Any = _DEFAULT,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    err_msg: str = "",
) -> GradResult:
    """Check the derivatives of a torch or JAX function against finite differences, in any dtype.

        check_grads(Swish.apply, (torch.randn(64, 64, dtype=torch.bfloat16),), order=2)

    It covers every floating leaf of `args` and every trainable parameter. A `gradcheck` marker's options replace the
    defaults.

    Args:
        f: The function or module under test.
        args: Its arguments, as a tuple of arrays or trees, or one array.
        order: The highest order of derivative. By default 1.
        modes: Any of "rev" and "fwd". By default reverse mode, and forward mode if `f` supports it.
        atol: An absolute allowance for one element of a derivative, or a `{dtype: number}` mapping. None is needed.
        rtol: A relative one, likewise.
        eps: A fixed step for the finite differences. By default it is chosen.
        seed: The seed of the directions and cotangents.
        precision: The dtype that `f` may round to inside, or "tf32".
        kwargs: Its keyword arguments, which are treated like `args`.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        err_msg: Text for the first line of a failure.

    Returns:
        A `GradResult`.

    Raises:
        AssertionError: If a derivative is wrong.
        InconclusiveCheck: If finite differences cannot tell.
    """
    __tracebackhide__ = True
    order, modes, settings = _options(
        order=order, modes=modes, atol=atol, rtol=rtol, eps=eps, seed=seed, precision=precision
    )
    request, title = Request.of(f, args, kwargs, wrt, outputs), titled("check_grads", err_msg)
    with checking(title):
        scope.current.gradient_checks += 1
        plan = _differentiable_plan(request)
        result = _run("check_grads", title, plan, GradientCheck(settings, order, modes))
        if plan.program.has_aliases:  # gradients that are swapped between two arguments add up to the right one
            title += ", with aliased arguments as separate arrays"
            apart = _run("check_grads", title, plan.unaliased(), GradientCheck(settings, order, modes))
            resolution = max(result.resolution, apart.resolution)
            result = replace(apart, resolution=resolution, skipped={**result.skipped, **apart.skipped})
        return replace(result, skipped=counted(result.skipped))


def check_jvp(
    f: Callable[..., Any],
    f_jvp: Callable[..., Any],
    args: Any,
    atol: Amount = _DEFAULT,
    rtol: Amount = _DEFAULT,
    eps: float | None = _DEFAULT,
    err_msg: str = "",
    *,
    seed: int = _DEFAULT,
    precision: Any = _DEFAULT,
) -> GradResult:
    """Check a hand-written forward rule against finite differences.

        check_jvp(np.sin, lambda xs, ts: (np.sin(xs[0]), np.cos(xs[0]) * ts[0]), (x,))

    Args:
        f: The function or module under test.
        f_jvp: The rule, as `f_jvp(primals, tangents) -> (output, tangent)`.
        args: Its arguments, as a tuple of arrays or trees, or one array.
        atol: An absolute allowance for one element of a derivative, or a `{dtype: number}` mapping. None is needed.
        rtol: A relative one, likewise.
        eps: A fixed step for the finite differences. By default it is chosen.
        err_msg: Text for the first line of a failure.
        seed: The seed of the directions and cotangents.
        precision: The dtype that `f` may round to inside, or "tf32".

    Returns:
        A `GradResult`.

    Raises:
        AssertionError: If a derivative is wrong.
        InconclusiveCheck: If finite differences cannot tell.
    """
    __tracebackhide__ = True
    settings = _options(atol=atol, rtol=rtol, eps=eps, seed=seed, precision=precision)[2]
    return _check_rule("fwd", f, f_jvp, args, settings, err_msg)


def check_vjp(
    f: Callable[..., Any],
    f_vjp: Callable[..., Any],
    args: Any,
    atol: Amount = _DEFAULT,
    rtol: Amount = _DEFAULT,
    eps: float | None = _DEFAULT,
    err_msg: str = "",
    *,
    seed: int = _DEFAULT,
    precision: Any = _DEFAULT,
) -> GradResult:
    """Check a hand-written reverse rule against finite differences.

        check_vjp(np.sin, lambda x: (np.sin(x), lambda g: (np.cos(x) * g,)), (x,))

    Args:
        f: The function or module under test.
        f_vjp: The rule, as `f_vjp(*primals) -> (output, pullback)`.
        args: Its arguments, as a tuple of arrays or trees, or one array.
        atol: An absolute allowance for one element of a derivative, or a `{dtype: number}` mapping. None is needed.
        rtol: A relative one, likewise.
        eps: A fixed step for the finite differences. By default it is chosen.
        err_msg: Text for the first line of a failure.
        seed: The seed of the directions and cotangents.
        precision: The dtype that `f` may round to inside, or "tf32".

    Returns:
        A `GradResult`.

    Raises:
        AssertionError: If a derivative is wrong.
        InconclusiveCheck: If finite differences cannot tell.
    """
    __tracebackhide__ = True
    settings = _options(atol=atol, rtol=rtol, eps=eps, seed=seed, precision=precision)[2]
    return _check_rule("rev", f, f_vjp, args, settings, err_msg)


def _options(**given: Any) -> tuple[int, tuple[str, ...] | None, Settings]:
    own = {name: value for name, value in given.items() if value is not _DEFAULT}
    return checked_options(**OPTIONS | scope.current.gradcheck_defaults | own)


def checked_options(
    order: Any, modes: Any, atol: Any, rtol: Any, eps: Any, seed: Any, precision: Any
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
    title = titled(name, err_msg)

    def with_rule(way: Way) -> tuple[Plan, dict[str, Any]]:
        __tracebackhide__ = True
        plan = make_plan(request, way)
        plan = replace(plan, program=WithRule.of(_with_inputs(plan).program, rule))
        vectors = cotangents_of(plan.first.outputs, 0) if mode == "rev" else {}
        return plan, {name: y.values for name, y in differentiate(plan.program, mode, vectors).outputs.items()}

    with checking(title):
        scope.current.gradient_checks += 1
        in_jax = request.framework != "torch" and _backends.installed("jax")
        way = Way(request.framework, numbers=request.framework != "torch", unaliased=True)
        plan, returned = first_supported([way, replace(way, framework="jax", convert=True)][: 1 + in_jax], with_rule)
        result = _run(name, title, plan, GradientCheck(settings, 1, (mode,)))
        expected = {name: y.values for name, y in plan.first.outputs.items()}
        options = make_options(settings.rtol, settings.atol, check_dtype=False).for_check()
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

    def with_numbers() -> Plan:
        plan = make_plan(request, Way("jax", numbers=True))
        first_supported(MODES, lambda mode: differentiate(plan.program, mode, {}))
        return plan

    if not isinstance(found := attempt(with_numbers), Unsupported):
        return _with_inputs(found)
    plan = make_plan(request, Way("jax"))  # the Python floats may be settings, which it cannot take as arrays
    if not plan.program.checked:
        raise found.error
    why = f"the function cannot take them as arrays ({found})"
    return _with_inputs(replace(plan, skipped=plan.skipped | {"Python floats": why}))


def _with_inputs(plan: Plan) -> Plan:
    if not any(plan.program.inputs[index].values.size for index in plan.program.checked):
        raise NothingToDifferentiate(
            "nothing to differentiate: args hold no floating element, and there is no trainable parameter"
        )
    return plan


def _run(name: str, title: str, plan: Plan, check: GradientCheck) -> GradResult:
    __tracebackhide__ = True
    running = scope.current
    try:
        result = check.run(plan.program, plan.first)
    except WrongDerivative as failure:
        origin = nan_origin(plan)
        if running.recording:
            running.record(name, Margin(failed=True, place={"began_at": origin} if origin else None))
        raise AssertionError(wrong(title, failure, plan, check, origin)) from failure.__cause__
    except CannotTell as doubt:
        origin = nan_origin(plan) if doubt.is_infinite else None
        raise InconclusiveCheck(inconclusive(title, doubt, plan.skipped | check.skipped, origin)) from None
    if running.recording:
        running.record(name, Margin(used=check.used, tolerance="its measured tolerance"))
    return replace(result, skipped=plan.skipped | check.skipped)
