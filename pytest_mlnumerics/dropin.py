"""`torch.autograd.gradcheck` and `gradgradcheck`, with their signatures, on this plugin's gradient check.

from pytest_mlnumerics.dropin import gradcheck, gradgradcheck
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from ._checks.gradients.checks import OPTIONS, check_arrays, checked_options
from ._core.arguments import checked_number
from ._core.errors import NothingToDifferentiate
from ._core.exceptions import call_user, is_unsupported, unasked
from ._run.prepare import Request
from ._run.program import named_leaves

__all__ = ["gradcheck", "gradgradcheck"]

# Suites that were written for torch's rtol of 1e-3 are full of guards such as `+ 1e-8`, which are no faults.
_LEAST_FORMULA_RTOL = 1e-6


class GradcheckFailure(GradcheckError, AssertionError):
    """Code that catches either torch's error or ours catches this."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Check the derivatives of `func` with respect to the `inputs` that require a gradient, in any dtype.

        assert gradcheck(Swish.apply, (torch.randn(64, 64, requires_grad=True),))

    Args:
        func: The function or module under test.
        inputs: Its arguments, as a tuple or one tensor.
        eps: A fixed step for the finite differences. By default it is chosen.
        atol: An absolute allowance for one element of the Jacobian. None is needed.
        rtol: A relative one, likewise.
        raise_exception: Whether a failure raises, or returns False.
        nondet_tol: By how much a second backward pass may differ, if that is more than rounding.
        check_undefined_grad: Whether the backward pass must take None for an output that is not used.
        check_grad_dtypes: Has no effect, since dtypes are always checked.
        check_batched_grad: Whether the backward pass must work under `vmap`.
        check_batched_forward_grad: Whether forward mode must.
        check_forward_ad: Whether to check forward mode.
        check_backward_ad: Whether to check reverse mode.
        fast_mode: Has no effect, since the number of calls is always bounded.
        masked: Has no effect. The gradient of a sparse input is that of its stored elements.

    Returns:
        Whether the check has passed.

    Raises:
        GradcheckError: If a derivative is wrong, or if the check cannot tell. The error is an `AssertionError` too.
    """
    __tracebackhide__ = True
    if check_batched_grad and not check_backward_ad:
        raise ValueError("check_batched_grad=True needs check_backward_ad=True")
    if check_batched_forward_grad and not check_forward_ad:
        raise ValueError("check_batched_forward_grad=True needs check_forward_ad=True")
    modes = [mode for mode, is_on in (("fwd", check_forward_ad), ("rev", check_backward_ad)) if is_on]
    if not modes:
        raise ValueError("there is nothing to check: both forward and reverse mode are switched off")

    options = checked_options("gradcheck", "", **OPTIONS | {"modes": modes, "eps": eps, "atol": atol, "rtol": rtol})
    settings = replace(
        options.settings,
        formula_rtol=_LEAST_FORMULA_RTOL,
        repeat_atol=checked_number("nondet_tol", nondet_tol),
        tries=lambda form: check_undefined_grad if form.absent else form.layout == "transposed",
    )
    inputs = _as_tuple(inputs)
    # torch moves the inputs themselves, so `func` may use a module's parameter without taking it from its arguments.
    request = Request.of(func, inputs, outputs=_differentiable).holding_captured_modules()
    try:
        with torch.enable_grad():
            check_arrays(request, _requiring_gradients(inputs), options._replace(settings=settings))
            if check_batched_grad or check_batched_forward_grad:
                _check_batched(func, inputs, check_batched_grad, check_batched_forward_grad)
    except NothingToDifferentiate:
        return True  # the outputs are empty or constant, which torch accepts
    except (AssertionError, GradcheckError) as error:
        if isinstance(error, AssertionError) and is_unsupported(error):  # an assertion inside `func`
            raise
        if raise_exception:
            raise GradcheckFailure(str(error)) from error.__cause__
        return False
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """Check the derivatives of the backward pass of `func`, with respect to its inputs and its incoming gradients.

        assert gradgradcheck(Swish.apply, (torch.randn(8, 8, requires_grad=True),))

    As in torch, the backward pass itself is not checked. Call `gradcheck` too.

    Args:
        func: The function or module under test.
        inputs: Its arguments, as a tuple or one tensor.
        grad_outputs: An incoming gradient for each output that requires one. By default they are random.
        eps: A fixed step for the finite differences. By default it is chosen.
        atol: An absolute allowance for one element of the Jacobian. None is needed.
        rtol: A relative one, likewise.
        gen_non_contig_grad_outputs: Whether the random incoming gradients are strided.
        raise_exception: Whether a failure raises, or returns False.
        nondet_tol: By how much a second backward pass may differ, if that is more than rounding.
        check_undefined_grad: Whether the second derivative must take None for a gradient that is not used.
        check_grad_dtypes: Has no effect, since dtypes are always checked.
        check_batched_grad: Whether the second derivative must work under `vmap`.
        check_fwd_over_rev: Whether to differentiate the backward pass in forward mode.
        check_rev_over_rev: Whether to differentiate it in reverse mode.
        fast_mode: Has no effect, since the number of calls is always bounded.
        masked: Has no effect. The gradient of a sparse input is that of its stored elements.

    Returns:
        Whether the check has passed.

    Raises:
        GradcheckError: If a derivative is wrong, or if the check cannot tell. The error is an `AssertionError` too.
    """
    __tracebackhide__ = True
    inputs = _as_tuple(inputs)
    sources = _requiring_gradients(inputs)
    is_source = [any(leaf is source for source in sources) for _, leaf in named_leaves(inputs, {})]

    def backward(*args: Any) -> tuple[torch.Tensor, ...]:
        __tracebackhide__ = True
        own, incoming = args[: len(inputs)], args[len(inputs) :]
        tensors = [leaf for (_, leaf), is_one in zip(named_leaves(own, {}), is_source, strict=True) if is_one]
        for tensor in tensors:  # torch's test of batching hands over detached ones
            if not tensor.requires_grad:
                tensor.requires_grad_()
        outputs = _with_gradients(call_user(func, *own))
        gradients = call_user(torch.autograd.grad, outputs, tensors, incoming, create_graph=True, allow_unused=True)
        return tuple(gradient for gradient in gradients if gradient is not None)

    if grad_outputs is None:
        with torch.enable_grad():
            outputs = _with_gradients(func(*inputs))
        grad_outputs = [_random_like(output, is_strided=gen_non_contig_grad_outputs) for output in outputs]
    return gradcheck(
        backward,
        (*inputs, *_as_tuple(grad_outputs)),
        eps=eps,
        atol=atol,
        rtol=rtol,
        raise_exception=raise_exception,
        nondet_tol=nondet_tol,
        check_undefined_grad=check_undefined_grad,
        check_batched_grad=check_batched_grad,
        check_forward_ad=check_fwd_over_rev,
        check_backward_ad=check_rev_over_rev,
    )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _requires_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _requiring_gradients(inputs: tuple[Any, ...]) -> list[torch.Tensor]:
    tensors = [leaf for _, leaf in named_leaves(inputs, {}) if _requires_gradient(leaf)]
    if not tensors:
        raise ValueError("none of the inputs has requires_grad=True, so there is nothing to check")
    return tensors


def _with_gradients(result: Any) -> list[torch.Tensor]:
    return [output for output in _as_tuple(result) if _requires_gradient(output)]


def _differentiable(result: Any) -> Any:
    """torch leaves out the outputs that have no gradient, unless none has one. The others keep their positions."""
    if not isinstance(result, tuple | list) or not _with_gradients(result):
        return result
    return [None if isinstance(y, torch.Tensor) and not y.requires_grad else y for y in result]


def _random_like(output: torch.Tensor, *, is_strided: bool) -> torch.Tensor:
    values = torch.randn(*output.shape, 2, dtype=output.dtype, generator=torch.Generator().manual_seed(0))
    values = values.to(output.device)[..., 0]
    return (values if is_strided else values.contiguous()).requires_grad_()


def _check_batched(func: Any, inputs: tuple[Any, ...], backward: bool, forward: bool) -> None:
    """torch's own tests, which need no finite differences. The tolerances switch its other tests off."""
    __tracebackhide__ = True
    with unasked():
        torch.autograd.gradcheck(
            func,
            inputs,
            atol=math.inf,
            nondet_tol=math.inf,
            check_undefined_grad=False,
            check_batched_grad=backward,
            check_batched_forward_grad=forward,
            check_forward_ad=forward,
            check_backward_ad=backward,
            fast_mode=True,
        )
