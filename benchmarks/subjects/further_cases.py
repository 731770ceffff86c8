"""25 further pairs of a kernel and its reference, about half of them wrong. Model-written."""

import torch
import torch.nn.functional as F

from .hard_cases import ALL, F16, F32, HALF, plain_attention, randn, sdpa, up


def welford_norm(x):
    mean, squares = x[:, :1], 0
    for count, column in enumerate(x.split(1, -1)[1:], 2):
        step = column - mean
        mean = mean + step / count
        squares = squares + step * (column - mean)
    return (x - mean) * (squares / x.shape[-1] + 1e-5).rsqrt()


def merged_attention(q, k, v, rescales=True):
    """Two halves of the keys, joined by their logsumexps, as in split-KV decoding."""
    scores = [q @ part.mT / 4 for part in k.chunk(2, -2)]
    parts = torch.stack([s.softmax(-1) @ values for s, values in zip(scores, v.chunk(2, -2), strict=True)])
    totals = torch.stack([s.logsumexp(-1, True) if rescales else s.amax(-1, True) for s in scores])
    return (totals.softmax(0) * parts).sum(0)


def grouped_attention(q, k, v):
    return plain_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))


def linear_attention(q, k, v):
    return (q @ k.T).tril() @ v


def chunked_linear_attention(q, k, v, decay=1.0):
    state, outputs = q.new_zeros(q.shape[1], v.shape[1]), []
    for queries, keys, values in zip(q.split(16), k.split(16), v.split(16), strict=True):
        outputs.append(queries @ state + linear_attention(queries, keys, values))
        state = decay * state + keys.T @ values
    return torch.cat(outputs)


def lora(x, w, a, b):
    return x @ w + (x @ a) @ b


def focal(x, y, gamma=2):
    loss = F.binary_cross_entropy_with_logits(x, y.to(x.dtype), reduction="none")
    return (1 - (-loss).exp()) ** gamma * loss


def focal_by_probabilities(x, y):
    signed = torch.where(y > 0, x, -x)
    return (-signed).sigmoid().square() * F.softplus(-signed)


def pooled(x, lengths, extra=0):
    mask = torch.arange(x.shape[1]) < lengths[:, None]
    return (x * mask[..., None]).sum(1) / (lengths[:, None] + extra)


def unfolded_conv(x, w):
    return (w.flatten(1) @ F.unfold(x, 3, padding=1)).unflatten(-1, x.shape[-2:])


def plain_group_norm(x, unbiased=False):
    groups = x.unflatten(1, (4, -1)).flatten(2)
    normed = (groups - groups.mean(-1, True)) * (groups.var(-1, unbiased=unbiased, keepdim=True) + 1e-5).rsqrt()
    return normed.view_as(x)


def sinkhorn(x, steps=6):
    for _ in range(steps):
        x = x.log_softmax(0).log_softmax(1)
    return x.exp()


def cosine(a, b):
    return F.normalize(a) @ F.normalize(b).T


def narrow_scatter(x, rows):
    total = x.new_zeros(4, x.shape[1])
    for row, values in zip(rows, x, strict=True):
        total = total + F.one_hot(row, 4)[:, None].to(x.dtype) * values
    return total


def scatter(x, rows):
    return x.new_zeros(4, x.shape[1]).index_add(0, rows, x)


def images():
    return randn(2, 8, 8, 8), randn(6, 8, 3, 3) / 8


def sequences():
    return randn(8, 40, 16), torch.randint(20, 40, (8,))


def labelled():
    return 3 * randn(64, 32), torch.randint(2, (64, 32))


def qkv():
    return randn(3, 48, 16).unbind()


RIGHT = {
    "welford": (up(welford_norm), lambda x: F.layer_norm(x, x.shape[-1:]), lambda: (randn(16, 48) + 5,)),
    "split-kv attention": (merged_attention, up(plain_attention), qkv),
    "grouped queries": (
        lambda q, k, v: sdpa(q, k, v, enable_gqa=True),
        grouped_attention,
        lambda: (2 * randn(1, 4, 24, 16), *randn(2, 1, 2, 24, 16)),
    ),
    "chunked linear attention": (chunked_linear_attention, up(linear_attention), qkv),
    "merged lora": (
        lambda x, w, a, b: x @ (w + a @ b),
        lora,
        lambda: (randn(16, 64), randn(64, 48) / 8, randn(64, 4) / 8, randn(4, 48) / 4),
    ),
    "focal loss": (up(focal_by_probabilities), up(focal), labelled),
    "convolution by unfolding": (unfolded_conv, lambda x, w: F.conv2d(x, w, padding=1), images),
    "group norm, op by op": (plain_group_norm, up(lambda x: F.group_norm(x, 4)), lambda: (randn(4, 16, 6, 6) + 1,)),
    "sinkhorn": (up(sinkhorn), sinkhorn, lambda: (2 * randn(24, 24),)),
    "cosines by their norms": (
        lambda a, b: a @ b.T / a.norm(dim=1)[:, None] / b.norm(dim=1),
        up(cosine),
        lambda: randn(2, 32, 64).unbind(),
    ),
    "mish": (F.mish, lambda x: x * x.exp().log1p().tanh(), lambda: (2 * randn(64, 64),)),
    "pooling by a matmul": (
        up(lambda x, n: ((torch.arange(40) < n[:, None]).to(x.dtype)[:, None] @ x)[:, 0] / n[:, None]),
        pooled,
        sequences,
    ),
}
WRONG = {
    "halves joined by their maxima": (up(lambda *a: merged_attention(*a, False)), plain_attention, qkv, ALL),
    "a state that decays by 3%": (up(lambda *a: chunked_linear_attention(*a, 0.97)), up(linear_attention), qkv, ALL),
    "a mean over one position too many": (up(lambda x, n: pooled(x, n, 1)), pooled, sequences, ALL),
    "focal, gamma 1.9": (up(lambda x, y: focal(x, y, 1.9)), up(focal), labelled, ALL),
    "replicated padding": (
        lambda x, w: F.conv2d(F.pad(x, (0, 0, 0, 1), "replicate"), w, padding=1)[..., :-1, :],
        lambda x, w: F.conv2d(x, w, padding=1),
        images,
        ALL,
    ),
    "group norm, n - 1": (
        up(lambda x: plain_group_norm(x, True)),
        lambda x: F.group_norm(x, 4),
        lambda: (randn(8, 16, 2, 3),),
        ALL,
    ),
    "sinkhorn, half the steps": (up(lambda x: sinkhorn(x, 3)), sinkhorn, lambda: (2 * randn(24, 24),), ALL),
    "16-bit atomics": (narrow_scatter, up(scatter), lambda: (randn(1024, 16) + 1, torch.randint(4, (1024,))), HALF),
    "softplus cut at 3": (lambda x: F.softplus(x, threshold=3), F.softplus, lambda: (2 * randn(64, 64),), ALL),
    "leaky slope 0.011": (lambda x: F.leaky_relu(x, 0.011), F.leaky_relu, lambda: (randn(64, 64),), ALL),
    "huber at 1.05": (
        lambda a, b: F.huber_loss(a, b, reduction="none", delta=1.05),
        lambda a, b: F.huber_loss(a, b, reduction="none"),
        lambda: randn(2, 64, 32).unbind(),
        ALL,
    ),
    "bfloat16 weights": (
        lambda x, w: x @ (w + (w.bfloat16().to(w.dtype) - w).detach()),
        torch.matmul,
        lambda: (randn(32, 64), randn(64, 32)),
        (F32, F16),
    ),
    "a tail of k that is dropped": (
        lambda x, w: x[:, :-1] @ w[:-1],
        up(torch.matmul),
        lambda: (randn(16, 1025), randn(1025, 16)),
        ALL,
    ),
}
