import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.experimental.sparse import BCOO

from benchmarks.subjects.compiled import as_kernel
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


def only_for(f, dtype):
    def refusing(x):
        if as_dtype(x.dtype).name != dtype:
            raise TypeError(f"this kernel takes only {dtype}")
        return f(x)

    return refusing


def unseen(y):
    """The identity, by way of the bits, which no replay can follow."""
    bits = f"int{8 * y.dtype.itemsize}"
    if isinstance(y, torch.Tensor):
        return torch_rule(lambda y: y.view(getattr(torch, bits)).clone().view(y.dtype), lambda _: 1, "rev")(y)
    cast = jax.lax.bitcast_convert_type
    return jax_rule(lambda y: cast(cast(y, bits), y.dtype), lambda _: 1, "rev")(y)


def fixed_dtype(f, dtype):
    """As a kernel that was compiled for one dtype."""
    return only_for(lambda x: unseen(f(x)), dtype)


FORMULA_RTOL = {"float64": 1e-9, "float32": 1e-5, "float16": 2.0**-15, "bfloat16": 2.0**-12}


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
    assert result.resolution < 0.2 if is_fixed else result.resolution <= max(FORMULA_RTOL[dtype], 1e-8)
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
        assert check_grads(f, x).resolution == FORMULA_RTOL["bfloat16"]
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


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("way", ["free", "casts inside", "refuses other dtypes"])
def test_an_error_counts_from_formula_rtol_however_the_function_is_written(xp, dtype, way):
    def sine(error):
        inner = "float64" if dtype == "float64" else "float32"
        rule = xp.rule(xp.m.sin, lambda x: xp.m.cos(x) + xp.m.cos(x) * error)
        if way == "casts inside":
            return lambda x: xp.to(rule(xp.to(x, inner)), as_dtype(x.dtype).name)
        return rule if way == "free" else only_for(rule, dtype)

    x, rtol = xp.randn(6, 5, dtype=dtype), 2.0 ** round(math.log2(max(FORMULA_RTOL[dtype], 1e-8)))
    result = check_grads(sine(2.0 ** math.floor(math.log2(FORMULA_RTOL[dtype] / 4))), x)
    assert result.dtype == "float64" and "differences in float64" not in result.skipped
    assert "If f is meant to approximate, pass formula_rtol=" in failure(sine(8 * rtol), x)
    assert check_grads(sine(8 * rtol), x, formula_rtol=16 * rtol)


def test_a_report_has_enough_digits_to_show_the_error(xp):
    report = failure(xp.rule(lambda x: 2 * x, lambda x: 2 + 2e-7), xp.randn(5, dtype="float64"))
    assert "gives 1.0000001 times" in report and "analytic:      2.0000002" in report


def test_a_backward_pass_that_casts_to_16_bits_by_itself_fails(xp):
    coarse = xp.rule(xp.m.sin, lambda x: xp.to(xp.to(xp.m.cos(x), "bfloat16"), as_dtype(x.dtype).name))
    for f in coarse, only_for(coarse, "float32"), fixed_dtype(coarse, "float32"):
        failure(f, xp.randn(40))
    assert check_grads(coarse, xp.randn(40), precision="bfloat16")


def test_a_constant_that_only_a_16_bit_derivative_has_is_no_fault():
    assert check_grads(only_for(jax.scipy.special.erf, "bfloat16"), jnp.linspace(-2, 2, 30, dtype="bfloat16"))


@pytest.mark.parametrize("leave", [torch.Tensor.item, lambda x: torch.from_numpy(x.detach().numpy().copy())])
@pytest.mark.parametrize("inner", [torch.float32, torch.float64], ids=str)
def test_a_gradient_that_is_lost_in_python_fails(leave, inner):
    x = torch.randn(6)
    assert check_grads(lambda x: x / x.to(inner).norm() if leave(x.sum()) < 100 else x, x, modes="rev")
    assert "formula is wrong" in failure(lambda x: x / leave(x.to(inner).norm()), x, modes="rev")


def kinds_of_kernel(f, dtype):
    """It, and the same as compiled kernels that take float32 and that do not."""
    return f, as_kernel(f, [dtype, torch.float32]), as_kernel(f, [dtype])


def similarity(_, a, b):
    return (2 * (a * b).mean() + 1e-2) / ((a * a).mean() + (b * b).mean() + 1e-2)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda m, a, b: ((a - b) ** 2).mean(),
        lambda m, a, b: m.sqrt((a - b) ** 2 + 1e-6).mean(),
        lambda m, a, b: m.abs(a - b).mean(),
        similarity,
        lambda m, a, b: m.clip(1 - similarity(m, a, b) / (1 + 1e-12 / (a * a).mean()), 0, 1),
    ],
)
def test_a_loss_between_an_image_and_itself(xp, rng, loss, dtype):
    values = rng.random((3, 4, 4))
    images = xp.array(values, dtype), xp.array(values, dtype)
    assert check_grads(lambda a, b: loss(xp.m, a, b), images)
    assert "near them" in failure(lambda a, b: 2 * loss(xp.m, a, b) - xp.detach(loss(xp.m, a, b)), *images)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_kernel_at_a_stationary_point(dtype):
    x = torch.rand(4, 8).to(dtype)
    for f in kinds_of_kernel(lambda a, b: ((a - b) ** 2).sum(-1), dtype):
        assert check_grads(f, (x, x.clone()))
    for f in kinds_of_kernel(lambda a, b: ((a - b) * (a - b).detach()).sum(-1), dtype):
        failure(f, x, x.clone())


def test_a_cubic_at_its_stationary_points(xp):
    x = xp.array([2, 5, 9, 14], "float64")
    assert check_grads(lambda x: xp.m.round(x) + (x - xp.m.round(x)) ** 3, x)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(), (5,), (5, 5)])
@pytest.mark.parametrize("kink", ["relu", "clip"])
def test_parameters_of_zero_put_a_clamp_on_its_kink(xp, dtype, shape, kink):
    x, zeros = xp.randn(12, 5, dtype=dtype), xp.array(np.zeros(shape), dtype)

    def loss(weight, factor=1):
        y = x @ weight if len(shape) == 2 else x * weight
        y = factor * y - (factor - 1) * xp.detach(y)
        return ((xp.relu(y) if kink == "relu" else xp.m.clip(y, 0, 1)) * x + y / 8).sum()

    assert check_grads(loss, zeros)
    failure(lambda weight: loss(weight, 1.5), zeros)


def test_a_label_that_is_compared_exactly_hides_no_fault_of_another_argument(xp):
    x, labels = xp.randn(6), xp.array([1, -1, 1, 1, -1, 1])

    def loss(x, labels, slope=1):
        return xp.m.where(labels == 1, xp.rule(xp.m.exp, lambda x: slope * xp.m.exp(x))(x), 0).sum()

    assert check_grads(loss, (x, labels))
    assert "args[0]" in failure(lambda x, labels: loss(x, labels, 1.1), x, labels)


def fused_norm(x, weight, bias, lost=0):
    wide = x.float()
    scale = (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (wide * ((1 - lost) * scale + lost * scale.detach()) * weight + bias).to(x.dtype)


@pytest.mark.parametrize(("takes_float32", "most"), [(True, 100), (False, 400)])
@pytest.mark.parametrize("rows", [4, 256])
def test_a_pass_takes_a_bounded_number_of_calls_of_a_kernel(takes_float32, most, rows):
    args, calls = [torch.randn(shape).bfloat16() for shape in ((rows, 50), 50, 50)], []
    dtypes = [torch.bfloat16] + [torch.float32] * takes_float32
    right = as_kernel(fused_norm, dtypes)
    assert check_grads(lambda *args: calls.append(None) or right(*args), args)
    assert len(calls) <= most
    failure(as_kernel(lambda *args: fused_norm(*args, lost=1), dtypes), *args)


def test_no_verdict_takes_many_times_the_calls_of_a_pass():
    def calls(slope):
        made, layers = [], [torch.nn.Linear(8, 8) for _ in range(12)]

        class Network(torch.nn.Sequential):
            def forward(self, x):
                made.append(None)
                for layer in self:
                    x = x + layer(x).relu()
                return slope * x - (slope - 1) * x.detach()

        (check_grads if slope == 1 else failure)(Network(*layers), torch.randn(4, 8))
        return len(made)

    assert calls(1.01) <= 20 * calls(1)


def sparse_product(factor):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return torch.sparse.mm(a, b)

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return (factor * g @ b.T).sparse_mask(a.coalesce()), a.t() @ g

    return Product.apply


def test_a_sparse_argument_is_checked_like_any_other():
    a, b = torch.randn(4, 5).relu().to_sparse(), torch.randn(5, 3)
    assert check_grads(sparse_product(1), (a, b)).arguments == ("args[0].values", "args[1]")
    assert "args[0].values" in failure(sparse_product(2), a, b)
    assert check_grads(sparse_product(2), (a, b.requires_grad_())).arguments == ("args[1]",)


def test_a_sparse_argument_in_jax():
    a, b = BCOO.fromdense(jnp.eye(4)), jnp.ones((4, 3))
    assert len(check_grads(lambda a, b: a @ b, (a, b)).arguments) == 2
    failure(lambda a, b: jax.lax.stop_gradient(a) @ b, a, b)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_steep_tails_hide_no_fault_of_an_ordinary_element(xp, dtype):
    x = xp.array([-31, -29, -25, -22, -20, -18, -17, 1.5, 90], dtype)

    def bell(factor):
        return xp.rule(
            lambda x: xp.m.exp(-x * x / 2), lambda x: -x * xp.m.exp(-x * x / 2) * xp.m.where(x > 0, factor, 1)
        )

    assert check_grads(bell(1), x)
    assert "args[0][7]" in failure(bell(1.0625), x)


@pytest.mark.parametrize("mode", ["fwd", "rev"])
@pytest.mark.parametrize(("rows", "dtype"), [(4, torch.float64), (100, torch.bfloat16)], ids=str)
def test_a_saturated_softmax_that_is_too_steep_fails(mode, rows, dtype):
    x = (100 * torch.randn(rows, 50)).to(dtype)
    assert check_grads(lambda x: x.softmax(-1), x, modes=mode)
    failure(lambda x: torch_rule(torch.clone, lambda _: 1.25, mode)(x).softmax(-1), x, modes=mode)


def test_a_broadcast_element_on_a_kink_is_bounded_where_one_side_is_flat(xp):
    x, zeros = xp.randn(6, 3), xp.array(np.zeros(3))

    def gate(at_zero):
        return lambda weight: xp.rule(xp.relu, lambda y: (y > 0) + at_zero * (y == 0))(x * weight)

    assert check_grads(gate(1.0), zeros)
    assert "a kink" in failure(gate(5.0), zeros)
