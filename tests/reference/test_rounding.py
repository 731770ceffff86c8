"""Each rule of the error model, with a right kernel that needs it and a near bug that does not get it."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.subjects.compiled import as_kernel
from pytest_mlnumerics import InconclusiveCheck, check_autocast, check_contract, check_grads, check_reference
from pytest_mlnumerics.strategies import rebuild


def report(*args, check=check_reference, **options):
    """The verdict, and the message."""
    try:
        check(*args, **options)
    except AssertionError as error:
        return "inconclusive" if isinstance(error, InconclusiveCheck) else "wrong", str(error)
    return "right", ""


def verdicts(kernels, *args, **options):
    return [report(f, *args, **options)[0] for f in kernels]


def bf16(*shape, scale=1.0):
    return (scale * torch.randn(shape)).bfloat16()


def fused(f):
    return lambda *args: f(*(x.double() if x.is_floating_point() else x for x in args)).to(args[0].dtype)


def upcast(f):
    return lambda *args: f(*(x.to(torch.promote_types(x.dtype, torch.float32)) for x in args)).to(args[0].dtype)


def steeper(x, factor):
    return x.detach() + factor * (x - x.detach())


def attention(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def tf32(x):
    rounded = (x.detach().contiguous().view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)
    return x + (rounded - x.detach())


def tf32_matmul(x, w):
    return tf32(x) @ tf32(w) if x.dtype == torch.float32 else x @ w


def test_a_kernel_may_have_the_references_noise_but_no_narrow_accumulator():
    def in_parts(x, w):
        return sum(a @ b for a, b in zip(x.split(16, 1), w.split(16), strict=True))

    args = bf16(32, 2048), bf16(2048, 32)
    assert verdicts([upcast(in_parts), in_parts], torch.matmul, args) == ["right", "wrong"]


def test_an_inexact_operation_flips_a_kink_and_an_exact_one_does_not():
    def reference(x, w):
        return (x @ w + 0.5).clamp(0, 1.2)

    assert report(fused(reference), reference, (bf16(128, 16), bf16(16, 64, scale=0.2)))[0] == "right"
    x = 1 + bf16(2048, scale=0.2)
    assert report(lambda x: x.clamp(0, 1.22), lambda x: x.clamp(0, 1.2), x)[0] == "wrong"


def test_terms_that_cancel_inside_one_operation():
    x = torch.randn(64, 500)
    x = torch.cat([x, -x], 1)[:, torch.randperm(1000)]
    kernels = [lambda x: x.cumsum(1)[:, -1].float(), lambda x: x.flip(1).sum(1) + 1e-3]
    assert verdicts(kernels, lambda x: x.sum(1), x, grads=False) == ["right", "wrong"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_kernel_may_leave_out_a_sum_that_is_all_noise(dtype):
    def plain(x):
        weights = (x - x.amax(-1, keepdim=True)).exp()  # whose maximum gets a gradient of zero, but for rounding
        return weights / weights.sum(-1, keepdim=True)

    x = (torch.randn(8, 12) + 7 * torch.eye(8, 12)).to(dtype)
    kernels = [lambda x, k=k: steeper(x, k).softmax(-1) for k in (1, 1.1)]
    assert verdicts(kernels, plain, x) == ["right", "wrong"]


def test_a_result_under_the_smallest_normal_float32_may_be_flushed():
    x = -90 - torch.rand(32)
    assert report(torch.zeros_like, torch.exp, x, grads=False)[0] == "right"
    assert report(torch.zeros_like, torch.exp, x + 10, grads=False)[0] == "wrong"


def test_a_confident_loss_may_round_its_logsumexp():
    targets = torch.randint(50, (32,))
    x = torch.randn(32, 50) + 12 * F.one_hot(targets, 50)

    def kernel(x, offset=0):
        return x.logsumexp(1) - x[torch.arange(32), targets] + offset

    kernels = [kernel, lambda x: kernel(x, 1e-4)]
    assert verdicts(kernels, lambda x: F.cross_entropy(x, targets, reduction="none"), x) == ["right", "wrong"]


def test_a_few_elements_may_have_the_noise_of_the_median_one():
    args = tuple(bf16(3, 1, 2, 33, 16, scale=3))
    assert report(F.scaled_dot_product_attention, attention, args)[0] == "right"
    # A quarter of these elements lose their digits in the sum, and the plain run has them.
    args = torch.randn(24, 16), torch.randn(16, 20) / 4
    assert report(lambda x, w: (x @ w + 3) - (x @ w).tanh() - 3, args, check=check_autocast)[0] == "wrong"


def test_a_common_factor_shows_under_the_tolerance():
    kernels = [fused(lambda x, k=k: k * F.layer_norm(x, (32,))) for k in (1.002, 0.985)]
    reference, x = lambda x: F.layer_norm(x, (32,)), bf16(64, 32)
    assert verdicts(kernels, reference, x) == ["wrong", "wrong"]
    assert verdicts([as_kernel(f, [x.dtype]) for f in kernels], reference, x) == ["right", "wrong"]


def test_a_masks_value_sets_no_scale():
    x, live = bf16(8, 256), torch.rand(8, 256) < 0.1
    kernels = [lambda x, k=k: torch.where(live, k * x, x - 1e4) for k in (1, 1.012)]
    assert verdicts(kernels, kernels[0], x, grads=False) == ["right", "wrong"]


def test_a_kernel_may_round_where_the_reference_upcasts_unless_precision_forbids_it():
    args = tuple(bf16(3, 48, 16, scale=1.5))
    assert report(attention, upcast(attention), args)[0] == "right"
    verdict, text = report(attention, upcast(attention), args, precision="float32")
    assert verdict == "wrong" and 'precision="float16"' not in text and 'precision="bfloat16"' in text
    assert report(fused(attention), upcast(attention), args, precision="float32")[0] == "right"


def test_much_rounding_that_the_reference_lacks_needs_precision():
    def centred(x):
        return (x + 40) - 40

    x = bf16(256)
    verdict, text = report(centred, upcast(centred), x, grads=False)
    assert verdict == "inconclusive" and "precision=" in text
    assert report(centred, upcast(centred), x, grads=False, precision="bfloat16")[0] == "right"


def test_a_float32_result_may_come_from_16_bit_operands_but_is_not_rounded_itself():
    def state(k, v, g, dtype=None):
        return (k.float() * g.float().sigmoid()).to(dtype or torch.float32).float().T @ v.float()

    args = tuple(bf16(3, 32, 16))
    assert report(lambda *a: state(*a, torch.bfloat16), state, args, grads=False)[0] == "right"
    assert report(lambda x: x.exp().float(), lambda x: x.float().exp(), args[0], grads=False)[0] == "wrong"


def test_what_depends_on_no_argument_keeps_its_dtype():
    def rotated(x, dtype=torch.float32):
        return (x.float() * (torch.arange(512.0)[:, None] * 0.9).to(dtype).float().cos()).to(x.dtype)

    kernels = [lambda x: x * (torch.arange(512.0)[:, None] * 0.9).cos().to(x.dtype), lambda x: rotated(x, x.dtype)]
    assert verdicts(kernels, rotated, bf16(512, 4), grads=False) == ["right", "wrong"]


def test_a_fused_reference_shows_its_matmuls_and_its_means():
    args = tuple(bf16(3, 1, 2, 32, 16, scale=1.5))
    kernels = [attention, lambda q, k, v: attention(q, 1.05 * k, v)]
    assert verdicts(kernels, F.scaled_dot_product_attention, args) == ["right", "wrong"]

    def normed(x, bias):
        return F.batch_norm(x + bias, None, None, training=True)

    kernels = [normed, lambda x, bias: normed(x, bias) + (bias - bias.detach()) / 16]
    assert verdicts(kernels, upcast(normed), (bf16(256, 16), bf16(16))) == ["right", "wrong"]


def test_a_gradient_that_is_zero_needs_no_digits_but_a_lost_output_does():
    def biased(q, k, v, bias):
        return attention(q, k + bias, v)

    args = (*bf16(3, 16, 16), bf16(16))
    kernels = [biased, lambda q, k, v, bias: biased(q, k, v, bias) + (bias - bias.detach())]
    assert verdicts(kernels, biased, args) == ["right", "wrong"]

    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2

    assert report(variance, variance, torch.randn(32, 64) + 1e4, grads=False)[0] == "inconclusive"


def test_negative_probabilities_are_wrong():
    def kernel(x):
        return x.softmax(-1) * (1 - 2 * (x.softmax(-1) < 1e-5))

    assert report(kernel, lambda x: x.softmax(-1), bf16(32, 512, scale=4), grads=False)[0] == "wrong"


@pytest.mark.parametrize("kind", ["numpy", "hidden in torch", "custom op"])
def test_an_opaque_reference_is_one_operation(kind, request):
    def in_numpy(x):
        return np.exp(x - x.max(1, keepdims=True))

    def hidden(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(in_numpy(x.numpy()))

    if kind == "custom op":
        hidden = torch.library.custom_op(f"tests::opaque_{id(request)}", hidden, mutates_args=())
    x, options = torch.randn(64, 64) + 300, {"reference_in": "numpy"} if kind == "numpy" else {}
    kernels = [lambda x, k=k: k * torch.exp2(x * 1.442695 - x.amax(1, True) * 1.442695) for k in (1, 1.01)]
    assert verdicts(kernels, in_numpy if kind == "numpy" else hidden, x, grads=False, **options) == ["right", "wrong"]


def test_a_tie_may_go_either_way_and_a_runner_up_may_not_win():
    def by_sorting(x, start=0):
        return x.sort(descending=True, stable=True).indices[:, start : start + 2]

    kernels = [by_sorting, lambda x: by_sorting(x, 1)]
    assert verdicts(kernels, lambda x: x.topk(2).indices, bf16(256, 64)) == ["right", "wrong"]


def test_a_slope_exactly_on_a_kink_is_a_convention():
    x = torch.tensor([0.0, 1, -1, 2])
    kernels = [lambda x, k=k: torch.where(x == 0, k * x, x.relu()) for k in (0, 1, 3)]
    assert verdicts(kernels, torch.relu, x) == ["right", "inconclusive", "wrong"]


@pytest.mark.parametrize("options", [{"atol": 1}, {"rtol": 0.1}, {"ulps": 1}, {"outliers": 1}, {"atol": {"int64": 1}}])
def test_each_explicit_tolerance_reaches_integers(options):
    def counts(x, off=(0, 0)):
        return (x > 0).sum(1) + torch.tensor([*off, 0, 0, 0])

    kernels = [lambda x: counts(x, (1, 0)), lambda x: counts(x, (9, 9))]
    assert verdicts(kernels, counts, torch.randn(5, 64), **options) == ["right", "wrong"]
    assert report(kernels[0], counts, torch.randn(5, 64))[0] == "wrong"


def test_a_tolerance_for_one_dtype_leaves_the_others_measured():
    args = tuple(bf16(3, 64, 32, scale=2))
    assert report(attention, attention, args, rtol={"float32": 0.01})[0] == "right"
    assert report(attention, attention, args, rtol={"bfloat16": 0.01})[0] == "wrong"


def test_a_written_argument_is_judged_by_its_change():
    def step(rate):
        return lambda p, g: p.sub_(g.sign(), alpha=rate) is None

    args = bf16(512, scale=0.02), bf16(512)
    assert "the change of args[0]" in check_reference(step(1e-4), step(1e-4), args, mutates=[0], grads=False).checked
    assert verdicts([step(0), step(2e-4)], step(1e-4), args, mutates=[0], grads=False) == ["wrong", "wrong"]


@pytest.mark.parametrize("check", [check_reference, check_grads])
def test_tf32_is_named_and_may_be_allowed(check):
    others = (torch.matmul,) * (check is check_reference) + ((torch.randn(32, 64), torch.randn(64, 32)),)
    verdict, text = report(tf32_matmul, *others, check=check)
    assert verdict == "wrong" and "TF32 would explain" in text and "RMS error: 0.0" in text
    kernels = [tf32_matmul, lambda x, w: tf32_matmul(steeper(x, 1.01), w)]
    assert verdicts(kernels, *others, check=check, precision=" TF32") == ["right", "wrong"]
    with pytest.raises(ValueError, match="unknown precision"):
        check(tf32_matmul, *others, precision="int8")


def test_a_hidden_downcast_is_wrong_and_one_that_the_reference_has_is_not():
    def narrow(x, w):
        return (x.bfloat16() @ w.bfloat16()).to(x.dtype)

    args = torch.randn(16, 32), torch.randn(32, 16)
    verdict, text = report(narrow, torch.matmul, args)
    assert verdict == "wrong" and 'precision="bfloat16"' in text and "where the reference in float32 has" in text
    assert report(lambda x, w: x.bfloat16().float() @ w.bfloat16().float(), narrow, args)[0] == "right"
    assert verdicts([narrow, lambda x, w: narrow(steeper(x, 1.3), w)], args, check=check_grads) == ["right", "wrong"]


def test_f_runs_at_its_own_arguments_alone_and_on_a_rank_as_often_whatever_the_verdict(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    x = bf16(16, 16)

    def calls(factor):
        seen = []
        report(lambda y: seen.append(torch.equal(x, y)) or factor * (y @ y).softmax(1), lambda y: (y @ y).softmax(1), x)
        return seen

    assert calls(1) == calls(1.5) == [True] * 6


def test_a_twin_takes_no_samples():
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.GELU()))).bfloat16()
    twin, calls = copy.deepcopy(model), []
    twin.register_forward_hook(lambda *_: calls.append(None))
    check_reference(model, twin, bf16(16, 64))
    assert len(calls) <= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("takes_float64", [True, False])
def test_probabilities_stay_probabilities(dtype, takes_float64):
    inside = []

    def loss(p, y, slope=1):
        assert takes_float64 or p.dtype == dtype
        inside.append(bool(((p >= 0) & (p <= 1) & (y >= 0) & (y <= 1)).all()))
        return F.mse_loss(steeper(p, slope), y, reduction="none") + p * p * y

    args = torch.rand(16, 16).to(dtype), (torch.rand(16, 16) > 0.5).to(dtype)
    check_grads(loss, args)
    check_contract(loss, args)
    check_reference(*[lambda z, y: loss(z.sigmoid(), y)] * 2, (bf16(16, 16, scale=4).to(dtype), args[1]))
    assert all(inside)
    assert report(lambda p, y: loss(p, y, 1.3), args, check=check_grads)[0] == "wrong"


def in_jax(*shape, dtype="bfloat16"):
    return jnp.asarray(torch.randn(shape).numpy(), dtype)


@pytest.mark.requires_api("jax.P")
@pytest.mark.parametrize("around", ["scan", "while", "cond", "remat", "shard_map"])
def test_jax_is_sampled_through_its_control_flow(around):
    def step(x):
        return jnp.tanh((x + 4) - 4)

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], ("rows",))
    reference = {
        "scan": lambda x: jax.lax.scan(lambda _, row: (None, step(row)), None, x)[1],
        "while": lambda x: jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, step(s[1])), (0, x))[1],
        "cond": lambda x: jax.lax.cond(x[0, 0] < 9, step, jnp.sin, x),
        "remat": jax.checkpoint(step),
        "shard_map": jax.shard_map(step, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")),
    }[around]
    kernels = [lambda x, k=k: k * jnp.tanh((x - 4) + 4) for k in (1, 1.05)]
    assert verdicts(kernels, reference, in_jax(8, 32), grads=False) == ["right", "wrong"]


@pytest.mark.parametrize("kept", [0.5, 0.9, 0.99])
def test_a_jax_dropout_keeps_its_mask(kept):
    def dropout(x, key, scale=1 / kept):
        return jnp.where(jax.random.bernoulli(key, kept, x.shape), x * scale, 0)

    args = in_jax(16, 64, dtype="float32"), jax.random.key(0)
    assert verdicts([dropout, lambda x, key: dropout(x, key, 1)], dropout, args) == ["right", "wrong"]


def exact_gelu(x):
    return x * torch.special.erfc(-x / 2**0.5) / 2


@pytest.mark.parametrize(
    ("f", "reference", "x"),
    [
        (F.gelu, exact_gelu, torch.full((3,), -3.7)),
        (F.gelu, exact_gelu, torch.tensor([-7.0, -6.5])),
        (F.gelu, exact_gelu, torch.tensor([-3.2, -3.1, -3.0, 5.0]).repeat(16)),
        (torch.sigmoid, lambda x: 1 / (1 + (-x).exp()), torch.tensor([6.0, 5.5]).bfloat16()),
    ],
)
def test_digits_lost_in_a_tail_are_inconclusive_unless_a_tolerance_asks_for_them(f, reference, x):
    verdict, message = report(f, reference, x)
    assert verdict == "inconclusive" and "only in a tail" in message
    assert report(f, reference, x, rtol=1e-5, atol=0)[0] == "wrong"


def test_neither_a_large_error_in_a_tail_nor_a_norms_gradient_is_excused():
    assert report(lambda x: F.gelu(x, approximate="tanh"), exact_gelu, torch.full((3,), -3.7))[0] == "wrong"
    assert report(lambda x: steeper(F.normalize(x), 1.1), F.normalize, bf16(4, 16, scale=30))[0] == "wrong"


def test_a_fused_attention_may_have_another_kernel_for_another_layout():
    q = rebuild((1, 2, 81, 8), "bfloat16", seed=132437347, layout="expanded")
    k = rebuild((1, 2, 15, 8), "bfloat16", seed=1792469646, layout="channels_last")
    check_contract(F.scaled_dot_product_attention, (q, k, rebuild(k.shape, "bfloat16", seed=1260306005)))
    one_key = torch.ones(1, 2, 1, 8)  # the gradient of the queries is zero, and one kernel leaves a residue
    check_contract(F.scaled_dot_product_attention, (torch.ones(1, 2, 128, 8), one_key, one_key.clone()))
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


@pytest.mark.parametrize("check", [check_grads, check_autocast])
def test_a_fused_attention_rounds_the_sum_that_its_backward_pass_subtracts(check):
    one_key = rebuild((1, 2, 128, 8), "float32", seed=146615382), torch.randn(1, 2, 1, 8), torch.randn(1, 2, 1, 8)
    few_keys = [rebuild((1, 2, n, 8), "float32", seed=s) for n, s in ((65, 3267125073), (5, 9), (5, 1135201692))]
    for args in (one_key, few_keys):
        check(F.scaled_dot_product_attention, args)


def test_a_fused_attention_computes_large_scores_anew_in_its_backward_pass():
    q = rebuild((1, 2, 63, 8), "float32", seed=4064582915, edits={207: 2.9239878446601155})
    k = rebuild((1, 2, 128, 8), "float32", seed=3118862753, edits={94: -6.166986531424147, 1043: -2.0})
    v = rebuild((1, 2, 128, 8), "float32", seed=3678816070, layout="channels_last")  # which takes another kernel
    check_contract(F.scaled_dot_product_attention, (q, k, v))

    def attention(q, k, v):
        return (q @ k.mT / 8**0.5).softmax(-1) @ v

    assert report(lambda q, k, v: attention(steeper(q, 1.001), k, v), attention, (q, k, v))[0] == "wrong"


def test_a_matmul_may_round_its_products_or_two_halves_but_not_a_long_accumulator():
    def in_parts(count):
        return lambda a, b: sum(x @ y for x, y in zip(a.chunk(count, 1), b.chunk(count), strict=True))

    def multiplied_and_summed(a, b):
        return (a[:, :, None] * b).sum(1)

    kernels = multiplied_and_summed, in_parts(2), in_parts(64)
    for _ in range(4):
        a, b = bf16(32, 128), bf16(128, 48)
        a[3, 1], a[3, 126] = 90, -80  # which cancel in some columns
        assert verdicts(kernels, torch.matmul, (a, b), grads=False) == ["right", "right", "wrong"]


def test_a_sample_that_equals_the_plain_run_by_luck_does_not_hide_the_reference():
    def other_order(x, w):
        return x * w / (x * x + 1e-6).sqrt()

    def reference(x, w):
        return F.rms_norm(x, w.shape, w, 1e-6)

    for value in torch.linspace(0.2, 0.5, 60):  # with one column, the two terms of the gradient nearly cancel
        args = value.reshape(1, 1), value.reshape(1)
        assert report(other_order, reference, args)[0] == "right"
    assert report(lambda x, w: x * w / (x * x + 1e-6).sqrt().detach(), reference, args)[0] == "wrong"


def test_a_zero_in_a_tail_is_no_overflow():
    assert report(F.gelu, torch.tensor([[-6.03]]), check=check_grads)[0] != "wrong"


def scaled_layer_norm(x, weight):
    return F.layer_norm(x * 1.43, weight.shape, weight)


def twice_scaled_layer_norm(x, weight):
    return F.layer_norm(x * 1.1 * 1.3, weight.shape, weight)


def losing_the_last_row(f):
    return lambda x, weight: torch.cat([f(x[:-1], weight), f(x[-1:], weight.detach())])


@pytest.mark.parametrize("seed", range(3))
def test_an_operation_that_sums_in_16_bits_on_both_sides_is_no_fault(seed):
    """On the CPU, torch's layer norm sums its weight's gradient so."""
    torch.manual_seed(seed)
    kernels = scaled_layer_norm, losing_the_last_row(scaled_layer_norm)
    assert verdicts(kernels, twice_scaled_layer_norm, (bf16(256, 768), bf16(768))) == ["right", "wrong"]


def test_a_lost_row_does_not_pass_where_the_references_16_bit_sum_loses_more():
    torch.manual_seed(0)
    args = bf16(2048, 512), bf16(512)
    in_float32 = upcast(scaled_layer_norm)
    kernels = in_float32, losing_the_last_row(in_float32)
    assert verdicts(kernels, twice_scaled_layer_norm, args) == ["right", "wrong"]
    assert report(losing_the_last_row(scaled_layer_norm), twice_scaled_layer_norm, args)[0] != "right"
