import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mlnumerics import _backends, allclose, assert_close
from pytest_mlnumerics._core.dtypes import as_dtype

FLOATS = ["float64", "float32", "float16", "bfloat16"]


def test_zeros_are_not_tiny_values(make, rng):
    assert not allclose(make(np.zeros(100)), make(1e-8 * rng.standard_normal(100)))
    weights = np.exp(rng.standard_normal(200_000))
    assert not allclose(make(np.zeros(200_000)), make(weights / weights.sum()))


@pytest.mark.parametrize("dtype", [*FLOATS, "complex64"])
@pytest.mark.parametrize("magnitude", [1e-3, 1, 1e3])
def test_rounding_passes_and_a_tenth_fails(make, rng, dtype, magnitude):
    values = magnitude * rng.standard_normal(500)
    assert_close(make(values * (1 + as_dtype(dtype).eps / 2), dtype), make(values, dtype))
    assert not allclose(make(values * 1.1, dtype), make(values, dtype))


def test_nothing_broadcasts(make):
    with pytest.raises(AssertionError, match=r"\(4, 1\) and \(4,\)"):
        assert_close(make(np.ones((4, 1))), make(np.ones(4)))
    with pytest.raises(AssertionError, match=r"\(0,\) and \(\)"):
        assert_close(make([]), 1.0)
    assert_close(make(np.ones((0, 3))), make(np.ones((0, 3))))
    assert not allclose(make(np.ones((0, 3))), make(np.ones((3, 0))))


@pytest.mark.parametrize("padding", [0, 100_000])
def test_nan_and_infinity(make, padding):
    def close(a, b, **options):
        return allclose(*(make(np.append(np.ones(padding), x)) for x in (a, b)), **options)

    assert not close(math.nan, math.nan) and close(math.nan, math.nan, equal_nan=True)
    assert not close(math.nan, 1, equal_nan=True)
    assert close(math.inf, math.inf) and not close(math.inf, -math.inf)
    assert not close(1, math.inf, rtol=0.5) and not close(math.nan, 1, outliers=1)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
@pytest.mark.parametrize("added", [False, True])
def test_padding_does_not_set_the_scale(make, rng, fill, added):
    logits, live = rng.standard_normal((64, 512)), rng.random((64, 512)) < 0.03
    padding = fill + added * logits
    assert not allclose(*(make(np.where(live, k * logits, padding), "bfloat16") for k in (1.05, 1)))
    assert not allclose(*(make(np.where(live, k * logits, padding)) for k in (1.02, 1)))


def test_a_few_live_values_among_a_million_fills(make, rng):
    expected, live = np.full(1_000_000, -1e9), rng.choice(1_000_000, 50, replace=False)
    actual = expected.copy()
    actual[live], expected[live] = 0, rng.standard_normal(50)
    with pytest.raises(AssertionError, match="50 of 1,000,000"):
        assert_close(make(actual), make(expected))


@pytest.mark.parametrize("side", [8, 300])
def test_rounding_dust_beside_ones(side):
    q = torch.linalg.qr(torch.randn(side, side)).Q
    assert_close(q.T @ q, (q.double().T @ q.double()).float())
    assert not allclose(q.T @ q + 1e-4, (q.double().T @ q.double()).float())


def test_a_matmul_in_two_orders():
    a, b = torch.randn(256, 1024), torch.randn(1024, 256)
    assert_close(a.flip(1) @ b.flip(0), a @ b)
    assert not allclose(a[:, 1:] @ b[1:], a @ b)


def test_masked_arrays():
    assert_close(np.ma.array([1.0, 2.0], mask=[0, 1]), np.ma.array([1.0, 9.0], mask=[0, 1]))
    with pytest.raises(AssertionError, match="masks differ"):
        assert_close(np.ma.array([1.0, 2.0], mask=[0, 1]), np.ma.array([1.0, 2.0], mask=[1, 0]))


@pytest.mark.parametrize(("dtype", "a", "b", "gap"), [("int64", 2**60, 2**60 + 1, 1), ("uint8", 2, 250, 248)])
def test_integers_are_exact(make, dtype, a, b, gap):
    with pytest.raises(AssertionError, match=rf"{a}\s+{b}\s+{gap}\b"):
        assert_close(make([a], dtype), make([b], dtype))
    assert_close(make([a], dtype), make([b], dtype), atol=gap)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_neighbours_and_ulps(make, dtype):
    one, next_up, three_up = (make([1 + steps * as_dtype(dtype).eps], dtype) for steps in (0, 1, 3))
    assert_close(next_up, one)
    assert allclose(three_up, one, ulps=3) and not allclose(three_up, one, ulps=2)
    assert allclose(three_up, one, rtol=0.8) and not allclose(next_up, one, preset="exact")


def test_python_numbers_keep_their_value(make):
    assert not allclose(make([0], "float16"), 1e-8)
    assert_close(make([1e-6], "float16"), 1e-6)
    assert not allclose(make([2], "int32"), 2.5)
    assert_close(make([[0.1, 0.2]], "bfloat16"), [[0.1, 0.2]])
    assert_close(make([0.1, 0.1], "float16"), 0.1)
    assert allclose(0.1 + 0.2, 0.3) and not allclose(0.3001, 0.3)


def test_zeros_have_no_scale(make):
    with pytest.raises(AssertionError, match="pass atol"):
        assert_close(make([1e-4]), make([0]))
    assert_close(make([1e-4]), make([0]), atol=1e-3)


def test_either_tolerance_alone_or_by_dtype(make):
    actual, expected = make([1.01, 2e-6, 1]), make([1, 1e-6, 1])
    assert allclose(actual, expected, atol=0.02) and not allclose(actual, expected, rtol=0.02, atol=0)
    assert allclose(actual, expected, atol={"fp32": 0.02}) and not allclose(actual, expected, atol={"bf16": 0.02})


def test_outliers(make):
    actual, expected = make([9, 9, *[1] * 98]), make(np.ones(100))
    assert allclose(actual, expected, outliers=2) and not allclose(actual, expected, outliers=1)
    assert allclose(actual, expected, outliers=0.02) and not allclose(actual, expected, outliers=0.019)
    assert not allclose(make([9, 1]), make([1, 1]), outliers=5)  # never half


def test_frameworks_and_dtypes_mix(make):
    tracked = torch.tensor([0.1, 0.2], requires_grad=True)
    assert_close(make([0.1, 0.2]), tracked)
    assert allclose(make([0.1, 0.2], "bfloat16"), tracked) and not allclose(make([0.1, 0.3], "bfloat16"), tracked)
    with pytest.raises(AssertionError, match="dtypes differ: bfloat16 and float32"):
        assert_close(make([0.1, 0.2], "bfloat16"), tracked)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"rtol": -1}, ValueError),
        ({"atol": math.nan}, ValueError),
        ({"atol": "1e-3"}, TypeError),
        ({"rtol": {"float33": 1}}, ValueError),
        ({"preset": "lenient"}, ValueError),
        ({"outliers": 0.5}, ValueError),
        ({"outliers": -1}, ValueError),
        ({"ulps": 1, "rtol": 1}, ValueError),
    ],
)
def test_bad_options_are_never_a_verdict(options, error):
    for check in (assert_close, allclose):
        with pytest.raises(error):
            check([], [], **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.complex64])
@pytest.mark.parametrize("arrange", [lambda x: x.mT.contiguous().mT, lambda x: x.repeat_interleave(2, -1)[..., ::2]])
@pytest.mark.parametrize("position", [(0, 0, 1), (1, 699, 1099), (1, 3, 1030)])
def test_no_element_of_a_large_array_is_passed_over(dtype, arrange, position):
    values = 1 + torch.rand(2, 700, 1100)
    values[0, 0, 0] = math.inf
    expected, wrong = values.to(dtype), values.clone()
    wrong[position] = -1
    for left, right, verdict in ((values, expected, True), (wrong, expected, False)):
        left = arrange(left.to(dtype)) if dtype.itemsize > 1 else arrange(left.to(dtype).view(torch.uint8)).view(dtype)
        for pair in ((left, right), (right, left), map(_backends.arrays("torch").to_numpy, (left, right))):
            assert bool(allclose(*pair)) == verdict


def test_inputs_are_left_as_they_were():
    actual, expected = torch.randn(300, 300).T, torch.randn(300, 300)
    copies = actual.clone(), expected.clone()
    assert not allclose(actual, expected)
    assert torch.equal(actual, copies[0]) and torch.equal(expected, copies[1])


@settings(max_examples=400, deadline=None)
@given(
    framework=st.sampled_from(["numpy", "torch"]),
    dtype=st.sampled_from([*FLOATS, "complex64", "float8_e4m3fn"]).map(as_dtype),
    shape=st.sampled_from([(), (5,), (7, 9), (300, 230)]),
    magnitude=st.sampled_from([1e-7, 1e-2, 1, 50]),
    rtol=st.sampled_from([0, 1e-6, 1e-3, 0.05, 0.4]),
    atol=st.sampled_from([0, 1e-6, 1e-2]),
    reach=st.sampled_from([0.5, 0.99, 1, 1.01, 1.5, math.inf, math.nan]),
    transposed=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_the_fast_path_agrees_with_the_formula(framework, dtype, shape, magnitude, rtol, atol, reach, transposed, seed):
    rng = np.random.default_rng(seed)
    expected = dtype.round(np.array(magnitude * rng.standard_normal(shape), dtype.widened.numpy))
    actual, position = expected.copy(), rng.integers(expected.size)
    allowed = atol + rtol * np.abs(expected)
    with np.errstate(all="ignore"):
        actual.flat[position] += reach * allowed.flat[position] * rng.choice([-1, 1])
        actual = dtype.round(actual)
        verdict = bool((np.abs(actual - expected) <= allowed).all())
    build = _backends.arrays(framework).from_numpy
    left, right = build(actual.astype(dtype.numpy)), build(expected.astype(dtype.numpy))
    if transposed and len(shape) == 2:
        left = build(actual.T.astype(dtype.numpy)).T
    assert bool(allclose(left, right, rtol, atol)) == verdict
