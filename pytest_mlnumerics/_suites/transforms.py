"""Compares an op with itself under its framework's transforms."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from .._backends import owner
from .._checks.reference.checks import check_reference
from .._core.errors import NotApplicable
from .._core.exceptions import Unsupported, attempt, call_user
from .._core.results import CheckResult
from .._execution.checking import counted
from .._execution.prepare import Request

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
    request = Request.of(f, args, kwargs)
    args, kwargs, framework = request.args, request.kwargs, request.framework
    if framework == "numpy":
        raise TypeError("NumPy has no transforms; pass torch tensors or JAX arrays")
    library, unsupported = importlib.import_module(framework), {}
    options |= {"kwargs": kwargs} if kwargs else {}
    if framework == "torch" and _is_registered(library, f):
        library.library.opcheck(f, args, kwargs)
    if framework == "torch" and (why := _lacks_compiler(library)):
        unsupported["torch.compile"] = why
    elif framework == "torch":  # it falls back to eager by itself, so an exception is a fault
        _compare("torch.compile", _compiled(library, f), f, args, options)
    elif why := _why_unsupported(jitted := library.jit(f), args, kwargs):
        unsupported["jit"] = why
    else:
        _compare("jit", jitted, f, args, options)

    numpy = library if framework == "torch" else library.numpy
    axes = tuple(0 if owner(x) else None for x in args)
    batch = tuple(numpy.stack([x, _second(x)]) if owner(x) else x for x in args)

    def mapped(*batch: Any, **kwargs: Any) -> Any:
        return call_user(library.vmap(functools.partial(f, **kwargs), axes), *batch)

    def looped(*batch: Any, **kwargs: Any) -> Any:
        examples = ([x if axis is None else x[row] for x, axis in zip(batch, axes, strict=True)] for row in (0, 1))
        results = [call_user(f, *example, **kwargs) for example in examples]
        tree_map = library.utils._pytree.tree_map if framework == "torch" else library.tree.map
        return tree_map(lambda *rows: numpy.stack(rows), *results)

    if why := _why_unsupported(mapped, batch, kwargs):
        unsupported["vmap"] = why
    else:
        _compare("vmap", mapped, looped, batch, options)
    transforms = ("torch.compile" if framework == "torch" else "jit", "vmap")
    if len(unsupported) == len(transforms):
        raise NotApplicable("; ".join(f"without {what}: {why}" for what, why in unsupported.items()))
    return CheckResult(tuple(name for name in transforms if name not in unsupported), counted(unsupported))


def _compare(transform: str, f: Any, plain: Any, args: Any, options: Mapping[str, Any]) -> None:
    __tracebackhide__ = True
    err_msg = ", ".join(filter(None, [options.get("err_msg"), f"under {transform}"]))
    check_reference(f, plain, args, **{**options, "err_msg": err_msg})


def _why_unsupported(f: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> str | None:
    copies = [x.detach().clone() if hasattr(x, "detach") else x for x in args]
    return str(found) if isinstance(found := attempt(call_user, f, *copies, **kwargs), Unsupported) else None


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
def _lacks_compiler(torch: Any) -> str | None:
    return _why_unsupported(torch.compile(lambda x: x + 1), [torch.ones(2)], {})
