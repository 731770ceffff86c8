"""Compares an op with itself under its framework's transforms."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from .. import _backends
from .._backends import owner
from .._checks.reference.checks import check_reference
from .._core.errors import NotApplicable
from .._core.exceptions import Unsupported, attempt, call_user
from .._core.findings import Report
from .._core.results import CheckResult
from .._judge.policy import make_policy
from .._report.conclusion import conclude
from .._report.text import word
from .._report.words.skips import Part, Why
from .._run.checking import running_check
from .._run.plan import make_plan
from .._run.prepare import Request

_SECOND = 0.75  # times the first example, which keeps signs, order, probabilities and positive definiteness


def check_transforms(
    f: Callable[..., Any], args: Any, *, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> CheckResult:
    """Check that a function gives its plain outputs and gradients under `torch.compile` or `jax.jit`, and `vmap`.

        check_transforms(torch.nn.functional.silu, torch.randn(4, 8))

    A registered torch op also goes through `torch.library.opcheck`.

    Args:
        f: The function or module under test.
        args: Its arguments, as a tuple or one array.
        kwargs: Its keyword arguments.
        **options: The keywords of `check_reference`, which makes each comparison.

    Returns:
        The transforms that were checked, and those that `f` does not support.
    """
    __tracebackhide__ = True
    policy = make_policy("check_transforms", err_msg=options.get("err_msg", ""))
    request = Request.of(f, args, kwargs)
    if request.framework == "numpy":
        raise TypeError("NumPy has no transforms; pass torch tensors or JAX arrays")
    # A preset ends the search for a tolerance, so that no marker or ini option loosens this check.
    options = {"preset": "scaled", "kwargs": request.kwargs, **options}

    report = Report()
    compilers = {"torch": ("torch.compile", _under_torch_compile), "jax": ("jit", _under_jit)}
    for name, check in compilers[request.framework], ("vmap", _under_vmap):
        if declined := check(request, options):
            report.skip(Part.TRANSFORM(transform=name), Why.RAISES(error=declined))
        else:
            report.checked.append(name)
    if not report.checked:
        raise NotApplicable("; ".join(f"without {word(skip.part)}: {word(skip.why)}" for skip in report.skips))
    return conclude(policy, report)


def _under_torch_compile(request: Request, options: Mapping[str, Any]) -> Unsupported | None:
    __tracebackhide__ = True
    torch, f = importlib.import_module("torch"), request.function
    if _is_registered(torch, f):
        torch.library.opcheck(f, request.args, request.kwargs)
    elif _runs_an_interpreted_kernel(request):  # dynamo would trace the interpreter itself
        return Unsupported(
            NotImplementedError("torch.compile cannot take a kernel that runs under Triton's interpreter")
        )
    # It falls back to eager by itself, so an exception from anything but the compiler is a fault.
    if not (declined := _lacks_compiler(torch)):
        _compare("torch.compile", _compiled(torch, f), f, request.args, options)
    return declined


def _runs_an_interpreted_kernel(request: Request) -> bool:
    state = _backends.state("torch")
    if not state.may_interpret():
        return False
    before = state.interpreted_operations()
    with running_check("check_transforms"):
        make_plan(request)
    return state.interpreted_operations() > before


def _under_jit(request: Request, options: Mapping[str, Any]) -> Unsupported | None:
    __tracebackhide__ = True
    jitted = importlib.import_module("jax").jit(request.function)
    if not (declined := _declines(jitted, request.args, request.kwargs)):
        _compare("jit", jitted, request.function, request.args, options)
    return declined


def _under_vmap(request: Request, options: Mapping[str, Any]) -> Unsupported | None:
    __tracebackhide__ = True
    f, library = request.function, importlib.import_module(request.framework)
    if request.framework == "torch":
        stack, tree_map = library.stack, library.utils._pytree.tree_map
    else:
        stack, tree_map = library.numpy.stack, library.tree.map
    axes = tuple(0 if owner(x) else None for x in request.args)
    batch = tuple(stack([x, _second(x)]) if owner(x) else x for x in request.args)

    def mapped(*batch: Any, **kwargs: Any) -> Any:
        return call_user(library.vmap(functools.partial(f, **kwargs), axes), *batch)

    def looped(*batch: Any, **kwargs: Any) -> Any:
        examples = ([x if axis is None else x[row] for x, axis in zip(batch, axes, strict=True)] for row in (0, 1))
        results = [call_user(f, *example, **kwargs) for example in examples]
        return tree_map(lambda *rows: stack(rows), *results)

    if not (declined := _declines(mapped, batch, request.kwargs)):
        _compare("vmap", mapped, looped, batch, options)
    return declined


def _compare(transform: str, f: Any, plain: Any, args: Any, options: Mapping[str, Any]) -> None:
    __tracebackhide__ = True
    err_msg = ", ".join(filter(None, [options.get("err_msg"), f"under {transform}"]))
    check_reference(f, plain, args, **{**options, "err_msg": err_msg})


def _declines(f: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Unsupported | None:
    copies = [x.detach().clone() if hasattr(x, "detach") else x for x in args]
    result = attempt(call_user, f, *copies, **kwargs)
    return result if isinstance(result, Unsupported) else None


def _second(array: Any) -> Any:
    dtype = backend.describe(array)[0] if (backend := owner(array)) else None
    return array * _SECOND if dtype and dtype.inexact else array


def _is_registered(torch: Any, f: Any) -> bool:
    return isinstance(f, torch._ops.OpOverload | torch._ops.OpOverloadPacket | torch.library.CustomOpDef)


def _compiled(torch: Any, f: Any) -> Any:
    options = {"fallback_random": True}  # so that dropout draws the mask that it draws eagerly
    if not isinstance(f, torch.nn.Module):
        return torch.compile(f, options=options)
    module = copy.deepcopy(f)
    module.compile(options=options)  # which keeps the names of its parameters
    return module


@functools.cache
def _lacks_compiler(torch: Any) -> Unsupported | None:
    return _declines(torch.compile(lambda x: x + 1), [torch.ones(2)], {})
