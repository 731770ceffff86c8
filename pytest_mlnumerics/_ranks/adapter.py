"""`on_ranks`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .._core import scope
from .._core.arguments import checked_flag, checked_int, checked_number
from .._core.axes import Axes
from .._run.state import reached


def on_ranks(
    f: Callable[..., Any],
    ranks: int = 2,
    *,
    split: int | Sequence[int | None] | None = None,
    join: Any = None,
    same_seed: bool = True,
    timeout: float = 60,
) -> Callable[..., Any]:
    """A plain function that runs `f` on several ranks of `torch.distributed`, and returns one result.

        check_reference(on_ranks(ddp_step, 2, split=0), single_device_step, (x, y), grads=False)

    The default process group is set up: gloo on the CPU, and NCCL with a card for each rank if an argument is on
    CUDA. An exception on a rank is raised in the caller. No gradient flows through the call, so return gradients.

    Args:
        f: The function that each rank runs. It may be a closure.
        ranks: The world size.
        split: The axis along which tensors are cut, as by `tensor_split`, or None to give each rank the whole.
            It is one entry for all arguments, or one for each.
        join: The axis along which the ranks' results are concatenated, or a tree of axes. With None they must
            agree. With an axis their dicts may have different keys. A `DTensor` comes back whole.
        same_seed: Whether each rank starts from the caller's random state. With False only rank 0 does, and each
            other has a state of its own, which follows from the caller's.
        timeout: Seconds after which a call raises `TimeoutError`, with the line at which each rank stands.

    Returns:
        A function with the arguments of `f`.
    """
    # These need torch, and the name can be imported without it.
    from .joining import join_axes, joined
    from .messages import Call
    from .running import run_on_ranks
    from .splitting import call_on, uses_cuda

    if not callable(f):
        raise TypeError(f"expected a function, not {type(f).__name__}; the function comes before the ranks")
    size, seconds, axes = checked_int("ranks", ranks, 1), checked_timeout(timeout), join_axes(join)
    split_axes = Axes.of("split", split)
    same_seed = checked_flag("same_seed", same_seed)

    def on_each_rank(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        call_for = functools.partial(call_on, Call(f, args, kwargs, same_seed), split_axes, size)
        replies = run_on_ranks(call_for, size, seconds, on_cuda=uses_cuda([*args, *kwargs.values(), *reached(f)]))
        result, scope.current.shards = joined(replies, axes)
        scope.current.has_used_ranks = True
        return result

    return on_each_rank


def checked_timeout(timeout: Any) -> float:
    if not (seconds := checked_number("timeout", timeout)):
        raise ValueError("timeout must be above 0")
    return seconds
