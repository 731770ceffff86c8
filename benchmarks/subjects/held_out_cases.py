"""25 cases that were written after the error model's constants were fixed, and have changed none. Model-written."""

from functools import partial

import torch
import torch.nn.functional as F

from .hard_cases import ALL, HALF, randn, sdpa, up


def blockwise_logsumexp(x, block=32, rescales=True):
    top, total = x[:, :block].amax(-1).detach(), 0
    for part in x.split(block, -1):
        new_top = torch.maximum(top, part.amax(-1).detach())
        total = total * ((top - new_top).exp() if rescales else 1) + (part - new_top[:, None]).exp().sum(-1)
        top = new_top
    return top + total.log()


def alibi_attention(q, k, v, slope=1 / 16):
    distance = (torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])).to(q.dtype)
    scores = (q @ k.mT / 4 - slope * distance).masked_fill(distance < 0, -torch.inf)
    return scores.softmax(-1) @ v


def fused_alibi_attention(q, k, v, slope=1 / 16):
    distance = (torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])).to(q.dtype)
    return sdpa(q, k, v, (-slope * distance).masked_fill(distance < 0, -torch.inf))


def geglu(x, approximate="none"):
    value, gate = x.chunk(2, -1)
    return value * F.gelu(gate, approximate=approximate)


def divergence(p, q, temperature=2.0):
    log_p, log_q = (p / temperature).log_softmax(-1), (q / temperature).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def library_divergence(p, q):
    return F.kl_div((q / 2).log_softmax(-1), (p / 2).log_softmax(-1), reduction="none", log_target=True).sum(-1)


def weight_norm(x, direction, gain, eps=0.0):
    return x @ (gain * direction / (direction.square().sum(0) + eps).sqrt())


def pairwise_sum(x):
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]


def horner(x, last=1 / 24):
    return 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * last)))


def by_powers(x):
    return 1 + x + x**2 / 2 + x**3 / 6 + x**4 / 24


def newton_schulz(x, steps=3, a=1.5):
    x = x / x.norm()
    for _ in range(steps):
        x = a * x - 0.5 * x @ x.T @ x
    return x


def bilinear(x, aligns=False):
    return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=aligns)


def average_pool(x, counts_padding=True):
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=counts_padding)


def pool_by_convolution(x):
    return F.conv2d(x, x.new_ones(x.shape[1], 1, 3, 3), padding=1, groups=x.shape[1]) / 9


def contrastive(a, b, temperature=0.2):
    scores = F.normalize(a) @ F.normalize(b).T / temperature
    return F.cross_entropy(scores, torch.arange(len(a)), reduction="none")


def returns(rewards, discount=0.97):
    total, found = 0, []
    for reward in rewards.flip(0):
        found.append(total := reward + discount * total)
    return torch.stack(found).flip(0)


def returns_by_matmul(rewards):
    steps = torch.arange(len(rewards))
    return (0.97 ** (steps - steps[:, None]).double()).triu().to(rewards.dtype) @ rewards


def norm_with_narrow_sum(x):
    total = sum((x * x).unbind(-1))
    return up(lambda x, total: x * (total[:, None] / x.shape[-1]).rsqrt())(x, total)


def norm(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


def with_stale_last_column(x, w):
    return torch.cat([x @ w[:, :-1], x @ w[:, -1:].detach()], 1)


def heads():
    return tuple(randn(3, 1, 2, 48, 16))


def matrices(*shapes):
    return lambda: tuple(randn(shape) for shape in shapes)


RIGHT = {
    "logsumexp by blocks": (up(blockwise_logsumexp), lambda x: x.logsumexp(-1), lambda: (3 * randn(24, 160),)),
    "fused attention with ALiBi": (fused_alibi_attention, alibi_attention, heads),
    "geglu": (up(geglu), geglu, matrices((32, 96))),
    "distillation loss": (up(divergence), library_divergence, matrices((24, 50), (24, 50))),
    "weight norm, applied after": (
        up(lambda x, direction, gain: (x @ direction) * (gain / direction.norm(dim=0))),
        weight_norm,
        matrices((16, 32), (32, 24), (24,)),
    ),
    "a sum by pairs": (up(pairwise_sum), lambda x: x.sum(-1), matrices((40, 256))),
    "Horner's rule": (horner, by_powers, matrices((16, 64))),
    "Newton-Schulz": (up(newton_schulz), newton_schulz, matrices((16, 24))),
    "bilinear upsampling": (bilinear, up(bilinear), matrices((2, 3, 9, 9))),
    "pooling by a convolution": (pool_by_convolution, average_pool, matrices((2, 4, 10, 10))),
    "contrastive loss": (up(contrastive), contrastive, matrices((24, 32), (24, 32))),
    "returns by a matmul": (returns_by_matmul, returns, matrices((40, 16))),
}
WRONG = {
    "logsumexp that does not rescale": (
        up(partial(blockwise_logsumexp, rescales=False)),
        lambda x: x.logsumexp(-1),
        lambda: (randn(24, 160),),
        ALL,
    ),
    "ALiBi's slope of the next head": (partial(fused_alibi_attention, slope=2**-4.125), alibi_attention, heads, ALL),
    "geglu by tanh": (up(partial(geglu, approximate="tanh")), geglu, matrices((32, 96)), ALL),
    "a temperature of 2.01": (
        up(partial(divergence, temperature=2.01)),
        library_divergence,
        matrices((24, 50), (24, 50)),
        ALL,
    ),
    "weight norm with an eps of 0.1": (
        up(partial(weight_norm, eps=0.1)),
        weight_norm,
        matrices((16, 32), (32, 24), (24,)),
        ALL,
    ),
    "a last coefficient of 1/25": (up(partial(horner, last=1 / 25)), by_powers, matrices((16, 64)), ALL),
    "Newton-Schulz with 1.498": (up(partial(newton_schulz, a=1.498)), newton_schulz, matrices((16, 24)), ALL),
    "aligned corners": (partial(bilinear, aligns=True), bilinear, matrices((2, 3, 9, 9)), ALL),
    "padding that is not counted": (
        partial(average_pool, counts_padding=False),
        average_pool,
        matrices((1, 2, 30, 30)),
        ALL,
    ),
    "a discount of 0.969": (up(partial(returns, discount=0.969)), returns, matrices((40, 16)), ALL),
    "returns in 16 bits": (returns, up(returns), lambda: (torch.rand(200, 16),), HALF),
    "a norm's sum in 16 bits": (norm_with_narrow_sum, up(norm), matrices((16, 256)), HALF),
    "a column without a gradient": (with_stale_last_column, torch.mm, matrices((16, 32), (32, 129)), ALL),
}
