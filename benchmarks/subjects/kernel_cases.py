"""23 kernels in bfloat16, each right and with one bug of a kind that has shipped. Model-written and model-labelled."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import randn

IGNORED = -100  # cross entropy's default ignore_index


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def with_backward(forward, backward):
    """`backward` gets the incoming gradient, and then the arguments of `forward`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.save_for_backward(*args)
            return forward(*args)

        @staticmethod
        def backward(ctx, incoming):
            return backward(incoming, *ctx.saved_tensors)

    return Kernel.apply


def cross_entropy(bug, smoothing=0.0, z_loss=0.0, cap=None):
    def intermediates(x, target):
        logits, cap_slope = wide(x), 1
        if cap:
            squashed = (logits / cap).tanh()
            logits = cap * squashed
            cap_slope = 1 if bug == "cap" else 1 - squashed * squashed
        classes = logits.shape[1]
        is_used = target != IGNORED
        count = len(target) if bug == "count" else is_used.sum()
        summed = F.pad(logits, (0, -classes % 128)) if bug == "tail" else logits
        one_hot = F.one_hot(target.clamp(min=0), classes).to(logits.dtype)
        spread = (1 - one_hot) * smoothing / (classes - 1) if bug == "v-1" else smoothing / classes
        labels = one_hot * (1 - smoothing) + spread
        return logits, cap_slope, is_used[:, None], count, summed.logsumexp(-1, keepdim=True), one_hot, labels

    def forward(x, target):
        logits, _, is_used, count, logsumexp, _, labels = intermediates(x, target)
        losses = logsumexp - (labels * logits).sum(-1, keepdim=True) + z_loss * logsumexp**2
        return ((losses * is_used).sum() / count).to(x.dtype)

    def backward(incoming, x, target):
        logits, cap_slope, is_used, count, logsumexp, one_hot, labels = intermediates(x, target)
        probabilities = (logits - logsumexp).exp()
        if bug == "smooth":
            labels = one_hot * (1 - smoothing)
        z_slope = (1 if bug == "z" else 2) * z_loss * logsumexp
        gradient = (probabilities * (1 + z_slope) - labels) * cap_slope
        gradient = torch.where(is_used, gradient, probabilities if bug == "ignored" else 0)
        return (gradient / count * (1 if bug == "incoming" else wide(incoming))).to(x.dtype), None

    return with_backward(forward, backward)


def plain_cross_entropy(x, target, smoothing=0.0, z_loss=0.0, cap=None):
    logits = wide(x)
    if cap:
        logits = cap * (logits / cap).tanh()
    z_term = z_loss * (logits.logsumexp(-1)[target != IGNORED] ** 2).mean()
    return (F.cross_entropy(logits, target, label_smoothing=smoothing) + z_term).to(x.dtype)


def logits_and_targets(scale=1.0):
    target = torch.randint(1000, (64,))
    target[0] = IGNORED
    return randn(64, 1000) * scale, target


def cross_entropy_case(bug, scale=1.0, **options):
    draw = partial(logits_and_targets, scale)
    return partial(cross_entropy, **options), bug, partial(plain_cross_entropy, **options), draw


def layer_norm(bug):
    def kernel(x, weight):
        values, width = wide(x), x.shape[-1]
        mean = values.mean(-1, keepdim=True)
        variance = (values - mean).square().mean(-1, keepdim=True)
        if bug == "tail":  # the lanes past the end of a row count as zeros
            lanes = 1 << (width - 1).bit_length()
            variance = variance + mean * mean * (lanes - width) / width
        if bug == "n-1":
            variance = variance * width / (width - 1)
        return ((values - mean) * (variance + 1e-5).rsqrt() * wide(weight)).to(x.dtype)

    return kernel


def plain_layer_norm(x, weight):
    return F.layer_norm(wide(x), x.shape[-1:], wide(weight)).to(x.dtype)


def attention(bug, window=None):
    def kernel(q, k, v):
        (heads, length, width), groups = q.shape, len(k)
        group = torch.arange(heads) % groups if bug == "gqa" else torch.arange(heads) // (heads // groups)
        scores = wide(q) @ wide(k)[group].mT * (128 if bug == "scale" else width) ** -0.5
        distance = torch.arange(length)[:, None] - torch.arange(length)
        visible = distance >= 0
        if window:
            visible = visible & (distance < window + (bug == "window"))
        probabilities = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return (wide(probabilities.to(q.dtype)) @ wide(v)[group]).to(q.dtype)

    return kernel


def plain_attention(q, k, v, window=None):
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    visible = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril()
    if window:
        visible = visible.triu(1 - window)
    return ((q @ k.mT) * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def attention_case(bug, heads, groups, length, width, window=None):
    def draw():
        return randn(heads, length, width), randn(groups, length, width), randn(groups, length, width)

    return partial(attention, window=window), bug, partial(plain_attention, window=window), draw


def matmul(bug, block=32):
    def forward(a, b):
        total = 0
        for start in range(0, a.shape[1], block):
            total = total + wide(a[:, start : start + block]) @ wide(b[start : start + block])
            if bug:
                total = wide(total.to(torch.float16 if a.dtype == torch.float32 else a.dtype))
        return total.to(a.dtype)

    return with_backward(forward, lambda incoming, a, b: (incoming @ b.T, a.T @ incoming))


def long_operands():
    return randn(16, 2048), randn(2048, 16)


def scaling(bug):
    def backward(incoming, x, weight):
        terms = wide(incoming) * wide(x)
        if not bug:
            return incoming * weight, terms.sum(0).to(weight.dtype)
        total = torch.zeros_like(weight)
        for part in terms.view(-1, 8, terms.shape[1]).sum(1):
            total += part.to(weight.dtype)
        return incoming * weight, total

    return with_backward(torch.mul, backward)


def dropout(bug, rate=0.1):
    backward_scale = 1 + rate if bug else 1 / (1 - rate)
    return with_backward(
        lambda x, mask: (wide(x) * mask / (1 - rate)).to(x.dtype),
        lambda incoming, x, mask: ((wide(incoming) * mask * backward_scale).to(x.dtype), None),
    )


def rotary(bug):
    def kernel(x):
        length, width = x.shape
        positions = torch.arange(length).float()
        if bug:
            positions = positions.bfloat16().float()
        angles = positions[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
        first, second = wide(x).chunk(2, -1)
        rotated = first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()
        return torch.cat(rotated, -1).to(x.dtype)

    return kernel


def gelu(bug):
    return with_backward(F.gelu, partial(torch.ops.aten.gelu_backward, approximate="tanh" if bug else "none"))


def embedding(bug):
    def backward(incoming, table, ids):
        gradient = torch.zeros_like(wide(table))
        gradient.index_put_((ids,), wide(incoming), accumulate=not bug)
        return gradient.to(table.dtype), None

    return with_backward(lambda table, ids: table[ids], backward)


def swiglu(bug):
    def kernel(a, b):
        y = F.silu(wide(a)) * wide(b)
        if bug and a.dtype == torch.bfloat16:
            truncated = (y.detach().view(torch.int32) & -65536).view(torch.float32)
            y = y + (truncated - y.detach())
        return y.to(a.dtype)

    return kernel


def packed_convolution(bug):
    def kernel(x, offsets):
        positions = torch.arange(len(x))
        starts = offsets[torch.bucketize(positions, offsets, right=True) - 1]
        y = wide(x)
        for lag, weight in ((1, 0.5), (2, 0.25), (3, 0.1)):
            first_visible = (starts - 1).clamp(min=0) if bug and lag == 3 else starts
            y = y + weight * wide(x).roll(lag, 0) * (positions - lag >= first_visible)[:, None]
        return y.to(x.dtype)

    return kernel


def scan(bug):
    def kernel(x, gates):
        state, states = 0, []
        for step in range(len(x)):
            state = state * wide(gates[step]).sigmoid() + wide(x[step])
            states.append(state)
            if bug:
                state = wide(state.bfloat16())
        return torch.stack(states).to(x.dtype)

    return kernel


# name: (a function from the bug to the kernel, the bug, the reference, a function that draws the arguments)
CASES = {
    "cross entropy smooths over V - 1": cross_entropy_case("v-1", smoothing=0.1),
    "cross entropy's backward drops smoothing": cross_entropy_case("smooth", smoothing=0.1),
    "cross entropy's mean counts an ignored row": cross_entropy_case("count"),
    "cross entropy's ignored row has a gradient": cross_entropy_case("ignored"),
    "cross entropy pads its tail with zeros": cross_entropy_case("tail"),
    "cross entropy ignores the incoming gradient": cross_entropy_case("incoming"),
    "z-loss's gradient lacks a 2": cross_entropy_case("z", z_loss=1e-4),
    "soft cap's backward lacks its slope": cross_entropy_case("cap", scale=2.0, cap=30.0),
    "layer norm counts tail lanes": (layer_norm, "tail", plain_layer_norm, lambda: (randn(16, 768), randn(768))),
    "layer norm divides by n - 1": (layer_norm, "n-1", plain_layer_norm, lambda: (randn(16, 128), randn(128))),
    "grouped heads by modulo": attention_case("gqa", 4, 2, 16, 16),
    "attention scales by the padded width": attention_case("scale", 2, 2, 64, 120),
    "window one too long": attention_case("window", 1, 1, 192, 32, window=128),
    "matmul with a 16-bit accumulator": (matmul, True, torch.matmul, long_operands),
    "split-K with 16-bit partial sums": (partial(matmul, block=256), True, torch.matmul, long_operands),
    "weight gradient by 16-bit atomics": (scaling, True, torch.mul, lambda: (randn(512, 64), randn(64))),
    "dropout's backward scales by 1 + p": (
        dropout,
        True,
        lambda x, mask: x * mask / 0.9,
        lambda: (randn(32, 64), torch.rand(32, 64) > 0.1),
    ),
    "rotary positions in bfloat16": (rotary, True, rotary(False), lambda: (randn(300, 16),)),
    "gelu with tanh's backward": (gelu, True, F.gelu, lambda: (randn(32, 128),)),
    "embedding loses repeated ids": (
        embedding,
        True,
        lambda table, ids: table[ids],
        lambda: (randn(100, 8), torch.randint(100, (32,))),
    ),
    "truncating store": (swiglu, True, lambda a, b: F.silu(a) * b, lambda: (randn(32, 128), randn(32, 128))),
    "packed convolution leaks one tap": (
        packed_convolution,
        True,
        packed_convolution(False),
        lambda: (randn(40, 8), torch.tensor([0, 7, 19, 40])),
    ),
    "scan's state in bfloat16": (scan, True, scan(False), lambda: (randn(128, 16), randn(128, 16) + 5)),
}

DTYPES = (torch.bfloat16,)
RIGHT = {name: (make(False), reference, draw, DTYPES) for name, (make, _, reference, draw) in CASES.items()}
WRONG = {name: (make(bug), reference, draw, DTYPES) for name, (make, bug, reference, draw) in CASES.items()}
