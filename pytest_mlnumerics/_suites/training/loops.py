"""The training loops of `check_optimizer`. Each yields the parameters by name, at the start and after each step."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from ..._core.exceptions import call_user
from .trajectory import Deferred

Named = dict[str, Any]


def is_optax(side: Any) -> bool:
    return isinstance(side, tuple) and hasattr(side, "init") and hasattr(side, "update")


def optax_loop(transformation: Any, weights: Named, gradients: Named) -> Iterator[Named | Deferred]:
    """It is a `scan`, so that one step is compiled and not each."""
    __tracebackhide__ = True
    jax = importlib.import_module("jax")

    def step(carry: Any, gradient: Named) -> Any:
        updates, state = call_user(transformation.update, gradient, carry[1], carry[0])
        moved = {name: (x + updates[name]).astype(x.dtype) for name, x in carry[0].items()}
        return (moved, state), moved

    _, states = call_user(jax.lax.scan, step, (weights, call_user(transformation.init, weights)), gradients)

    def parameters_after(index: int) -> Named:
        return {name: jax.lax.dynamic_index_in_dim(x, index, keepdims=False) for name, x in states.items()}

    yield weights
    for index in range(len(next(iter(gradients.values())))):
        yield Deferred(functools.partial(parameters_after, index))


def torch_loop(
    make: Callable[..., Any], weights: Named, gradients: Named, *, has_gaps: bool, reloads: bool
) -> Iterator[Named]:
    __tracebackhide__ = True
    torch = importlib.import_module("torch")
    parameters = {name: torch.nn.Parameter(_laid_out(name, x)) for name, x in weights.items()}
    parts = _made(make, parameters)
    steps = len(next(iter(gradients.values())))
    intermittent = list(parameters)[-1] if has_gaps and len(parameters) > 1 else None

    yield parameters
    for step in range(steps):
        if reloads and step == steps // 2:
            saved = [_copied(torch, call_user(part.state_dict)) for part in parts]
            parts = _made(make, parameters)
            for part, state in zip(parts, saved, strict=True):
                call_user(part.load_state_dict, state)
        for name, parameter in parameters.items():
            is_absent = name == intermittent and step % 4 == 1
            parameter.grad = None if is_absent else _laid_out(name, gradients[name][step])
        for part in parts:
            call_user(part.step)
        yield parameters


def _made(make: Callable[..., Any], parameters: Named) -> list[Any]:
    """The optimizer, and its scheduler if it has one."""
    __tracebackhide__ = True
    made = call_user(make, list(parameters.values()))
    parts = list(made) if isinstance(made, tuple | list) else [made]
    if not parts or not all(hasattr(part, "step") for part in parts):
        raise TypeError(f"expected an optimizer, or an optimizer and its scheduler, not {type(made).__name__}")
    return parts


def _laid_out(name: str, tensor: Any) -> Any:
    """A copy. As autograd does it, a gradient has the strides of its parameter."""
    return tensor.T.contiguous().T if name == "strided" else tensor.clone()


def _copied(torch: Any, state: Any) -> Any:
    """`deepcopy` would copy the tensors' storage, which a record does not follow."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), state)
