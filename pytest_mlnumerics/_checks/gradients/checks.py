"""`check_grads`, `check_jvp` and `check_vjp`."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from ... import _backends
from ..._compare.engine import compare
from ..._compare.options import make_options
from ..._core import scope
from ..._core.arguments import check_name, checked_int, checked_number
from ..._core.errors import NothingToDifferentiate
from ..._core.exceptions import Unsupported, attempt, first_supported
from ..._core.findings import Report, Skip, Stop, wrong
from ..._core.tolerances import Amount, checked_amount
from ..._judge.policy import Policy, make_policy
from ..._report.conclusion import checking
from ..._report.words.common import Title
from ..._report.words.gradients import Derivative
from ..._report.words.skips import Part, Why
from ..._run.cotangents import cotangents_of
from ..._run.leaves import Selectors
from ..._run.plan import Plan, make_plan
from ..._run.prepare import CallStyle, Request
from ..._run.program import Program, named_leaves
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run
from ..common.reaching import require_reachable_parameters
from .derived import WithRule
from .orders import MODES, GradientCheck
from .result import GradResult, conclude_gradients, run_and_explain
from .settings import Settings

OPTIONS = {
    "order": 1,
    "modes": None,
    "atol": None,
    "rtol": None,
    "eps": None,
    "seed": 0,
    "precision": None,
    "formula_rtol": None,
}

# What to do in place of each keyword of torch's gradcheck.
TORCH_KEYWORDS = {
    **dict.fromkeys(("check_forward_ad", "check_backward_ad"), "name the modes in modes="),
    **dict.fromkeys(("check_fwd_over_rev", "check_rev_over_rev", "grad_outputs"), "pass order=2"),
    **dict.fromkeys(("check_batched_grad", "check_batched_forward_grad"), "use check_transforms"),
    **dict.fromkeys(("fast_mode", "raise_exception", "nondet_tol", "masked"), "leave it out"),
    **dict.fromkeys(("check_undefined_grad", "check_grad_dtypes", "gen_non_contig_grad_outputs"), "leave it out"),
}

_P = ParamSpec("_P")


class _Default(enum.Enum):
    """Stands for the `gradcheck` marker's option, or else for the value in `OPTIONS`."""

    DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "default"


_DEFAULT: Any = _Default.DEFAULT


def _naming_the_dropin(check: Callable[_P, GradResult]) -> Callable[_P, GradResult]:
    @functools.wraps(check)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> GradResult:
        __tracebackhide__ = True
        for keyword in kwargs.keys() & TORCH_KEYWORDS.keys():
            raise TypeError(
                f"{keyword}= belongs to torch's gradcheck: {TORCH_KEYWORDS[keyword]}, or import gradcheck from"
                " pytest_mlnumerics.dropin, which takes all of its keywords"
            )
        return check(*args, **kwargs)

    return checked


@_naming_the_dropin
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
    formula_rtol: Any = _DEFAULT,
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
        formula_rtol: The relative error from which a derivative counts as wrong. By default it follows the dtype.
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
    keywords = {
        "atol": atol,
        "rtol": rtol,
        "eps": eps,
        "seed": seed,
        "precision": precision,
        "formula_rtol": formula_rtol,
    }
    options = _options("check_grads", err_msg, order=order, modes=modes, **keywords)
    request = Request.of(f, args, kwargs, wrt, outputs).holding_captured_modules()
    with checking(options.policy) as report:
        scope.current.gradient_checks += 1
        plan = _differentiable_plan(request)
        result = _check(plan, options, report)
        if wrt is None:
            require_reachable_parameters(plan.program)
    if not plan.program.has_aliases:
        return result

    # Gradients that are swapped between two arguments add up to the right one.
    policy = replace(options.policy, title=Title.UNALIASED(title=options.policy.title))
    with checking(policy) as report:
        apart = _check(plan.unaliased(), options._replace(policy=policy), report)
    resolution = max(result.resolution, apart.resolution)
    return replace(apart, resolution=resolution, skipped={**result.skipped, **apart.skipped})


def check_arrays(request: Request, arrays: Sequence[Any], options: _Options) -> GradResult:
    """Check the derivatives for some of a torch call's own tensors, and for no parameter that is not among them."""
    __tracebackhide__ = True
    chosen = set(map(id, arrays))

    def with_those_checked(program: Program) -> Program:
        sparse = [place for place in program.places if place.module and id(place.module.value) in chosen]
        keys = {key for place in sparse for key in place.slots.values()}
        leaves = zip(program.keys, program.inputs, strict=False)
        return program.checking({leaf.name for key, leaf in leaves if key in keys or id(leaf.original) in chosen})

    with checking(options.policy) as report:
        scope.current.gradient_checks += 1
        plan = _with_inputs(make_plan(request, adapt=with_those_checked))
        return _check(replace(plan, skips=[]), options, report)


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
    formula_rtol: Any = _DEFAULT,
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
        formula_rtol: The relative error from which a derivative counts as wrong. By default it follows the dtype.

    Returns:
        A `GradResult`.

    Raises:
        AssertionError: If a derivative is wrong.
        InconclusiveCheck: If finite differences cannot tell.
    """
    __tracebackhide__ = True
    keywords = {
        "atol": atol,
        "rtol": rtol,
        "eps": eps,
        "seed": seed,
        "precision": precision,
        "formula_rtol": formula_rtol,
    }
    return _check_rule(f, f_jvp, args, _options("check_jvp", err_msg, order=1, modes="fwd", **keywords))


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
    formula_rtol: Any = _DEFAULT,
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
        formula_rtol: The relative error from which a derivative counts as wrong. By default it follows the dtype.

    Returns:
        A `GradResult`.

    Raises:
        AssertionError: If a derivative is wrong.
        InconclusiveCheck: If finite differences cannot tell.
    """
    __tracebackhide__ = True
    keywords = {
        "atol": atol,
        "rtol": rtol,
        "eps": eps,
        "seed": seed,
        "precision": precision,
        "formula_rtol": formula_rtol,
    }
    return _check_rule(f, f_vjp, args, _options("check_vjp", err_msg, order=1, modes="rev", **keywords))


class _Options(NamedTuple):
    order: int
    modes: tuple[str, ...] | None
    settings: Settings
    policy: Policy


def _options(check: str, err_msg: Any, **keywords: Any) -> _Options:
    passed = {name: value for name, value in keywords.items() if value is not _DEFAULT}
    return checked_options(check, err_msg, **OPTIONS | scope.current.gradcheck_defaults | passed)


def checked_options(
    check: str,
    err_msg: Any,
    *,
    order: Any,
    modes: Any,
    atol: Any,
    rtol: Any,
    eps: Any,
    seed: Any,
    precision: Any,
    formula_rtol: Any,
) -> _Options:
    order = checked_int("order", order, 1)
    if modes is not None:
        modes = (modes,) if isinstance(modes, str) else tuple(dict.fromkeys(modes))
        if not modes:
            raise ValueError("modes is empty; pass 'fwd', 'rev', both, or None")
        for mode in modes:
            check_name("mode", mode, MODES)
    if eps is not None and not (eps := checked_number("eps", eps)):
        raise ValueError("eps must be above 0; leave it out to have the step chosen")

    policy = make_policy(check, err_msg=err_msg, seed=seed, precision=precision, formula_rtol=formula_rtol)
    rng = np.random.default_rng(policy.seed)
    return _Options(
        order, modes, Settings(checked_amount("atol", atol), checked_amount("rtol", rtol), eps, rng), policy
    )


def _check(plan: Plan, options: _Options, report: Report, of_rule: Results | None = None) -> GradResult:
    """`of_rule` is a run of a hand-written rule, whose outputs must be the function's."""
    __tracebackhide__ = True
    report.skips += plan.skips
    check = GradientCheck(options.settings, options.order, options.modes, options.policy, report)
    sharpness = run_and_explain(check, plan.first)
    if of_rule is not None:
        _require_same_outputs(of_rule, plan.first, options.settings)
    return conclude_gradients(check, plan.first, sharpness)


def _check_rule(f: Any, rule: Any, args: Any, options: _Options) -> GradResult:
    __tracebackhide__ = True
    request = Request.of(f, args)

    def with_rule(style: CallStyle) -> tuple[Plan, Results]:
        __tracebackhide__ = True
        plan = _with_inputs(make_plan(request, style))
        program = WithRule.of(plan.program, rule)
        run = Run(program, mode=Mode.FORWARD)
        if options.modes == ("rev",):
            run = run.with_cotangents(cotangents_of(plan.first.floating_outputs, 0))
        return replace(plan, program=program, first=replace(plan.first, run=Run(program))), execute(run)

    with checking(options.policy) as report:
        scope.current.gradient_checks += 1
        styles = [CallStyle(request.framework, numbers=request.framework != "torch", unaliased=True)]
        if request.framework != "torch" and _backends.installed("jax"):
            styles.append(replace(styles[0], framework="jax", convert=True))
        plan, of_rule = first_supported(styles, with_rule)
        return _check(plan, options, report, of_rule)


def _require_same_outputs(of_rule: Results, of_f: Results, settings: Settings) -> None:
    __tracebackhide__ = True
    actual, expected = ({name: y.values for name, y in each.floating_outputs.items()} for each in (of_rule, of_f))
    # A preset ends the search for a tolerance, so that no marker or ini option loosens this.
    closeness = make_options(settings.rtol, settings.atol, preset="scaled", check_dtype=False).for_check()
    if (comparison := compare(actual, expected, closeness)).mismatches:
        raise Stop(wrong(Derivative.RULE_OUTPUT(comparison=comparison)))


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
        return _with_inputs(make_plan(request, CallStyle("jax")))

    def with_numbers() -> Plan:
        plan = make_plan(request, CallStyle("jax", numbers=True))
        first_supported(MODES, lambda mode: execute(Run(plan.program, mode=Mode(mode))))
        return plan

    as_arrays = attempt(with_numbers)
    if not isinstance(as_arrays, Unsupported):
        return _with_inputs(as_arrays)
    plan = make_plan(request, CallStyle("jax"))  # the Python floats may be settings, which it cannot take as arrays
    if not plan.program.checked:
        raise as_arrays.error
    skip = Skip(Part.PYTHON_FLOATS(), Why.FLOATS_ARE_SETTINGS(error=as_arrays))
    return _with_inputs(replace(plan, skips=[*plan.skips, skip]))


def _with_inputs(plan: Plan) -> Plan:
    if not any(plan.program.inputs[index].size for index in plan.program.checked):
        raise NothingToDifferentiate(
            "nothing to differentiate: args hold no floating element, and there is no trainable parameter"
        )
    return plan
