"""What a training run holds, by name, and the global generators that it may draw from."""

from __future__ import annotations

import inspect
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ... import _backends
from ..._backends import owner
from ..._run.elements import same_bits
from ..._run.leaves import Leaf

_DEEPEST = 8
_VALUES = (int, float, complex, str, bytes, type(None))


def copied(name: str, value: Any) -> Any:
    """An array or a float as a leaf, and any other value as it is."""
    value = np.asarray(value) if isinstance(value, float | complex) else value
    return Leaf.of(name, value) if owner(value) else value


def are_same(first: Any, second: Any) -> bool:
    if isinstance(first, Leaf) and isinstance(second, Leaf):
        return (first.shape, first.dtype) == (second.shape, second.dtype) and same_bits(first, second)
    return type(first) is type(second) and bool(first == second)


def state_of(run: Any) -> dict[str, Any]:
    """Copies of the arrays and plain values below `run`, each under the shortest way to it."""
    found, seen, level = {}, {}, [("", run)]
    for _ in range(_DEEPEST):
        below: list[tuple[str, Any]] = []
        for name, value in level:
            if isinstance(value, _VALUES):
                found[name.lstrip(".")] = copied(name, value)
            elif id(value) not in seen:
                seen[id(value)] = value  # which keeps its id from being reused
                if (held := _as_one_value(value)) is not None:
                    found[name.lstrip(".")] = copied(name, held)
                else:
                    below += [(name + step, part) for step, part in _parts(value)]
        level = below
    return found


def _as_one_value(value: Any) -> Any:
    if backend := owner(value := _backends.held_array(value)):
        is_readable = backend.is_plain(value) or backend.name == "jax"
        return value if is_readable and not getattr(value, "is_deleted", bool)() else ""
    if isinstance(value, random.Random):
        return str(value.getstate())
    if isinstance(value, np.random.Generator):
        return str(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return str(value.get_state())
    return value.get_state() if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator) else None


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple):
        steps = [f".{name}" for name in getattr(value, "_fields", ())] or [f"[{i}]" for i in range(len(value))]
        return zip(steps, value, strict=True)
    if inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value):
        return []
    if module := _backends.module(value):
        return [(f".{name}", slot.value) for name, slot in module.slots.items()]
    is_torchs = any(kind.__module__.startswith("torch.") for kind in type(value).__mro__)
    attributes = value.state_dict() if is_torchs and hasattr(value, "state_dict") else getattr(value, "__dict__", {})
    return [(f".{name}", part) for name, part in attributes.items()]


def global_generators() -> dict[str, Any]:
    states: dict[str, Any] = {"the state of random": random.getstate()}
    states["the state of numpy.random"] = str(np.random.get_state())
    if torch := sys.modules.get("torch"):
        states["torch's random state"] = bytes(torch.get_rng_state().numpy())
        for device in _backends.state("torch").accelerators():
            states[f"the random state of {device}"] = bytes(
                torch.get_device_module(device).get_rng_state(device).numpy()
            )
    return states


def disturb_generators(seed: int) -> None:
    """As they are in a new process. The offset keeps them from the seeds that people choose."""
    seed += 0x5EED_0000
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def rewinder() -> Callable[[], None]:
    """A function that puts the global generators back as they are now."""
    python, others = random.getstate(), [_backends.state(name).randomness() for name in _backends.loaded()]

    def rewind() -> None:
        random.setstate(python)
        for generator in others:
            generator.rewind()

    return rewind
