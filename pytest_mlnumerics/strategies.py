"""Hypothesis strategies for NumPy, torch and JAX arrays.

    @given(operands("rows d, d", "bfloat16", layout="any"))
    def test_rms_norm(args):
        check_reference(fused_rms_norm, plain_rms_norm, args)

Arguments are checked when a test first draws, so a test that is skipped may name what the machine lacks.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import numpy as np
from hypothesis import strategies as st

from . import _backends
from ._capabilities.requirements import available
from ._core import dtypes as _dtypes
from ._core.arguments import check_keywords, check_name, checked_flag, checked_int
from ._core.under_hypothesis import print_as, replay_torchs_draws
from ._strategies import drawing, recipe, sizes
from ._strategies.operands import operand_tuples, requests_for
from ._strategies.ranges import every_value
from ._strategies.recipe import rebuild

__all__ = [
    "all_values",
    "devices",
    "dtypes",
    "indices",
    "jax_arrays",
    "masks",
    "ndarrays",
    "offsets",
    "operands",
    "rebuild",
    "shapes",
    "tensors",
    "trees",
]

_P = ParamSpec("_P")
_MOST_SEQUENCES = 32
_KINDS = {
    "floating": _dtypes.FLOATS,
    "float8": tuple(name for name in _dtypes.NARROW_FLOATS if name.startswith("float8")),
    "complex": _dtypes.COMPLEX,
    "integer": _dtypes.INTEGERS,
    "bool": ("bool",),
}
_KINDS["all"] = tuple(name for names in _KINDS.values() for name in names)


def _lazy(define: Callable[_P, st.SearchStrategy[Any]]) -> Callable[_P, st.SearchStrategy[Any]]:
    """Put off importing, probing and checking until the strategy is used."""

    @functools.wraps(define)
    def strategy(*args: _P.args, **kwargs: _P.kwargs) -> st.SearchStrategy[Any]:
        inspect.signature(define).bind(*args, **kwargs)

        def definition() -> st.SearchStrategy[Any]:
            with recipe.as_invalid_argument():
                return define(*args, **kwargs)

        definition.__name__ = define.__name__
        return st.deferred(definition)

    return strategy


@_lazy
def tensors(
    shape: Any = None,
    dtype: Any = "float32",
    *,
    framework: str = "torch",
    device: Any = "cpu",
    min_value: float | None = None,
    max_value: float | None = None,
    exclude_min: bool = False,
    exclude_max: bool = False,
    values: str = "typical",
    allow_nan: bool = False,
    allow_infinity: bool = False,
    unique: bool = False,
    layout: Any = "contiguous",
    requires_grad: Any = False,
    exact_in: Any = None,
    block: int | tuple[int, ...] | None = None,
    all_levels: bool = False,
) -> st.SearchStrategy[Any]:
    """Dense, varied arrays that shrink to small shapes and simple values.

        @given(tensors((4, 8), "bfloat16", layout="any"))
        def test_softmax(x): ...

    Args:
        shape: A tuple, or a strategy for one or for any of its sides. By default it is drawn.
        dtype: A dtype of any framework, its name, or a strategy for either.
        framework: "torch", "jax" or "numpy".
        device: A device, its name, or a strategy for either.
        min_value: The lower bound. It is rounded inward, and holds for each part of a complex number.
        max_value: The upper bound, likewise.
        exclude_min: Whether the lower bound itself is left out.
        exclude_max: Whether the upper bound itself is left out.
        values: "typical"; "edge", which mixes in zeros, ties, subnormals and extremes; or "positive_definite",
            "orthogonal", "probabilities" or "sorted".
        allow_nan: Whether NaN may occur.
        allow_infinity: Whether infinities may occur.
        unique: Whether all elements differ.
        layout: "contiguous", "transposed", "strided", "offset", "expanded", "channels_last", "any", or a strategy for
            those.
        requires_grad: Whether the tensor asks for a gradient, or a strategy for that.
        exact_in: A quantised format, such as "int8" or "float4_e2m1fn", that holds the values without loss under a
            power-of-two scale for each block.
        block: The elements that share such a scale: None for all, an int for stretches of the last axis, or a shape.
        all_levels: Whether `exact_in` also uses the levels that are lost if the scale is rounded up, as under the MX
            rule CEIL.
    """
    request = drawing.Request(
        dtype,
        framework,
        device,
        layout,
        requires_grad,
        min_value=min_value,
        max_value=max_value,
        exclude_min=exclude_min,
        exclude_max=exclude_max,
        values=values,
        allow_nan=allow_nan,
        allow_infinity=allow_infinity,
        unique=unique,
        exact_in=exact_in,
        block=block,
        all_levels=all_levels,
    )
    shape = drawing.with_drawn_sides(shape)
    if shape is not None and not isinstance(shape, st.SearchStrategy):
        request.check_shape(shape)

    @st.composite
    def tensor(draw: st.DrawFn) -> Any:
        return request.draw_array(draw, shape, *request.draw_common(draw, {}))

    return tensor()


def ndarrays(shape: Any = None, dtype: Any = "float32", **as_tensors: Any) -> st.SearchStrategy[Any]:
    """`tensors` for NumPy.

        @given(ndarrays((4, 8), min_value=0))
        def test_sqrt(x): ...

    Args:
        shape: A tuple, or a strategy for one or for any of its sides. By default it is drawn.
        dtype: A dtype of any framework, its name, or a strategy for either.
        **as_tensors: The other keywords of `tensors`.
    """
    return tensors(shape, dtype, framework="numpy", **as_tensors)


def jax_arrays(shape: Any = None, dtype: Any = "float32", **as_tensors: Any) -> st.SearchStrategy[Any]:
    """`tensors` for JAX.

        @given(jax_arrays((4, 8), min_value=0))
        def test_sqrt(x): ...

    Args:
        shape: A tuple, or a strategy for one or for any of its sides. By default it is drawn.
        dtype: A dtype of any framework, its name, or a strategy for either.
        **as_tensors: The other keywords of `tensors`.
    """
    return tensors(shape, dtype, framework="jax", **as_tensors)


@_lazy
def operands(
    signature: str,
    dtype: Any = "float32",
    *,
    dims: Mapping[str, Any] | None = None,
    broadcast: bool = False,
    **as_tensors: Any,
) -> st.SearchStrategy[Any]:
    """A tuple of arrays with linked sizes, on one device.

        @given(operands("b t d, d h", "bfloat16", dims={"b": (1, 3)}))
        def test_matmul(args): ...

    Args:
        signature: The shapes, separated by commas. A name is a linked size, a number a fixed one, `...` shared batch
            dimensions, and `()` a scalar.
        dtype: A dtype of any framework, its name, or a strategy for either. A tuple has one for each operand.
        dims: Sizes by name: an int, a `(low, high)` pair or a strategy.
        broadcast: Whether the dimensions of `...` differ between the operands, and broadcast against each other.
        **as_tensors: The other keywords of `tensors`. A tuple for `values`, `min_value`, `max_value` or `exact_in` has
            one entry for each operand.
    """
    check_keywords(as_tensors, list(inspect.signature(tensors).parameters)[2:])
    parsed = sizes.parse_signature(signature)
    requests = requests_for(len(parsed), {"dtype": dtype, **as_tensors})
    return operand_tuples(parsed, requests, dims, broadcast=checked_flag("broadcast", broadcast))


def all_values(dtype: Any, *, framework: str = "torch") -> Any:
    """An array of every finite value of a float type of up to 16 bits, in order. It is not a strategy.

        check_reference(fused_gelu, plain_gelu, all_values("bfloat16"))

    Args:
        dtype: A dtype of any framework, or its name.
        framework: "torch", "jax" or "numpy".
    """
    found = _dtypes.as_dtype(dtype)
    if not found.inexact or found.is_complex or found.numpy.itemsize > 2:
        raise ValueError(
            f"all_values takes a float type of up to 16 bits, not {found}; draw with values='edge' instead"
        )
    recipe.checked_framework(framework)
    arrays = _backends.arrays(framework)
    arrays.dtype_object(found)
    return arrays.from_numpy(every_value(found), "cpu")


@_lazy
def masks(
    shape: Any, *, allow_empty_rows: bool = False, framework: str = "torch", device: Any = "cpu"
) -> st.SearchStrategy[Any]:
    """Boolean masks: random, causal, padded and full.

        @given(masks((2, 8, 8)))
        def test_attention(mask): ...

    Args:
        shape: A tuple, or a strategy for one or for any of its sides.
        allow_empty_rows: Whether a row of the last axis may be all false.
        framework: "torch", "jax" or "numpy".
        device: A device, its name, or a strategy for either.
    """
    kind = "mask_with_empty_rows" if checked_flag("allow_empty_rows", allow_empty_rows) else "mask"
    return tensors(shape, "bool", framework=framework, device=device, values=kind)


@_lazy
def offsets(
    total: int, *, allow_empty: bool = False, dtype: Any = "int32", framework: str = "torch", device: Any = "cpu"
) -> st.SearchStrategy[Any]:
    """The boundaries of ragged sequences, increasing from 0 to a total.

        @given(tensors(24), offsets(24))
        def test_ragged_softmax(x, bounds): ...

    Args:
        total: The last boundary.
        allow_empty: Whether a boundary may repeat, which makes a sequence empty.
        dtype: An integer dtype, or its name.
        framework: "torch", "jax" or "numpy".
        device: A device or its name.
    """
    empty = checked_flag("allow_empty", allow_empty)
    total = checked_int("total", total, 0 if empty else 1, "; only empty sequences fit, so pass allow_empty=True")
    held, where, arrays = _dtypes.as_dtype(dtype), recipe.checked_device(framework, device), _backends.arrays(framework)
    arrays.dtype_object(held)
    if "int" not in held.name or recipe.elements_for(recipe.Values(), held, False).range.high < total:
        raise ValueError(f"{held} cannot hold the offset {total}; use a wider integer dtype")

    @st.composite
    def boundaries(draw: st.DrawFn) -> Any:
        count = sizes.draw_side(draw, 0, min(total - 1, _MOST_SEQUENCES))
        # Each cut is drawn among the places that are left, so that none is drawn twice.
        cuts: list[int] = []
        for _ in range(count):
            place = draw(st.integers(1, total - 1 - len(cuts)))
            for cut in cuts:
                place += cut <= place
            cuts = sorted([*cuts, place])
        found = [0, *cuts, total]
        if empty:
            found = sorted(found + draw(st.lists(st.sampled_from(found), max_size=3)))
        array = arrays.from_numpy(np.array(found, held.numpy), where)
        print_as(array, lambda: arrays.literal(str(found), held, where))
        return array

    return boundaries()


@_lazy
def trees(leaves: st.SearchStrategy[Any] | None = None, *, max_leaves: int = 8) -> st.SearchStrategy[Any]:
    """Nested dicts, lists and tuples, and bare leaves.

        @given(trees(tensors((2, 3)), max_leaves=4))
        def test_global_norm(tree): ...

    Args:
        leaves: A strategy for each leaf. By default, small tensors.
        max_leaves: The most leaves in a tree.
    """
    checked_int("max_leaves", max_leaves, 1)
    leaf = tensors(shapes(max_dims=3, max_side=5)) if leaves is None else leaves
    if not isinstance(leaf, st.SearchStrategy):
        raise TypeError(f"leaves must be a strategy, such as tensors(), not {leaves!r}")
    leaf.validate()

    @st.composite
    def tree(draw: st.DrawFn, leaves: int, depth: int) -> Any:
        kind = draw(st.sampled_from([None, list, tuple, dict] if leaves == 1 else [list, tuple, dict]))
        if kind is None or (leaves == 1 and depth >= 4):
            return draw(leaf)
        count = draw(st.integers(1 + (leaves > 1 and depth >= 2), min(leaves, 4)))
        children = [draw(tree((leaves + position) // count, depth + 1)) for position in range(count)]
        return dict(zip("abcd", children, strict=False)) if kind is dict else kind(children)

    return st.composite(sizes.draw_side)(1, max_leaves).flatmap(lambda leaves: tree(leaves, 0))


@_lazy
def shapes(
    *, min_dims: int = 0, max_dims: int | None = None, min_side: int = 1, max_side: int | None = None
) -> st.SearchStrategy[Any]:
    """Shapes whose sides favour 1, odd numbers, and powers of two and their neighbours.

        @given(tensors(shapes(min_dims=1, max_side=64)))
        def test_cumsum(x): ...

    Args:
        min_dims: The fewest dimensions.
        max_dims: The most dimensions. By default 4, unless `min_dims` needs more.
        min_side: The smallest side.
        max_side: The largest side. By default 129, unless `min_side` needs more.
    """
    return sizes.shape_strategy(min_dims, max_dims, min_side, max_side)


@_lazy
def dtypes(kind: str = "floating", *, framework: str | None = None, device: Any = "cpu") -> st.SearchStrategy[Any]:
    """A framework's dtypes of one kind, as far as they are native on a device.

        @given(tensors(dtype=dtypes("integer")))
        def test_sort(x): ...

    Args:
        kind: "floating", "float8", "complex", "integer", "bool" or "all".
        framework: "torch", "jax" or "numpy". By default the first of those that is installed.
        device: A device or its name.
    """
    check_name("kind of dtype", kind, _KINDS)
    framework = framework or next(filter(_backends.installed, _backends.FRAMEWORKS))
    where, found = recipe.checked_device(framework, device), []
    for dtype in map(_dtypes.as_dtype, _KINDS[kind]):
        try:
            dtype_object = _backends.arrays(framework).dtype_object(dtype)
        except ValueError:
            continue
        if available("dtype", dtype, where, framework):
            found.append(dtype_object)
    if not found:
        raise ValueError(f"{framework} has no native {kind} dtype on {where}; skip the test with requires_dtype")
    return st.sampled_from(found)


@_lazy
def devices(framework: str = "torch") -> st.SearchStrategy[Any]:
    """The name of the CPU, and of each kind of accelerator that a framework finds.

        @given(tensors(device=devices()))
        def test_relu(x): ...

    Args:
        framework: "torch", "jax" or "numpy".
    """
    return st.sampled_from(["cpu", *recipe.checked_framework(framework).accelerators])


@_lazy
def indices(
    size: int,
    shape: Any = None,
    dtype: Any = "int64",
    *,
    unique: bool = False,
    framework: str = "torch",
    device: Any = "cpu",
) -> st.SearchStrategy[Any]:
    """Indices into an axis.

        @given(tensors((10, 4)), indices(10))
        def test_gather(table, rows): ...

    Args:
        size: The length of the axis.
        shape: The shape of the indices, or a strategy for it. By default they have one dimension.
        dtype: An integer dtype, its name, or a strategy for either.
        unique: Whether no index repeats.
        framework: "torch", "jax" or "numpy".
        device: A device, its name, or a strategy for either.
    """
    checked_int("size", size, 1, "; there is no index into a size of 0")
    if shape is None:
        shape = shapes(min_dims=1, max_dims=1, max_side=min(size if unique else 2 * size, sizes.DEFAULT_SIDE))

    def of_dtype(spelling: Any) -> st.SearchStrategy[Any]:
        with recipe.as_invalid_argument():
            found = _dtypes.as_dtype(spelling)
            if "int" not in found.name or recipe.elements_for(recipe.Values(), found, False).range.high < size - 1:
                raise ValueError(f"{found} cannot hold every index below {size}; use a wider integer dtype")
        return tensors(shape, found, framework=framework, device=device, min_value=0, max_value=size - 1, unique=unique)

    return dtype.flatmap(of_dtype) if isinstance(dtype, st.SearchStrategy) else of_dtype(dtype)


replay_torchs_draws()
