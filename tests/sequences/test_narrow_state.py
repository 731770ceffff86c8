"""Only the full pass's rounding sets the budget, so a step cannot excuse itself by rounding more."""

import pytest
import torch
from torch import nn

from pytest_mlnumerics import InconclusiveCheck, check_contract, check_incremental, check_packing, check_padding

X = torch.randn(2, 24, 4, generator=torch.Generator().manual_seed(0))


def full(x):
    return x.cumsum(1)


def step_that_keeps(dtype):
    def step(total, x):
        y = x.cumsum(1) + (0 if total is None else total.to(x.dtype))
        return y[:, -1:].to(dtype), y

    return step


class RunningSum(nn.Module):
    """It keeps its state in a buffer, as a model with a static cache does."""

    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 1, 4, dtype=dtype))

    def forward(self, x):
        return x.cumsum(1)

    def step(self, _, x):
        y = x.cumsum(1) + self.total
        self.total.copy_(y[:, -1:])
        return None, y


def with_a_new_state(dtype, **keywords):
    return check_incremental(step_that_keeps(dtype), full, X, **keywords)


def with_a_passed_state(dtype, **keywords):
    return check_incremental(step_that_keeps(dtype), full, X, state=torch.zeros(2, 1, 4).to(dtype), **keywords)


def with_a_buffer(dtype, **keywords):
    module = RunningSum(dtype)
    return check_incremental(module.step, module, X, **keywords)


def assert_wrong(match, check, *args, **keywords):
    with pytest.raises(AssertionError, match=match) as caught:
        check(*args, **keywords)
    assert not isinstance(caught.value, InconclusiveCheck)


@pytest.mark.parametrize("check", [with_a_new_state, with_a_passed_state, with_a_buffer])
def test_a_narrow_state_fails_unless_precision_allows_it(check):
    check(torch.float32)
    assert_wrong('(?s)first wrong at position 1.*precision="(b)?float16"', check, torch.bfloat16)
    check(torch.bfloat16, precision="bfloat16")


@pytest.mark.parametrize("keywords", [{}, {"precision": "bfloat16"}], ids=str)
def test_a_float8_state_is_not_within_16_bits(keywords):
    assert_wrong("first wrong at position", with_a_new_state, torch.float8_e5m2, **keywords)


def test_a_step_in_16_bits_may_name_that_dtype_and_no_narrower_one():
    check_incremental(step_that_keeps(torch.bfloat16), full, X.bfloat16())
    assert_wrong("first wrong at position", check_incremental, step_that_keeps(torch.float8_e5m2), full, X.bfloat16())


def rounded_if(condition, y):
    return y + (y.bfloat16().to(y.dtype) - y).detach() if condition else y


@pytest.mark.parametrize(
    ("check", "f"),
    [
        (check_padding, lambda x, mask: rounded_if(not mask.all(), x.sin())),
        (check_packing, lambda x, offsets: rounded_if(len(offsets) > 2, x.sin())),
        (check_contract, lambda x: rounded_if(not x.is_contiguous(), x.sin())),
    ],
    ids=["padding", "packing", "contract"],
)
def test_another_path_may_round_more_only_with_precision(check, f):
    assert_wrong("output", check, f, X)
    check(f, X, precision="bfloat16")


class Scale(nn.Module):
    """With `rounds`, only the gradient of its weight is rounded to bfloat16, and only in a padded batch."""

    def __init__(self, rounds):
        super().__init__()
        self.weight, self.rounds = nn.Parameter(torch.ones(4)), rounds

    def forward(self, x, mask):
        return x * (self.weight.bfloat16().to(x.dtype) if self.rounds and not mask.all() else self.weight)


def test_a_parameters_gradient_may_lose_more_in_a_longer_sum_and_not_in_a_downcast():
    norm = nn.LayerNorm(32, dtype=torch.bfloat16)  # on the CPU it sums those gradients in bfloat16
    check_padding(lambda x, mask: norm(x), torch.randn(8, 256, 32).bfloat16(), side="right")
    check_padding(Scale(rounds=False), X)
    assert_wrong("gradient of parameter weight", check_padding, Scale(rounds=True), X)


def test_a_packed_row_may_lose_more_to_its_larger_positions():
    def relative_phases(x, offsets):
        angles = torch.arange(x.shape[1])[:, None] * torch.tensor([0.9, 0.7, 0.5, 0.3]).to(x.dtype)
        starts = offsets[torch.bucketize(torch.arange(x.shape[1]), offsets, right=True) - 1]
        return x * (angles - angles[starts]).cos()

    check_packing(relative_phases, torch.randn(64, 64, 4))
