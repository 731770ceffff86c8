"""Makes runs on values near those of another run."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._backends.rounding import noise_of, truncates_tf32
from .._core.dtypes import FLOAT32, FLOAT64, TF32, Array, DType, widen
from .leaves import Leaf
from .runs import Run

_BEYOND_TF32 = np.int32(0x1FFF)  # the bits of a float32


def with_noise(run: Run, dtype: DType, seed: int, *, moves_zeros: bool = False) -> Run:
    """Move each input, cotangent and tangent by a random rounding error of `dtype`.

    An array that is wider than float32 moves by its own rounding, unless `dtype` has 16 bits. With `moves_zeros`,
    zeros move too, which takes them off a kink.
    """
    rng = np.random.default_rng(seed)
    is_16_bit = dtype.eps > FLOAT32.eps

    def move(leaf: Leaf) -> Leaf:
        if _is_mask(leaf):
            return leaf
        noise = noise_of(dtype if is_16_bit or dtype.eps <= leaf.dtype.eps else leaf.dtype)
        values = leaf.dtype.in_precision(FLOAT32 if noise > FLOAT32.eps else FLOAT64).store(leaf.values)
        moved = _moved(values, noise, rng)
        if dtype is TF32 and truncates_tf32(seed) and moved.dtype == np.float32:
            moved = (np.array(values).view(np.int32) & ~_BEYOND_TF32).view(np.float32)
        if moves_zeros and (zeros := values == 0).any():
            lowest = -1 if (values.real < 0).any() else 0  # an array without negative values gets none
            moved[zeros] = noise * rng.uniform(lowest, 1, zeros.sum())

        stored = leaf.dtype.in_precision(run.dtype)
        if is_16_bit and dtype is not TF32 and not stored.is_complex:
            moved = dtype.round(moved)  # so that every operation reads the same values
        overflows = ~(np.abs(moved) <= stored.largest)
        leaves_unit_range = (np.abs(moved) > 1) & (np.abs(values) <= 1)
        np.copyto(moved, values, where=overflows | leaves_unit_range)
        return replace(leaf, data=stored.store(moved), dtype=stored, original=None)

    vectors = {name: move(leaf) for name, leaf in run.vectors.items()}
    program = replace(run.program, inputs=tuple(map(move, run.program.inputs)))
    is_widened = is_16_bit and dtype is not TF32 and run.dtype is not None
    return replace(run, program=program, vectors=vectors, stores_outputs_in=dtype if is_widened else None)


def with_tables_rounded_anew(moved: Run, original: Run, seed: int) -> Run:
    """Add to each widened buffer of `moved` the noise of the dtype that it has in `original`.

    A table of positions in 16 bits has another rounding error at each position, and keeps it when it is widened.
    """
    rng = np.random.default_rng(seed)
    inputs = []
    for before, leaf in zip(original.program.inputs, moved.program.inputs, strict=True):
        if leaf.role == "buffer" and leaf.dtype is not before.dtype:
            leaf = replace(leaf, data=_moved(leaf.values, noise_of(before.dtype), rng))
        inputs.append(leaf)
    return replace(moved, program=replace(moved.program, inputs=tuple(inputs)))


def with_arguments_scaled(run: Run, factor: float) -> Run:
    """A module's parameters and buffers stay as they are."""
    inputs = []
    for leaf in run.program.inputs:
        if leaf.role == "argument":
            leaf = replace(leaf, data=leaf.dtype.store(widen(leaf.values) * factor), original=None)
        inputs.append(leaf)
    return replace(run, program=replace(run.program, inputs=tuple(inputs)))


def _moved(values: Array, noise: float, rng: np.random.Generator) -> Array:
    factors = rng.random(values.shape, np.float32) * 2 - 1
    return np.asarray(values + values * (factors * noise))


def _is_mask(leaf: Leaf) -> bool:
    """A buffer of whole numbers may be compared with 1, so it must not move."""
    return leaf.role == "buffer" and bool((leaf.values == np.round(widen(leaf.values).real)).all())
