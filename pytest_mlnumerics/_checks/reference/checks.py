"""`check_reference`, `check_devices` and `check_autocast`."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import _backends
from ..._capabilities import machine
from ..._capabilities.requirements import autocast_dtype, on_device
from ..._compare.options import options_from_keywords
from ..._core import scope
from ..._core.arguments import check_name
from ..._core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from ..._core.findings import Skip
from ..._judge.policy import DEFAULT_FACTOR, Policy, make_policy
from ..._report.conclusion import checking
from ..._report.words.common import Title
from ..._report.words.skips import Part, Why
from ..._run.leaves import Selectors
from ..._run.plan import make_plan, possible_styles
from ..._run.prepare import CallStyle, Request, prepare
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Mode, Run
from ..common.reaching import require_reachable_parameters
from .captured import holding_partners
from .comparison import blaming_f, compare_with_reference
from .pairing import Pairing
from .result import ReferenceResult, conclude_comparison, merged

_is_against_itself = contextvars.ContextVar("is_against_itself", default=False)


@contextlib.contextmanager
def against_itself() -> Iterator[None]:
    """Around a `check_reference` whose two sides are one function."""
    token = _is_against_itself.set(True)
    try:
        yield
    finally:
        _is_against_itself.reset(token)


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
    formula_rtol: float | None = None,
    unbiased: bool = False,
    seed: int = 0,
    layers: Mapping[str, str | Sequence[str]] | None = None,
    parameters: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    **closeness: Any,
) -> ReferenceResult:
    """Check a kernel's outputs and gradients against a plain implementation, with a measured error budget.

        check_reference(fused_rms_norm, plain_rms_norm, (x, weight))

    Both are recorded once and replayed in float64, where their formulas must agree. Then the real results may be twice
    as far from the truth as the reference's own rounding takes it.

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
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
        unbiased: Whether the errors must also be centred on zero, which finds truncation.
        seed: The seed of the cotangents.
        layers: The names of the reference's layers by those of `f`, where they differ.
        parameters: For a fused layer or a port, a function from the parameters and buffers of `f` by name to the
            reference's.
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
    keywords = {
        "grads": grads,
        "wrt": wrt,
        "precision": precision,
        "formula_rtol": formula_rtol,
        "unbiased": unbiased,
        "seed": seed,
    }
    policy = reference_policy("check_reference", closeness, factor=factor, **keywords)
    pairing = Pairing(mutates, layers or {}, parameters)
    ours, theirs = Request.of(f, args, kwargs, wrt, outputs), Request.of(reference, args, kwargs, wrt, outputs)
    with checking(policy):
        if reference_in in (None, "torch") and parameters is None:
            ours, theirs = holding_partners(ours, theirs)
        plan = make_plan(ours)
        styles = reference_styles(theirs, plan.program, reference_in)
        if layers:
            _check_layer_names(layers, plan.program, prepare(theirs, styles[0]))
        compared = compare_with_reference(plan, theirs, styles, pairing, policy)
        if policy.has_reference and compared.run.is_differentiated and wrt is None and not compared.report.not_passed:
            require_reachable_parameters(plan.program)
        return conclude_comparison(compared, pairing, policy)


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
    formula_rtol: float | None = None,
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
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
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
    policy = reference_policy(
        "check_devices",
        closeness,
        grads=grads,
        wrt=wrt,
        precision=precision,
        formula_rtol=formula_rtol,
        unbiased=unbiased,
        seed=seed,
    )
    request = Request.of(f, args, kwargs, wrt, outputs).holding_captured_modules()
    framework = request.framework
    if framework == "numpy":  # the arguments may be meant for JAX
        with checking(policy):
            framework = make_plan(request).program.framework
    usable, absent = _devices(framework, devices)

    results = []
    on_cpu = CallStyle(framework, convert=framework == "jax", device="cpu")
    for device in usable:
        device_policy = replace(policy, title=Title.ON_DEVICE(title=policy.title, device=device))
        with checking(device_policy):
            plan = make_plan(request, replace(on_cpu, device=device))
            compared = compare_with_reference(plan, request, [on_cpu], Pairing(), device_policy)
            compared.report.skips += absent
            results.append(conclude_comparison(compared, Pairing(), device_policy))
    return merged(results)


def check_autocast(
    f: Callable[..., Any],
    args: Any,
    dtype: Any = "bfloat16",
    *,
    kwargs: Mapping[str, Any] | None = None,
    grads: bool | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    precision: Any = None,
    formula_rtol: float | None = None,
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
        precision: A dtype that `f` may round to in any operation, also where autocast itself keeps float32.
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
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
    keywords = {
        "grads": grads,
        "wrt": wrt,
        "precision": precision,
        "formula_rtol": formula_rtol,
        "unbiased": unbiased,
        "seed": seed,
    }
    policy = reference_policy("check_autocast", closeness, autocast=autocast_dtype(dtype), **keywords)
    request = Request.of(f, args, kwargs, wrt, outputs).holding_captured_modules()
    if request.framework != "torch":
        raise TypeError("autocast belongs to torch; pass torch tensors or a module")
    with checking(policy):
        plain = CallStyle("torch", region=functools.partial(_autocast, None))
        program = prepare(request, plain)
        if all(leaf.dtype.part is FLOAT64 for leaf in program.inputs):
            raise ValueError("autocast leaves float64 and integers alone, so nothing would be checked; pass float32")
        execute(Run(program, mode=Mode.AS_GIVEN))  # an exception here is the caller's own
        with blaming_f():
            plan = make_plan(request, CallStyle("torch", region=functools.partial(_autocast, policy.autocast)))
        return conclude_comparison(compare_with_reference(plan, request, [plain], Pairing(), policy), Pairing(), policy)


def reference_policy(check: str, closeness: dict[str, Any], **keywords: Any) -> Policy:
    if "check_device" in closeness:
        raise TypeError("check_device has no effect in a check, whose reference may run elsewhere; leave it out")
    options, err_msg = options_from_keywords(closeness)
    options = options.for_check()
    # Under autocast, lost digits in a tail are a fault of the function's casts.
    doubts_tails = "autocast" not in keywords
    policy = make_policy(check, err_msg=err_msg, closeness=options, doubts_tails=doubts_tails, **keywords)
    has_reference = check not in ("check_devices", "check_autocast") and not _is_against_itself.get()
    policy = replace(policy, has_reference=has_reference)

    is_explicit = all(map(options.is_explicit, (FLOAT64, FLOAT32, FLOAT16)))
    if is_explicit and (policy.precision or policy.formula_rtol is not None or policy.factor != DEFAULT_FACTOR):
        raise ValueError(
            "rtol, atol and ulps replace the measured budget, so factor, precision and formula_rtol have no effect"
        )
    return policy


def reference_styles(reference: Request, f: Program, reference_in: str | None) -> list[CallStyle]:
    """How to try calling the reference, the best first."""
    if reference_in is not None:
        check_name("framework", reference_in, _backends.FRAMEWORKS)
    of_module = Request(reference.function, ()).framework
    framework = reference_in or (f.framework if of_module == "numpy" else of_module)
    if framework != f.framework:
        return [CallStyle(framework, convert=True, device="cpu")]

    styles = possible_styles(reference, CallStyle(framework))
    if all(leaf.backend.has_float64(leaf.device) for leaf in f.inputs):
        return styles
    return [CallStyle(framework, device="cpu"), *styles]


def _check_layer_names(layers: Mapping[str, Any], f: Program, reference: Program) -> None:
    our_names, their_names = _layer_names(f), _layer_names(reference)
    for ours, theirs in layers.items():
        check_name("layer", ours, our_names)
        for name in [theirs] if isinstance(theirs, str) else theirs:
            check_name("layer", name, their_names)


def _layer_names(program: Program) -> list[str]:
    return [name for place in program.places if place.module for name in place.module.layers()]


def _devices(framework: str, devices: Any) -> tuple[list[str], list[Skip]]:
    """Those that can be compared with the CPU, and a skip for each other one. With none, the test is skipped."""
    installation = machine.current.framework(framework)
    if devices is None:
        devices = installation.accelerators
    elif isinstance(devices, str):
        devices = [devices]
    wanted = [device for device in map(machine.device_name, devices) if device not in ("cpu", "cpu:0")]
    problems = {device: on_device(device, framework).problem(machine.current) for device in wanted}

    if problem := on_device("cpu", framework).problem(machine.current):  # JAX_PLATFORMS may leave it out
        scope.current.skip(on_device("cpu", framework), f"check_devices needs the CPU to compare with; {problem}")
    if all(problems.values()):
        needs = " or ".join(wanted) or "an accelerator"
        reason = f"check_devices needs {needs} to compare with the CPU; found {installation.summary}"
        scope.current.skip(on_device(wanted[0] if wanted else "cuda", framework), reason)

    absent = [Skip(Part.DEVICE(device=name), Why.UNAVAILABLE(problem=why)) for name, why in problems.items() if why]
    return [device for device in wanted if not problems[device]], absent


@contextlib.contextmanager
def _autocast(dtype: DType | None, program: Program, _: object) -> Iterator[None]:
    with contextlib.ExitStack() as regions:
        # The function may move its arguments to an accelerator.
        devices = [leaf.device or "cpu" for leaf in program.leaves] + _backends.state("torch").accelerators()
        for device in {device.partition(":")[0] for device in devices}:
            regions.enter_context(_backends.runtime("torch").autocast(dtype, device))
        yield
