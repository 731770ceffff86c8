"""Arrays whose elements depend on each other. Each promise holds after rounding to the drawn dtype."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from .._core.dtypes import FLOAT32, Array, DType, widen

MATRICES = ("positive_definite", "orthogonal")
MASKS = ("mask", "mask_with_empty_rows")
KINDS = (*MATRICES, "probabilities", *MASKS)
_PLAIN = 2  # the lowest seeds, where shrinking ends


def check_dtype(kind: str, dtype: DType) -> None:
    if kind in MASKS:
        fits = dtype.name == "bool"
    else:  # e8m0 has neither a zero nor a sign
        fits = dtype.inexact and dtype.name != "float8_e8m0fnu" and (kind in MATRICES or not dtype.is_complex)
    if not fits:
        raise ValueError(f"values={kind!r} cannot be drawn in {dtype}; use a dtype such as float32")


def least_dimensions(kind: str) -> int:
    return 2 if kind in MATRICES else 0 if kind in ("typical", "edge") else 1


def check_shape(kind: str, shape: tuple[int, ...]) -> None:
    if len(shape) < least_dimensions(kind):
        raise ValueError(f"values={kind!r} needs at least {least_dimensions(kind)} dimensions, not shape {shape}")
    if kind == "positive_definite" and shape[-1] != shape[-2]:
        raise ValueError(f"values='positive_definite' needs square matrices, not shape {shape}")
    if kind in ("probabilities", "mask") and not shape[-1] and 0 not in shape[:-1]:
        raise ValueError(f"each row needs an element, and those of shape {shape} have none")


def build(kind: str, shape: tuple[int, ...], dtype: DType, seed: int) -> Array:
    if 0 in shape:
        return np.zeros(shape, dtype.numpy)
    # What kind of array this is must not depend on its size, or a failure would not survive shrinking.
    plan, rng = np.random.default_rng([seed, 1]), np.random.default_rng(seed)
    if kind in MASKS:
        return _mask(shape, seed, plan, rng, empty_rows=kind != "mask")
    if kind == "probabilities":
        return dtype.store(_probabilities(shape, dtype, seed, plan, rng))
    if seed < _PLAIN:
        return dtype.store(np.broadcast_to(np.eye(shape[-2], shape[-1]), shape).copy())
    if kind == "orthogonal":
        return dtype.store(_orthogonal(shape, dtype, plan, rng))
    return dtype.store(_positive_definite(shape, dtype, plan, rng))


def _adjoint(matrices: Array) -> Array:
    return matrices.conj().swapaxes(-1, -2)


def _orthogonal(shape: tuple[int, ...], dtype: DType, plan: Generator, rng: Generator) -> Array:
    """Orthonormal columns or, in a wide matrix, rows."""
    tall = (*shape[:-2], max(shape[-2:]), min(shape[-2:]))
    if plan.random() < 0.15:  # a permutation with signs, on which pivoting matters
        order = np.argsort(rng.random(tall[:-1]))[..., : tall[-1]]
        found = np.eye(tall[-2])[order].swapaxes(-1, -2) * rng.choice([-1, 1], (*tall[:-2], 1, tall[-1]))
    else:
        normal = rng.standard_normal(tall) + (1j * rng.standard_normal(tall) if dtype.is_complex else 0)
        found = np.linalg.qr(normal)[0] * rng.choice([-1, 1], (*tall[:-2], 1, tall[-1]))
    return np.asarray(found if shape == tall else found.swapaxes(-1, -2))


def _positive_definite(shape: tuple[int, ...], dtype: DType, plan: Generator, rng: Generator) -> Array:
    """From well conditioned to nearly singular, but never so near that a Cholesky factorisation breaks down."""
    side = shape[-1]
    least = 8 * side * min(dtype.eps, FLOAT32.eps)  # of the largest eigenvalue
    smallest = float(plan.choice([0.5, 0.1, 1e-2, 1e-3, 2 * least]))
    scale = float(plan.choice([1, 1, 4] if dtype.is_narrow else [1, 1, 10, 1e-2]))
    exponents = rng.random(shape[:-1])
    exponents[..., -1], exponents[..., 0] = 1, 0
    basis = _orthogonal(shape, dtype, plan, rng)
    exact = (basis * (scale * smallest**exponents)[..., None, :]) @ _adjoint(basis)
    exact = (exact + _adjoint(exact)) / 2
    # Rounding moves the eigenvalues, so raise the diagonal until they are positive again.
    for ridge in (0, *(scale * dtype.eps * 2.0**power for power in range(-3, 8))):
        rounded = widen(dtype.store(exact + ridge * np.eye(side)))
        if np.isfinite(rounded).all():
            eigenvalues = np.linalg.eigvalsh(rounded)
            if (eigenvalues[..., 0] > least * eigenvalues[..., -1]).all():
                return rounded
    return np.broadcast_to(np.eye(side), shape).copy()


def _probabilities(shape: tuple[int, ...], dtype: DType, seed: int, plan: Generator, rng: Generator) -> Array:
    sharpness = 0.0 if seed == 0 else float(plan.choice([0.3, 1, 1, 3, 30, 1e4]))  # from flat to one-hot
    logits = sharpness * rng.standard_normal(shape)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    exact = weights / weights.sum(-1, keepdims=True)
    exact[exact < dtype.smallest_normal] = 0  # some hardware would read them so
    rounded = widen(dtype.store(exact)).copy()
    # The largest takes up what rounding lost, so that a row sums to 1 within one rounding of that element.
    largest = exact.argmax(-1, keepdims=True)
    for _ in range(2):
        rest = np.take_along_axis(rounded, largest, -1) + 1 - rounded.sum(-1, keepdims=True)
        np.put_along_axis(rounded, largest, widen(dtype.store(np.clip(rest, 0, 1))), -1)
    return rounded


def _mask(shape: tuple[int, ...], seed: int, plan: Generator, rng: Generator, *, empty_rows: bool) -> Array:
    if seed < _PLAIN:
        return np.full(shape, not (seed and empty_rows))
    columns, kind = np.arange(shape[-1]), plan.choice(["random", "random", "causal", "padded", "left padded", "full"])
    if kind == "random":
        mask = rng.random(shape) < plan.choice([0.1, 0.5, 0.9])
    elif kind == "causal":  # aligned at the last row, as with a cache
        rows = np.arange(shape[-2])[:, None] + shape[-1] - shape[-2] if len(shape) > 1 else shape[-1] // 2
        mask = np.broadcast_to(columns <= rows, shape).copy()
    else:
        lengths = rng.integers(1, shape[-1], (*shape[:-1], 1), endpoint=True) if kind != "full" else shape[-1]
        mask = np.broadcast_to((columns[::-1] if kind == "left padded" else columns) < lengths, shape).copy()
    flat = mask.reshape(-1, shape[-1])
    if not empty_rows:
        empty = np.flatnonzero(~flat.any(axis=1))
        flat[empty, rng.integers(shape[-1], size=empty.size) if kind == "random" else 0] = True
    elif plan.random() < 0.5:
        flat[rng.integers(len(flat))] = False
    return np.asarray(mask)
