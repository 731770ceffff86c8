"""Compares a function under `vmap` with a loop over the examples."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..._core.dtypes import Array, widen
from ..._core.exceptions import Unsupported, call_user
from ..._core.messages import Message
from ..._report.words.skips import Why
from ..._report.words.transforms import Transform
from ..._run.leaves import Leaf
from .subject import Call, Function, Subject

EXAMPLES = 3
# How the frameworks say that an operation has no batching rule, or that `vmap` cannot express it. A rule that is
# broken says other things.
_NO_RULE = re.compile(
    r"[Bb]atching rule (for .* )?not implemented|does not have vmap support|must override the setup_context"
    r"|^vmap.*: (It looks like|We do not support|We don't support|called random|Cannot ask|inplace arithmetic)"
    r"|^vmap\(.*must only return Tensors|Cannot access (data pointer|storage)|NYI: querying is_contiguous"
    r"|During a grad .* transform|torch\.func transforms don't yet support|vmap is only supported for the pure_callback"
    r"|Batch norm got a batched tensor|Cannot `vmap` ordered|IO effect not supported in vmap"
)


def check_vmap(subject: Subject) -> Message | None:
    """Return why it was not checked, if so."""
    __tracebackhide__ = True
    library, program = importlib.import_module(subject.request.framework), subject.first.run.program
    names = subject.call.leaves()
    # A keyword argument is shared by the examples, unless the function writes to it.
    is_written = subject.first.written.keys()
    arrays = {x.name: x for x in program.leaves if x.name in names and (x.name[:4] == "args" or x.name in is_written)}
    if not arrays:
        return Why.NOTHING_TO_BATCH()
    examples = _examples(subject, arrays)

    for when, axes in _axes(arrays, varies_arguments=not is_written):
        batch = {name: _array(arrays[name], np.stack(examples[name], axis)) for name, axis in axes.items()}
        call = subject.call.with_leaves(batch)
        mapped = subject.transformed(functools.partial(_mapped, library, subject, axes))
        if isinstance(result := subject.attempt(mapped, call), Unsupported):
            if not _NO_RULE.search(str(result.error)):
                subject.fail(Transform.BATCHING_RAISES(when=when, error=result), cause=result.error)
            if len(axes) == len(arrays):
                return Why.RAISES(error=result)
            continue  # as for a write of batched values to an array that is not batched
        subject.compare(when, mapped, subject.transformed(functools.partial(_looped, library, subject, axes)), call)
    return None


def _axes(arrays: Mapping[str, Leaf], *, varies_arguments: bool) -> Iterator[tuple[str, dict[str, int]]]:
    """A rule may take the batch to be on axis 0, or in every argument."""
    yield "under vmap", dict.fromkeys(arrays, 0)
    if any(leaf.shape for leaf in arrays.values()):
        yield "under vmap over the last axis", {name: len(leaf.shape) for name, leaf in arrays.items()}
    first, *others = arrays
    if others and varies_arguments:
        yield f"under vmap over {first} alone", {first: min(len(arrays[first].shape), 1)}
        yield f"under vmap over all but {first}", dict.fromkeys(others, 0)


def _mapped(library: Any, subject: Subject, axes: Mapping[str, int], f: Function, call: Call) -> Any:
    __tracebackhide__ = True

    def of_one(*arrays: Any) -> Any:
        __tracebackhide__ = True
        return subject.selected(call.with_leaves(dict(zip(axes, arrays, strict=True))).of(f))

    leaves = call.leaves()
    return call_user(library.vmap(of_one, tuple(axes.values())), *(leaves[name] for name in axes))


def _looped(library: Any, subject: Subject, axes: Mapping[str, int], f: Function, call: Call) -> Any:
    __tracebackhide__ = True
    leaves, is_torch = call.leaves(), subject.request.framework == "torch"
    examples, results = [], []
    for index in range(EXAMPLES):
        example = {name: leaves[name][(slice(None),) * axis + (index,)] for name, axis in axes.items()}
        if is_torch:  # autograd would take a write to one example for a write to all
            example = {name: x.clone(memory_format=library.contiguous_format) for name, x in example.items()}
        examples.append(example)
        results.append(subject.selected(call.with_leaves(example).of(f)))
    if not is_torch:
        return library.tree.map(lambda *rows: library.numpy.stack(rows), *results)
    for name in axes.keys() & subject.first.written.keys():
        leaves[name].copy_(library.stack([example[name] for example in examples], axes[name]))
    return library.utils._pytree.tree_map(lambda *rows: library.stack(rows), *results)


def _array(like: Leaf, values: Array) -> Any:
    return like.array(like.backend, values)


def _examples(subject: Subject, arrays: Mapping[str, Leaf]) -> dict[str, list[Array]]:
    """The caller's values, and others that are as unlike them as the function allows."""
    __tracebackhide__ = True
    rng = np.random.default_rng(subject.policy.seed)
    examples = {name: [leaf.values] for name, leaf in arrays.items()}
    for _ in range(EXAMPLES - 1):
        values = {name: leaf.values for name, leaf in arrays.items()}
        for name, leaf in arrays.items():
            for draw in _FLOAT_DRAWS if leaf.dtype.inexact else [_other_integers]:
                drawn = {**values, name: leaf.dtype.store(draw(leaf.values, rng))}
                if subject.takes(subject.call.with_leaves({key: _array(arrays[key], x) for key, x in drawn.items()})):
                    values = drawn
                    break
        for name, drawn_values in values.items():
            examples[name].append(drawn_values)
    return examples


def _shuffled(values: Array, rng: np.random.Generator) -> Array:
    return _jittered(rng.permutation(values.reshape(-1)).reshape(values.shape), rng)


def _jittered(values: Array, rng: np.random.Generator) -> Array:
    """It keeps signs, and the range of each element."""
    return np.asarray(widen(values) * rng.uniform(0.5, 1, values.shape))


def _scaled(values: Array, rng: np.random.Generator) -> Array:
    """It also keeps order and positive definiteness."""
    return np.asarray(widen(values) * rng.uniform(0.5, 0.9))


_FLOAT_DRAWS: list[Callable[[Array, np.random.Generator], Array]] = [_shuffled, _jittered, _scaled]


def _other_integers(values: Array, rng: np.random.Generator) -> Array:
    """Among those that the array holds, which are valid ones. Offsets stay in order, and keep their ends."""
    if values.ndim == 1 and values.size > 2 and (values[1:] >= values[:-1]).all():
        return np.sort(np.concatenate([values[:1], rng.choice(values, values.size - 2), values[-1:]]))
    return rng.permutation(values.reshape(-1)).reshape(values.shape)
