"""The clause `races`."""

import pytest
import torch

from pytest_mlnumerics import check_contract

triton, tl = map(pytest.importorskip, ("triton", "triton.language"))
kernels = pytest.importorskip("benchmarks.subjects.racing_kernels")


@pytest.mark.parametrize("how", kernels.RIGHT)
def test_atomics_locks_and_counters_pass(how):
    f, plain, args = kernels.subject(how, rows=3)
    torch.testing.assert_close(f(*args), plain(*args))
    assert "races" in check_contract(f, args, grads=False, skip=["layouts", "repeat"]).checked


@pytest.mark.parametrize("how", kernels.RACING)
def test_a_race_fails_although_its_values_are_right(how):
    f, plain, args = kernels.subject(how, rows=3)
    torch.testing.assert_close(f(*args), plain(*args))
    with pytest.raises(AssertionError, match="races is broken in the forward pass"):
        check_contract(f, args, grads=False)


def test_a_failure_names_both_programs_both_lines_and_the_element():
    f, _, args = kernels.subject("tiles that overlap by one element")
    at = r"at racing_kernels\.py:\d+"
    with pytest.raises(
        AssertionError, match=f"store of program 0 {at} and .* program 1 {at} touch element 16 of parts"
    ):
        check_contract(f, args, grads=False)
    f, _, args = kernels.subject("split-K with a lock for each split")
    with pytest.raises(AssertionError, match=r"store of program \(0, 0\) .* load of program \(0, 1\)"):
        check_contract(f, args, grads=False)


def test_the_clause_can_be_left_out_and_is_not_claimed_without_a_kernel():
    f, _, args = kernels.subject("load, add and store")
    assert "races" in check_contract(f, args, grads=False, skip=["races"]).skipped
    assert "races" not in check_contract(torch.sin, args).checked


@triton.jit
def _mixed_widths(out, OFFSET: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(out, 1)
    else:
        tl.store(out.to(tl.pointer_type(tl.int8)) + OFFSET, 7)


@pytest.mark.parametrize(("offset", "races"), [(3, True), (4, False)])
def test_a_byte_races_with_the_word_that_holds_it(offset, races):
    def f(x):
        _mixed_widths[(2,)](out := torch.zeros(2, dtype=torch.int32), offset)
        return x + out

    if races:
        with pytest.raises(AssertionError, match="races is broken"):
            check_contract(f, torch.randn(2))
    else:
        assert "races" in check_contract(f, torch.randn(2)).checked


def test_a_race_in_the_backward_pass():
    class AddBias(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            return x + bias

        @staticmethod
        def backward(ctx, gradient):
            return gradient, kernels.column_sum(gradient, how)

    args, how = (torch.randn(3, 16), torch.randn(16)), "atomics"
    assert "races" in check_contract(AddBias.apply, args).checked
    how = "load, add and store"
    with pytest.raises(AssertionError, match="races is broken in the backward pass"):
        check_contract(AddBias.apply, args)


@triton.jit
def _publish(x, out, parts, flag, ORDERS: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(parts, tl.load(x))
        tl.atomic_store(flag, 1, sem="release" if ORDERS else "relaxed")
    else:
        while tl.atomic_load(flag, sem="acquire") == 0:
            pass
        tl.store(out, tl.load(parts))


@pytest.mark.skipif(not hasattr(tl, "atomic_load"), reason="needs atomic loads and stores")
def test_an_atomic_store_publishes_to_an_atomic_load():
    def f(x, orders):
        _publish[(2,)](x, out := torch.empty(1), torch.empty(1), torch.zeros(1, dtype=torch.int32), orders)
        return out

    assert "races" in check_contract(f, (torch.randn(1), True), grads=False).checked
    with pytest.raises(AssertionError, match=r"races is broken.* of parts"):
        check_contract(f, (torch.randn(1), False), grads=False)
