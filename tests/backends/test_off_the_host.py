"""Comparison of tensors outside host memory: on CUDA, and on torch's lazy device, which every machine has."""

import functools
import math

import pytest
import torch
from torch._lazy import ts_backend
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_mlnumerics import allclose, assert_close, check_reference, requires_cuda
from pytest_mlnumerics._backends.torch import storage
from pytest_mlnumerics._backends.torch.arrays import TorchArrays

start_lazy_device = functools.cache(ts_backend.init)


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=requires_cuda)])
def device(request):
    if request.param == "lazy":
        start_lazy_device()
    return request.param


class HostCopies(TorchDispatchMode):
    """Counts the elements that come to the host as tensors. A verdict comes as a Python number."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        from_device = any(isinstance(x, torch.Tensor) and not x.is_cpu for x in args)
        if from_device and isinstance(result, torch.Tensor) and result.is_cpu:
            self.elements += result.numel()
        return result


def matmul_in_two_orders(side):
    a, b = torch.randn(2, side, side)
    return a.flip(1) @ b.flip(0), a @ b


def residue_beside_ones(side):
    q = torch.linalg.qr(torch.randn(side, side)).Q
    return q.T @ q, q.double().T @ q.double()


def mostly_masked(side):
    actual, expected = matmul_in_two_orders(side)
    masked = torch.ones(side, side, dtype=torch.bool)
    masked[-1] = False
    actual[-1, 0], expected[-1, 0] = 1e-6, 0
    return actual.masked_fill(masked, -math.inf), expected.masked_fill(masked, -math.inf)


@pytest.mark.dtypes("float32", "bfloat16")
@pytest.mark.parametrize("side", [30, 300])
@pytest.mark.parametrize("pair", [matmul_in_two_orders, residue_beside_ones, mostly_masked])
def test_a_pass_copies_nothing_to_the_host(device, dtype, side, pair):
    actual, expected = (x.to(dtype).to(device) for x in pair(side))
    with HostCopies() as copies:
        assert_close(actual, expected)
        assert not copies.elements
        assert not allclose(actual * 1.1, expected)
        assert copies.elements  # for the report


@pytest.mark.dtypes("float64", "float32", "bfloat16", "complex64")
@pytest.mark.parametrize("pair", [matmul_in_two_orders, residue_beside_ones, mostly_masked])
def test_the_report_is_the_same_as_on_the_cpu(device, dtype, pair):
    expected = pair(100)[1].to(dtype)
    actual = expected.clone()
    actual[-1, -1] *= 2
    there = str(allclose(actual.to(device), expected.to(device)))
    assert there.startswith("1 of") and there.replace(f"{device}:0", "cpu") == str(allclose(actual, expected))


@pytest.mark.dtypes
@pytest.mark.parametrize("error", [0.9, 1.2, math.inf, math.nan])
@pytest.mark.parametrize("block_bytes", [1 << 14, 1 << 27])
def test_at_the_edge_of_the_tolerance(device, dtype, error, block_bytes, monkeypatch):
    monkeypatch.setattr(storage, "_DEVICE_BLOCK_BYTES", block_bytes)
    expected = torch.full((200, 200), -2.0, dtype=dtype)
    expected[0, 0] = math.inf
    actual = expected.clone()
    actual[-1, 5] += error * 0.5
    assert bool(allclose(actual.to(device).T, expected.to(device), rtol=0.125, atol=0.25)) == (error < 1)


def outer_sine(device, x, factor=1):
    """Its argument is on the CPU, since a lazy tensor has no storage that a check could copy."""
    return (x[:, None] + x).to(device).sin() * factor


@pytest.mark.parametrize("grads", [False, True])
def test_a_passing_check_leaves_its_results_on_their_device(device, grads, monkeypatch):
    # A lazy tensor has no views under a dispatch mode, so this counts at the backend's one way to NumPy.
    copied, to_numpy = [], TorchArrays.to_numpy
    monkeypatch.setattr(TorchArrays, "to_numpy", lambda self, x: copied.append(x.numel()) or to_numpy(self, x))
    f, x = functools.partial(outer_sine, device), torch.randn(1000)
    check_reference(f, f, x, grads=grads)
    assert 0 < sum(copied) < x.numel() ** 2 / 10  # the argument, its gradient, and a sample of each result


def test_a_check_reports_a_result_that_lies_on_a_device(device):
    plain, factors = functools.partial(outer_sine, device), torch.ones(100, 100)
    factors[7, 9] = 1.1
    with pytest.raises(AssertionError, match=rf"(?s)output: 1 of 10,000 elements.* on {device}:0.*\[7, 9\]"):
        check_reference(functools.partial(plain, factor=factors.to(device)), plain, torch.rand(100), grads=False)
