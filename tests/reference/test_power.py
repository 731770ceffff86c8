"""No gross bug passes, whatever the reference does inside, and a pass says how sharp it was."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.subjects.compiled import as_kernel
from pytest_mlnumerics import InconclusiveCheck, check_autocast, check_grads, check_reference

REFERENCES = {
    "an upcast midway": lambda x, w: (x @ w).float().log_softmax(-1).to(x.dtype),
    "ties": lambda x, w: (x @ w).unflatten(-1, (-1, 2)).amax(-1),
    "jumps": lambda x, w: (x @ w).relu() @ w.T,
    "cancellation": lambda x, w: (x @ w + 3) - (x @ w).tanh() - 3,
}
few = settings(max_examples=6, phases=[Phase.generate])
cases = st.tuples(
    st.sampled_from(list(REFERENCES.values())), st.sampled_from([torch.float32, torch.bfloat16]), st.integers(0, 999)
)


def outcome(check, *args, **options):
    try:
        check(*args, **options)
    except AssertionError as error:
        return "inconclusive" if isinstance(error, InconclusiveCheck) else "wrong"
    return "right"


def arguments(dtype, seed=0):
    torch.manual_seed(seed)
    return torch.randn(24, 16).to(dtype), (torch.randn(16, 20) / 4).to(dtype)


def twin(f):
    """It rounds differently."""
    return lambda x, w: f(x.double(), w.double()).to(x.dtype)


def steeper(x, factor):
    return x.detach() + factor * (x - x.detach())


@pytest.mark.parametrize("name", REFERENCES)
def test_gross_bugs_are_called_wrong(name):
    f, args = REFERENCES[name], arguments(torch.bfloat16)
    result = check_reference(twin(f), f, args)
    assert result.checked == ("output", "gradient of args[0]", "gradient of args[1]")
    assert 0 < result.resolution < 0.2 and 0 <= result.used <= 1
    for wrong in (lambda x, w: 0 * f(x, w), lambda x, w: 1.2 * f(x, w), lambda x, w: f(x, steeper(w, 1.2))):
        assert outcome(check_reference, wrong, f, args) == "wrong"

    def mixed(factor):
        return lambda x, w: f(steeper(x, factor if torch.is_autocast_enabled("cpu") else 1), w)

    # With no baseline, a small result that is added to 3 and loses its digits is what the check is there to find.
    expected = ["wrong" if name == "cancellation" else "right", "wrong"]
    assert [outcome(check_autocast, mixed(k), arguments(torch.float32)) for k in (1, 1.2)] == expected


def test_in_jax_too():
    def f(x, w):
        return jax.nn.log_softmax((x @ w).astype("float32")).astype(x.dtype)

    args = [jnp.asarray(x.numpy(), "bfloat16") for x in arguments(torch.float32)]
    fused = jax.jit(lambda x, w: f(x.astype("float32"), w.astype("float32")).astype(x.dtype))
    found = [
        outcome(check_reference, lambda *a, k=k: k * fused(*a), jax.jit(f), args, grads=False) for k in (1, 1.2, 0)
    ]
    assert found == ["right", "wrong", "wrong"]


@few
@given(cases, st.sampled_from([-20, 20]), st.sampled_from([1, 1.2]))
def test_a_power_of_two_changes_no_verdict(case, power, slope):
    f, dtype, seed = case
    args, expected = arguments(dtype, seed), "right" if slope == 1 else "wrong"
    for scale in (1, 2.0**power):

        def scaled(g, scale=scale, slope=1):
            return lambda x, w: scale * g(x, steeper(w, slope))

        assert outcome(check_reference, scaled(twin(f), slope=slope), scaled(f), args) == expected
        assert outcome(check_grads, scaled(f, slope=slope), args, modes="rev") == expected


@few
@given(cases, st.sampled_from([-2, 2]))
def test_twice_the_resolution_fails(case, times):
    f, dtype, seed = case
    args = arguments(dtype, seed)
    factor = 1 + times * check_reference(twin(f), f, args).resolution
    assert outcome(check_reference, lambda x, w: (factor * twin(f)(x, w).double()).to(dtype), f, args) == "wrong"
    factor = 1 + times * check_grads(f, args, modes="rev").resolution
    assert (
        outcome(check_grads, lambda x, w: f(x, steeper(w.double(), factor).to(w.dtype)), args, modes="rev") == "wrong"
    )


def test_a_budget_that_sees_nothing_is_inconclusive():
    def noisy(x):
        return (x + 300) - 300

    x = torch.randn(3).bfloat16()
    assert outcome(check_reference, noisy, noisy, x, grads=False) == "inconclusive"
    assert check_reference(noisy, noisy, x, grads=False, atol=3).resolution > 0.2


def test_a_stalled_sum_that_the_reference_shares_is_inconclusive():
    def total(x):
        return sum(x.unbind())

    assert outcome(check_reference, total, total, torch.ones(500, 2).bfloat16(), grads=False) == "inconclusive"


def test_factor_scales_what_was_measured():
    f, args = REFERENCES["cancellation"], arguments(torch.bfloat16)
    assert outcome(check_reference, f, f, args, factor=0) != "right"
    assert check_reference(f, f, args, factor=4).used < check_reference(f, f, args).used


def test_a_lost_sum_over_a_wide_row():
    x = torch.randn(2, 20_000).bfloat16()
    assert (
        outcome(
            check_reference,
            lambda x: x.float().exp().div(x.float().exp().sum(-1, True).detach()).to(x.dtype),
            lambda x: x.softmax(-1),
            x,
        )
        == "wrong"
    )


def test_unbiased_finds_truncation():
    def truncated(x, w):
        return (x.float() @ w.float()).view(torch.int32).bitwise_and(-65536).view(torch.float32).to(x.dtype)

    args = arguments(torch.bfloat16)
    assert check_reference(truncated, torch.matmul, args, grads=False)
    assert check_reference(twin(torch.matmul), torch.matmul, args, grads=False, unbiased=True)
    with pytest.raises(AssertionError, match="biased"):
        check_reference(truncated, torch.matmul, args, grads=False, unbiased=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_flash_attention_with_large_logits(dtype):
    def plain(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    for _ in range(3):
        q, k, v = (3 * torch.randn(3, 1, 2, 15, 16)).to(dtype)
        check_reference(F.scaled_dot_product_attention, plain, (q, k, v))
    assert outcome(check_reference, lambda q, k, v: plain(steeper(q, 1.2), k, v), plain, (q, k, v)) == "wrong"


def test_draws_that_follow_the_dtype_are_not_called_wrong():
    x = torch.randn(40).bfloat16()

    def noisy(x):
        return x * torch.randn_like(x)

    assert not check_reference(noisy, noisy, x).skipped  # a replay keeps the draws
    kernel = as_kernel(noisy, [torch.bfloat16, torch.float32, torch.float64])
    assert "random" in check_reference(kernel, kernel, x, grads=False).skipped["the float64 reference"]


def test_allowances_of_the_gradient_check_are_relative():
    def narrow_only(x):
        if x.dtype != torch.bfloat16:
            raise TypeError("bfloat16 only")
        return x

    x = torch.randn(200).bfloat16()
    assert outcome(check_grads, lambda x: F.leaky_relu(x, 0.01), x) == "right"
    assert (
        outcome(check_grads, lambda x: x.relu() + 0.01 * steeper(x, x.dtype != torch.bfloat16).clamp(max=0), x)
        == "wrong"
    )
    assert outcome(check_grads, lambda x: 2.0**-12 * steeper(narrow_only(x), 2), x, modes="rev") == "wrong"
    same = x[:8].float()
    assert outcome(check_grads, torch.minimum, (same, same.clone())) == "right"
    assert (
        outcome(check_grads, lambda a, b: a * (a < b) + b * (b < a) + a.detach() * (a == b), (same, same.clone()))
        == "wrong"
    )


def test_one_small_wrong_gradient_among_200_tensors_is_named():
    parts = list(torch.randn(200, 3))

    def f(parts, slope):
        return torch.stack([1e-4 * steeper(x, slope) if i == 137 else x for i, x in enumerate(parts)]).sum(0).sin()

    assert len(check_grads(f, (parts, 1), modes="rev").arguments) == 200
    with pytest.raises(AssertionError, match=r"respect to args\[0\]\[137\] is wrong"):
        check_grads(f, (parts, 1.05), modes="rev")


def upcast_tanh(x):
    return x.float().tanh().to(x.dtype)


@pytest.mark.parametrize("reference", [torch.tanh, upcast_tanh])
def test_saturation_hides_no_lost_or_scaled_gradient(reference):
    x = (3.5 + torch.rand(200) / 2).bfloat16()
    check_reference(upcast_tanh, reference, x)
    for slope in (0, 1.2):
        assert outcome(check_reference, lambda x, k=slope: upcast_tanh(steeper(x, k)), reference, x) != "right"
    assert (
        outcome(check_reference, lambda x: upcast_tanh(steeper(x, 1.2)), upcast_tanh, x, precision="float32") == "wrong"
    )


def test_a_saturated_gradient_that_is_lost_is_inconclusive():
    x = (3.5 + torch.rand(200) / 2).bfloat16()
    assert outcome(check_reference, torch.tanh, torch.tanh, x) == "inconclusive"
    assert outcome(check_reference, torch.tanh, upcast_tanh, x) == "inconclusive"  # right, but coarse
    assert outcome(check_reference, lambda x: upcast_tanh(x.clamp(max=3.49)), upcast_tanh, x) == "wrong"


def test_saturation_hides_no_gradient_that_only_the_narrow_dtype_loses():
    def f(x):
        return upcast_tanh(steeper(x, x.dtype != torch.bfloat16))

    x = (3.5 + torch.rand(200) / 2).bfloat16()
    assert [outcome(check_grads, g, x, modes="rev") for g in (torch.tanh, f)] == ["right", "wrong"]


def test_an_exact_jump_excuses_nothing():
    x = torch.cat([torch.tensor([1.0, 2]), torch.arange(20) + 0.3]).bfloat16()
    for shift in (0.01, 0.4):
        assert outcome(check_reference, lambda x, k=shift: (x - k).floor(), torch.floor, x, grads=False) == "wrong"


def test_outliers_excuse_no_common_factor():
    f, args = REFERENCES["cancellation"], arguments(torch.bfloat16)

    def spiked(factor):
        return lambda x, w: (factor * twin(f)(x, w)).index_put((torch.tensor(0),) * 2, torch.tensor(99).to(x.dtype))

    found = [outcome(check_reference, spiked(k), f, args, grads=False, outliers=5) for k in (1, 1.06)]
    assert found == ["right", "wrong"]


def test_a_reference_without_a_gradient_is_inconclusive_also_where_rounding_is_measured():
    def shifted(x):
        return ((x.abs() + 8) - 8) ** 2

    x = torch.cat([torch.zeros(1), 1 + torch.rand(400)]).bfloat16()
    assert outcome(check_reference, shifted, shifted, x) == "right"
    with pytest.raises(InconclusiveCheck, match="gradient is NaN"):
        check_reference(shifted, lambda x: shifted(x) + 0 * x.sqrt(), x)


def test_one_element_across_a_kink_is_no_common_factor():
    def kinked(x, slope=1):
        return torch.where(x + 1 >= 1, steeper(x, slope if x.dtype == torch.bfloat16 else 1), -3 * x)

    x = torch.cat([torch.tensor([-3e-4]), 0.5 + torch.rand(15)]).bfloat16()
    assert [outcome(check_grads, kinked, (x, k), modes="rev") for k in (1, 1.1)] == ["right", "wrong"]
