"""`check_grads`, `check_jvp` and `check_vjp`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ... import _backends
from ..._compare.engine import compare, make_options
from ..._compare.margin import Margin
from ..._compare.report import report
from ..._core import scope
from ..._core.arguments import check_name, checked_int, checked_number
from ..._core.errors import InconclusiveCheck
from ..._core.tolerances import Amount, checked_amount
from ..._core.under_hypothesis import counted_example
from ..._execution.program import Program, as_arguments, framework_of
from .claims import CannotTell, Settings, WrongDerivative
from .derived import WithRule
from .subject import Subject
from .walk import MODES, GradResult, Walk, exercise, supported_modes

OPTIONS = {"order": 1, "modes": None, "atol": None, "rtol": None, "eps": None, "seed": 0}
_UNSET: Any = object()  # so that a marker's options can be the defaults
_P = TypeVar("_P", bound=Program)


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
) -> GradResult:
    """Check the derivatives of a torch or JAX function against finite differences.

        check_grads(Swish.apply, (torch.randn(64, 64, dtype=torch.bfloat16),), order=2)

    It covers every floating leaf of `args` and every trainable parameter, up to `order` (default 1), in each
    of `modes` (default: whichever of "fwd" and "rev" `f` supports). It raises `AssertionError` for a wrong
    derivative, and `InconclusiveCheck` if it cannot tell. A `gradcheck` marker's options replace the defaults.
    """
    __tracebackhide__ = True
    given = {"order": order, "modes": modes, "atol": atol, "rtol": rtol, "eps": eps, "seed": seed}
    options = OPTIONS | scope.current.gradcheck_defaults | {k: v for k, v in given.items() if v is not _UNSET}
    order, modes, settings = checked_options(**options)
    with counted_example():
        program = _program(Program, f, args, needs_autodiff=True)
        return _run("check_grads", program, Walk(settings, order, modes))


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
    order: Any, modes: Any, atol: Any, rtol: Any, eps: Any, seed: Any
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
    return order, modes, Settings(checked_amount("atol", atol), checked_amount("rtol", rtol), eps, rng)


def _check_rule(mode: str, f: Any, rule: Any, args: Any, settings: Settings, err_msg: str) -> GradResult:
    __tracebackhide__ = True
    title = f"{err_msg}\n" * bool(err_msg) + ("check_vjp" if mode == "rev" else "check_jvp")
    with counted_example():
        program = _program(WithRule, f, args, needs_autodiff=False)
        program.rule = rule
        result = _run(title, program, Walk(settings, 1, (mode,)))
        with program.running(), program.precision(None):
            own = Subject(program, None)
            exercise(own, mode)
            expected = program.run(program.build(own.values, None))
        options = make_options(settings.rtol, settings.atol, check_dtype=False)
        if (comparison := compare(program.rule_output, expected, options)).mismatches:
            raise AssertionError(report(comparison, f"{title}: the rule's own output is not f's"))
        return result


def _program(kind: type[_P], f: Any, args: Any, *, needs_autodiff: bool) -> _P:
    args = as_arguments(args)
    framework = framework_of(f, args)
    if framework == "numpy" and _backends.installed("jax"):
        framework = "jax"
    elif framework == "numpy" and needs_autodiff:
        raise TypeError(
            "args hold no torch tensor, so they are for JAX, which is not installed; pass tensors or install it"
        )
    program = kind(f, args, framework, numbers=_backends.autodiff(framework).differentiates_numbers)
    if (
        needs_autodiff
        and any(leaf.number for leaf in program.inputs)
        and not all(leaf.number for leaf in program.inputs)
    ):
        try:
            with program.running():
                supported_modes(Subject(program, None), MODES, named=False)
        except Exception:  # the Python floats are settings, which the function cannot take as arrays
            program = kind(f, args, framework)
    if not any(program.inputs[index].values.size for index in program.checked):
        raise ValueError("nothing to differentiate: args hold no floating element, and there is no trainable parameter")
    return program


def _run(title: str, program: Program, walk: Walk) -> GradResult:
    __tracebackhide__ = True
    running = scope.current
    running.gradient_checks += 1
    try:
        with np.errstate(all="ignore"), program.running():
            result = walk.run(program)
    except WrongDerivative as error:
        if running.recording:
            running.record(title.rpartition("\n")[2], Margin(failed=True))
        raise AssertionError("\n  ".join([f"{title}: {error.headline}", *error.lines])) from error.__cause__
    except CannotTell as error:
        raise InconclusiveCheck(f"{title} is inconclusive: {error}.") from None
    if running.recording:
        running.record(title.rpartition("\n")[2], Margin(used=walk.used, tolerance="its measured tolerance"))
    return result
