"""What 200 examples really cover of what each keyword asks for."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from pytest_mlnumerics._backends import trees as walker
from pytest_mlnumerics.strategies import (
    all_values,
    dtypes,
    indices,
    masks,
    ndarrays,
    offsets,
    operands,
    shapes,
    tensors,
    trees,
)


def drawn(strategy):
    found = []

    @settings(max_examples=200, phases=[Phase.generate], suppress_health_check=[HealthCheck.too_slow])
    @given(strategy)
    def collect(value):
        found.append(value)

    collect()
    return found


def arrays(signature, dtype="int8", **options):
    return drawn(operands(signature, dtype, framework="numpy", **options))


@pytest.mark.parametrize(
    ("signature", "dims"),
    [("b h t d", {"t": 256, "d": 64}), ("b h 256 64", None), ("b h h d, d 9", {"d": (8000, 8192)})],
)
def test_each_free_size_reaches_three_beside_fixed_ones(signature, dims):
    found = np.array([args[0].shape[:2] for args in arrays(signature, dims=dims)])
    assert (found.min(0) == 1).all() and ((found >= 3).mean(0) > 0.1).all() and (found > 1).all(1).any()


def test_batch_dimensions_vary_beside_fixed_ones():
    assert {math.prod(x.shape[:-1]) for (x,) in arrays("... 20000")} == {1, 2, 3}


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("float32", 0, 255),
        ("float16", -100, 100),
        ("float64", -1e300, 1),
        ("float32", None, 1000),
        ("float32", -1000, None),
        ("int32", None, 50_000),
        ("int64", 0, 10**12),
    ],
)
def test_bounds_are_explored_to_their_ends(dtype, low, high):
    found = np.array(drawn(ndarrays((16,), dtype, min_value=low, max_value=high)))
    assert low in (None, found.min()) and high in (None, found.max())
    reach = max(abs(low or 0), abs(high or 0))
    assert (np.abs(found) > reach / 4).mean() > 0.05
    assert found.dtype.kind == "i" or (np.abs(found).max(1) <= 10).mean() > 0.1


def test_sizes_are_explored_to_their_ends():
    for options, ranks, sides in (
        ({"min_dims": 5}, {5, 6}, (1, 129)),
        ({"min_side": 200}, {0, 1, 2}, (200, 400)),
        ({"min_dims": 3, "max_dims": 3, "min_side": 200, "max_side": 300}, {3}, (200, 300)),
        ({"max_dims": 2, "min_side": 0, "max_side": 5000}, {0, 1, 2}, (0, 5000)),
    ):
        found = drawn(shapes(**options))
        lengths = [side for shape in found for side in shape]
        assert set(map(len, found)) == ranks and (min(lengths), max(lengths)) == sides
    assert {len(x) for (x,) in arrays("t", dims={"t": (100, 3000)})} >= {100, 3000}
    assert set(np.concatenate(drawn(indices(50_000, framework="numpy")))) >= {0, 49_999}
    assert {len(x) - 1 for x in drawn(offsets(100, framework="numpy"))} >= {1, 2, 33}
    assert {len(walker.leaves(x)) for x in drawn(trees(st.none(), max_leaves=40))} >= {1, 2, 40}


def test_each_choice_is_drawn():
    options = {"values": "edge", "allow_nan": True, "allow_infinity": True, "requires_grad": st.booleans()}
    found = drawn(tensors((2, 3, 4, 5), dtypes(), layout="any", **options))
    assert len({x.dtype for x in found}) == 4 and {x.requires_grad for x in found} == {False, True}
    assert len({(x.stride(), x.storage_offset()) for x in found}) >= 6
    for test in ("isnan", "isposinf", "isneginf"):
        assert 5 <= sum(bool(getattr(x, test)().any()) for x in found) <= 150
    empty = [not x.any(-1).all() for x in drawn(masks((4, 6), allow_empty_rows=True, framework="numpy"))]
    assert 0.1 < np.mean(empty) < 0.9


def test_edge_values_have_rows_far_from_zero():
    rows = np.array(drawn(ndarrays((64,), values="edge")), np.float64)
    assert sum(100 * row.std() < abs(row.mean()) < 2000 * row.std() for row in rows) >= 10


def test_broadcast_operands():
    found = arrays("... m k, ... k 2, k", broadcast=True)
    batches = [(x.shape[:-2], w.shape[:-2]) for x, w, _ in found]
    assert all((x @ w).shape[-1] == 2 and bias.shape == x.shape[-1:] for x, w, bias in found)
    assert any(len(a) < len(b) for a, b in batches) and any(len(a) > len(b) for a, b in batches)
    assert any(a != np.broadcast_shapes(a, b) != b for a, b in batches)
    assert all(x.shape[0] == y.shape[0] and (x + y).size for x, y in arrays("b ..., b ...", broadcast=True))
    with pytest.raises(InvalidArgument, match="has none"):
        arrays("b d, d", broadcast=True)


def test_each_operand_has_its_own_bounds():
    x, scale = np.array(arrays("8, 8", "float32", min_value=(None, 0), max_value=(1, 50), exclude_min=True)).swapaxes(
        0, 1
    )
    assert x.min() < 0 < scale.min() and (x.max(), scale.max()) == (1, 50)
    with pytest.raises(InvalidArgument, match="one for each"):
        arrays("n, n", min_value=(0,))


def test_a_shape_mixes_fixed_and_drawn_sides():
    assert {x.shape for x in drawn(ndarrays((st.integers(1, 2), 3)))} == {(1, 3), (2, 3)}
    with pytest.raises(InvalidArgument, match="shape must be"):
        drawn(ndarrays((st.just(1), -3)))


def test_failures_within_wide_bounds_still_shrink():
    strategy = operands("b 256 64", framework="numpy", min_value=0, max_value=255)
    (x,) = find(strategy, lambda args: len(args[0]) > 1 and args[0].max() > 200, settings=settings(database=None))
    assert len(x) == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2"])
def test_edge_values_reach_every_binade_within_100_examples(dtype):
    def binades(values):
        values = values.astype(np.float64).reshape(-1)
        return set(zip(np.sign(values[values != 0]), np.frexp(values[values != 0])[1], strict=True))

    seen = set().union(*map(binades, drawn(ndarrays(dtype=dtype, values="edge"))[:100]))
    info = ml_dtypes.finfo(dtype)
    assert len(seen) == 2 * (info.maxexp - info.minexp + info.nmant)


@pytest.mark.parametrize(("dtype", "count"), [("float16", 63_488), ("bfloat16", 65_280), ("float8_e4m3fn", 254)])
def test_all_values(dtype, count, make):
    found = all_values(dtype, framework=make.framework)
    values = np.asarray(found.float() if make.framework == "torch" else found).astype(np.float64)
    assert str(found.dtype).endswith(dtype) and values.shape == (count,) and np.isfinite(values).all()
    assert np.count_nonzero(np.diff(values) > 0) == count - 2  # the two zeros are equal


@pytest.mark.parametrize("dtype", ["float32", "int8", "complex32"])
def test_all_values_refuses_other_dtypes(dtype):
    with pytest.raises(ValueError, match="up to 16 bits"):
        all_values(dtype)
