"""`check_reference` and `check_grads`, on one thread.

On an RMS norm, time is in float64 forward and backward passes of the reference, and memory in peak bytes for each
input element.
"""

import functools

import jax
import jax.numpy as jnp
import jax.test_util
import torch
from torch import nn

from pytest_mlnumerics import check_grads, check_reference

from ..harness.timing import best_times, extra_bytes, failing


def plain_rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * weight


def fused_rms_norm(x, weight, lose_a_term=False):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (wide * (scale.detach() if lose_a_term else scale) * weight).to(x.dtype)


def op_by_op_rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def one_pass(x, weight):
    args = [a.double().requires_grad_() for a in (x, weight)]
    y = plain_rms_norm(*args)
    torch.autograd.grad(y, args, torch.ones_like(y))


def rms_norm_table(rows):
    args = torch.randn(rows, 4096).bfloat16(), torch.randn(4096).bfloat16()

    def against_plain(f):
        return functools.partial(check_reference, f, plain_rms_norm, args)

    checks = {
        "`check_reference`, passing": against_plain(fused_rms_norm),
        "`check_reference`, failing by a lost term": failing(
            against_plain(functools.partial(fused_rms_norm, lose_a_term=True))
        ),
        "`check_reference`, failing by a factor": failing(against_plain(lambda *args: 1.2 * fused_rms_norm(*args))),
        "`check_grads`, passing": functools.partial(check_grads, fused_rms_norm, args),
        "`check_grads`, passing, op by op": functools.partial(check_grads, op_by_op_rms_norm, args),
    }
    table = [[f"a bfloat16 RMS norm of {rows:,} x 4,096", "passes", "bytes"]]
    for name, check in checks.items():
        ours, unit = best_times(check, functools.partial(one_pass, *args), rounds=2)
        table.append([name, f"{ours / unit:.0f}", f"{extra_bytes(check) / args[0].numel():.0f}"])
    return table


def calls_of(f, *args):
    made = []
    if isinstance(f, nn.Module):
        f.register_forward_hook(lambda *_: made.append(None))
        check_grads(f, args)
    else:
        check_grads(lambda *args: made.append(None) or f(*args), args)
    return f"{len(made):,} calls"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return (self.query(x) @ self.key(x).T / 8**0.5).softmax(-1) @ self.value(x)


def small_rows():
    def to_yuv(image):
        red, green, blue = image.unbind(1)
        luma = 0.299 * red + 0.587 * green + 0.114 * blue
        return torch.stack([luma, (blue - luma) * 0.564 + 0.5, (red - luma) * 0.713 + 0.5], 1)

    def blur(image, kernel):
        return nn.functional.conv2d(nn.functional.pad(image, (1, 1, 1, 1), "reflect"), kernel.softmax(-1))

    for name, f, shapes in (
        ("`tanh(x @ w)`", lambda x, w: (x @ w).tanh(), [(8, 8), (8, 8)]),
        ("a colour conversion", to_yuv, [(2, 3, 4, 4)]),
        ("a blur", blur, [(2, 3, 5, 5), (3, 3, 3, 3)]),
    ):
        args = tuple(torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
        fast_mode = functools.partial(torch.autograd.gradcheck, f, args, fast_mode=True)
        ours, peer = best_times(functools.partial(check_grads, f, args), fast_mode, rounds=30)
        yield [f"{name}, in float64", f"{ours / peer:.1f} times as long as `gradcheck` in fast mode"]


def wide_softmax_row():
    call = lambda x: x.softmax(-1), (torch.randn(4096, dtype=torch.float64, requires_grad=True),)
    ours, peer = best_times(lambda: check_grads(*call), lambda: torch.autograd.gradcheck(*call))
    return ["a softmax of 4,096 elements", f"1/{peer / ours:.0f} of the time of `gradcheck`"]


def many_parameters_row():
    x = torch.randn(8, 16)
    shallow, deep = (nn.Sequential(*(m for _ in range(n) for m in (nn.Linear(16, 16), nn.Tanh()))) for n in (4, 40))
    for layer in deep[::2]:
        nn.init.orthogonal_(layer.weight)  # or the first layers' gradients vanish
    short, long = best_times(lambda: check_grads(shallow, x), lambda: check_grads(deep, x))
    return ["80 parameter tensors", f"{long / short:.1f} times as long as on 8"]


def jax_row():
    def f(x, w):
        return jnp.tanh(x @ w)

    args = tuple(jnp.asarray(torch.randn(16, 16).numpy() / 2) for _ in range(2))
    peer = functools.partial(jax.test_util.check_grads, f, args, 1, rtol=0.1)
    ours, theirs = best_times(functools.partial(check_grads, f, args), peer, rounds=20)
    return ["`tanh(x @ w)`, in eager JAX", f"{ours / theirs:.1f} times as long as `jax.test_util.check_grads`"]


def tables():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return {
        "RMS norm": rms_norm_table(512),
        "gradient speed": [
            ["`check_grads` on", "takes"],
            *small_rows(),
            wide_softmax_row(),
            many_parameters_row(),
            jax_row(),
            ["attention with a key bias", calls_of(Attention(), torch.randn(5, 8))],
            ["7 elements with float32 inside", calls_of(lambda x: x.float().softmax(-1).to(x.dtype), torch.randn(7))],
        ],
    }
