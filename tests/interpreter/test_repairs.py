"""While a check runs, Triton's interpreter computes as a GPU does, or the test is skipped."""

import unittest

import pytest
import torch

from pytest_mlnumerics import check_contract, check_grads, check_reference
from pytest_mlnumerics._run.checking import running_check
from pytest_mlnumerics.strategies import all_values

triton, tl = map(pytest.importorskip, ("triton", "triton.language"))
libdevice = pytest.importorskip("triton.language.extra.libdevice")
cuda_tanh = pytest.importorskip("triton.language.extra.cuda.libdevice").tanh
rsqrt = libdevice.rsqrt


@triton.jit
def _map(x, out, number, size, WHAT: tl.constexpr, BLOCK: tl.constexpr, default=0.5):
    at = tl.arange(0, BLOCK)
    v = tl.load(x + at, at < size, 0)
    if WHAT == "arithmetic":
        v = tl.where(v < 0.25, -v * v + 3, tl.maximum(v - 1, tl.abs(v)))
    elif WHAT == "integers":
        v = at.to(v.dtype)
    elif WHAT == "scalar mask":
        v = tl.load(x + at, size > 0, 0) + tl.load(x + at, size < 0, 1)
    elif WHAT == "sum":
        v = tl.sum(v)
    elif WHAT == "cumsum":
        v = tl.cumsum(v)
    elif WHAT == "dot":
        v = tl.dot(v.reshape(16, 16), v.reshape(16, 16)).reshape(256)
    elif WHAT == "number":
        v = v * number.to(tl.float32)
    elif WHAT == "libdevice":
        v = rsqrt(libdevice.pow(v, 2.0) + 1) + cuda_tanh(v) + libdevice.fast_expf(v) + libdevice.erf(v)
    elif WHAT == "atomic":
        tl.atomic_add(out + at // 2, v)
        return
    elif WHAT == "bessel":
        v = libdevice.j0(v)
    elif WHAT == "assembly":
        v = tl.inline_asm_elementwise("mov.f32 $0, $1;", "=r,r", [v], tl.float32, True, 1)
    elif WHAT == "and":
        v = tl.where(at < 3 and v > 0, v, 0)
    elif WHAT == "index":
        for step in range(1, 3):
            v += step.to(v.dtype)
        for step in tl.range(size.to(tl.int64) // 256 + 1):
            v += ((step * 2**30 * 4) >> 32).to(v.dtype)
    elif WHAT == "default":
        v += default.to(v.dtype)
    elif WHAT == "wait":
        while tl.atomic_add(out, 0) == 0:
            pass
    elif WHAT == "typo":
        v = v.exponential()
    tl.store(out + at, v, at < size)


def kernel(what, dtype=None):
    def f(x):
        out = torch.zeros(x.shape, dtype=dtype or x.dtype)
        _map[(1,)](x.contiguous(), out, 0.1, len(x), what, triton.next_power_of_2(len(x)))
        return out

    return f


@pytest.mark.parametrize(
    ("what", "plain"),
    [
        ("arithmetic", lambda x: torch.where(x < 0.25, -x * x + 3, torch.maximum(x - 1, x.abs()))),
        ("integers", lambda x: torch.arange(len(x)).to(x.dtype)),
        ("scalar mask", lambda x: x + 1),
        ("index", lambda x: x + 1 + 2 + 1),
        ("dot", lambda x: (x.view(16, 16).float() @ x.view(16, 16).float()).flatten().to(x.dtype)),
        ("number", lambda x: (x.float() * 0.1).to(x.dtype)),
        ("atomic", lambda x: torch.cat([x[::2] + x[1::2], torch.zeros_like(x[::2])])),
    ],
)
def test_bfloat16_is_computed_as_torch_does(what, plain):
    x = torch.randn(256).bfloat16()
    with running_check(what):
        assert torch.equal(kernel(what)(x), plain(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sums_in_16_bits_do_not_stall(dtype):
    ones = torch.ones(4096, dtype=dtype)
    with running_check("sums"):
        assert kernel("sum")(ones)[0] == kernel("cumsum")(ones)[-1] == 4096


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_casts_round_to_nearest_and_float8_saturates(dtype):
    x, largest = all_values("float16").float(), torch.finfo(dtype).max
    with running_check("casts"):
        assert torch.equal(kernel("copy", dtype)(x).float(), x.clamp(-largest, largest).to(dtype).float())


def test_libdevice():
    def plain(x):
        return (x * x + 1).rsqrt() + x.tanh() + x.exp() + x.erf()

    check_reference(kernel("libdevice"), plain, torch.randn(32), grads=False)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(kernel("libdevice"), lambda x: plain(x) + 1e-3, torch.randn(32), grads=False)


def test_the_interpreter_is_left_as_it_was():
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    holders = interpreter, interpreter._interpreter, interpreter.InterpreterBuilder, interpreter.GridExecutor
    before = [dict(vars(holder)) for holder in holders], rsqrt.__code__
    check_contract(kernel("atomic"), torch.randn(4).bfloat16(), grads=False)
    assert ([dict(vars(holder)) for holder in holders], rsqrt.__code__) == before


@pytest.mark.parametrize(
    ("what", "named"),
    [
        ("bessel", "libdevice's j0"),
        ("assembly", "inline_asm"),
        ("and", "`and`.* on a block"),
        ("default", r"`\.to` on a number"),
        ("wait", "a program that waits"),
    ],
)
def test_what_it_cannot_run_is_a_skip_that_names_it(what, named):
    with pytest.raises(unittest.SkipTest, match=rf"interpreter cannot run {named}.* at test_repairs\.py:\d+"):
        check_reference(kernel(what), torch.clone, torch.randn(8), grads=False)


@pytest.mark.parametrize("check", [check_grads, check_contract, lambda f, x: check_reference(f, torch.clone, x)])
def test_that_also_holds_for_a_backward_pass(check):
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: kernel("bessel")(gradient))

    with pytest.raises(unittest.SkipTest, match="j0"):
        check(Copy.apply, torch.randn(8))


def test_a_kernels_own_error_is_no_skip():
    with pytest.raises(triton.runtime.errors.InterpreterError, match="exponential"):
        check_reference(kernel("typo"), torch.clone, torch.randn(8), grads=False)


def test_a_tuned_kernel_runs_and_passes_over_a_configuration_that_fails_its_assertion():
    @triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 16)], key=["size"])
    @triton.jit
    def double(x, out, size, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK > 4)
        at = tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at, at < size), at < size)

    def f(x):
        double[(1,)](x, out := torch.zeros_like(x), len(x))
        return out

    check_reference(f, lambda x: 2 * x, torch.randn(12), grads=False)
    assert double.best_config.kwargs == {"BLOCK": 16}


def test_a_dot_into_a_narrower_accumulator_raises_as_when_it_is_compiled():
    @triton.jit
    def square(x, out):
        at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
        tl.store(out + at, tl.dot(tl.load(x + at), tl.load(x + at), tl.zeros([16, 16], tl.float32)))

    def f(x):
        square[(1,)](x, out := torch.empty_like(x))
        return out

    check_reference(f, lambda x: x @ x, torch.randn(16, 16), grads=False)
    with pytest.raises(triton.runtime.errors.InterpreterError, match="accumulator of fp32"):
        check_reference(f, lambda x: x @ x, torch.randn(16, 16).double(), grads=False)
