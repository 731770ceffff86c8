"""`check_optimizer`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import _backends
from ..._backends import owner
from ..._capabilities import machine
from ..._core.arguments import checked_int
from ..._core.dtypes import FLOAT32, Array, DType, as_dtype, widen
from ..._core.results import CheckResult
from ..._core.tolerances import default_rtol
from ..._run.prepare import Request
from .loops import is_optax, optax_loop, torch_loop
from .steps import Loops, judge_steps, steps_policy
from .trajectory import Selection, state_in

# Sides that are no multiple of a vector's width. In torch the second matrix is stored transposed, and the last
# parameter sometimes has no gradient.
SHAPES = {"matrix": (9, 13), "strided": (11, 6), "vector": (37,), "intermittent": (5, 7)}


def check_optimizer(
    make: Any,
    reference: Any,
    *,
    dtype: Any = "float32",
    steps: int = 100,
    device: Any = None,
    params: Sequence[Any] | None = None,
    precision: Any = None,
    formula_rtol: float | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> CheckResult:
    """Check an optimizer against a plain one, on parameters and gradients that are drawn to find bugs.

        check_optimizer(FusedAdamW, torch.optim.AdamW)

    Both get the same gradients. Halfway, a torch optimizer under test is rebuilt from its `state_dict`.

    Args:
        make: An optax transformation, or a function from a list of torch parameters to an optimizer, or to an
            optimizer and its scheduler.
        reference: The same for the reference.
        dtype: That of the parameters and the gradients that are drawn.
        steps: How many steps each takes.
        device: Where the optimizer under test runs. By default, on the CPU or where `params` are.
        params: Arrays to use in place of the drawn parameters, in their own dtypes.
        precision: The dtype that the optimizer may round to inside, such as that of its state.
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
        seed: The seed of the parameters and the gradients.
        err_msg: Text for the first line of a failure.

    Returns:
        The parameters that were checked.
    """
    __tracebackhide__ = True
    steps, dtype = checked_int("steps", steps, 1), as_dtype(dtype)
    rng = np.random.default_rng(checked_int("seed", seed, 0))
    if not dtype.inexact:
        raise ValueError(f"dtype must be a floating one, not {dtype}")
    for side in make, reference:
        if not (is_optax(side) or callable(side)):
            raise TypeError(f"expected an optax transformation, or a function that makes an optimizer, not {side!r}")

    if params is None:
        weights = {name: dtype.store(rng.standard_normal(shape)) for name, shape in SHAPES.items()}
    else:
        weights, device = _given(params), device or _device_of(params[0])
    gradients = {name: as_dtype(x.dtype).store(_gradients(x.shape, steps, rng)) for name, x in weights.items()}
    # optax has no way to say that a gradient is absent.
    has_gaps = not (is_optax(make) or is_optax(reference))
    ours, theirs = _loop(make, has_gaps, reloads=True), _loop(reference, has_gaps, reloads=False)
    if params is None and dtype.eps > FLOAT32.eps:
        weights = _small_enough(weights, gradients, theirs, _framework(reference), dtype)
        # 16 bits lose a decay that the formula must still show.
        formula_rtol = default_rtol(FLOAT32) if formula_rtol is None and precision is None else formula_rtol

    args = _as_arrays((weights, gradients), _framework(make), machine.device_name(device or "cpu"))
    loops = Loops(Request(ours, args), Request(theirs, args), _framework(reference))
    policy = steps_policy("check_optimizer", err_msg, precision, formula_rtol)
    return judge_steps(loops, Selection(folds_others=False, length=steps), policy)


def _framework(side: Any) -> str:
    return "jax" if is_optax(side) else "torch"


def _loop(side: Any, has_gaps: bool, *, reloads: bool) -> Any:
    if is_optax(side):
        return functools.partial(optax_loop, side)
    return functools.partial(torch_loop, side, has_gaps=has_gaps, reloads=reloads)


def _given(params: Sequence[Any]) -> dict[str, Array]:
    if not isinstance(params, list | tuple) or not params or not all(map(owner, params)):
        raise TypeError("params must be a list of arrays, with at least one")
    width = len(str(len(params)))  # JAX sorts the keys
    return {f"{index:0{width}}": (owner(x) or _backends.NUMPY).to_numpy(x) for index, x in enumerate(params)}


def _device_of(array: Any) -> str:
    return (owner(array) or _backends.NUMPY).describe(array)[1]


def _gradients(shape: tuple[int, ...], steps: int, rng: np.random.Generator) -> Array:
    """Each element keeps one size from 1e-8 to 10, so that some meet an eps. It has a trend, noise and zeros."""
    sizes = 10 ** rng.permutation(np.linspace(-8, 1, int(np.prod(shape)))).reshape(shape)
    values = sizes * (rng.choice([-0.5, 0.5], shape) + rng.standard_normal((steps, *shape)))
    values *= np.linspace(1, 0.1, steps).reshape(-1, *[1] * len(shape))  # so that a running maximum matters
    return np.where(rng.random(values.shape) < 0.05, 0, values)


def _small_enough(
    weights: dict[str, Array], gradients: dict[str, Array], loop: Any, framework: str, dtype: DType
) -> dict[str, Array]:
    """Weights of the size of the reference's first update, which 16 bits would lose beside weights near 1."""
    __tracebackhide__ = True
    wide = [{name: widen(x).astype("float32") for name, x in part.items()} for part in (weights, gradients)]
    to_numpy, sizes = _backends.arrays(framework).to_numpy, dict[str, float]()
    for state in map(state_in, loop(*_as_arrays(wide, framework, "cpu"))):
        for name in weights.keys() - sizes.keys():
            if size := float(np.sqrt(np.mean((to_numpy(state[name]) - wide[0][name]) ** 2))):
                sizes[name] = min(1.0, size)
        if len(sizes) == len(weights):
            break
    return {name: dtype.store(x * sizes.get(name, 1.0)) for name, x in wide[0].items()}


def _as_arrays(parts: Sequence[dict[str, Array]], framework: str, device: str) -> tuple[Any, ...]:
    backend = _backends.arrays(framework)
    with backend.wide():
        return tuple({name: backend.from_numpy(x, device) for name, x in part.items()} for part in parts)
