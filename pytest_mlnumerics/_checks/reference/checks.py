"""`check_reference`, `check_devices` and `check_autocast`."""

from __future__ import annotations

import contextlib
import functools
import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ... import _backends
from ..._backends import owner, trees
from ..._capabilities import machine
from ..._capabilities.requirements import autocast_dtype, on_device
from ..._compare.engine import Options, options_from_keywords
from ..._core import scope
from ..._core.arguments import check_name, checked_number
from ..._core.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, DType, coarser
from ..._core.under_hypothesis import counted_example
from ..._execution.program import Leaf, Program, as_arguments, framework_of
from .budget import BaselineBudget, SensitivityBudget
from .dust import dust
from .pairing import check_leaves, check_structure, output_names, pair_parameters, shared_cotangents
from .runs import Side
from .verdict import Contest

_T = TypeVar("_T")


def check_reference(
    f: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any,
    *,
    grads: bool | None = None,
    reference_in: str | None = None,
    factor: float = 2.0,
    **closeness: Any,
) -> None:
    """Check a kernel's outputs and gradients against a plain implementation, with a measured error budget.

        check_reference(fused_rms_norm, plain_rms_norm, (x, weight))

    `reference` runs in float64 (the truth) and in the arguments' own dtypes (the baseline). `f` may miss the
    truth by the default tolerance plus `factor` times the baseline's rounding error. `reference_in` converts
    the arguments for a reference in another framework, and `closeness` takes `assert_close`'s keywords.
    """
    __tracebackhide__ = True
    factor = checked_number("factor", factor)
    if reference_in is not None:
        check_name("framework", reference_in, _backends.FRAMEWORKS)
    with _checking("check_reference", grads, closeness) as (title, options):
        args = as_arguments(args)
        framework = _framework(f, args)
        theirs = framework_of(reference, () if reference_in else args)
        theirs = reference_in or (framework if theirs == "numpy" else theirs)
        converts = theirs != framework
        program = Program(reference, args, theirs, convert=converts, device="cpu" if converts else None)
        _against_baseline(title, Program(f, args, framework), program, grads, factor, options)


def check_devices(
    f: Callable[..., Any],
    args: Any,
    devices: Sequence[Any] | None = None,
    *,
    grads: bool | None = None,
    **closeness: Any,
) -> None:
    """Check outputs and gradients on each available device against the CPU, with `check_reference`'s budget.

    With no device to compare, the test is skipped.
    """
    __tracebackhide__ = True
    with _checking("check_devices", grads, closeness) as (title, options):
        args = as_arguments(args)
        framework = _framework(f, args)
        found = machine.current.framework(framework)
        named = [devices] if isinstance(devices, str) else found.accelerators if devices is None else devices
        wanted = [device for device in map(machine.device_name, named) if device not in ("cpu", "cpu:0")]
        usable = [device for device in wanted if not on_device(device, framework).problem(machine.current)]
        if not usable:
            needs = " or ".join(wanted) or "an accelerator"
            reason = f"check_devices needs {needs} to compare with the CPU; found {found.summary}"
            needed = on_device(wanted[0] if wanted else "cuda", framework)
            scope.current.skip(needed, reason)
        for device in usable:
            there, here = (Program(f, args, framework, device=where) for where in (device, "cpu"))
            _against_baseline(f"{title} on {device}", there, here, grads, 2.0, options)


def check_autocast(
    f: Callable[..., Any], args: Any, dtype: Any = "bfloat16", *, grads: bool | None = None, **closeness: Any
) -> None:
    """Check a torch function under autocast against its plain run, forward and backward.

    As in training, the backward pass runs outside the autocast region, with loss scaling for float16.
    """
    __tracebackhide__ = True
    low = autocast_dtype(dtype)
    with _checking(f"check_autocast to {low}", grads, closeness) as (title, options):
        args = as_arguments(args)
        if framework_of(f, args) != "torch":
            raise TypeError("autocast belongs to torch; pass torch tensors or a module")
        plain, mixed = Side(_Autocast(f, args, None)), Side(_Autocast(f, args, low))
        if all(leaf.dtype.part is FLOAT64 for leaf in plain.program.inputs):
            raise ValueError("autocast leaves float64 and integers alone, so nothing would be checked; pass float32")
        tree, differentiable = _reference_tree(plain, mixed.program, grads)
        check_structure(title, _blaming(f"{title}: the forward pass", mixed.tree)[0], tree, tree)
        ours, true = mixed.results({}), plain.results({})
        check_leaves(title, ours, true, dtypes=False)
        cotangents = {}
        if plain.program.checked:
            cotangents = shared_cotangents(ours, true, differentiable)
            true = plain.results(cotangents)
            exponent = 16 if low is FLOAT16 else 0
            ours = _blaming(f"{title}: the backward pass", lambda: _with_loss_scaling(mixed, cotangents, exponent))
        budget = None if _is_explicit(options) else SensitivityBudget(plain, true, cotangents, low)
        dtypes = {name: coarser(leaf.dtype, low) for name, leaf in ours.items()}
        notes = ["The gradients come from the backward pass, run outside the autocast region."] * bool(cotangents)
        Contest(title, "torch", ours, true, None, dtypes, budget, options, notes).judge()


class _Autocast(Program):
    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], dtype: DType | None) -> None:
        super().__init__(function, args, "torch")
        self._dtype = dtype

    def run(self, arrays: Sequence[Any]) -> Any:
        with contextlib.ExitStack() as regions:
            for device in {leaf.device.partition(":")[0] for leaf in self.inputs}:
                regions.enter_context(_backends.runtime("torch").autocast(self._dtype, device))
            return super().run(arrays)


def _with_loss_scaling(side: Side, cotangents: dict[str, Array], exponent: int) -> dict[str, Leaf]:
    """As GradScaler does it: start high, and back off while a gradient overflows."""
    for scale in (2.0**e for e in range(exponent, -exponent // 2 - 1, -2)):
        found = side.results({name: values * scale for name, values in cotangents.items()})
        found |= {
            name: replace(leaf, values=leaf.values / scale) for name, leaf in found.items() if name not in cotangents
        }
        if all(np.isfinite(leaf.values).all() for name, leaf in found.items() if name not in cotangents):
            break
    return found


@contextlib.contextmanager
def _checking(title: str, grads: Any, closeness: dict[str, Any]) -> Iterator[tuple[str, Options]]:
    __tracebackhide__ = True
    if grads not in (None, True, False):
        raise TypeError(f"grads must be None, True or False, not {grads!r}")
    options, err_msg = options_from_keywords(closeness)
    with counted_example(), np.errstate(all="ignore"):
        yield title + f" ({err_msg})" * bool(err_msg), options


def _blaming(what: str, run: Callable[[], _T], hint: str = "") -> _T:
    """The other side got through this step, so an exception is a finding."""
    __tracebackhide__ = True
    try:
        return run()
    except (AssertionError, unittest.SkipTest):
        raise
    except Exception as error:
        raise AssertionError(f"{what} raises {type(error).__name__}: {error}{hint}") from error


def _is_explicit(options: Options) -> bool:
    return any(amount is not None for amount in (options.layer.rtol, options.layer.atol, options.layer.ulps))


def _framework(f: Callable[..., Any], args: tuple[Any, ...]) -> str:
    """NumPy arguments may be meant for JAX, which shows only in what `f` returns."""
    framework = framework_of(f, args)
    if framework == "numpy" and "jax" in _backends.loaded():
        returned = trees.leaves(Side(Program(f, args, framework)).tree()[0])
        if any((backend := owner(leaf)) and backend.name == "jax" for _, leaf in returned):
            return "jax"
    return framework


def _reference_tree(reference: Side, ours: Program, grads: bool | None) -> tuple[Any, dict[str, bool]]:
    """Run the reference, and freeze both programs unless gradients are to be compared."""
    program = reference.program
    reason = "args hold nothing to differentiate, or f is not torch or JAX code"
    if grads is not False and program.checked and ours.framework != "numpy":
        try:
            tree, differentiable = reference.tree()
            if any(differentiable.values()):
                reference.results({name: np.ones_like(y.values) for name, y in reference.results({}).items()})
                return tree, differentiable
            reason = "no output of the reference has a gradient"
        except Exception as error:
            if not program.autodiff.lacks_mode(error):
                raise
            reason = f"the reference is not differentiable ({error})"
    if grads:
        raise ValueError(f"grads=True, but {reason}")
    ours.freeze()
    program.freeze()
    return reference.tree()


def _widest(program: Program) -> Iterator[Side]:
    for precision in (FLOAT64, FLOAT32):
        if any(leaf.dtype.eps > precision.eps for leaf in program.inputs):
            yield Side(program, precision)
    yield Side(program)


def _against_baseline(
    title: str, f: Program, reference: Program, grads: bool | None, factor: float, options: Options
) -> None:
    __tracebackhide__ = True
    notes = pair_parameters(f, reference, grads=False if reference.framework == "numpy" else grads)
    for truth in _widest(reference):
        try:
            with warnings.catch_warnings(record=True):  # a kernel may warn before it refuses
                true_tree, differentiable = _reference_tree(truth, f, grads)
            break
        except Exception:
            if truth.precision is None:
                raise
    baseline = Side(reference)
    try:
        base_tree = baseline.tree()[0]
    except Exception:  # it lacks the arguments' dtype, as NumPy's linear algebra lacks float16
        baseline, base_tree = truth, true_tree
        options, notes = (replace(options, check_dtype=False), [*notes, "The reference refuses the arguments' dtypes."])
    hint = "\nIf f has no backward pass, pass grads=False."
    try:
        tree, has_gradient = Side(f).tree()
    except Exception as error:
        if f.checked and f.autodiff.lacks_mode(error):
            raise AssertionError(f"{title}: f is not differentiable, but the reference is: {error}{hint}") from error
        raise
    check_structure(title, tree, base_tree, true_tree)
    side = Side(f, None, output_names(list(has_gradient), list(differentiable)))
    ours, true, base = side.results({}), truth.results({}), baseline.results({})
    check_leaves(title, ours, base, dtypes=options.check_dtype, in_numpy=reference.framework == "numpy")
    check_leaves(title, ours, true, dtypes=False)
    cotangents = {}
    if f.checked:
        cotangents = shared_cotangents(ours, true, differentiable)
        true, base = truth.results(cotangents), baseline.results(cotangents)
        ours = _blaming(f"{title}: the backward pass of f", lambda: side.results(cotangents), hint)
        notes += [f"No output of f has a gradient. {hint.strip()}"] * (not any(has_gradient.values()))
    if truth.precision is not FLOAT64 and any(leaf.dtype.part is not FLOAT64 for leaf in reference.inputs):
        notes.append(
            f"The reference refuses float64, so the truth is its run in {truth.precision or 'the given dtypes'}."
        )
    own_dust = functools.partial(dust, side, ours, true, cotangents)
    budget = (
        None if _is_explicit(options) else BaselineBudget(truth, baseline, true, base, cotangents, factor, own_dust)
    )
    dtypes = {name: leaf.dtype for name, leaf in ours.items()}
    Contest(title, f.framework, ours, true, base, dtypes, budget, options, notes).judge()
