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
from ..._compare.engine import options_from_keywords
from ..._core import scope
from ..._core.arguments import check_name, checked_number
from ..._core.dtypes import FLOAT64, DType
from ..._execution.checking import checking, counted
from ..._execution.leaves import Leaf, Selectors
from ..._execution.plan import Plan, first_that_works, make_plan, ways
from ..._execution.prepare import Request, prepare
from ..._execution.program import Program
from ..._execution.runs import Call, call
from .comparison import Terms, blaming, compare, gradients_only
from .pairing import output_names, shared_cotangents, with_partners
from .result import ReferenceResult, conclude, merged
from .truth import Reference, run_reference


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
    unbiased: bool = False,
    layers: Mapping[str, str] | None = None,
    **closeness: Any,
) -> ReferenceResult:
    """Check a kernel's outputs and gradients against a plain implementation, with a measured error budget.

        check_reference(fused_rms_norm, plain_rms_norm, (x, weight))

    `reference` runs in float64 (the truth) and in the arguments' own dtypes (the baseline). `f` may miss the
    truth by the default tolerance plus the rounding that is measured, which is in proportion to `factor`.
    `reference_in` converts the arguments for another framework, and `closeness` takes `assert_close`'s keywords.
    """
    __tracebackhide__ = True
    terms = _terms("check_reference", grads, closeness, unbiased, layers, factor=factor, mutates=mutates)
    ours, theirs = (Request.of(function, args, kwargs, wrt, outputs) for function in (f, reference))
    with checking(terms.title):
        plan = make_plan(ours)
        return _check(plan, theirs, list(_reference_ways(theirs, plan.program.framework, reference_in)), terms)


def check_devices(
    f: Callable[..., Any],
    args: Any,
    devices: Sequence[Any] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    grads: bool | None = None,
    wrt: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    unbiased: bool = False,
    **closeness: Any,
) -> ReferenceResult:
    """Check outputs and gradients on each available device against the CPU, with `check_reference`'s budget.

    With no device to compare, the test is skipped.
    """
    __tracebackhide__ = True
    terms = _terms("check_devices", grads, closeness, unbiased)
    request = Request.of(f, args, kwargs, wrt, outputs)
    with checking(terms.title):
        framework = request.framework if request.framework != "numpy" else make_plan(request).program.framework
        usable, absent = _devices(framework, devices)
        results = []
        for device in usable:
            plan = make_plan(request, framework, convert=framework == "jax", device=device)
            here = {"framework": framework, "convert": framework == "jax", "device": "cpu"}
            results.append(_check(plan, request, [here], replace(terms, title=f"{terms.title} on {device}")))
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
    **closeness: Any,
) -> ReferenceResult:
    """Check a torch function under autocast against its plain run, forward and backward.

    As in training, the backward pass runs outside the autocast region, with loss scaling for float16.
    """
    __tracebackhide__ = True
    low = autocast_dtype(dtype)
    terms = _terms(f"check_autocast to {low}", grads, closeness, unbiased, autocast=low)
    request = Request.of(f, args, kwargs, wrt, outputs)
    if request.framework != "torch":
        raise TypeError("autocast belongs to torch; pass torch tensors or a module")
    with checking(terms.title):
        plain = {"framework": "torch", "region": functools.partial(_autocast, None)}
        program = prepare(request, **plain)  # type: ignore[arg-type]
        if all(leaf.dtype.part is FLOAT64 for leaf in program.inputs):
            raise ValueError("autocast leaves float64 and integers alone, so nothing would be checked; pass float32")
        call(program)  # an exception here is the caller's own
        with blaming(f"{terms.title}: the forward pass"):
            plan = make_plan(request, region=functools.partial(_autocast, low))
        return _check(plan, request, [plain], terms)


def _check(plan: Plan, theirs: Request, their_ways: list[dict[str, Any]], terms: Terms) -> ReferenceResult:
    __tracebackhide__ = True

    def reference_for(plan: Plan, **options: Any) -> Reference:
        return first_that_works(their_ways, lambda way: _reference(plan, prepare(theirs, **way, **options), terms))

    comparison = compare(plan, reference_for(plan), terms)
    if comparison.reference.true_backward and plan.program.has_aliases:
        # Gradients that are swapped between two arguments add up to the right one.
        apart = plan.apart()
        comparison.findings.update(gradients_only(compare(apart, reference_for(apart, apart=True), terms)))
    return conclude(comparison, terms)


def _reference(plan: Plan, program: Program, terms: Terms) -> Reference:
    __tracebackhide__ = True
    ours, lacking = plan.program, ""
    if not ours.checked:
        lacking = "args hold nothing to differentiate"
    elif "numpy" in (ours.framework, program.framework):
        lacking = "NumPy does not differentiate"
    gradients = terms.grads is not False and not lacking
    program, notes = with_partners(ours, program, gradients=gradients)

    def cotangents_for(true: Call) -> dict[str, Leaf] | None:
        if not gradients or len(true.outputs) != len(plan.first.outputs):
            return None
        names = output_names(plan.first.outputs, true.outputs)
        return shared_cotangents({names.get(name, name): y for name, y in plan.first.outputs.items()}, true.outputs)

    found = run_reference(program, notes, cotangents_for, widened=not terms.autocast)
    lacking = lacking or found.no_gradients
    if lacking and terms.grads:
        raise ValueError(f"grads=True, but {lacking}")
    if lacking and terms.grads is None and ours.checked and ours.framework != "numpy":
        return replace(found, skipped=found.skipped | {"gradients": lacking})
    return found


def _reference_ways(request: Request, ours: str, reference_in: str | None) -> Iterator[dict[str, Any]]:
    if reference_in is not None:
        check_name("framework", reference_in, _backends.FRAMEWORKS)
    own = Request(request.function, ()).framework
    theirs = reference_in or (ours if own == "numpy" else own)
    return ways(request, theirs) if theirs == ours else iter([{"framework": theirs, "convert": True, "device": "cpu"}])


def _terms(
    title: str, grads: Any, closeness: dict[str, Any], unbiased: Any, layers: Any = None, factor: Any = 2.0, **more: Any
) -> Terms:
    if grads not in (None, True, False):
        raise TypeError(f"grads must be None, True or False, not {grads!r}")
    if not isinstance(layers, Mapping | None):
        raise TypeError(f"layers must be a dict from our names to the reference's, not {type(layers).__name__}")
    options, err_msg = options_from_keywords(closeness)
    title = f"{title} ({err_msg})" if err_msg else title
    return Terms(title, options, grads, checked_number("factor", factor), bool(unbiased), layers=layers, **more)


def _devices(framework: str, devices: Any) -> tuple[list[str], dict[str, str]]:
    """Those that can be compared with the CPU, and why the others cannot. With none, the test is skipped."""
    found = machine.current.framework(framework)
    named = [devices] if isinstance(devices, str) else found.accelerators if devices is None else devices
    wanted = [device for device in map(machine.device_name, named) if device not in ("cpu", "cpu:0")]
    problems = {device: on_device(device, framework).problem(machine.current) for device in wanted}
    if all(problems.values()):
        needs = " or ".join(wanted) or "an accelerator"
        reason = f"check_devices needs {needs} to compare with the CPU; found {found.summary}"
        scope.current.skip(on_device(wanted[0] if wanted else "cuda", framework), reason)
    return [d for d in wanted if not problems[d]], {f"device {d}": why for d, why in problems.items() if why}


@contextlib.contextmanager
def _autocast(dtype: DType | None, program: Program) -> Iterator[None]:
    with contextlib.ExitStack() as regions:
        for device in {(leaf.device or "cpu").partition(":")[0] for leaf in program.leaves}:
            regions.enter_context(_backends.runtime("torch").autocast(dtype, device))
        yield
