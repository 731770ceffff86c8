"""`check_reference`, `check_devices` and `check_autocast`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import _backends
from ..._capabilities import machine
from ..._capabilities.requirements import autocast_dtype, on_device
from ..._compare.options import options_from_keywords
from ..._core import scope
from ..._core.arguments import check_name, checked_flag, checked_grads, checked_int, checked_number
from ..._core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, as_precision
from ..._execution.checking import checking, counted, titled
from ..._execution.leaves import Selectors
from ..._execution.plan import make_plan, ways
from ..._execution.prepare import Request, Way, prepare
from ..._execution.program import Program
from ..._execution.runs import call
from .comparison import blaming, run_comparison
from .result import ReferenceResult, conclude, merged
from .terms import Terms


def check_reference(
    f: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    grads: bool | None = None,
    wrt: Selectors = None,
    mutates: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    reference_in: str | None = None,
    factor: float = 2.0,
    precision: Any = None,
    unbiased: bool = False,
    seed: int = 0,
    layers: Mapping[str, str | Sequence[str]] | None = None,
    parameters: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    **closeness: Any,
) -> ReferenceResult:
    """Check a kernel's outputs and gradients against a plain implementation, with a measured error budget.

        check_reference(fused_rms_norm, plain_rms_norm, (x, weight))

    The reference runs in float64, and in the arguments' own dtypes with each operation rounded at random. That shows
    how far rounding may take a right result.

    Args:
        f: The function or module under test.
        reference: A plain implementation with the same arguments.
        args: The arguments of both, as a tuple of arrays or trees, or one array.
        kwargs: Their keyword arguments, which are treated like `args`.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        mutates: The arguments that `f` is meant to write, selected as for `wrt`.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        reference_in: The framework of the reference, if its arguments must be converted: "numpy", "torch" or "jax".
        factor: How many times the reference's largest error `f` may be off.
        precision: The dtype that `f` may round to inside, or "tf32".
        unbiased: Whether the errors must also be centred on zero, which finds truncation.
        seed: The seed of the cotangents.
        layers: The names of the reference's layers by those of `f`, where they differ.
        parameters: For a fused layer or a port, a function from the parameters of `f` by name to the reference's.
        **closeness: The keywords of `assert_close`. An explicit `rtol`, `atol` or `ulps` replaces the measured budget.

    Returns:
        A `ReferenceResult`.

    Raises:
        AssertionError: If a result is wrong.
        InconclusiveCheck: If rounding could hide a fault.
    """
    __tracebackhide__ = True
    if not isinstance(layers, Mapping | None):
        raise TypeError(f"layers must be a dict from our names to the reference's, not {type(layers).__name__}")
    if parameters is not None and not callable(parameters):
        raise TypeError(f"parameters must be a function from f's parameters to the reference's, not {parameters!r}")
    terms = _terms("check_reference", grads, wrt, unbiased, seed, closeness, precision, factor)
    terms = replace(terms, mutates=mutates, layers=layers, parameters=parameters)
    ours, theirs = (Request.of(function, args, kwargs, wrt, outputs) for function in (f, reference))
    with checking(terms.title):
        plan = make_plan(ours)
        their_ways = _reference_ways(theirs, plan.program, reference_in)
        _check_layer_names(terms.layers or {}, plan.program, prepare(theirs, their_ways[0]) if layers else None)
        return conclude(run_comparison(plan, theirs, their_ways, terms), terms)


def check_devices(
    f: Callable[..., Any],
    args: Any,
    devices: Sequence[Any] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    grads: bool | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    precision: Any = None,
    unbiased: bool = False,
    seed: int = 0,
    **closeness: Any,
) -> ReferenceResult:
    """Check outputs and gradients on each accelerator against the CPU. With none, the test is skipped.

        check_devices(torch.nn.LayerNorm(32), torch.randn(8, 32))

    Args:
        f: The function or module under test.
        args: Its arguments, as a tuple of arrays or trees, or one array.
        devices: The devices to compare. By default, each kind that is found.
        kwargs: Its keyword arguments, which are treated like `args`.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        precision: The dtype that `f` may round to inside, or "tf32".
        unbiased: Whether the errors must also be centred on zero, which finds truncation.
        seed: The seed of the cotangents.
        **closeness: The keywords of `assert_close`. An explicit `rtol`, `atol` or `ulps` replaces the measured budget.

    Returns:
        A `ReferenceResult`.

    Raises:
        AssertionError: If a result is wrong.
        InconclusiveCheck: If rounding could hide a fault.
    """
    __tracebackhide__ = True
    terms = _terms("check_devices", grads, wrt, unbiased, seed, closeness, precision)
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking(terms.title):
        framework = request.framework if request.framework != "numpy" else make_plan(request).program.framework
        usable, absent = _devices(framework, devices)
        results = []
        for device in usable:
            here = Way(framework, convert=framework == "jax", device="cpu")
            plan = make_plan(request, replace(here, device=device))
            there = replace(terms, title=f"{terms.title} on {device}")
            results.append(conclude(run_comparison(plan, request, [here], there), there))
        return merged([*results, ReferenceResult((), 0.0, 0.0, counted(absent))])


def check_autocast(
    f: Callable[..., Any],
    args: Any,
    dtype: Any = "bfloat16",
    *,
    kwargs: Mapping[str, Any] | None = None,
    grads: bool | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    unbiased: bool = False,
    seed: int = 0,
    **closeness: Any,
) -> ReferenceResult:
    """Check a torch function under autocast against its plain run, forward and backward.

        check_autocast(torch.nn.Linear(32, 8), torch.randn(4, 32), "float16")

    As in training, the backward pass runs outside the autocast region, with loss scaling for float16.

    Args:
        f: The function or module under test.
        args: Its arguments, as a tuple of arrays or trees, or one array.
        dtype: The dtype of the region: "bfloat16" or "float16".
        kwargs: Its keyword arguments, which are treated like `args`.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        unbiased: Whether the errors must also be centred on zero, which finds truncation.
        seed: The seed of the cotangents.
        **closeness: The keywords of `assert_close`. An explicit `rtol`, `atol` or `ulps` replaces the measured budget.

    Returns:
        A `ReferenceResult`.

    Raises:
        AssertionError: If a result is wrong.
        InconclusiveCheck: If rounding could hide a fault.
    """
    __tracebackhide__ = True
    low = autocast_dtype(dtype)
    terms = _terms(f"check_autocast to {low}", grads, wrt, unbiased, seed, closeness)
    terms = replace(terms, check="check_autocast", autocast=low)
    request = Request.of(f, args, kwargs, wrt, outputs)
    if request.framework != "torch":
        raise TypeError("autocast belongs to torch; pass torch tensors or a module")
    with checking(terms.title):
        plain = Way("torch", region=functools.partial(_autocast, None))
        program = prepare(request, plain)
        if all(leaf.dtype.part is FLOAT64 for leaf in program.inputs):
            raise ValueError("autocast leaves float64 and integers alone, so nothing would be checked; pass float32")
        call(program)  # an exception here is the caller's own
        with blaming(f"{terms.title}: the forward pass"):
            plan = make_plan(request, Way("torch", region=functools.partial(_autocast, low)))
        return conclude(run_comparison(plan, request, [plain], terms), terms)


def _reference_ways(request: Request, ours: Program, reference_in: str | None) -> list[Way]:
    if reference_in is not None:
        check_name("framework", reference_in, _backends.FRAMEWORKS)
    own = Request(request.function, ()).framework
    theirs = reference_in or (ours.framework if own == "numpy" else own)
    if theirs != ours.framework:
        return [Way(theirs, convert=True, device="cpu")]
    on_the_cpu = [] if all(x.backend.has_float64(x.device) for x in ours.inputs) else [Way(theirs, device="cpu")]
    return on_the_cpu + ways(request, Way(theirs))


def _check_layer_names(layers: Mapping[str, Any], ours: Program, theirs: Program | None) -> None:
    others = [name for value in layers.values() for name in ([value] if isinstance(value, str) else value)]
    for program, names in ((ours, list(layers)), (theirs, others)) if theirs else ():
        known = [name for place in program.places if place.module for name in place.module.layers()]
        for name in names:
            check_name("layer", name, known)


def _terms(
    check: str,
    grads: Any,
    wrt: Any,
    unbiased: Any,
    seed: Any,
    closeness: dict[str, Any],
    precision: Any = None,
    factor: Any = 2.0,
) -> Terms:
    if "check_device" in closeness:
        raise TypeError("check_device has no effect in a check, whose reference may run elsewhere; leave it out")
    (options, err_msg), factor = options_from_keywords(closeness), checked_number("factor", factor)
    options = options.for_check()
    is_explicit = all(map(options.is_explicit, (FLOAT64, FLOAT32, FLOAT16)))
    if is_explicit and (precision is not None or factor != 2):
        raise ValueError(
            "rtol, atol and ulps replace the measured budget, so factor and precision would have no effect"
        )
    grads, unbiased = checked_grads(grads, wrt), checked_flag("unbiased", unbiased)
    seed = checked_int("seed", seed, 0)
    return Terms(check, titled(check, err_msg), options, grads, factor, unbiased, as_precision(precision), seed=seed)


def _devices(framework: str, devices: Any) -> tuple[list[str], dict[str, str]]:
    """Those that can be compared with the CPU, and why the others cannot. With none, the test is skipped."""
    found = machine.current.framework(framework)
    named = [devices] if isinstance(devices, str) else found.accelerators if devices is None else devices
    wanted = [device for device in map(machine.device_name, named) if device not in ("cpu", "cpu:0")]
    problems = {device: on_device(device, framework).problem(machine.current) for device in wanted}
    if problem := on_device("cpu", framework).problem(machine.current):  # JAX_PLATFORMS may leave it out
        scope.current.skip(on_device("cpu", framework), f"check_devices needs the CPU to compare with; {problem}")
    if all(problems.values()):
        needs = " or ".join(wanted) or "an accelerator"
        reason = f"check_devices needs {needs} to compare with the CPU; found {found.summary}"
        scope.current.skip(on_device(wanted[0] if wanted else "cuda", framework), reason)
    return [d for d in wanted if not problems[d]], {f"device {d}": why for d, why in problems.items() if why}


@contextlib.contextmanager
def _autocast(dtype: DType | None, program: Program, _: object) -> Iterator[None]:
    with contextlib.ExitStack() as regions:
        # The function may move its arguments to an accelerator.
        devices = [leaf.device or "cpu" for leaf in program.leaves] + _backends.state("torch").accelerators()
        for device in {device.partition(":")[0] for device in devices}:
            regions.enter_context(_backends.runtime("torch").autocast(dtype, device))
        yield
