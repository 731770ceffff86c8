"""The rows of `speed` for the checks themselves, on one thread.

Time is in float64 forward and backward passes of the reference, and memory in peak bytes for each input element.
"""

import copy
import functools
import time

import jax
import jax.numpy as jnp
import jax.test_util
import torch
from timing import best_times, duration, extra_bytes, failing
from torch import nn

from pytest_mlnumerics import check_grads, check_reference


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


def rms_norm_rows(rows):
    args = torch.randn(rows, 4096).bfloat16(), torch.randn(4096).bfloat16()
    wrong = functools.partial(fused_rms_norm, lose_a_term=True)
    for name, check in (
        ("check_reference, passing", lambda: check_reference(fused_rms_norm, plain_rms_norm, args)),
        ("check_reference, failing", failing(lambda: check_reference(wrong, plain_rms_norm, args))),
        (
            "check_reference, all 1.2 times",
            failing(lambda: check_reference(lambda *a: 1.2 * fused_rms_norm(*a), plain_rms_norm, args)),
        ),
        ("check_grads, passing", lambda: check_grads(fused_rms_norm, args)),
        ("check_grads, passing, op by op", lambda: check_grads(op_by_op_rms_norm, args)),
    ):
        ours, unit = best_times(check, lambda: one_pass(*args), rounds=2 if rows < 1000 else 1)
        memory = f"{extra_bytes(check) / args[0].numel():.0f} bytes"
        yield [
            f"{name}, {rows} x 4096",
            duration(ours),
            f"one pass: {duration(unit)}",
            f"{ours / unit:.0f} passes",
            memory,
        ]


def calls_of(f, *args):
    made = []
    if isinstance(f, nn.Module):
        f.register_forward_hook(lambda *_: made.append(None))
        check_grads(f, args)
    else:
        check_grads(lambda *args: made.append(None) or f(*args), args)
    return f"{len(made)} calls"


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
        ("tanh(x @ w)", lambda x, w: (x @ w).tanh(), [(8, 8), (8, 8)]),
        ("a colour conversion", to_yuv, [(2, 3, 4, 4)]),
        ("a blur", blur, [(2, 3, 5, 5), (3, 3, 3, 3)]),
    ):
        args = tuple(torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
        fast_mode = functools.partial(torch.autograd.gradcheck, f, args, fast_mode=True)
        ours, peer = best_times(functools.partial(check_grads, f, args), fast_mode, rounds=30)
        yield [
            f"check_grads, {name}",
            duration(ours),
            f"fast mode: {duration(peer)}",
            f"{ours / peer:.1f}x the time",
            "",
        ]


def checks():
    torch.set_num_threads(1)
    yield from rms_norm_rows(512)
    yield from small_rows()
    x = torch.randn(8, 16)
    shallow, deep = (nn.Sequential(*(m for _ in range(n) for m in (nn.Linear(16, 16), nn.Tanh()))) for n in (4, 40))
    for layer in deep[::2]:
        nn.init.orthogonal_(layer.weight)  # or the first layers' gradients vanish
    short, long = best_times(lambda: check_grads(shallow, x), lambda: check_grads(deep, x))
    yield [
        "check_grads, 80 parameter tensors",
        duration(long),
        f"itself on 8: {duration(short)}",
        f"{long / short:.1f}x the time",
        "",
    ]
    args = tuple(jnp.asarray(torch.randn(16, 16).numpy() / 2) for _ in range(2))

    def f(x, w):
        return jnp.tanh(x @ w)

    ours, peer = best_times(
        lambda: check_grads(f, args), lambda: jax.test_util.check_grads(f, args, 1, rtol=0.1), rounds=20
    )
    yield [
        "check_grads, tanh(x @ w) in eager JAX",
        duration(ours),
        f"JAX: {duration(peer)}",
        f"{ours / peer:.1f}x the time",
        "",
    ]
    inside = calls_of(lambda x: x.float().softmax(-1).to(x.dtype), torch.randn(7))
    yield ["check_grads, 7 elements with float32 inside", "", "", inside, ""]
    yield ["check_grads, attention with a key bias", "", "", calls_of(Attention(), torch.randn(5, 8)), ""]


def checks_at_ten_times():
    torch.set_num_threads(1)
    yield from rms_norm_rows(5120)


def gpt2():
    import transformers

    config = transformers.GPT2Config(use_cache=False, attn_implementation="sdpa")
    model = transformers.GPT2LMHeadModel(config).eval().bfloat16()
    reference, tokens = copy.deepcopy(model), torch.randint(config.vocab_size, (2, 64))
    reference.set_attn_implementation("eager")
    start, results = time.perf_counter(), []
    memory = extra_bytes(lambda: results.append(check_reference(model, reference, tokens, outputs=lambda y: y.logits)))
    summary = f"{len(results[0].checked)} results, resolution {results[0].resolution:.2g}"
    yield [
        "check_reference on GPT-2, 2 x 64 tokens",
        f"{time.perf_counter() - start:.0f} s",
        "",
        summary,
        f"{memory / 1e9:.1f} GB",
    ]
