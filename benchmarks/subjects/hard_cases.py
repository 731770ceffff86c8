"""Right kernels by another method than their reference's, and wrong ones that look like rounding. Model-written.

A right case is the kernel, the reference and a function that draws the arguments. A wrong one also has the dtypes in
which it is wrong.
"""

import torch
import torch.nn.functional as F

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ALL, HALF = (F32, F16, BF16), (F16, BF16)
randn, sdpa = torch.randn, F.scaled_dot_product_attention


def up(f):
    """A fused kernel: float32 inside, one rounding at the end."""

    def fused(*args):
        dtype = args[0].dtype
        return f(*(a.to(torch.promote_types(dtype, F32)) if a.is_floating_point() else a for a in args)).to(dtype)

    return fused


def attention(q, k, v):
    return (q @ k.mT / 4).softmax(-1, dtype=F32).to(q.dtype) @ v


def plain_attention(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def layer_norm(x, w):
    return (x - x.mean(-1, keepdim=True)) * (x.var(-1, unbiased=False, keepdim=True) + 1e-5).rsqrt() * w


def scan(x, g):
    h, out = 0, []
    for step, gate in zip(x, g.sigmoid(), strict=True):
        out.append(h := gate * h + step)
    return torch.stack(out)


def log_scan(x, g):
    return (c := F.logsigmoid(g).cumsum(0)).exp() * (x * (-c).exp()).cumsum(0)


def nll(x, t):
    return -x.log_softmax(-1).gather(1, t[:, None])[:, 0]


def nll_by_logsumexp(x, t):
    return x.logsumexp(-1) - x.gather(1, t[:, None])[:, 0]


def confident():
    return randn(32, 50) + 12 * F.one_hot(t := torch.randint(50, (32,)), 50), t


def conv(x, k):
    return F.conv1d(F.pad(x, (31, 0)), k.flip(-1)[:, None], groups=len(k))


def fft_conv(x, k):
    return torch.fft.irfft(torch.fft.rfft(x, 64) * torch.fft.rfft(k, 64))[..., :32]


def split_k(x, w, size):
    return sum(a @ b for a, b in zip(x.split(size, -1), w.split(size), strict=True))


def softmax(x):
    return (e := (x - x.amax(-1, keepdim=True).detach()).exp()) / e.sum(-1, keepdim=True)


def log_softmax(x):
    return (s := x - x.amax(-1, keepdim=True).detach()) - s.exp().sum(-1, keepdim=True).log()


def loss(x, w, t):
    return F.cross_entropy((x @ w.T).float(), t).to(x.dtype)


def gated(k, v, g):
    return (k * g.float().sigmoid()).to(k.dtype).T @ v


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def one_pass(x):
    return (x - (m := x.mean(-1, keepdim=True))) * ((x * x).mean(-1, keepdim=True) - m * m + 1e-5).rsqrt()


def padded(q, k, v, pad=0):
    return F.pad(q @ k.T / 32**0.5, (0, pad)).softmax(-1) @ F.pad(v, (0, 0, 0, pad))


def rms(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def fp8(x):
    return x + (x.to(torch.float8_e4m3fn).to(x.dtype) - x).detach()


def heads(n, scale):
    return lambda: (scale * randn(3, 1, 2, n, 16)).unbind()


RIGHT = {
    "flash, sharp": (sdpa, plain_attention, heads(33, 4)),
    "flash, upcast softmax": (sdpa, attention, heads(33, 3)),
    "flash, upcast throughout": (sdpa, up(plain_attention), heads(48, 2)),
    "flash, one key": (sdpa, plain_attention, lambda: (randn(1, 2, 4, 16), randn(1, 2, 1, 16), randn(1, 2, 1, 16))),
    "split k": (up(lambda x, w: split_k(x, w, 32)), torch.matmul, lambda: (randn(16, 2048), randn(2048, 16))),
    "relu, other order": (
        lambda x, w: (x.flip(-1) @ w.flip(0)).relu(),
        lambda x, w: (x @ w).relu(),
        lambda: (randn(128, 64), randn(64, 64)),
    ),
    "log-space scan": (up(log_scan), scan, lambda: (randn(24, 16), randn(24, 16) + 2)),
    "confident loss": (up(nll_by_logsumexp), nll, confident),
    "far-offset norm": (lambda x, w: F.layer_norm(x, w.shape, w), layer_norm, lambda: (randn(32, 64) + 30, randn(64))),
    "fft conv": (up(fft_conv), conv, lambda: (randn(2, 4, 32), randn(4, 32))),
    "tanh by sigmoid": (up(lambda x: 2 * (2 * x).sigmoid() - 1), torch.tanh, lambda: (3 * randn(32, 32),)),
    "sum of a softmax": (
        up(lambda x: x.exp().sum(-1) / x.exp().flip(-1).sum(-1)),
        lambda x: x.softmax(-1).sum(-1),
        lambda: (randn(8, 7),),
    ),
    "peaked softmax": (lambda x: x.softmax(-1), up(softmax), lambda: (randn(1, 3) + torch.tensor([-6, 7.5, -6]),)),
    "level log-softmax": (lambda x: x.log_softmax(-1), up(log_softmax), lambda: (0.5 + randn(94, 129) / 20,)),
    "16-bit logits": (loss, up(loss), lambda: (randn(50, 32), randn(200, 32) / 5, torch.randint(200, (50,)))),
    "16-bit operands": (gated, up(gated), lambda: randn(3, 32, 16).unbind()),
}
WRONG = {
    "16-bit partial sums": (
        lambda x, w: split_k(x, w, 16),
        torch.matmul,
        lambda: (randn(32, 2048), randn(2048, 32)),
        HALF,
    ),
    "16-bit running sum": (lambda x: sum(x.unbind(-1)), lambda x: x.sum(-1), lambda: (randn(64, 512),), HALF),
    "through bfloat16": (
        lambda x: x.bfloat16().float().softmax(-1).to(x.dtype),
        lambda x: x.softmax(-1),
        lambda: (10 * randn(32, 256),),
        (F32, F16),
    ),
    "16-bit logsumexp": (
        lambda x: (x - x.logsumexp(-1, keepdim=True)).exp(),
        lambda x: x.softmax(-1),
        lambda: (50 + 3 * randn(32, 256),),
        HALF,
    ),
    "one-pass variance": (one_pass, norm, lambda: (randn(16, 128) + 3,), HALF),
    "clip at 1.22": (lambda x: x.clamp(0.8, 1.22), lambda x: x.clamp(0.8, 1.2), lambda: (1 + randn(2048) / 5,), ALL),
    "dead zone": (lambda x: F.threshold(x, 0.005, 0), F.relu, lambda: (randn(64, 256),), ALL),
    "padded keys": (
        up(lambda *a: padded(*a, pad=3)),
        up(padded),
        lambda: (randn(32, 32), randn(125, 32), randn(125, 32)),
        ALL,
    ),
    "n - 1": (up(lambda x: norm(x) * (31 / 32) ** 0.5), norm, lambda: (randn(64, 32),), ALL),
    "other eps": (up(lambda x: rms(x, 1e-5)), up(lambda x: rms(x, 1e-6)), lambda: (randn(64, 64) / 50,), ALL),
    "quantised, 5% off": (
        lambda a, b: fp8(a) @ fp8(b).T * 1.05,
        lambda a, b: a @ b.T,
        lambda: (fp8(randn(4, 128)), fp8(randn(4, 128))),
        ALL,
    ),
    "16-bit angles": (
        lambda x: x * (torch.arange(512.0).to(x.dtype)[:, None] * 0.9).cos(),
        lambda x: x * (torch.arange(512.0)[:, None] * 0.9).cos().to(x.dtype),
        lambda: (randn(512, 4),),
        HALF,
    ),
}
