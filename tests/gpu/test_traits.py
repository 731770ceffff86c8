"""The CPU is given one trait of a GPU at a time, so that these run on any machine."""

import collections
import os
import random
import sys
import types
import unittest
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_mlnumerics import (
    InconclusiveCheck,
    check_autocast,
    check_contract,
    check_grads,
    check_incremental,
    check_reference,
    on_ranks,
    op_suite,
)
from pytest_mlnumerics._backends.torch import tf32


def truncated(x):
    return x if x.dtype != torch.float32 else (x.detach().contiguous().view(torch.int32) >> 13 << 13).view(x.dtype)


class TruncatingMatmul(torch.autograd.Function):
    """As `tl.dot`, which drops the low bits of its operands."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return truncated(a) @ truncated(b)

    @staticmethod
    def backward(ctx, gradient):
        a, b = map(truncated, ctx.saved_tensors)
        return truncated(gradient) @ b.T, a.T @ truncated(gradient)


def test_tf32_that_truncates():
    args, product = (torch.randn(48, 64), torch.randn(64, 48)), TruncatingMatmul.apply
    check_reference(product, torch.matmul, args, precision="tf32")
    check_grads(product, args, precision="tf32")
    with pytest.raises(AssertionError, match='precision="tf32"'):
        check_reference(product, torch.matmul, args)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(lambda a, b: 0.997 * product(a, b), torch.matmul, args, precision="tf32")


def test_a_check_without_a_reference_allows_for_the_tf32_of_the_platform(monkeypatch):
    args = torch.randn(48, 64), torch.randn(64, 48)
    with pytest.raises(AssertionError, match="precision is lost"):
        check_grads(TruncatingMatmul.apply, args)
    monkeypatch.setattr(tf32, "is_in_use", lambda device: True)
    check_grads(TruncatingMatmul.apply, args)
    with pytest.raises(AssertionError, match='precision="tf32"'):
        check_reference(TruncatingMatmul.apply, torch.matmul, args)


def test_cudnns_own_choice_of_tf32_is_off_where_a_function_faces_itself():
    def convolve(x, is_picked):
        return F.conv1d(truncated(x) if torch.backends.cudnn.allow_tf32 and is_picked else x, weight)

    weight, x = torch.randn(4, 4, 1), torch.randn(2, 4, 9)
    check_contract(lambda x: convolve(x, not x.is_contiguous()), x, grads=False)
    check_incremental(
        lambda total, x: ((y := convolve(x, x.shape[2] == 1).cumsum(2) + total)[..., -1:], y),
        lambda x: convolve(x, False).cumsum(2),
        x,
        axis=2,
        state=0,
    )
    assert torch.backends.cudnn.allow_tf32
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(lambda x: convolve(x, True), lambda x: convolve(x, False), x, grads=False)


@pytest.mark.tf32(False)
def test_the_marker_reaches_triton_and_cudnn():
    assert pytest.importorskip("triton").knobs.language.fp32_default == "ieee"
    assert not torch.backends.cudnn.allow_tf32


def test_a_kernel_is_compiled_anew_for_each_setting_of_tf32(monkeypatch):
    class Kernel:
        create_binder = staticmethod(lambda: os.environ.get("TRITON_F32_DEFAULT"))

        def __init__(self):
            self.device_caches = collections.defaultdict(self.create_binder)

        def run(self):
            return self.device_caches[0]

    monkeypatch.setitem(sys.modules, "triton.runtime.jit", types.SimpleNamespace(JITFunction=Kernel))
    kernel = Kernel()
    before = kernel.run()
    for enabled, setting in (False, "ieee"), (True, "tf32"):
        with tf32.switched(enabled):
            assert kernel.run() == setting
    assert kernel.run() == before


@pytest.mark.parametrize(
    ("mark", "element", "expected"),
    [(", inputPrecision = tf32", "f32", True), ("", "f32", False), (", inputPrecision = tf32", "bf16", False)],
)
def test_which_triton_code_multiplies_in_tf32(mark, element, expected):
    block = f"tensor<16x16x{element}>"
    assert tf32.multiplies_in_tf32(f"%4 = tt.dot %a, %b, %c{mark} : {block} * {block} -> tensor<16x16xf32>") == expected


def atomic_sums():
    """It adds the rows one by one in their own dtype, in another order each time."""
    order = random.Random(0)

    def total(x):
        rows = list(x.detach().unbind())
        order.shuffle(rows)
        return torch.from_numpy(sum(rows).double().numpy()).to(x.dtype)

    return total


def test_atomics_in_16_bits():
    total, x = atomic_sums(), torch.randn(96, 256).bfloat16()
    check_contract(total, x, grads=False, skip=["layouts"])
    with pytest.raises(AssertionError, match="repeat is broken"):
        check_contract(total, x, grads=False, deterministic=True)


@pytest.mark.parametrize("state", [lambda calls: 1e-4 * calls, lambda calls: 1e-4 * (calls % 2)])
def test_a_state_that_drifts_or_alternates_is_no_noise(state):
    calls = iter(range(1000))
    with pytest.raises(AssertionError, match="repeat is broken"):
        check_contract(lambda x: torch.from_numpy(x.numpy() + state(next(calls))), torch.randn(64), grads=False)


def seeded_by_dtype(x, p=0.25):
    """As on CUDA, the mask of this dropout follows the dtype."""
    return torch.native_dropout(x, p, True)[0] if x.itemsize == 2 else F.dropout(x.mT.contiguous().mT, p)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_autocast_gives_the_plain_run_its_own_masks(checkpointed):
    class Model(nn.Linear):
        factor = 1

        def forward(self, x):
            def layer(x):
                return seeded_by_dtype(super(Model, self).forward(x)).tanh()

            y = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
            return y * self.factor if torch.is_autocast_enabled("cpu") else y

    model, x = Model(16, 16), torch.randn(8, 16)
    check_autocast(model, x)
    model.factor = 1.1
    with pytest.raises(AssertionError, match="are wrong"):
        check_autocast(model, x)


def test_a_reference_that_upcasts_gets_the_same_masks():
    def reference(x):
        return seeded_by_dtype(x.float()).to(x.dtype)

    x = torch.randn(8, 16).bfloat16()
    check_reference(seeded_by_dtype, reference, x)
    for wrong in (lambda x: seeded_by_dtype(x, 0.3)), torch.clone:
        with pytest.raises(AssertionError, match="are wrong"):
            check_reference(wrong, reference, x)


def test_draws_that_cannot_be_shared_are_inconclusive():
    with pytest.raises(InconclusiveCheck, match=r"cannot share: one side calls rand_like"):
        check_reference(lambda x: x * (torch.rand_like(x) < 0.5) * 2, F.dropout, torch.randn(8, 16))


@pytest.mark.parametrize("refusal", ["invalid argument", "too many resources requested for launch"])
def test_a_launch_that_is_refused_is_no_device_fault(refusal):
    def kernel(x):
        if x.dtype == torch.float64:
            raise RuntimeError(f"CUDA error: {refusal}")
        return x.sin() + 0 * x.max().item()

    assert check_grads(kernel, torch.randn(4, 8)).checked


def crash(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def test_a_suite_stops_drawing_at_a_device_fault(monkeypatch):
    sizes = []

    def kernel(x):
        sizes.append(len(x))
        return crash() if max(sizes) > 2 else x.sin()

    suite = op_suite(kernel, reference=torch.sin, inputs="n", dims={"n": (1, 2000)})
    request = mock.Mock()
    request.node.name = request.node.nodeid = "test_reference"
    monkeypatch.setattr("pytest_mlnumerics._backends.torch.state.is_in_use", lambda: False)  # as on a GPU
    with pytest.raises(AssertionError, match="device fault"):
        suite().test_reference(request, torch.device("cpu"), torch.float32)
    assert sizes[-1] > 2 and max(sizes[:-1]) <= 2


def test_ranks_are_replaced_after_a_device_fault_whose_traceback_names_this_file():
    process = on_ranks(os.getpid, 1)
    before = process()
    with pytest.raises(RuntimeError, match=r"(?s)illegal memory access.*test_traits\.py"):
        on_ranks(lambda: crash(), 1)()
    assert process() != before


def test_ranks_are_a_skip_where_workers_cannot_be_started(monkeypatch):
    monkeypatch.setattr("pytest_mlnumerics._ranks.running.os", types.SimpleNamespace(name="nt", environ={}))
    with pytest.raises(unittest.SkipTest, match="torchrun"):
        on_ranks(os.getpid, 1)()


def test_large_offsets_without_address_space():
    with mock.patch("mmap.mmap", side_effect=OSError(12, "Cannot allocate memory")):
        assert "no room" in check_contract(torch.sin, torch.randn(4, 8), large_offsets=True).skipped["offsets"]
