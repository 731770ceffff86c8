"""What the comparisons pass and reject with no tolerance given, and that the checks inherit none of their room."""

import collections
import copy
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pytest_mlnumerics import allclose, assert_close, check_reference, check_vjp, objects_are_equal


@pytest.fixture(params=["assert_close", "allclose", "objects_are_equal", "golden"])
def passes(request, check_golden, tmp_path):
    def golden(actual, expected):
        (file := tmp_path / "it.safetensors").unlink(missing_ok=True)
        check_golden(expected, file, {}, update=True)
        check_golden(actual, file, {}, update=False)

    def verdict(actual, expected):
        if request.param in ("allclose", "objects_are_equal"):
            return bool((allclose if request.param == "allclose" else objects_are_equal)(actual, expected))
        try:
            (assert_close if request.param == "assert_close" else golden)(actual, expected)
        except AssertionError:
            return False
        return True

    return verdict


def test_a_float32_constant_in_float64(passes):
    x = torch.linspace(0.5, 2, 16, dtype=torch.float64)
    assert passes(x * torch.tensor(1 / 3), x / 3) and not passes(x * (1 + 1e-6), x)


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-7), (torch.float32, 1e-5), (torch.bfloat16, 1e-5)])
def test_an_expected_zero_has_torchs_atol(passes, dtype, atol):
    zeros = torch.zeros(9, dtype=dtype)
    assert passes(zeros + 0.9 * atol, zeros) and not passes(zeros + 1.1 * atol, zeros)
    assert not passes(zeros, zeros + atol / 100) and not allclose(zeros + atol / 2, zeros, rtol=0)


@pytest.mark.parametrize(("dtype", "ratio"), [(torch.bfloat16, 640), (torch.float16, 6400)])
@pytest.mark.parametrize("small", [np.s_[:, 4], np.s_[-10:]], ids=["column", "rows"])
def test_values_that_are_small_by_nature_are_not_excused(passes, dtype, ratio, small):
    torch.manual_seed(0)
    expected = ratio * torch.rand(100, 5)
    expected[small] /= ratio
    actual = expected.clone()
    actual[small] = 0
    assert not passes(actual.to(dtype), expected.to(dtype))


def test_the_checks_have_none_of_that_room():
    x = torch.linspace(0.5, 2, 16, dtype=torch.float64)
    for f, reference in ((lambda x: x.float().double(), torch.clone), (lambda x: 0 * x + 1e-6, lambda x: 0 * x)):
        assert allclose(f(x).float(), reference(x).float())
        with pytest.raises(AssertionError, match="wrong"):
            check_reference(f, reference, x / 3, grads=False)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(lambda x: 0 * x + 1e-6, lambda x: 0 * x, x.float(), grads=False)
    with pytest.raises(AssertionError, match="own output"):
        check_vjp(torch.sin, lambda x: (x.sin() * (1 + 3e-8), lambda g: (g * x.cos(),)), (x,))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("size", [4, 1 << 16])
def test_objects_are_equal_is_never_looser_than_float32(dtype, size):
    bits = torch.uint8 if dtype.itemsize == 1 else torch.int16
    for value in (1, 0):  # the second is a subnormal step from zero
        saved = torch.ones(size).index_fill(0, torch.tensor(0), value).to(dtype)
        loaded = saved.clone()
        loaded.view(bits)[0] += 1
        assert allclose(loaded, saved) and objects_are_equal(saved.clone(), saved)
        assert objects_are_equal(loaded, saved) == (abs(float(loaded[0]) - value) < 1e-5)
        assert objects_are_equal(loaded, saved, rtol=0.2, atol=0.01)


def test_a_given_tolerance_reaches_python_floats():
    for wrap in (lambda x: {"lr": x}, lambda x: [x] * 20):
        assert not objects_are_equal(wrap(0.1 + 0.2), wrap(0.3))
        assert objects_are_equal(wrap(0.1 + 0.2), wrap(0.3), rtol=1e-6)
        assert not objects_are_equal(wrap(0.31), wrap(0.3), rtol=1e-6)
        assert not objects_are_equal(wrap(100), wrap(101), rtol=0.1) and not objects_are_equal(
            wrap(1), wrap(1.0), rtol=0.1
        )


@pytest.mark.parametrize("same", [allclose, objects_are_equal])
def test_orders_buffers_views_and_generators(same):
    layers = [("fc", nn.Linear(4, 4)), ("act", nn.ReLU())]
    model, swapped = (nn.Sequential(collections.OrderedDict(order)) for order in (layers, layers[::-1]))
    twin, other = copy.deepcopy(model), nn.Sequential(collections.OrderedDict(fc=nn.Linear(4, 4), act=nn.ReLU()))
    assert same(twin, model) and not same(swapped, model)
    for view in (dict.values, dict.items):
        states = [view(dict(x.state_dict())) for x in (model, twin, other)]
        assert same(states[1], states[0]) and not same(states[2], states[0])
    assert same([io.BytesIO(b"3")], [io.BytesIO(b"3")]) and not same([io.BytesIO(b"3")], [io.BytesIO(b"4")])
    with pytest.raises(TypeError, match=r"generator at tree\['p'\] would use it up"):
        same({"p": twin.parameters()}, {"p": model.parameters()})


def test_a_numpy_scalar_serves_as_a_number():
    assert_close(torch.tensor(2.0).log(), np.log(2.0))
    assert_close(np.log(2.0), torch.tensor(2.0).log())
    assert_close(torch.full((3,), 2.0).log(), np.log(2.0))
    assert_close(np.log(np.float32(2)), np.log(2.0))
    assert allclose(torch.tensor(0.1, dtype=torch.float64), np.float32(0.1))
    for actual, expected in (
        (torch.tensor(1.001), np.float16(1)),
        (torch.tensor(2), np.float64(2.5)),
        (np.float64(1), np.ones(2)),
        (np.float64(1.001), np.float16(1)),
    ):
        with pytest.raises(AssertionError):
            assert_close(actual, expected)


@pytest.mark.parametrize(("size", "decimals"), [(1, 4), (24, 4), (24, 3)])
def test_the_report_suggests_a_tolerance_for_typed_values(size, decimals):
    actual = torch.linspace(0.1, 0.9, size).sqrt()
    typed = actual.round(decimals=decimals)
    assert f"typed to {decimals} decimals; pass atol={10**-decimals:g}" in str(allclose(actual, typed))
    assert allclose(actual, typed, atol=10**-decimals)
    assert "typed" not in str(allclose(actual + 0.01, typed)) + str(allclose(actual * 1.0001, actual))


numbers = st.sampled_from(
    [0.0, 5e-8, 2e-7, 1.0, 1 + 5e-8, 1 + 1.5e-7, 1.1, math.nan, math.inf, 1, 2**60, 2**60 + 1, True]
)


@given(
    st.lists(st.tuples(numbers, numbers), max_size=4), st.sampled_from([{}, {"rtol": 0}, {"atol": 0.2}, {"rtol": 2}])
)
def test_a_list_of_numbers_is_judged_as_each_of_them_is(pairs, options):
    for same in (allclose, objects_are_equal):
        each = [bool(same(*pair, **options)) for pair in pairs]
        assert bool(same([a for a, _ in pairs], [e for _, e in pairs], **options)) == all(each)


def test_reports_have_a_bounded_size():
    many = dict.fromkeys(range(5000), 1.0)
    for actual, expected in (([0.0] * 3000, [1.0] * 3000), (many, {}), ({"k" * 10**6: 0.0}, {"k" * 10**6: 1.0})):
        assert len(str(allclose(actual, expected))) < 20_000
    assert "1 of 3,000 leaves differ" in str(allclose([1.0] * 2999 + [0.0], [1.0] * 3000))


def test_ignore_on_a_graph_with_shared_nodes():
    def graph(weight):
        nodes = [{"weight": weight}] * 2
        for _ in range(60):
            nodes.append({"weight": 1.0, "inputs": nodes[-2:]})
        return nodes[-1]

    with pytest.raises(ValueError, match="matches nothing"):
        assert_close(graph(1.0), graph(1.0), ignore=["['wieght']"])
    ours, theirs = ([{"weight": weight}] * 2 for weight in (1.0, 2.0))
    assert not allclose(ours, theirs, ignore=["[0]['weight']"]) and not allclose(ours, theirs, ignore=["[1]['weight']"])
    assert allclose(ours, theirs, ignore=["[0]['weight']", "[1]['weight']"])
