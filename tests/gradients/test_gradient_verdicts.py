import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pytest_mlnumerics import InconclusiveCheck, _backends, check_grads
from pytest_mlnumerics._core.dtypes import as_dtype

FLOATS = ["float64", "float32", "float16", "bfloat16"]


def torch_rule(forward, slope, mode):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return forward(x)

    setattr(Op, "backward" if mode == "rev" else "jvp", staticmethod(lambda ctx, g: g * slope(*ctx.saved_tensors)))
    return Op.apply


def jax_rule(forward, slope, mode):
    if mode == "rev":
        op = jax.custom_vjp(forward)
        op.defvjp(lambda x: (op(x), x), lambda x, g: (g * slope(x),))
    else:
        op = jax.custom_jvp(forward)
        op.defjvps(lambda tangent, _, x: tangent * slope(x))
    return op


@pytest.fixture(params=["torch", "jax"])
def xp(request, rng):
    """One framework: `rule(forward, slope)` is an elementwise function with a hand-written derivative."""
    backend, in_torch = _backends.arrays(request.param), request.param == "torch"

    def array(values, dtype="float32"):
        with backend.wide():
            return backend.from_numpy(np.asarray(values).astype(as_dtype(dtype).numpy))

    return SimpleNamespace(
        m=torch if in_torch else jnp,
        array=array,
        randn=lambda *shape, dtype="float32", scale=1: array(scale * rng.standard_normal(shape), dtype),
        rule=lambda forward, slope, mode="rev": (torch_rule if in_torch else jax_rule)(forward, slope, mode),
        detach=torch.detach if in_torch else jax.lax.stop_gradient,
        to=lambda x, dtype: x.to(getattr(torch, dtype)) if in_torch else x.astype(dtype),
        relu=F.relu if in_torch else jax.nn.relu,
        softmax=lambda x: (torch if in_torch else jax.nn).softmax(x, -1),
    )


def failure(f, *args, **options):
    with pytest.raises(AssertionError) as caught:
        check_grads(f, args, **options)
    assert not isinstance(caught.value, InconclusiveCheck), caught.value
    return str(caught.value)


def fixed_dtype(f, dtype):
    def kernel(x):
        if as_dtype(x.dtype).name != dtype:
            raise TypeError(f"this kernel takes only {dtype}")
        return f(x)

    return kernel


@pytest.mark.parametrize("mode", ["fwd", "rev"])
@pytest.mark.parametrize("factor", [0, 2, -1])
@pytest.mark.parametrize(("size", "slope"), [(200_000, 1), (30, 1e-6)])
def test_gross_errors_fail_at_any_size_and_slope(xp, mode, factor, size, slope):
    f = xp.rule(lambda x: slope * xp.m.sin(x), lambda x: factor * slope * xp.m.cos(x), mode)
    assert f"({mode}), at order 1" in failure(f, xp.randn(size), modes=[mode])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_fixed", [False, True])
def test_every_dtype_both_ways(xp, dtype, is_fixed):
    x = xp.randn(20, 30, dtype=dtype)
    right, wrong = (xp.rule(xp.m.tanh, lambda x, k=k: 1 - xp.m.tanh(x) ** k) for k in (2, 4))
    result = check_grads(fixed_dtype(right, dtype) if is_fixed else right, x)
    assert result.dtype == (dtype if is_fixed else "float64")
    assert result.resolution < (0.2 if is_fixed else 1e-6)
    failure(fixed_dtype(wrong, dtype) if is_fixed else wrong, x)


def test_one_wrong_element_is_located(xp):
    x, factors = xp.array(np.full((100, 250), 0.5)), np.ones((100, 250))
    factors[61, 203] = 1.01
    report = failure(xp.rule(lambda x: x * x, lambda x: 2 * x * xp.array(factors)), x)
    assert "args[0][61, 203] = 0.5" in report
    assert "analytic:      1.00999" in report and "numeric:       1" in report and "the formula is wrong" in report


def test_lost_gradients_are_named(xp):
    small, large = xp.randn(5), xp.randn(5) + 1e6
    assert "args[0]['big']" in failure(lambda p: p["one"] + xp.detach(p["big"]), {"one": small, "big": large})
    assert "args[0]" in failure(lambda a, b: xp.detach(a) + b, small, large)
    assert "output[1]" in failure(lambda x: (x * x, xp.detach(x * 3)), small)


def test_nan_never_passes(xp):
    with pytest.raises(InconclusiveCheck, match=r"args\[0\]\[1\] is NaN"):
        check_grads(xp.m.sin, xp.array([1, math.nan]))
    assert "NaN" in failure(xp.m.log, xp.array([1, -1]))
    assert "nan" in failure(xp.rule(xp.m.sin, lambda x: x * math.nan), xp.randn(4)).lower()


def test_awkward_but_right_functions_pass(xp):
    cases = [
        (lambda x: xp.m.tanh(xp.to(x, "float32")), xp.randn(50)),
        (lambda x: xp.to(xp.m.tanh(xp.to(x, "float32")), as_dtype(x.dtype).name), xp.randn(50, dtype="bfloat16")),
        (xp.m.sin, xp.randn(20) + 1e6),
        (xp.m.log, xp.array([1e-9, 1e-3, 5])),
        (xp.m.arccos, xp.array([0.99999, -0.99999, 0.2])),
        (xp.relu, xp.array([0, 0, 1, -1])),
        (xp.m.max, xp.array([3, 3, 3, 1])),
        (xp.m.abs, xp.array([0, 2])),
    ]
    assert all(check_grads(f, x).resolution < 1e-2 for f, x in cases)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients_that_cancel_pass(xp, dtype):
    assert check_grads(lambda x: xp.softmax(x).sum(), xp.randn(4, 9, dtype=dtype)).order == 1
    assert check_grads(lambda x: x / xp.m.sqrt(x * x + 1e-12), xp.randn(6, 1, dtype=dtype)).order == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_norms_of_one_small_element_pass(dtype):
    seed = 3  # one at which each of these leaves rounding in place of its zero gradient
    torch.manual_seed(seed)
    x, y = (torch.randn(2, 16, 1) / 200).to(dtype)
    for rows in (x, 1000 * x):
        assert check_grads(F.layer_norm, (rows, (1,), torch.tensor([9], dtype=dtype)), seed=seed)
        assert check_grads(F.group_norm, (rows.view(4, 4, 1), 4, torch.full((4,), 5, dtype=dtype)), seed=seed)
    assert check_grads(F.cosine_similarity, (x, y), seed=seed)
    failure(lambda x: 300 * (x - x.mean(-1, True)) + 1e-9 * (x - x.detach()), x)


@pytest.mark.parametrize("seed", range(3))
def test_the_mean_of_two_elements_may_round(seed):
    torch.manual_seed(seed)
    x, weight = torch.rand(12, 3, 2) + 0.5, torch.rand(3) + 1
    assert check_grads(F.group_norm, (x, 3, weight), seed=seed)
    off_in_float32 = torch_rule(torch.clone, lambda x: 1 + 2e-3 * (x.dtype == torch.float32), "rev")
    assert "precision is lost in float32" in failure(lambda x: F.group_norm(off_in_float32(x), 3), x, seed=seed)


@pytest.mark.parametrize(("at_zero", "valid"), [(0, True), (0.5, True), (1, True), (1.5, False), (-0.5, False)])
def test_at_a_kink_only_slopes_between_the_sides_pass(xp, at_zero, valid):
    f, x = xp.rule(xp.relu, lambda x: (x > 0) + at_zero * (x == 0)), xp.array([0, 1, -1, 0])
    assert check_grads(f, x) if valid else "a kink" in failure(f, x)


@pytest.mark.parametrize("f", [lambda x: x.sort().values, lambda x: x.median(-1).values, lambda x: x.topk(5).values])
def test_many_way_ties(f):
    for _ in range(5):
        x = torch.randint(1, 5, (3, 15)).bfloat16()
        assert check_grads(f, x).resolution < 1e-6
        failure(lambda x: f(x) + 0.1 * f(x).detach(), x)


def test_a_gradient_that_is_wrong_only_at_a_tie_fails(xp):
    def to_every_maximum(x):
        return xp.detach(x.max()) + ((x - xp.detach(x)) * (x == x.max())).sum()

    assert check_grads(to_every_maximum, xp.array([3, 2, 1]))
    failure(to_every_maximum, xp.array([3, 3, 3, 1]))
    steep_at_zero = xp.rule(xp.relu, lambda x: (x > 0) + 2.0 * (x == 0))
    failure(lambda x: steep_at_zero(x).sum(), xp.array(np.zeros(6)))


def attention(q, k, v, softmax_dtype=torch.float32):
    return (q @ k.T).softmax(-1, dtype=softmax_dtype).to(q.dtype) @ v


@pytest.mark.parametrize("seed", [5, 11, 14, 17, 26])
def test_float32_beside_float64_inside_the_function(seed):
    torch.manual_seed(seed)
    q, k, v = (5 * torch.randn(3, 4) for _ in range(3))
    assert check_grads(lambda x: x - x.float().logsumexp(-1, True), q, modes="rev", seed=seed)
    assert check_grads(attention, (q, k, v), modes="rev", seed=seed)
    failure(lambda x: x - x.float().logsumexp(-1, True).detach(), q)
    failure(lambda q, k, v: attention(q, k + 0.01 * k.detach(), v), q / 5, k / 5, v)


@pytest.mark.parametrize(
    ("softmax_dtype", "dtype", "scale", "seed", "order"),
    [
        (None, torch.float32, 10, 4, 1),
        (None, torch.bfloat16, 10, 0, 1),
        (None, torch.float32, 10, 2, 2),
        (torch.float32, torch.float32, 3, 3, 1),
        (torch.float32, torch.bfloat16, 10, 2, 1),
    ],
    ids=str,
)
def test_saturated_attention(softmax_dtype, dtype, scale, seed, order):
    torch.manual_seed(seed)
    args = [(scale * torch.randn(3, 4)).to(dtype) for _ in range(3)]
    assert check_grads(lambda *args: attention(*args, softmax_dtype), args, order, seed=seed).order == order
    failure(lambda q, k, v: attention(q, k, v + 0.01 * v.detach(), softmax_dtype), *args, seed=seed)


@pytest.mark.parametrize("inside", ["float64", "float32", "fixed-dtype"])
def test_a_rule_that_is_wrong_only_at_large_arguments_fails(xp, inside):
    def softplus(threshold):
        f = xp.rule(lambda x: xp.m.logaddexp(x, 0 * x), lambda x: xp.m.where(x > threshold, 1, 1 / (1 + xp.m.exp(-x))))
        if inside == "float32":
            return lambda x: f(xp.to(x, "float32"))
        return f if inside == "float64" else fixed_dtype(f, "float32")

    x = xp.array([-3, 0.5, 2, 7.5, 25])
    assert check_grads(softplus(20), x)
    assert "args[0][3] = 7.5" in failure(softplus(7), x)  # 0.06% off


def test_one_lost_element_is_found_in_a_large_fixed_dtype_function():
    x = (1 + torch.rand(140_000)).bfloat16() * torch.tensor([1, -1]).repeat(70_000)
    kept = torch.arange(len(x)) != 98_764
    assert check_grads(fixed_dtype(F.relu, "bfloat16"), x, modes="rev")
    report = failure(fixed_dtype(lambda x: torch.where(kept, x, x.detach()).relu(), "bfloat16"), x, modes="rev")
    assert "args[0][98764]" in report


def test_a_saturated_softmax_that_takes_only_float32():
    def softmax(share):
        class Op(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(y := x.softmax(-1))
                return y

            @staticmethod
            def backward(ctx, g):
                (y,) = ctx.saved_tensors
                return g * y - share * y * (g * y).sum(-1, keepdim=True)

        return fixed_dtype(Op.apply, "float32")

    x = torch.tensor([[120, 103.2, -80, 40], [-60, 200, 183.5, 10], [90, -150, 73.4, 30]])
    assert check_grads(softmax(1), x)
    assert "is wrong" in failure(softmax(0.99), x)


def test_a_rule_that_cancels_in_a_tail_passes(xp):
    softplus = xp.rule(lambda x: xp.m.logaddexp(x, 0 * x), lambda x: 1 - 1 / (1 + xp.m.exp(x)))
    assert check_grads(fixed_dtype(softplus, "bfloat16"), xp.array([-20, -7, 1, 30], "bfloat16"))


def test_second_order(xp):
    x = xp.randn(12)
    assert "rev of rev" in check_grads(xp.rule(xp.m.sin, xp.m.cos), x, order=2).modes
    first_only = xp.rule(xp.m.sin, lambda x: xp.detach(xp.m.cos(x)))
    assert check_grads(first_only, x).modes == ("rev",)
    assert "at order 2" in failure(first_only, x, order=2)
    assert "rev of rev of rev" in check_grads(xp.m.tanh, x, order=3, modes=["rev"]).modes


def test_complex_numbers(xp, rng):
    z = xp.array(rng.standard_normal(6) + 1j * rng.standard_normal(6), "complex64")
    assert check_grads(lambda z: (z * z.conj() * z, xp.m.abs(z)), z).modes == ("fwd", "rev")
    # The two frameworks' conventions are each other's conjugates, so one rule is right in each.
    plain, conjugated = xp.rule(xp.m.sin, xp.m.cos), xp.rule(xp.m.sin, lambda z: xp.m.cos(z).conj())
    right, wrong = (conjugated, plain) if xp.m is torch else (plain, conjugated)
    assert check_grads(right, z) and failure(wrong, z)


def test_float16_overflows_fail(xp):
    def rms_norm(x):
        return x / xp.m.sqrt((x * x).mean())

    assert "precision" in failure(rms_norm, xp.array([300, 310, 320], "float16"))
    assert "precision" in failure(lambda x: xp.m.where(x > 5, x, xp.m.log1p(xp.m.exp(x))), xp.array([1, 20], "float16"))
    assert "float16" in failure(lambda x: F.normalize(x, dim=0), torch.zeros(4).half())


def test_a_stalled_accumulator_names_the_precision():
    table, rows = torch.randn(3, 4).bfloat16(), torch.zeros(600, dtype=torch.long)
    assert "precision is lost in bfloat16" in failure(F.embedding, rows, table)
    assert check_grads(lambda rows, table: F.embedding(rows, table.float()), (rows, table))


def test_noise_as_large_as_the_signal_is_inconclusive(xp):
    with pytest.raises(InconclusiveCheck, match="accept float64"):
        check_grads(fixed_dtype(lambda x: 1e6 + xp.m.sin(x), "bfloat16"), xp.randn(8, dtype="bfloat16"))


def test_calls_do_not_grow_with_size(xp):
    def calls(size):
        made = []
        check_grads(lambda x: made.append(1) or xp.m.tanh(x), xp.randn(size))
        return len(made)

    assert max(map(calls, (10, 1000, 100_000))) < 70
