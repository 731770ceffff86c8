"""`check_grads`, `check_jvp` and `check_vjp`."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ... import _backends
from ..._core import scope
from ..._core.dtypes import FLOAT32, FLOAT64
from ..._core.errors import InconclusiveCheck, unknown
from ..._core.tolerances import Amount, checked_amount, checked_number
from ..compare.assertions import assert_close
from ..examples import counted_example
from ..program import Program, as_arguments, framework_of
from ..usage.measure import Usage
from .claims import CannotTell, Settings, WrongDerivative
from .derived import Derivative, WithRule
from .formula import check_formula
from .precision import check_layouts, check_outputs, check_precision, outputs_differ
from .subject import Subject, element_name, flat

MODES = {"fwd": "forward", "rev": "reverse"}
OPTIONS = {"order": 1, "modes": None, "atol": None, "rtol": None, "eps": None, "seed": 0}
_UNSET: Any = object()  # so that a marker's options can be the defaults
_P = TypeVar("_P", bound=Program)


@dataclass(frozen=True)
class GradResult:
    """What a gradient check covered."""

    arguments: tuple[str, ...]
    order: int
    modes: tuple[str, ...]  # "fwd", "rev", and chains such as "fwd of rev"
    dtype: str  # in which the finite differences were taken
    resolution: float  # the smallest relative error of a whole derivative that the check could have seen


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
        with _explained_failures("check_grads"), program.running():
            return _Check(settings, order, modes).run(program)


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
    for name, value, least in (("order", order, 1), ("seed", seed, 0)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an int, not {value!r}")
        if int(value) < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
    if modes is not None:
        modes = (modes,) if isinstance(modes, str) else tuple(dict.fromkeys(modes))
        if not modes:
            raise ValueError("modes is empty; pass 'fwd', 'rev', both, or None")
        for mode in modes:
            if mode not in MODES:
                raise ValueError(unknown("mode", mode, MODES))
    if eps is not None and not (eps := checked_number("eps", eps)):
        raise ValueError("eps must be above 0; leave it out to have the step chosen")
    rng = np.random.default_rng(seed)
    return int(order), modes, Settings(checked_amount("atol", atol), checked_amount("rtol", rtol), eps, rng)


def _check_rule(mode: str, f: Any, rule: Any, args: Any, settings: Settings, err_msg: str) -> GradResult:
    __tracebackhide__ = True
    with counted_example():
        program = _program(WithRule, f, args, needs_autodiff=False)
        program.rule = rule
        with (
            _explained_failures(f"{err_msg}\n" * bool(err_msg) + ("check_vjp" if mode == "rev" else "check_jvp")),
            program.running(),
        ):
            result = _Check(settings, 1, (mode,)).run(program)
            own = Subject(program, None)
            _exercise(own, mode)
            with program.precision(None):
                expected = program.run(program.build(own.values, None))
                message = f"{err_msg}\nthe rule's own output is not f's".strip()
                assert_close(
                    program.rule_output,
                    expected,
                    rtol=settings.rtol,
                    atol=settings.atol,
                    check_dtype=False,
                    err_msg=message,
                )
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
                _supported(Subject(program, None), MODES, named=False)
        except Exception:  # the Python floats are settings, which the function cannot take as arrays
            program = kind(f, args, framework)
    if not any(program.inputs[index].values.size for index in program.checked):
        raise ValueError("nothing to differentiate: args hold no floating element, and there is no trainable parameter")
    return program


@contextlib.contextmanager
def _explained_failures(title: str) -> Iterator[None]:
    __tracebackhide__ = True
    running = scope.current
    running.gradient_checks += 1
    try:
        with np.errstate(all="ignore"):
            yield
    except WrongDerivative as error:
        if running.recording:
            running.record("check_grads", Usage(failed=True))
        raise AssertionError("\n  ".join([f"{title}: {error.headline}", *error.lines])) from error.__cause__
    except CannotTell as error:
        raise InconclusiveCheck(f"{title} is inconclusive: {error}.") from None


def _exercise(subject: Subject, mode: str) -> None:
    if mode == "rev":
        subject.pull(subject.cotangent(np.ones_like(subject.base)))
    else:
        index = subject.program.checked[0]
        subject.push(index, np.ones_like(flat(subject.values[index])))


def _supported(own: Subject, modes: Sequence[str] | dict[str, str], *, named: bool) -> list[str]:
    found, lacking = [], None
    for mode in modes:
        try:
            _exercise(own, mode)
            found.append(mode)
        except Exception as error:
            if not own.program.autodiff.lacks_mode(error):
                raise
            lacking = WrongDerivative(mode, f"the function does not support {MODES[mode]} mode ({mode!r})", str(error))
            lacking.__cause__ = error
    if lacking and (named or not found):
        raise lacking
    return found


@dataclass
class _Check:
    """One call's walk through every chain of modes, depth first."""

    settings: Settings
    order: int
    modes: tuple[str, ...] | None
    chains: list[str] = field(default_factory=list)
    resolution: float = 0.0
    used: float = 0.0
    precisions: set[Any] = field(default_factory=set)

    def run(self, program: Program) -> GradResult:
        for leaf in program.inputs:
            if (nans := np.isnan(flat(leaf.values))).any():
                raise CannotTell(f"{element_name(leaf, int(nans.argmax()))} is NaN; pass arguments without NaN")
        own = Subject(program, None)
        if not own.base.size:
            raise ValueError("nothing to differentiate: the function returns no floating element")
        level = [(own, (), _supported(own, self.modes or MODES, named=self.modes is not None))]
        self._descend(level)  # type: ignore[arg-type]
        if scope.current.recording:
            scope.current.record("check_grads", Usage(used=self.used, tolerance=f"resolution {self.resolution:.1g}"))
        names = tuple(program.inputs[index].name for index in program.checked)
        dtype = max(self.precisions, key=lambda dtype: dtype.eps)
        return GradResult(names, self.order, tuple(self.chains), dtype.name, max(self.resolution, dtype.eps))

    def _descend(self, level: list[tuple[Subject, tuple[str, ...], list[str]]]) -> None:
        for order in range(1, self.order + 1):
            for own, chain, modes in level:
                with self._naming(chain):
                    self._check(own, modes)
                self.chains += [" of ".join((mode, *chain)) for mode in modes]
            if order < self.order:
                level = self._next(level)

    def _next(
        self, level: list[tuple[Subject, tuple[str, ...], list[str]]]
    ) -> list[tuple[Subject, tuple[str, ...], list[str]]]:
        following, lacking = [], None
        for own, chain, modes in level:
            nests = own.program.autodiff.nests_forward_mode
            for mode in modes:
                # Where forward mode does not nest, only reverse mode can differentiate it. That is rarely
                # used, and much of torch lacks it, so it is checked only if nothing else reaches this order.
                if mode == "fwd" and not nests and "rev" in modes:
                    continue
                longer = (mode, *chain)
                wanted = ["rev"] if "fwd" in longer and not nests else modes
                try:
                    with self._naming(longer):
                        derived = Subject(Derivative(own, mode, self.settings.rng), None)
                        following.append((derived, longer, _supported(derived, wanted, named=self.modes is not None)))
                except WrongDerivative as error:
                    if self.modes is not None:
                        raise
                    lacking = error
        if lacking and not following:
            raise lacking
        return following

    @contextlib.contextmanager
    def _naming(self, chain: tuple[str, ...]) -> Iterator[None]:
        try:
            yield
        except WrongDerivative as error:
            if error.mode:
                path = " of ".join((error.mode, *chain))
                error.headline += f", in {MODES[error.mode]} mode ({path}), at order {len(chain) + 1}"
            raise

    def _check(self, own: Subject, modes: list[str]) -> None:
        wide = _widest(own, modes)
        check_outputs(own, wide)
        modes = sorted(modes, reverse=True)  # a wrong backward pass is the likelier news
        verified = False
        if wide is not None:
            try:
                self._check_formula(wide, modes)
                verified = True
                self.used = max(self.used, *(check_precision(own, wide, mode, self.settings) for mode in modes))
            except (WrongDerivative, CannotTell):
                if not outputs_differ(own, wide, grossly=not verified):
                    raise
                wide = None
        if wide is None:
            self._check_formula(own, modes)
        if "rev" in modes and own.program.arrays.has_layouts:
            check_layouts(own, self.settings)

    def _check_formula(self, subject: Subject, modes: list[str]) -> None:
        undecided = None
        for index in subject.program.checked:
            if np.isfinite(subject.values[index]).any():
                try:
                    self.resolution = max(self.resolution, check_formula(subject, index, modes, self.settings))
                except CannotTell as error:  # a later input may still be plainly wrong
                    undecided = error
                self.precisions.add(subject.dtype(index))
        if undecided or not self.precisions:
            raise undecided or CannotTell("every argument is infinite; pass finite ones")


def _widest(own: Subject, modes: list[str]) -> Subject | None:
    """The same program in the widest precision that it accepts, if that is wider than its own."""
    for precision in (FLOAT64, FLOAT32):
        if all(leaf.dtype.eps <= precision.eps for leaf in own.program.inputs):
            break
        try:
            wide = Subject(own.program, precision)
            for mode in modes:
                _exercise(wide, mode)
        except Exception:
            continue
        if wide.spans == own.spans:
            return wide
    return None
