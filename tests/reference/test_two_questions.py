"""The formula and the precision are judged apart, and a failure says which of them it is about."""

import copy
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.subjects.compiled import as_kernel
from benchmarks.subjects.hard_cases import up
from pytest_mlnumerics import (
    InconclusiveCheck,
    check_autocast,
    check_contract,
    check_grads,
    check_incremental,
    check_reference,
)

WAYS = {
    "recorded": lambda f: f,
    "a kernel that takes float32": lambda f: as_kernel(f, [torch.bfloat16, torch.float32]),
    "a kernel of one dtype": lambda f: as_kernel(f, [torch.bfloat16]),
}


def bf16(*shape, scale=1.0):
    return (scale * torch.randn(shape)).bfloat16()


def failure(*args, check=check_reference, kind=AssertionError, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    assert type(caught.value) is kind, caught.value
    return str(caught.value)


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def test_a_formula_that_is_off_by_less_than_the_rounding_fails_with_its_size_and_a_remedy():
    x = bf16(64, 64)
    report = failure(tanh_gelu, F.gelu, x)
    assert "The formula is wrong: replayed in float64" in report
    suggested = float(re.search(r"pass formula_rtol=([\d.e-]+\d)", report)[1])
    assert suggested < torch.finfo(x.dtype).eps
    check_reference(tanh_gelu, F.gelu, x, formula_rtol=suggested)
    failure(tanh_gelu, F.gelu, x, formula_rtol=suggested / 3)


def test_the_same_in_jax():
    x = jnp.asarray(torch.randn(64, 64).numpy(), "bfloat16")

    def gelu(approximate):
        return jax.jit(lambda x: jax.nn.gelu(x.astype("float32"), approximate).astype(x.dtype))

    assert "The formula is wrong" in failure(gelu(True), gelu(False), x)
    check_reference(gelu(True), gelu(False), x, formula_rtol=5e-3)


def test_formula_rtol_leaves_the_test_of_precision_as_it_is():
    def approximate(x):
        return x.float().sum(1).mul(1.02).to(x.dtype)

    x = torch.rand(16, 400).bfloat16()
    check_reference(approximate, lambda x: x.sum(1), x, formula_rtol=0.03)
    stalling = failure(lambda x: sum(x.unbind(1)), lambda x: x.sum(1), x, formula_rtol=0.5, grads=False)
    assert "The formula is right, but precision is lost" in stalling


def test_a_wrong_formula_names_its_layer():
    reference = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).bfloat16()
    model = copy.deepcopy(reference)
    model[1].approximate = "tanh"
    report = failure(model, reference, bf16(32, 16, scale=3))
    assert "first wrong layer: 1 (GELU)" in report and "The formula is wrong" in report


def line_with(marker, function):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if marker in line)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_lost_precision_gives_a_multiple_and_the_line(framework):
    def cast(x, dtype):
        return x.to(getattr(torch, dtype)) if framework == "torch" else x.astype(dtype)

    def reference(x):
        return cast((cast(x, "float32") * 1.5 + 20 - 20) * 0.3, "bfloat16")

    def f(x):
        wide = cast(x, "float32") * 1.5
        lifted = (wide + 20).bfloat16() if framework == "torch" else (wide + 20).astype("bfloat16")
        return cast((cast(lifted, "float32") - 20) * 0.3, "bfloat16")

    x = bf16(32, 32) if framework == "torch" else jnp.asarray(torch.randn(32, 32).numpy(), "bfloat16")
    report = failure(f, reference, x, grads=False, kind=InconclusiveCheck)
    assert float(re.search(r"RMS error of output is ([\d.]+) times the reference's", report)[1]) > 4
    assert f"Rounding at test_two_questions.py:{line_with('lifted =', f)} loses most" in report
    assert 'precision="bfloat16"' in report
    check_reference(f, reference, x, grads=False, precision="bfloat16")


def test_a_result_says_how_sharply_a_kernels_formula_was_checked():
    x = bf16(16, 32)
    recorded, wide, narrow = (check_reference(way(up(F.silu)), F.silu, x) for way in WAYS.values())
    assert not recorded.skipped and "the formula, in float32" not in recorded.checked
    assert not wide.skipped and "the formula, in float32" in wide.checked
    assert "only at the precision of bfloat16" in narrow.skipped["the formula on its own"]
    assert "run in float32" in failure(WAYS["a kernel that takes float32"](tanh_gelu), F.gelu, bf16(64, 64))


def test_a_kernel_that_takes_float32_and_reads_it_as_16_bits_is_not_blamed():
    def misreading(x):
        return x.view(torch.bfloat16)[:, : x.shape[1]].nan_to_num().tanh().to(x.dtype)

    kernel = as_kernel(misreading, [torch.bfloat16, torch.float32])
    assert "the formula on its own" in check_reference(kernel, torch.tanh, bf16(16, 32), grads=False).skipped


def tempered_softmax(x, last_row=1.0):
    weights = torch.ones(len(x), 1, dtype=torch.float64)
    weights[-1] = last_row
    return ((x.double() / 0.9).softmax(-1) * weights).to(x.dtype)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_large_logits_hide_no_row_that_sums_to_seven_tenths(way):
    x, reference = 40 + bf16(256, 32, scale=3), up(lambda x: (x / 0.9).softmax(-1))
    check_reference(way(tempered_softmax), reference, x)
    with pytest.raises(AssertionError):
        check_reference(way(lambda x: tempered_softmax(x, 0.7)), reference, x)


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_common_offset_hides_no_logits_that_are_off_by_a_nat(way):
    def head(shift):
        return lambda h, w: h @ w - 80 + shift * (torch.arange(256) % 2).to(h.dtype)

    args = bf16(8, 32), bf16(32, 256, scale=0.5)
    check_reference(way(head(0)), head(0), args, grads=False)
    with pytest.raises(AssertionError):
        check_reference(way(head(1)), head(0), args, grads=False)


def adamw(weight, gradients):
    own = weight.detach().clone()
    optimizer = torch.optim.AdamW([own], 1e-3, weight_decay=0.1, foreach=False)
    for gradient in gradients:
        own.grad = gradient.clone()
        optimizer.step()
    return own


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("reference", [adamw, up(adamw)], ids=["in bfloat16", "with master weights"])
def test_an_optimizer_that_does_nothing_does_not_pass(way, reference):
    def in_place(step):
        return lambda weight, gradients: weight.copy_(step(weight, gradients)) is None

    args, options = (bf16(256), bf16(30, 256)), {"mutates": [0], "grads": False}
    check_reference(in_place(way(up(adamw))), in_place(reference), args, **options)
    with pytest.raises(AssertionError):
        check_reference(in_place(way(lambda weight, _: weight * 1)), in_place(reference), args, **options)


def test_a_bias_that_rounding_gives_both_sides_is_no_fault():
    def signed_steps(mix):
        def f(weight, gradients):
            momentum = torch.zeros_like(weight)
            for gradient in gradients:
                momentum = mix(momentum, gradient)
                weight = weight - 1e-2 * momentum.sign()
            return weight

        return f

    f, plain = signed_steps(lambda m, g: m.lerp(g, 0.1)), signed_steps(lambda m, g: 0.9 * m + 0.1 * g)
    check_reference(f, plain, (bf16(1024, scale=0.1), bf16(30, 1024)), grads=False)


def test_checks_without_a_reference_see_a_formula_under_the_rounding_too():
    x = bf16(2, 16, 32, scale=2)
    assert "layouts" in failure(lambda x: (F.gelu if x.is_contiguous() else tanh_gelu)(x), x, check=check_contract)

    def step(state, x):
        return state, (tanh_gelu if x.dtype == torch.bfloat16 else F.gelu)(x)

    assert "The formula is wrong" in failure(step, F.gelu, x, check=check_incremental)

    def mixed(x, w):
        return (tanh_gelu if torch.is_autocast_enabled("cpu") else F.gelu)(x @ w)

    assert "The formula is wrong" in failure(mixed, (torch.randn(64, 8), torch.randn(8, 32)), check=check_autocast)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_loop_that_must_converge_ends(framework):
    def is_off(root, y):
        return (abs(root * root - y) / y).max() > 4 * 2.0**-23

    def in_torch(y):
        root = y
        for _ in range(50):
            if not is_off(root, y):
                return root
            root = (root + y / root) / 2
        pytest.fail("it does not converge")

    def in_jax(y):
        return jax.lax.while_loop(lambda root: is_off(root, y), lambda root: (root + y / root) / 2, y)

    y = 1 + torch.rand(64)
    newton, y = (in_torch, y) if framework == "torch" else (in_jax, jnp.asarray(y.numpy()))
    check_reference(lambda y: y**0.5, newton, y, grads=False)
    failure(lambda y: y**0.5 * 1.01, newton, y, grads=False)


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_an_lstm_gets_a_verdict_from_each_check():
    reference = nn.LSTM(16, 16).bfloat16()
    layer, x = copy.deepcopy(reference), bf16(12, 4, 16)
    check_reference(layer, reference, x)
    check_contract(layer, x)
    check_grads(layer, x, modes="rev")
    layer.weight_hh_l0.data *= 1.5
    failure(layer, reference, x)


def test_a_deep_model_agrees_with_its_own_copy():
    blocks = (nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(8))
    model = nn.Sequential(*blocks).bfloat16()
    check_reference(model, copy.deepcopy(model), bf16(2, 24, 32))


def test_weights_that_differ_only_by_rounding_are_one_formula():
    model = nn.Linear(32, 32)
    check_reference(model, copy.deepcopy(model).bfloat16(), torch.randn(8, 32))
    check_reference(copy.deepcopy(model).bfloat16(), model, bf16(8, 32))


def test_a_constant_in_16_bits_is_known_only_to_its_rounding():
    table = torch.randn(32)
    stored = table.bfloat16()
    check_reference(lambda x: x * stored, up(lambda x: x * table), bf16(16, 32))
    failure(lambda x: x * stored * 1.002, lambda x: x * stored, bf16(16, 32))


def test_a_cast_to_float8_is_part_of_the_formula():
    def quantised(x):
        return x.to(torch.float8_e4m3fn).to(x.dtype) * 2

    check_reference(up(quantised), quantised, bf16(16, 32), grads=False)
    assert "The formula is wrong" in failure(quantised, lambda x: x * 2, bf16(16, 32), grads=False)


def test_a_value_that_reaches_python_loses_no_verdict():
    x = bf16(8, 32)
    check_reference(lambda x: x / x.norm().item(), lambda x: x / x.norm().detach(), x)
    assert "gradient of args[0]" in failure(lambda x: x / x.norm().item(), lambda x: x / x.norm(), x)


@pytest.mark.parametrize("reference_in", ["torch", "numpy"])
def test_a_reference_with_its_own_generator_widens_no_budget(reference_in, rng):
    def noisy(x):
        noise = rng.normal(size=x.shape).astype(np.float32)
        return x + 0.03 * (noise if reference_in == "numpy" else torch.from_numpy(noise))

    options = {"grads": False, "reference_in": reference_in, "kind": InconclusiveCheck}
    assert "other results each time" in failure(lambda x: x + 0.03 * x.sin(), noisy, torch.randn(64), **options)


def test_a_top_k_may_not_name_one_index_twice_at_a_tie():
    x, reference = torch.tensor([[3.0, 3.0, 0.0, 1.0]]), lambda x: x.softmax(-1).topk(2).indices
    for indices in [0, 1], [1, 0]:
        check_reference(lambda x, indices=indices: torch.tensor([indices]), reference, x, grads=False)
    failure(lambda x: torch.tensor([[0, 0]]), reference, x, grads=False)


def test_a_check_that_compares_nothing_does_not_pass_in_silence():
    args = torch.randn(4, 16), torch.zeros(16, 8)
    assert "zero" in failure(lambda x, w: x.new_zeros(4, 8), lambda x, w: (x @ w).relu(), args, kind=InconclusiveCheck)
    failure(lambda x: 2 * x.exp(), torch.exp, torch.full((8,), 100.0), grads=False, kind=InconclusiveCheck)
    assert "any value but zero" in check_reference(torch.sin, torch.exp, torch.empty(0, 3)).skipped
    step, full = lambda state, x: (state, x * 0), lambda x: x.cumsum(1) * 0
    failure(step, full, torch.randn(2, 8, 4), check=check_incremental, kind=InconclusiveCheck)


def test_the_noise_of_a_replay_does_not_switch_off_the_gradient_of_a_clip_in_jax():
    x, w = (jnp.asarray(torch.randn(8, 8).numpy() / 2) for _ in range(2))

    def clipped(x, w, slope=1):
        return jnp.clip((slope * x - (slope - 1) * jax.lax.stop_gradient(x)) @ w, -1, 1)

    with pytest.raises(AssertionError, match="The formula is wrong"):
        check_reference(lambda x, w: clipped(x, w, 1.2), clipped, (x, w))


class TestALossThatTheReferenceRoundsTo16Bits:
    """The reference's sum is 127.97 before it is rounded, so its own error is tiny by luck."""

    x = torch.tensor([[64.0, 0.21875], [63.5, 0.25]], dtype=torch.bfloat16)

    @staticmethod
    def reference(x):
        return x.sum().float()

    def test_a_kernel_that_rounds_the_sums_of_rows_passes(self):
        check_reference(lambda x: x.sum(1).float().sum(), self.reference, self.x, grads=False)

    def test_a_wrong_formula_fails_though_it_is_less_than_that_rounding(self):
        with pytest.raises(AssertionError, match="formula"):
            check_reference(lambda x: x.float().sum() * 1.001, self.reference, self.x, grads=False)

    def test_the_same_kernel_fails_beside_a_reference_that_sums_in_float32(self):
        with pytest.raises(AssertionError, match="precision"):
            check_reference(lambda x: x.sum(1).float().sum(), lambda x: x.float().sum(), self.x, grads=False)

    def test_a_running_sum_in_16_bits_does_not_pass(self):
        x = (torch.rand(64, generator=torch.Generator().manual_seed(1)) + 0.5).bfloat16()
        with pytest.raises(AssertionError):
            check_reference(lambda x: sum(x).float(), self.reference, x, grads=False)
