"""Records the random draws of one run, and gives them to another.

One seed is not enough for that. CUDA's dropout draws another mask in another dtype, and the CPU draws another again.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..._core.exceptions import call_user
from ..operators import FUSED_ATTENTION
from ..protocols import Draws
from . import fused
from .draws import is_draw
from .modes import each_operator, is_dense
from .steps import by_name, name_of

# These depend on no tensor's values, so one run's result is as good as another's. By what they draw.
_SHAREABLE = {
    "mask": re.compile(r"native_dropout|bernoulli_"),
    "uniform": re.compile(r"rand(_like)?|uniform_"),
    "normal": re.compile(r"randn(_like)?|normal_"),
    "integers": re.compile(r"randint(_like)?|random_"),
    "permutation": re.compile(r"randperm"),
    "exponential": re.compile(r"exponential_"),
}


class _Draw(NamedTuple):
    kind: str  # a key of the table, or the name of an operator whose draws stay inside it
    shape: tuple[int, ...]
    parameters: tuple[float, ...]  # of its distribution
    kernel: tuple[str, torch.dtype, str]  # the operator, dtype and device, which decide how a seed becomes values
    values: torch.Tensor | None


class TorchDraws(Draws):
    def __init__(self) -> None:
        self._draws: list[_Draw] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def note(op: Any, args: Any, kwargs: Any) -> Any:
            result = call_user(op, *args, **kwargs)
            if (draw := _described(op, args, kwargs, result)) is not None:
                self._draws.append(draw._replace(values=None if draw.values is None else draw.values.clone()))
            return result

        with each_operator(note):
            yield

    def are_those_of(self, other: Draws) -> bool:
        assert isinstance(other, TorchDraws)
        ours, theirs = self._draws, other._draws
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))

    def why_unfit_for(self, other: Draws) -> str | None:
        assert isinstance(other, TorchDraws)
        ours, theirs = self._draws, other._draws
        if not ours or not theirs:  # so one side has lost its randomness, which no draw explains
            return None
        for own, others in zip(ours, theirs, strict=False):
            if own[:2] != others[:2]:
                first, second = (f"{draw.kernel[0]} for shape {draw.shape}" for draw in (own, others))
                return f"one side calls {first}, and the other {second}"
            if own.values is None and own.kernel != others.kernel:
                return f"{own.kernel[0]} draws inside its kernel, in a way that may follow the dtype and the device"
        return None

    @contextlib.contextmanager
    def given(self) -> Iterator[None]:
        numbers: dict[bytes, int] = {}  # by the generator's state, which activation checkpointing rewinds

        def replace(op: Any, args: Any, kwargs: Any) -> Any:
            if not _draws_anything(op, args, kwargs):
                return call_user(op, *args, **kwargs)
            number = numbers.setdefault(_generator_state(args, kwargs), len(numbers))
            result = call_user(op, *args, **kwargs)
            own = _described(op, args, kwargs, result)
            recorded = self._draws[number] if number < len(self._draws) else None
            if own is None or own.values is None or recorded is None or recorded.values is None:
                return result
            if own[:3] == recorded[:3]:
                own.values.copy_(recorded.values)
            return fused.dropout(own.values, *args) if name_of(op) == "native_dropout" else result

        with each_operator(replace):
            yield


def _draws_anything(op: Any, args: Any, kwargs: Any) -> bool:
    if FUSED_ATTENTION.fullmatch(name := name_of(op)):
        return "backward" not in name and bool(by_name(op, args, kwargs).get("dropout_p"))
    return is_draw(op) and not (name.endswith("_rnn") and not by_name(op, args, kwargs).get("dropout"))


def _described(op: Any, args: Any, kwargs: Any, result: Any) -> _Draw | None:
    """Its values are the result itself, and no copy."""
    first = result[0] if isinstance(result, tuple) else result
    if not _draws_anything(op, args, kwargs) or not is_dense(first):
        return None
    name, given = name_of(op), by_name(op, args, kwargs)
    kind = next((kind for kind, names in _SHAREABLE.items() if names.fullmatch(name)), None)
    kernel = name, first.dtype, first.device.type
    if kind is None or any(isinstance(x, torch.Tensor) for x in args[1:]):
        return _Draw("attention" if "attention" in name else name, tuple(first.shape), (), kernel, None)
    if name == "native_dropout":
        return _Draw(kind, tuple(first.shape), (round(1 - given["p"], 9),), kernel, result[1])
    return _Draw(kind, tuple(first.shape), _numbers(list(given.values())), kernel, first)


def _numbers(arguments: Sequence[Any]) -> tuple[float, ...]:
    return tuple(round(x, 9) for x in arguments if type(x) in (int, float))


def _is_same(first: _Draw, second: _Draw) -> bool:
    if first.values is None or second.values is None:
        return first[:4] == second[:4]
    return first[:3] == second[:3] and torch.equal(first.values.cpu().double(), second.values.cpu().double())


def _generator_state(args: Any, kwargs: Any) -> bytes:
    if (generator := kwargs.get("generator")) is not None:
        state = generator.get_state()
    else:
        device = torch.device(kwargs.get("device") or getattr(args[0] if args else None, "device", "cpu"))
        state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return bytes(state.numpy())
