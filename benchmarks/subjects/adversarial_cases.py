"""Cases written to break the error model: masks, results of different sizes, depth. Model-written, as `hard_cases`."""

import torch
import torch.nn.functional as F

from .hard_cases import ALL, BF16, F32, HALF, randn, sdpa, up


def wide(x):
    return x.to(torch.promote_types(x.dtype, F32))


def steeper(x, k):
    return x.detach() + k * (x - x.detach())


def causal(n, k=1):
    return torch.ones(n, n, dtype=torch.bool).triu(k)


def same(f):
    return lambda *a: f(*(x.double() if x.is_floating_point() else x for x in a)).to(a[0].dtype)


def fixed(*shape, seed=7):
    return randn(shape, generator=torch.Generator().manual_seed(seed))


class Flash(torch.autograd.Function):
    """FlashAttention-2's arithmetic: float32 accumulators; P, O and dS in the arguments' dtype."""

    @staticmethod
    def forward(ctx, q, k, v):
        s = (wide(q) @ wide(k).mT / q.shape[-1] ** 0.5).masked_fill(causal(q.shape[-2]), -torch.inf)
        p = (s - s.amax(-1, True)).exp()
        o = (wide(p.to(q.dtype)) @ wide(v) / p.sum(-1, True)).to(q.dtype)
        ctx.save_for_backward(q, k, v, o, s.softmax(-1))
        return o

    @staticmethod
    def backward(ctx, g):
        q, k, v, o, p = ctx.saved_tensors
        ds = wide((p * (wide(g) @ wide(v).mT - (wide(g) * wide(o)).sum(-1, True))).to(q.dtype)) / q.shape[-1] ** 0.5
        return (ds @ wide(k)).to(q.dtype), (ds.mT @ wide(q)).to(q.dtype), (wide(p.to(q.dtype)).mT @ wide(g)).to(q.dtype)


class NormFromOutput(torch.autograd.Function):
    """Apex's memory_efficient layer norm: the backward pass reads the rounded output."""

    @staticmethod
    def forward(ctx, x, w):
        y = (F.layer_norm(wide(x), w.shape) * w).to(x.dtype)
        ctx.save_for_backward(y, w, (wide(x).var(-1, unbiased=False, keepdim=True) + 1e-5).rsqrt())
        return y

    @staticmethod
    def backward(ctx, g):
        y, w, rstd = ctx.saved_tensors
        n, gw = wide(y) / w, wide(g) * w
        return (rstd * (gw - gw.mean(-1, True) - n * (gw * n).mean(-1, True))).to(y.dtype), (g * n).sum(0).to(y.dtype)


class SwappedCotangents(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k):
        return 2 * q, 2 * k

    @staticmethod
    def backward(ctx, gq, gk):
        return 2 * gk, 2 * gq


def attn(q, k, v, k0=1, cap=None):
    s = q @ k.mT / q.shape[-1] ** 0.5
    return (s if cap is None else cap * (s / cap).tanh()).masked_fill(causal(q.shape[-2], k0), -torch.inf).softmax(
        -1
    ) @ v


def windowed(q, k, v, w):
    return (q @ k.mT / 4).masked_fill(causal(len(q)) | causal(len(q), w).T, -torch.inf).softmax(-1) @ v


def one_leak(q, k, v):
    mask = causal(len(q))
    mask[63, 64] = False
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(mask, -torch.inf).softmax(-1) @ v


def qkv(n, d, scale=1):
    return lambda: (scale * randn(1, 2, n, d), scale * randn(1, 2, n, d), randn(1, 2, n, d))


def rope(x, narrow=False, start=0, base=1e4):
    freq = base ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
    angle = torch.arange(start, start + len(x))[:, None] * (freq.to(x.dtype).float() if narrow == "freq" else freq)
    angle = angle.to(x.dtype).float() if narrow is True else angle
    a, b = wide(x).chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1).to(x.dtype)


def mlp(x, w, act=F.gelu, last=1):
    for i, layer in enumerate(w):
        x = x + act(F.layer_norm(x, x.shape[-1:], eps=1e-5) @ layer) * (last if i == len(w) // 2 else 1)
    return x


def mlp_args(depth):
    return lambda: (randn(16, 32), randn(depth, 32, 32) / 32**0.5)


def lstm(x, w, u, detach=None):
    h = c = x.new_zeros(x.shape[1], len(u))
    out = []
    for t, step in enumerate(x):
        i, f, g, o = (step @ w + h @ u).chunk(4, -1)
        c = f.sigmoid() * (c.detach() if t == detach else c) + i.sigmoid() * g.tanh()
        out.append(h := o.sigmoid() * c.tanh())
    return torch.stack(out)


def lstm_args():
    return randn(16, 4, 8), randn(8, 32) / 3, randn(8, 32) / 3


def torch_lstm(x, w, u):
    return torch.lstm(
        x,
        [x.new_zeros(1, x.shape[1], len(u))] * 2,
        [w.T.contiguous(), u.T.contiguous()],
        False,
        1,
        0.0,
        True,
        False,
        False,
    )[0]


def decay(x, a, narrow=False):
    h, out, g = 0, [], (-F.softplus(wide(a))).exp()
    for step in wide(x):
        h = (g.to(x.dtype) if narrow == "gate" else g) * h + step
        out.append(h := wide(h.to(x.dtype)) if narrow is True else h)
    return torch.stack(out).to(x.dtype)


def masked(x, fill, k=1):
    return (k * x).masked_fill(
        causal(len(x)), torch.finfo(F32 if x.dtype == torch.float64 else x.dtype).min if fill == "min" else fill
    )


def top_logp(x, k=1, n=8):
    return (k * x).masked_fill(x < x.topk(n).values[:, -1:], -torch.inf).log_softmax(-1)


def banned(x, fill=-torch.inf, k=1):
    return (k * x).index_fill(1, torch.tensor([0]), fill)


def ce(x, t, **k):
    return F.cross_entropy(x, t, **k)


def zloss(x, t, z):
    return F.cross_entropy(x, t) + z * x.logsumexp(-1).square().mean()


def ce_args(scale, offset=0, n=64, v=512):
    return lambda: (scale * randn(n, v) + offset, torch.randint(v, (n,)))


def adam(g, eps=1e-8, lr=1e-3, wd=0.0):
    p, g = (0.02 * fixed(*g.shape)).to(wide(g).dtype), wide(g)
    m, v = 0.1 * g + 0.009 * fixed(*g.shape, seed=8), 0.001 * g * g + 1e-4
    return p * (1 - lr * wd) - lr * m / (v.sqrt() + eps), m, v


def moe(x, g, w, renorm=True):
    p, i = (x @ g).softmax(-1).topk(2)
    p = p / p.sum(-1, True) if renorm is True else p / p.sum(-1, True).detach()
    return (torch.einsum("td,tkde->tke", x, w[i]) * p[..., None]).sum(1)


def moe_args():
    return randn(64, 16), randn(16, 8) / 4, randn(8, 16, 16) / 4


def swiglu(x, a, b, c):
    return (F.silu(x @ a) * (x @ b)) @ c


def relu_mlp(x, a, b):
    return (x @ a).relu() @ b


def fake_quant(x, how):
    return x + (how(x / (s := x.detach().abs().amax(-1, True) / 127)) * s - x).detach()


def newton_schulz(x, c=2.0315, steps=5):
    x = x / x.norm()
    for _ in range(steps):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + c * a @ a) @ x
    return x


def last_row(f, k):
    return lambda *a: (y := f(*a)) * torch.cat([torch.ones(len(y) - 1), torch.tensor([k])]).to(y.dtype)[:, None]


def info_nce(a, b, k=1):
    return F.cross_entropy(100 * F.normalize(a) @ F.normalize(steeper(b, k)).T, torch.arange(len(a)), reduction="none")


def logps(x, t):
    return x.log_softmax(-1).gather(1, t[:, None])[:, 0]


def ratio(x, y, t, hi):
    return (logps(x, t) - logps(y, t)).exp().clamp(0.8, hi)


def ratio_args():
    return (x := 3 * randn(256, 64)), x + randn(256, 64) / 6, torch.randint(64, (256,))


def doubling(x):
    for i in range(x.shape[-1].bit_length()):
        x = x + F.pad(x, (2**i, 0))[..., : x.shape[-1]]
    return x


def kl(a, b):
    return (b.softmax(-1) * (b.log_softmax(-1) - a.log_softmax(-1))).sum(-1)


def kl_by_entropies(a, b):
    return ((p := b.softmax(-1)) * b).sum(-1) - (p * a).sum(-1) + a.logsumexp(-1) - b.logsumexp(-1)


def pad_leak(x, w, k):
    return (x + k * (w - w.detach())).square().sum() * 64


def winograd(x, k):
    d0, d1, d2, d3 = x.unfold(-1, 4, 2).unbind(-1)
    g0, g1, g2 = k.unbind(-1)
    m = [
        torch.einsum("bct,oc->bot", d, g)
        for d, g in ((d0 - d2, g0), (d1 + d2, (g0 + g1 + g2) / 2), (d2 - d1, (g0 - g1 + g2) / 2), (d1 - d3, g2))
    ]
    return torch.stack([m[0] + m[1] + m[2], m[1] - m[2] - m[3]], -1).flatten(-2)


def rows():
    return randn(64, 64) * torch.logspace(-2, 2, 64)[:, None]


def rms(x, eps=1e-6):
    return x * (x.square().mean(-1, True) + eps).rsqrt()


RIGHT = {
    "FA2 against sdpa": (Flash.apply, lambda *a: sdpa(*a, is_causal=True), qkv(64, 32)),
    "FA2 against sdpa, sharp": (Flash.apply, lambda *a: sdpa(*a, is_causal=True), qkv(64, 32, 2)),
    "FA2 against upcast sdpa": (Flash.apply, up(lambda *a: sdpa(*a, is_causal=True)), qkv(64, 32)),
    "FA2 against upcast sdpa, sharp": (Flash.apply, up(lambda *a: sdpa(*a, is_causal=True)), qkv(64, 32, 2)),
    "FA2 against upcast plain": (Flash.apply, up(attn), qkv(64, 32, 2)),
    "norm from its output": (
        NormFromOutput.apply,
        lambda x, w: F.layer_norm(x, w.shape, w),
        lambda: (randn(256, 64), 1 + randn(64) / 8),
    ),
    "softmax against upcast": (lambda x: x.softmax(-1), up(lambda x: x.softmax(-1)), lambda: (4 * randn(64, 64),)),
    "cross entropy against upcast": (ce, up(ce), ce_args(5)),
    "big logits": (up(ce), ce, ce_args(30, 100)),
    "lstm against torch's": (up(lstm), torch_lstm, lstm_args),
    "lstm against upcast": (lstm, up(lstm), lstm_args),
    "deep, fused": (up(mlp), mlp, mlp_args(12)),
    "deep against upcast": (mlp, up(mlp), mlp_args(12)),
    "deep relu twin": (lambda x, w: mlp(x, w, F.relu), lambda x, w: mlp(x, w, F.relu), mlp_args(12)),
    "relu mlp against upcast": (
        relu_mlp,
        up(relu_mlp),
        lambda: (randn(64, 64), randn(64, 128) / 8, randn(128, 64) / 11),
    ),
    "two relus against upcast": (
        f := lambda x, a, b: relu_mlp(x, a, b).relu(),
        up(f),
        lambda: (randn(64, 64), randn(64, 128) / 8, randn(128, 64) / 11),
    ),
    "swiglu against upcast": (
        swiglu,
        up(swiglu),
        lambda: (randn(32, 64), randn(64, 96) / 8, randn(64, 96) / 8, randn(96, 64) / 10),
    ),
    "experts, twin": (moe, moe, moe_args),
    "experts, fused": (up(moe), moe, moe_args),
    "top-k log-probabilities": (up(top_logp), top_logp, lambda: (3 * randn(16, 64),)),
    "doubling scan": (up(doubling), lambda x: x.cumsum(-1), lambda: (randn(4, 4096),)),
    "kl by entropies": (up(kl_by_entropies), kl, lambda: ((a := 3 * randn(32, 256)), a + randn(32, 256) / 10)),
    "winograd": (up(winograd), F.conv1d, lambda: (randn(2, 16, 66), randn(8, 16, 3))),
    "muon, twin": (newton_schulz, newton_schulz, lambda: (randn(16, 48),)),
    "distances by matmul": (
        up(lambda a, b: a.square().sum(-1)[:, None] + b.square().sum(-1) - 2 * a @ b.T),
        lambda a, b: (a[:, None] - b).square().sum(-1),
        lambda: (randn(32, 64) + 3, randn(32, 64) + 3),
    ),
    "gelu by erf": (up(lambda x: x * (1 + (x * 0.5**0.5).erf()) / 2), F.gelu, lambda: (3 * randn(64, 64),)),
    "embedding, sparse gradient": (
        lambda w, i: F.one_hot(i, 500).to(w.dtype) @ w,
        lambda w, i: F.embedding(i, w),
        lambda: (randn(500, 16), torch.randint(20, (256,)) ** 2),
    ),
    "rows of all sizes": (up(lambda x, w: x.flip(1) @ w.flip(0)), torch.matmul, lambda: (rows(), randn(64, 64) / 8)),
    "key bias": (
        lambda q, k, v, b: sdpa(q, k + b, v, is_causal=True),
        lambda q, k, v, b: attn(q, k + b, v),
        lambda: (*qkv(32, 16)(), randn(16)),
    ),
    "bias before a batch norm": (
        up(f := lambda x, b: F.batch_norm(x + b, None, None, training=True)),
        f,
        lambda: (randn(256, 16), randn(16)),
    ),
    "bias before a batch norm, against upcast": (f, up(f), lambda: (randn(256, 16), randn(16))),
    "adam, master weights": (
        lambda g: tuple(y.to(wide(g).dtype) for y in adam(g.double())),
        adam,
        lambda: (randn(512) / 100,),
    ),
    "info-nce, fused": (up(info_nce), info_nce, lambda: (randn(32, 32), randn(32, 32))),
    "rope, far": (
        lambda x: rope(x.double(), start=30000).to(x.dtype),
        lambda x: rope(x, start=30000),
        lambda: (randn(64, 32),),
    ),
}
WRONG = {
    # masks
    "wrong scale beside -inf": (
        lambda x: masked(x, -torch.inf, 1.5),
        lambda x: masked(x, -torch.inf),
        lambda: (randn(16, 16),),
        ALL,
    ),
    "top-k, other temperature, forward": (
        lambda x: top_logp(x + x.detach()),
        top_logp,
        lambda: (3 * randn(16, 64),),
        ALL,
    ),
    "banned token not banned": (lambda x: banned(x, 0), banned, lambda: (randn(16, 64),), ALL),
    "no gradient beside finfo.min": (
        lambda x: masked(steeper(x, 0), "min"),
        lambda x: masked(x, "min"),
        lambda: (randn(16, 16),),
        (F32, BF16),
    ),
    "no gradient beside -1e9": (
        lambda x: masked(steeper(x, 0.5), -1e9),
        lambda x: masked(x, -1e9),
        lambda: (randn(16, 16),),
        (F32, BF16),
    ),
    "16-bit angles beside a fill": (
        lambda x: banned(rope(x, True), -1e4),
        lambda x: banned(rope(x), -1e4),
        lambda: (randn(512, 16),),
        HALF,
    ),
    # sizes
    "leak into a frozen argument": (
        lambda x, w: pad_leak(x, w, 1e-3),
        lambda x, w: pad_leak(x, w, 0),
        lambda: (randn(64, 64), randn(64, 64)),
        (F32, BF16),
    ),
    "small result, 16-bit angles": (
        lambda x: (x * 4096, rope(x, True) / 64),
        lambda x: (x * 4096, rope(x) / 64),
        lambda: (randn(512, 16),),
        HALF,
    ),
    "small rows, other eps": (up(lambda x: rms(x, 1e-5)), up(rms), lambda: (rows(),), ALL),
    "swapped cotangents": (
        SwappedCotangents.apply,
        lambda q, k: (2 * q, 2 * k),
        lambda: (randn(8, 16), randn(8, 16)),
        ALL,
    ),
    # a local fault beside an upcast reference
    "rope, 16-bit angles, 128 positions": (lambda x: rope(x, True), rope, lambda: (randn(128, 64),), HALF),
    "rope, 16-bit frequencies": (lambda x: rope(x, "freq"), rope, lambda: (randn(256, 64),), HALF),
    "rope, last row one behind": (
        lambda x: torch.cat([rope(x[:-1]), rope(x[-1:], start=len(x) - 2)]),
        rope,
        lambda: (randn(1024, 16),),
        ALL,
    ),
    "rope, far, off by one": (
        lambda x: rope(x, start=100001),
        lambda x: rope(x, start=100000),
        lambda: (randn(64, 32),),
        ALL,
    ),
    "16-bit scores": (attn, up(attn), qkv(64, 32, 3), HALF),
    "no soft cap": (up(attn), up(lambda *a: attn(*a, cap=50)), qkv(64, 32, 1.5), ALL),
    "no soft cap, plain": (up(attn), lambda *a: attn(*a, cap=50), qkv(64, 32, 1.5), ALL),
    "one key leaks": (up(one_leak), up(attn), lambda: randn(3, 128, 32).unbind(), ALL),
    "window one too wide": (
        up(lambda *a: windowed(*a, 97)),
        lambda *a: windowed(*a, 96),
        lambda: randn(3, 128, 16).unbind(),
        ALL,
    ),
    "last row 30% off, big logits": (
        last_row(up(lambda x: x.softmax(-1)), 0.7),
        up(lambda x: (x * 0.3 * (1 / 0.3)).softmax(-1)),
        lambda: (40 + 3 * randn(256, 32),),
        ALL,
    ),
    "16-bit state": (lambda *a: decay(*a, True), decay, lambda: (randn(96, 16) + 1, randn(16) / 2 - 5), HALF),
    "16-bit gate": (lambda *a: decay(*a, "gate"), decay, lambda: (randn(48, 16), randn(16) / 2 - 4), HALF),
    "16-bit logits, large": (
        f := lambda x, w, t: logps(wide(x @ w), t).to(x.dtype),
        up(f),
        lambda: (randn(64, 32) + 2, randn(32, 128) / 2 + 1, torch.randint(128, (64,))),
        HALF,
    ),
    # losses
    "no z-loss": (up(lambda x, t: zloss(x, t, 0)), up(lambda x, t: zloss(x, t, 1e-3)), ce_args(3, 10), ALL),
    "no label smoothing": (up(ce), lambda x, t: ce(x, t, label_smoothing=0.01), ce_args(3), ALL),
    "small probabilities dropped": (
        up(lambda x, t: ce(torch.where(x.softmax(-1) < 2**-12, x.detach(), x), t)),
        ce,
        ce_args(2),
        ALL,
    ),
    "ppo clip at 1.28": (up(lambda *a: ratio(*a, 1.28)), lambda *a: ratio(*a, 1.2), ratio_args, ALL),
    "ppo clip at 1.28, upcast": (up(lambda *a: ratio(*a, 1.28)), up(lambda *a: ratio(*a, 1.2)), ratio_args, ALL),
    "kl reversed": (up(lambda a, b: kl(b, a)), kl, lambda: ((a := 3 * randn(32, 256)), a + randn(32, 256) / 5), ALL),
    "info-nce, gradient 8% off": (
        up(lambda a, b: info_nce(a, b, 1.08)),
        info_nce,
        lambda: (randn(32, 32), randn(32, 32)),
        ALL,
    ),
    "loss 5% off at big logits": (up(lambda x, t: 1.05 * ce(x, t)), ce, ce_args(3, 100), ALL),
    # models
    "deep, one layer 10% off": (up(lambda x, w: mlp(x, w, last=1.1)), mlp, mlp_args(12), ALL),
    "deep relu, one layer 10% off": (
        up(lambda x, w: mlp(x, w, F.relu, 1.1)),
        lambda x, w: mlp(x, w, F.relu),
        mlp_args(12),
        ALL,
    ),
    "deep, quick gelu": (up(lambda x, w: mlp(x, w, lambda z: z * (1.702 * z).sigmoid())), mlp, mlp_args(12), ALL),
    "lstm, cell detached once": (up(lambda *a: lstm(*a, 8)), lstm, lstm_args, ALL),
    "experts, detached normaliser": (up(lambda *a: moe(*a, False)), moe, moe_args, ALL),
    "muon, other coefficient": (up(lambda x: newton_schulz(x, 2.0)), newton_schulz, lambda: (randn(16, 48),), ALL),
    "int8 truncates": (
        up(lambda x: fake_quant(x, torch.trunc)),
        up(lambda x: fake_quant(x, torch.round)),
        lambda: (randn(32, 256) ** 3,),
        ALL,
    ),
    "adam, no weight decay": (adam, lambda g: adam(g, wd=1.0), lambda: (randn(512) / 100,), ALL),
    # a reference that is off itself
    "baseline's eps as a licence": (
        lambda x: 0.97 * F.rms_norm(x, (64,)),
        lambda x: F.rms_norm(x, (64,)),
        lambda: (1e-3 * randn(8, 64),),
        (F32,),
    ),
    "stalled sum, shared": (f := lambda x: sum(x.unbind()), f, lambda: (torch.ones(300, 2),), (BF16,)),
    "stalled sum as a licence": (lambda x: 0.85 * x.sum(0), f, lambda: (torch.ones(300, 2),), (BF16,)),
    "sign beside -1e4": (
        lambda x: torch.where(fixed(8, 256) > 1.3, 2 * x.detach() * -1 + x, x - 1e4),
        lambda x: torch.where(fixed(8, 256) > 1.3, x, x - 1e4),
        lambda: (randn(8, 256),),
        ALL,
    ),
    "small probabilities flushed": (
        lambda x: F.threshold(x.softmax(-1), 1e-4, 0),
        lambda x: x.softmax(-1),
        lambda: (3 * randn(8, 256),),
        ALL,
    ),
    "steady value in a zero gradient": (lambda q, k, v: attn(q, k, v) + 1e-6 * q, attn, qkv(1, 8), ALL),
}
