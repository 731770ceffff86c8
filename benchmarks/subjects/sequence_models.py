"""A small decoder that takes a padding mask, packed offsets or a cache, with a switch for one planted fault."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, VOCABULARY, WINDOW, LONGEST = 32, 2, 50, 12, 4096


@dataclass
class Context:
    segments: torch.Tensor  # rows by positions: which sequence each belongs to, or -1 for padding
    positions: torch.Tensor
    cache: dict | None
    start: int  # how many positions came before this chunk


class BackwardOnly(torch.autograd.Function):
    """The identity, whose backward pass hands a little of each gradient to the next position."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + F.pad(gradient[:, :-1], (0, 0, 1, 0)) / 128


class Attention(nn.Module):
    def __init__(self, fault, window=None, fused=False):
        super().__init__()
        self.fault, self.window, self.fused = fault, window, fused
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        angles = torch.arange(LONGEST)[:, None] * 1000 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def rotated(self, x, positions):
        (first, second), cos, sin = x.chunk(2, -1), self.cos[positions][:, None], self.sin[positions][:, None]
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)

    def forward(self, x, context):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        positions = context.positions - context.start * (self.fault == "a rotary offset forgotten")
        q, k = self.rotated(q, positions), self.rotated(k, positions)
        if context.cache is not None:
            k, v = self.cached(k, v, context)
        allowed = self.allowed(q.shape[2], k.shape[2], context)[:, None]
        if self.fused:
            return self.out(F.scaled_dot_product_attention(q, k, v, allowed).transpose(1, 2).flatten(2))
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if self.fault == "a mask applied after the softmax":
            weights = scores.softmax(-1) * allowed
        else:
            weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
        if self.fault == "NaN gradients from rows that are all padding":
            weights = scores.add(allowed.log().to(x.dtype)).softmax(-1).nan_to_num()
        return self.out((weights @ v).transpose(1, 2).flatten(2))

    def cached(self, k, v, context):
        if self in context.cache:
            k, v = (torch.cat(pair, 2) for pair in zip(context.cache[self], (k, v), strict=True))
        kept = self.window - 1 if self.window else k.shape[2]
        context.cache[self] = k[:, :, -kept:], v[:, :, -kept:]
        if self.fault == "a ring buffer that wraps wrongly" and k.shape[2] > kept:  # it drops the second oldest
            context.cache[self] = [torch.cat([x[:, :, :1], x[:, :, 1 - kept :]], 2) for x in (k, v)]
        return k, v

    def allowed(self, queries, keys, context):
        fault, key = self.fault, torch.arange(keys, device=self.cos.device)
        top_left = fault == "a top-left causal mask on a chunk" and queries > 1
        query = (key[:queries] if top_left else key[keys - queries :])[:, None]
        ahead = {"a mask off by one": 1, "a mask off by one at one block's boundary": query == 95}.get(fault, 0)
        allowed = (key <= query + ahead)[None]
        if self.window:
            allowed = allowed & (query - key < self.window + (fault == "a window one too wide"))
        if context.cache is not None:
            return allowed
        segments = context.segments
        same = segments[:, :, None] == segments[:, None]
        if fault == "a boundary off by one":
            same = same | (segments[:, :, None] == segments.roll(-1, 1)[:, None])
        if fault == "one padded key":
            same = same | (segments.roll(-1, 1) >= 0)[:, None]
        if fault == "NaN gradients from rows that are all padding":
            same = same & (segments >= 0)[:, None]
        return allowed & same


class Convolution(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.taps = fault, nn.Parameter(torch.randn(3, WIDTH) / 2)

    def forward(self, x, context):
        length, segments = x.shape[1], F.pad(context.segments, (2, 0), value=0 if context.cache else -2)
        before = (context.cache or {}).get(self, x.new_zeros(len(x), 2, WIDTH))
        joined = torch.cat([before, x], 1)
        if context.cache is not None:
            lost = self.fault == "a convolution's state lost"
            context.cache[self] = F.pad(x, (0, 0, 2, 0))[:, -2:] if lost else joined[:, -2:]
        if self.fault == "a centred convolution":
            joined = F.pad(x, (0, 0, 1, 1))
        total = 0
        for shift, tap in enumerate(self.taps):
            same = segments[:, shift : shift + length] == context.segments
            total = (
                total
                + joined[:, shift : shift + length]
                * tap
                * (same | (self.fault == "an unmasked convolution"))[..., None]
            )
        return total


class Recurrence(nn.Module):
    """A gated linear recurrence, in its parallel form."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.gate = fault, nn.Linear(WIDTH, 1)

    def forward(self, x, context):
        wide = torch.promote_types(x.dtype, torch.float32)
        decay = F.logsigmoid(self.gate(x).to(wide) + 2)[..., 0]
        total, same = decay.cumsum(1), context.segments[:, :, None] == context.segments[:, None]
        allowed = (same | (self.fault == "a state that crosses boundaries")).tril()
        y = (total[:, :, None] - total[:, None]).masked_fill(~allowed, -torch.inf).exp() @ x.to(wide)
        if context.cache is not None:
            if self in context.cache and self.fault != "a recurrence's state lost":
                twice = decay[:, :1] * (self.fault == "a recurrence's state decayed twice")
                y = y + (total + twice).exp()[..., None] * context.cache[self]
            context.cache[self] = y[:, -1:]
        return y.to(x.dtype)


class LongConvolution(nn.Module):
    """By FFT, so it is causal only up to rounding."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.filter = (
            fault,
            nn.Parameter(torch.randn(LONGEST, WIDTH) * 0.9 ** torch.arange(LONGEST)[:, None]),
        )

    def forward(self, x, context):
        length, wide = x.shape[1], torch.promote_types(x.dtype, torch.float32)
        size = length + 24 if self.fault == "an FFT that wraps around" else 2 * length
        spectra = (torch.fft.rfft(y.to(wide), size, -2) for y in (x, self.filter[:length]))
        return torch.fft.irfft(next(spectra) * next(spectra), size, -2)[:, :length].to(x.dtype)


class Experts(nn.Module):
    """Each expert gets its own tokens in one matmul, so a token's rounding depends on the others."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(feed_forward() for _ in range(4))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        total = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            token, rank = (chosen == number).nonzero(as_tuple=True)
            total = total.index_add(0, token, expert(tokens[token]) * weights[token, rank, None])
        return total.view_as(x)


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


MIXERS = {
    "attention": Attention,
    "fused attention": lambda fault: Attention(fault, fused=True),
    "window": lambda fault: Attention(fault, WINDOW),
    "absolute positions": Attention,
    "experts": Attention,
    "convolution": Convolution,
    "recurrence": Recurrence,
    "FFT": LongConvolution,
    "pooled": Attention,
}


class Block(nn.Module):
    def __init__(self, kind, fault):
        super().__init__()
        self.fault, self.norm, self.mixer = fault, nn.LayerNorm(WIDTH), MIXERS[kind](fault)
        self.mlp = Experts() if kind == "experts" else feed_forward()

    def forward(self, x, context):
        h = self.norm(x)
        if self.fault == "a statistic over time":
            h = h / h.square().mean(1, keepdim=True).add(1).sqrt()
        if self.fault == "a quantisation scale over time":
            step = h.detach().abs().amax((1, 2), keepdim=True) / 127
            h = h + ((h / step).round() * step - h).detach()
        if self.fault == "a leak in the backward pass alone":
            h = BackwardOnly.apply(h)
        x = x + self.mixer(h, context)
        return x + self.mlp(F.layer_norm(x, (WIDTH,)))


class Decoder(nn.Module):
    """It takes token ids or embeddings. The fault is in the second of its two blocks, or in its own code."""

    def __init__(self, kind="attention", fault=None):
        super().__init__()
        self.kind, self.fault = kind, fault
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.places = nn.Embedding(LONGEST, WIDTH) if kind == "absolute positions" else None
        self.blocks = nn.ModuleList([Block(kind, None), Block(kind, fault)])

    def forward(self, x, segments=None, cache=None):
        x = x if x.is_floating_point() else self.embedding(x)
        segments = x.new_zeros(x.shape[:2], dtype=torch.long) if segments is None else segments
        start = 0 if cache is None else cache.get("length", 0)
        positions = (start + torch.arange(x.shape[1], device=x.device)).expand(len(x), -1)
        # Rotary positions are relative, so they need not restart.
        if self.places is not None and self.fault not in (
            "positions that do not restart",
            "positions that count padding",
        ):
            positions = start + (segments[:, :, None] == segments[:, None]).tril(-1).sum(-1)
        x = x if self.places is None else x + self.places(positions) / 4
        for block in self.blocks:
            x = block(x, Context(segments, positions, cache, start))
        if cache is not None:
            cache["length"] = start + x.shape[1]
        if self.kind == "pooled":
            real = (segments >= 0)[..., None]
            x = (x * real).sum(1) / (x.shape[1] if self.fault == "a mean over the padded length" else real.sum(1))
        return self.head(x)

    def padded(self, x, mask):
        return self(x, mask.long() - 1)

    def packed(self, x, offsets):
        positions = torch.arange(x.shape[1], device=x.device)
        return self(x, torch.bucketize(positions, offsets[1:].long(), right=True)[None])

    def step(self, cache, x):
        cache = {} if cache is None else cache
        return cache, self(x, cache=cache)


# check: the right kinds of model, and for each fault the kind in which it is planted
RIGHT = {
    "causal": [kind for kind in MIXERS if kind != "pooled"],
    "incremental": [kind for kind in MIXERS if kind not in ("pooled", "FFT")],
    "padding": [kind for kind in MIXERS if kind != "FFT"],
    "packing": [kind for kind in MIXERS if kind not in ("pooled", "FFT")],
}
FAULTS = {
    "causal": {
        "a mask off by one": "fused attention",
        "a mask off by one at one block's boundary": "experts",
        "a mask applied after the softmax": "attention",
        "a statistic over time": "attention",
        "a quantisation scale over time": "attention",
        "a centred convolution": "convolution",
        "a leak in the backward pass alone": "attention",
        "a window one too wide": "window",
        "an FFT that wraps around": "FFT",
    },
    "incremental": {
        "a rotary offset forgotten": "attention",
        "a top-left causal mask on a chunk": "fused attention",
        "a ring buffer that wraps wrongly": "window",
        "a convolution's state lost": "convolution",
        "a recurrence's state lost": "recurrence",
        "a recurrence's state decayed twice": "recurrence",
    },
    "padding": {
        "a mean over the padded length": "pooled",
        "NaN gradients from rows that are all padding": "attention",
        "one padded key": "experts",
        "an unmasked convolution": "convolution",
        "positions that count padding": "absolute positions",
        "a quantisation scale over time": "attention",
    },
    "packing": {
        "a boundary off by one": "attention",
        "positions that do not restart": "absolute positions",
        "an unmasked convolution": "convolution",
        "a state that crosses boundaries": "recurrence",
        "a leak in the backward pass alone": "attention",
    },
}
