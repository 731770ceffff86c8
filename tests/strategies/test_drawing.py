import math
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

import pytest_mlnumerics
from pytest_mlnumerics import _backends, objects_are_equal
from pytest_mlnumerics._core import dtypes as names
from pytest_mlnumerics._core.layouts import LAYOUTS
from pytest_mlnumerics.strategies import (
    devices,
    dtypes,
    indices,
    jax_arrays,
    ndarrays,
    operands,
    shapes,
    tensors,
    trees,
)

FRAMEWORKS = ["numpy", "torch", "jax"]
EVERY_DTYPE = [*names.FLOATS, *names.NARROW_FLOATS, *names.COMPLEX, *names.INTEGERS, "bool"]


def host(array):
    return _backends.owner(array).to_numpy(array)


def examples(strategy, count=100):
    found = []

    @settings(max_examples=count)
    @given(strategy)
    def collect(example):
        found.append(example)

    collect()
    return found


@pytest.mark.x64
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", EVERY_DTYPE)
@settings(max_examples=15)
@given(data=st.data())
def test_promises_hold_in_every_dtype(framework, name, data):
    dtype, draw = names.as_dtype(name), data.draw
    try:
        expected_dtype = _backends.arrays(framework).dtype_object(dtype)
    except ValueError:
        with pytest.raises(InvalidArgument, match="has no"):
            tensors(dtype=name, framework=framework).validate()
        return
    low, high = draw(st.sampled_from([(None, None), (0, None), (None, 2.5), (-0.1, 3.3), (0.1, 5.9)]))
    if name == "bool":
        low, high = None, None
    exclude_min, unique = low is not None and draw(st.booleans()), draw(st.booleans())
    shape = (2,) if unique else draw(shapes(min_side=0, max_side=5))
    options = {"min_value": low, "max_value": high, "exclude_min": exclude_min, "unique": unique}
    values = draw(st.sampled_from(["typical", "edge"]))
    array = draw(tensors(shape, name, framework=framework, values=values, layout="any", **options))
    assert (tuple(array.shape), array.dtype) == (shape, expected_dtype)
    wide = names.widen(host(array))
    for part in (wide.real, wide.imag) if dtype.is_complex else (wide,):
        assert np.isfinite(part).all()
        assert low is None or (part > low if exclude_min else part >= low).all()
        assert high is None or (part <= high).all()
    assert not unique or len(set(host(array).tolist())) == 2


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@settings(max_examples=30)
@given(data=st.data())
def test_bounds_hold_as_the_framework_sees_them(framework, dtype, data):
    def draw(**options):
        return data.draw(tensors((100,), dtype, framework=framework, values="edge", **options))

    x = draw(min_value=0.1, max_value=0.9, exclude_min=True, exclude_max=True)
    assert ((x > 0.1) & (x < 0.9)).all()
    assert (draw(min_value=0, exclude_min=True) > 0).all()
    x = draw(unique=True)
    assert (x[:, None] == x).sum() == 100


def test_unique_can_use_every_value():
    for x in examples(tensors((129,), "bfloat16", min_value=1, max_value=2, unique=True), 10):
        assert x.float().unique().numel() == 129


def test_typical_arrays_are_dense_and_varied():
    drawn = examples(ndarrays((32, 32)))
    assert np.mean([np.unique(x).size > 900 for x in drawn]) > 0.85
    assert all(np.abs(x).min() > 9e-4 and np.abs(x).max() <= 10 for x in drawn)


def test_edge_values_come_up():
    drawn = examples(ndarrays((4, 8), values="edge"), 200)
    info = np.finfo("f")
    assert all(np.isfinite(x).all() for x in drawn)
    for seen in (
        lambda x: ((x == 0) & np.signbit(x)).any(),
        lambda x: (x == 0).all(axis=1).any(),
        lambda x: ((x != 0) & (np.abs(x) < info.tiny)).any(),
        lambda x: (np.abs(x) == info.max).any(),
        lambda x: 1 < np.unique(x).size < 4,
    ):
        assert any(map(seen, drawn))
    assert any(np.isnan(x).any() for x in examples(ndarrays((8,), allow_nan=True)))
    infinite = examples(ndarrays((8,), allow_infinity=True, min_value=0))
    assert any(np.isinf(x).any() for x in infinite) and all((x >= 0).all() for x in infinite)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=5)
@given(data=st.data())
def test_layouts_are_leaves_with_the_strides_that_they_name(layout, data):
    x = data.draw(tensors((2, 3, 4, 5), layout=layout, requires_grad=True))
    assert {
        "contiguous": x.is_contiguous() and not x.storage_offset(),
        "transposed": x.mT.is_contiguous(),
        "strided": x.stride(-1) == 2,
        "offset": x.storage_offset() > 0,
        "expanded": 0 in x.stride(),
        "channels_last": x.is_contiguous(memory_format=torch.channels_last),
    }[layout]
    (2 * x).sum().backward()
    assert x.is_leaf and (x.grad == 2).all()


def test_the_same_draws_give_the_same_values_in_every_framework():
    drawn = [examples(tensors(dtype="bfloat16", values="edge", framework=name), 30) for name in FRAMEWORKS]
    assert len({tuple(host(x).tobytes() for x in found) for found in drawn}) == 1


@pytest.mark.parametrize("strategy", [tensors(), ndarrays(), jax_arrays(), tensors(shapes(min_dims=2))])
def test_one_negative_element_shrinks_to_one_element(strategy):
    found = find(strategy, lambda x: bool((host(x) < 0).any()))
    assert host(found).ravel().tolist() == [-1]


@pytest.mark.parametrize("seed", range(8))
def test_a_zero_row_survives_shrinking(seed):
    rows = ndarrays(shapes(min_dims=2, max_dims=2, min_side=2), values="edge")
    assert find(rows, lambda x: (x == 0).all(axis=1).any(), random=random.Random(seed)).shape == (2, 2)


@pytest.mark.parametrize(
    "strategy",
    [
        tensors((3,), "bfloat16", requires_grad=True),
        tensors((300, 200), "float16", layout="transposed", values="edge", allow_nan=True),
        ndarrays((2, 2), "complex64"),
        jax_arrays((5,), "int32"),
        operands("a 9, 9 70", "float8_e4m3fn"),
        trees(tensors((90,))),
    ],
)
@pytest.mark.parametrize("through_data", [False, True])
def test_a_failure_prints_code_that_rebuilds_it(strategy, through_data):
    seen = []

    @settings(phases=[Phase.generate, Phase.shrink])
    @given(st.data() if through_data else strategy)
    def fails(x):
        seen.append(x := x.draw(strategy) if through_data else x)
        leaf = _backends.trees.leaves(x)[0][1]
        assert np.unique(names.widen(host(leaf))).size < 3

    with pytest.raises(AssertionError) as caught:
        fails()
    notes = "\n".join(caught.value.__notes__)
    code = re.search(r"Draw 1: (.*)" if through_data else r"\n    x=(.*?),( +#[^\n]*)?\n\)", notes, re.S)[1]
    rebuilt = eval(code, {"torch": torch, "np": np, "jax": jax, "jnp": jnp, "pytest_mlnumerics": pytest_mlnumerics})
    assert objects_are_equal(rebuilt, seen[-1], True, rtol=0, atol=0, equal_nan=True)
    if isinstance(rebuilt, torch.Tensor):
        assert (rebuilt.stride(), rebuilt.requires_grad) == (seen[-1].stride(), seen[-1].requires_grad)


@given(operands("... t d, d h, 3, ..., ()", dtypes(), dims={"t": (2, 5), "h": st.sampled_from([7, 70])}))
def test_operands_link_their_sizes(drawn):
    x, w, fixed, batch, scalar = drawn
    assert x.shape[-1] == w.shape[0] and 2 <= x.shape[-2] <= 5 and w.shape[1] in (7, 70)
    assert (fixed.shape, batch.shape, scalar.shape) == ((3,), x.shape[:-2], ())
    assert len({array.dtype for array in drawn}) == 1


def test_sizes_favour_one_and_the_neighbours_of_powers_of_two():
    sides = {side for shape in examples(shapes(min_dims=1, max_dims=2)) for side in shape}
    assert 1 in sides and sides & {33, 65, 129} and sides & {31, 63, 127} and sides & {32, 64, 128}


@given(trees(st.just(1), max_leaves=5))
def test_trees_keep_to_their_size(tree):
    assert 1 <= len(_backends.trees.leaves(tree)) <= 5


@given(st.data(), st.integers(1, 40), st.booleans(), st.sampled_from(["int32", "int64"]))
def test_indices(data, size, unique, dtype):
    found = data.draw(indices(size, dtype=dtype, unique=unique))
    assert found.dtype == getattr(torch, dtype) and found.min() >= 0 and found.max() < size
    assert not unique or found.unique().numel() == found.numel()


def test_dtypes_and_devices(describe_machine):
    assert set(examples(dtypes())) == {torch.float64, torch.float32, torch.float16, torch.bfloat16}
    assert jnp.float64 not in examples(dtypes(framework="jax"))
    describe_machine("T4")
    assert set(examples(devices())) == {"cpu", "cuda"}
    assert torch.bfloat16 not in examples(dtypes(device="cuda"))


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (tensors(min_value=2, max_value=1), "swap them"),
        (tensors(dtype="bfloat16", min_value=1.001, max_value=1.002), "widen"),
        (tensors(dtype="float16", min_value=1e6), "wider dtype"),
        (tensors(min_value=math.nan), "real number"),
        (tensors((300,), "uint8", unique=True), "only 256"),
        (tensors((10**6, 10**6)), "limit"),
        (tensors(dtype="int32", requires_grad=True), "floating"),
        (tensors(dtype="int32", allow_nan=True), "no such value"),
        (tensors(dtype="flaot32"), "Did you mean"),
        (tensors(device="cuda:99"), "no device"),
        (jax_arrays(layout="transposed"), "no layout"),
        (jax_arrays(dtype="float64"), "x64"),
        (operands("a b,, c"), "malformed"),
        (operands("a b", dims={"c": 1}), "not in the signature"),
        (operands("a a", dims={"a": 10**6}), "limit"),
        (shapes(min_dims=3, max_dims=2), "above"),
        (indices(3, (4,), unique=True), "only 3"),
        (indices(1000, dtype="int8"), "wider"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_requests_name_the_fix(strategy, message):
    with pytest.raises(InvalidArgument, match=message):
        examples(strategy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "transposd"}, "Did you mean 'transposed'"),
        ({"layout": "any"}, "unknown layout"),
        ({"framework": "numpy", "requires_grad": True}, "only torch"),
        ({"framework": "jax", "layout": "strided"}, "no layout"),
        ({"edits": {12: 1.0}}, "position 12"),
        ({"seed": -1}, "at least 0"),
        ({"min_valeu": 0}, "Did you mean 'min_value'"),
    ],
)
def test_a_mistyped_rebuild_gives_no_other_array(options, message):
    with pytest.raises(InvalidArgument, match=message):
        pytest_mlnumerics.strategies.rebuild((3, 4), "float32", **{"seed": 9, **options})
