"""The checks on real Triton kernels, both ways."""

from functools import partial

import pytest
import torch

from pytest_mlnumerics import check_contract, check_grads, check_reference, requires_cuda

floats = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
narrow_floats = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def plain_rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype)


@floats
def test_a_softmax_over_several_blocks(kernels, randn, dtype):
    x, plain = randn(6, 700, dtype=dtype), partial(torch.softmax, dim=-1)
    check_reference(kernels.softmax, plain, x, grads=False)
    check_contract(kernels.softmax, x, batch_axis=0, deterministic=True, grads=False)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(partial(kernels.softmax, rescales=False), plain, x, grads=False)


@floats
def test_a_norm_whose_backward_pass_uses_atomics(kernels, randn, dtype):
    args = randn(12, 40, dtype=dtype), randn(40, dtype=dtype)
    wrong = partial(kernels.rms_norm, backward_term=0.9)
    check_reference(kernels.rms_norm, plain_rms_norm, args)
    check_grads(kernels.rms_norm, args)
    check_contract(kernels.rms_norm, args, batch_axis=(0, None))
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(wrong, plain_rms_norm, args)
    with pytest.raises(AssertionError, match="wrong"):
        check_grads(wrong, args)


@narrow_floats
def test_a_matmul_in_16_bits(kernels, randn, card, dtype):
    args = randn(40, 1000, dtype=dtype), randn(1000, 33, dtype=dtype)
    grads = card == "cuda"  # the interpreter takes a minute for them
    check_reference(kernels.matmul, torch.matmul, args, grads=grads)
    with pytest.raises(AssertionError):
        check_reference(partial(kernels.matmul, narrow_sum=True), torch.matmul, args, grads=grads)


def test_a_matmul_in_tf32(kernels, randn, card):
    args = (randn(40, 64), randn(64, 33)) if card == "cuda" else (randn(9, 20), randn(20, 7))
    check_reference(kernels.matmul, torch.matmul, args, precision="tf32")
    check_grads(kernels.matmul, args, precision="tf32")
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(lambda a, b: 1.005 * kernels.matmul(a, b), torch.matmul, args, precision="tf32")


@requires_cuda(capability=(8, 0))
def test_the_hint_for_a_matmul_in_tf32(kernels, randn):
    with pytest.raises(AssertionError, match='precision="tf32"'):
        check_reference(kernels.matmul, torch.matmul, (randn(64, 64), randn(64, 64)))


def test_the_contract_of_a_matmul_in_tf32(kernels, randn):
    check_contract(kernels.matmul, (randn(40, 64), randn(64, 33)), batch_axis=(0, None))


@pytest.mark.tf32(False)
def test_the_marker_switches_tf32_off_in_a_kernel(kernels, randn):
    check_reference(kernels.matmul, torch.matmul, (randn(40, 64), randn(64, 33)))


def test_a_store_past_the_end(kernels, randn):
    x = randn(5, 60)
    assert "bounds" in check_contract(kernels.double, x, grads=False).checked
    with pytest.raises(AssertionError, match="bounds"):
        check_contract(partial(kernels.double, overrun=1), x, grads=False)
