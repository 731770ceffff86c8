"""Cases that were written to break the replay of a record. Model-written and model-labelled, and a few are debatable.

A case is the kernel, the reference, a function that draws the arguments in their own dtypes, and whether gradients are
checked.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .adversarial_cases import fixed, wide
from .hard_cases import BF16, F16, F32, randn, sdpa, up

OUTPUTS_ONLY = False


def normal(*shape, scale=1.0, dtype=BF16):
    return (scale * randn(shape)).to(dtype)


def arguments(*shapes, scale=1.0, dtype=BF16):
    return lambda: tuple(normal(*shape, scale=scale, dtype=dtype) for shape in shapes)


def matrix(scale=1.0, dtype=BF16):
    return arguments((32, 64), scale=scale, dtype=dtype)


# Approximations and constants


def tanh_gelu(x, constant=math.sqrt(2 / math.pi)):  # noqa: B008
    return 0.5 * x * (1 + torch.tanh(constant * (x + 0.044715 * x**3)))


def polynomial_erf_gelu(x):
    """With formula 7.1.26 of Abramowitz and Stegun, whose error is 1.5e-7."""
    z = x / 2**0.5
    t = 1 / (1 + 0.3275911 * z.abs())
    series = 0
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return 0.5 * x * (1 + z.sign() * (1 - series * (-z * z).exp()))


def base_2_softmax(x):
    exponents = x * 1.4427
    weights = torch.exp2(exponents - exponents.amax(-1, keepdim=True).detach())
    return weights / weights.sum(-1, keepdim=True)


def cubic_exp(x):
    exponents = x * math.log2(math.e)
    whole = exponents.floor()
    rest = exponents - whole
    return torch.exp2(whole) * (1 + rest * (0.695146 + rest * (0.227564 + rest * 0.077119)))


def rms_norm(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def causal_softmax(x, fill=None):
    is_future = torch.ones(32, 32).triu(1) > 0
    return x.masked_fill(is_future, torch.finfo(x.dtype).min if fill is None else fill).softmax(-1)


# Code that relies on rounding


def kahan_step(weight, residue, update):
    wanted = update + residue
    new = weight + wanted
    return new, (weight - new) + wanted


def split_step(weight, residue, update):
    exact = wide(weight) + wide(residue) + wide(update)
    new = exact.to(weight.dtype)
    return new, (exact - wide(new)).to(weight.dtype)


def through_bfloat16(x):
    return x.bfloat16().to(x.dtype)


def matmul_of_halves(a, b):
    a_high, b_high = through_bfloat16(a), through_bfloat16(b)
    a_low, b_low = through_bfloat16(a - a_high), through_bfloat16(b - b_high)
    return a_high @ b_high + a_high @ b_low + a_low @ b_high + a_low @ b_low


def magic_rounding(x):
    magic = 1.5 * 2**23
    return ((x.float() * 4 + magic) - magic).to(x.dtype) / 4


# Values that reach Python


def route(x, gate, guard=0.0):
    weights, experts = (x @ gate).float().softmax(-1).topk(2)
    total = weights.sum(-1, keepdim=True)
    return (weights / (total + guard if guard else total)).to(x.dtype), experts


def dense_experts(x, gate, layers):
    weights, experts = route(x, gate)
    mixture = torch.zeros(len(x), 8, dtype=x.dtype).scatter(1, experts, weights)
    return torch.einsum("te,eto->to", mixture, x @ layers)


def looped_experts(x, gate, layers, guard=0.0):
    weights, experts = route(x, gate, guard)
    y = torch.zeros_like(x)
    for expert, layer in enumerate(layers):
        tokens, slots = torch.where(experts == expert)
        y = y.index_add(0, tokens, (x[tokens] @ layer) * weights[tokens, slots, None])
    return y


def sorted_experts(x, gate, layers):
    weights, experts = route(x, gate)
    order = experts.flatten().argsort()
    counts = experts.flatten().bincount(minlength=8).tolist()
    results = torch.cat([tokens @ layer for tokens, layer in zip(x[order // 2].split(counts), layers, strict=True)])
    return torch.zeros_like(x).index_add(0, order // 2, results * weights.flatten()[order, None])


def expert_arguments():
    return normal(512, 16), normal(16, 8, scale=0.25), normal(8, 16, 16, scale=0.25)


def sinkhorn(x, steps=None):
    """Without `steps`, it stops at the precision of the argument's dtype."""
    plan = wide(x).exp()
    for _ in range(steps or 200):
        plan = plan / plan.sum(-1, keepdim=True)
        plan = plan / plan.sum(-2, keepdim=True)
        if not steps and (plan.sum(-1) - 1).abs().max() < torch.finfo(x.dtype).eps / 4:
            break
    return plan.to(x.dtype)


def newton_sqrt(x):
    root = torch.ones_like(x)
    while ((root * root - x).abs() / x).max() > torch.finfo(BF16).eps / 8:
        root = (root + x / root) / 2
    return root


# Tables and captured weights

POSITIONS = torch.arange(4000, 4032).float()[:, None]
EVEN = torch.arange(0, 64, 2).float()


def table_by_powers():
    angles = POSITIONS * (1 / 10000 ** (EVEN / 64))
    return angles.cos(), angles.sin()


def table_by_exp():
    angles = POSITIONS * torch.exp(-EVEN * math.log(10000) / 64)
    return angles.cos(), angles.sin()


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def rope(make_table):
    return up(lambda x: rotated(x, *make_table()))


def captured_rope(make_table):
    table = make_table()
    return rope(lambda: table)


COS, SIN = table_by_powers()
WEIGHT = (0.2 * fixed(32, 32)).bfloat16()
GAIN = (1 + 0.1 * fixed(32, seed=8)).bfloat16()
FOLDED = GAIN[:, None] * WEIGHT
SEQUENCES = arguments((4, 32, 64))


def rnn(x, weight, is_fused):
    state = torch.zeros_like(x[0])
    for step in x:
        state = torch.tanh(torch.addmm(step, state, weight) if is_fused else step + state @ weight)
    return state


COULD_FAIL_THE_FORMULA = {
    "gelu by tanh for erf": (partial(F.gelu, approximate="tanh"), F.gelu, matrix()),
    "the constant 0.7979": (up(partial(tanh_gelu, constant=0.7979)), partial(F.gelu, approximate="tanh"), matrix()),
    "the constant 1.4427": (up(base_2_softmax), lambda x: x.softmax(-1), matrix(4)),
    "a cubic exp2": (up(cubic_exp), torch.exp, matrix(), OUTPUTS_ONLY),
    "a polynomial erf": (up(polynomial_erf_gelu), F.gelu, matrix(), OUTPUTS_ONLY),
    "eps under the root": (
        up(lambda x: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()),
        partial(F.normalize, dim=-1),
        matrix(0.02),
    ),
    "rms_norm's default eps": (
        up(partial(rms_norm, eps=torch.finfo(F32).eps)),
        lambda x: F.rms_norm(x, (64,)),
        matrix(0.02),
    ),
    "a mask of finfo.min": (causal_softmax, partial(causal_softmax, fill=-math.inf), arguments((32, 32))),
    "Kahan's step": (
        kahan_step,
        split_step,
        lambda: (normal(2048), normal(2048, scale=1e-3), normal(2048, scale=1e-3)),
        OUTPUTS_ONLY,
    ),
    "a matmul of halves": (matmul_of_halves, torch.mm, arguments((32, 64), (64, 32), dtype=F32), OUTPUTS_ONLY),
    "rounding by a magic constant": (magic_rounding, lambda x: (x * 4).round() / 4, matrix(), OUTPUTS_ONLY),
    "a straight-through cast": (
        lambda x: (x + (through_bfloat16(x) - x).detach()) * 2,
        lambda x: through_bfloat16(x) * 2,
        matrix(dtype=F32),
    ),
    "looped experts against dense": (looped_experts, dense_experts, expert_arguments),
    "sorted experts against dense": (sorted_experts, dense_experts, expert_arguments),
    "dense experts against looped": (dense_experts, looped_experts, expert_arguments),
    "sorted experts against looped": (sorted_experts, looped_experts, expert_arguments),
    "looped experts against themselves": (looped_experts, looped_experts, expert_arguments),
    "a scale from item": (lambda x: x / x.norm().item(), lambda x: x / x.norm().detach(), matrix()),
    "a float32 scale from item": (
        lambda x: x / x.norm().item(),
        lambda x: x / x.norm(),
        matrix(dtype=F32),
        OUTPUTS_ONLY,
    ),
    "clipping by item": (
        lambda x: x * (1 / (x.norm() + 1e-6)).clamp(max=1),
        lambda x: x * min(1, 1 / (x.norm().item() + 1e-6)),
        matrix(),
        OUTPUTS_ONLY,
    ),
    "a mean under a boolean mask": (
        lambda x, w: (x @ w)[(x @ w) > 1].mean(),
        lambda x, w: ((x @ w) * ((x @ w) > 1)).sum() / ((x @ w) > 1).sum(),
        lambda: (normal(64, 16), normal(16, 64, scale=0.25)),
    ),
    "ties in top-k": (
        lambda x: x.sort(dim=-1, descending=True, stable=True).values[:, :8],
        lambda x: x.topk(8).values,
        arguments((64, 256)),
    ),
    "ties in max-pooling": (
        lambda x: x.unflatten(-1, (-1, 4)).amax(-1),
        lambda x: F.max_pool1d(x, 4),
        arguments((4, 8, 256)),
    ),
    "rotary tables, computed": (rope(table_by_exp), rope(table_by_powers), SEQUENCES),
    "rotary tables, captured": (captured_rope(table_by_exp), captured_rope(table_by_powers), SEQUENCES),
    "rotary tables, captured against computed": (captured_rope(table_by_powers), rope(table_by_powers), SEQUENCES),
    "folded bfloat16 weights": (
        lambda x: x @ FOLDED.to(x.dtype),
        lambda x: (x * GAIN.to(x.dtype)) @ WEIGHT.to(x.dtype),
        arguments((32, 32)),
    ),
    "Sinkhorn stops by dtype": (sinkhorn, partial(sinkhorn, steps=30), arguments((4, 8, 8)), OUTPUTS_ONLY),
    "Newton to bfloat16's eps": (up(newton_sqrt), torch.sqrt, lambda: (normal(256).abs() * 3 + 0.5,), OUTPUTS_ONLY),
    "a sensitive RNN": (
        partial(rnn, is_fused=True),
        partial(rnn, is_fused=False),
        lambda: (normal(24, 4, 32, scale=0.3), normal(32, 32, scale=0.25)),
    ),
    "softplus with a threshold of 8": (
        lambda x: torch.where(x > 8, x, wide(x).exp().log1p().to(x.dtype)),
        F.softplus,
        matrix(4),
    ),
    "a scale in the argument's dtype": (
        lambda x: x * torch.tensor(48**0.5, dtype=x.dtype),
        lambda x: x * 48**0.5,
        matrix(),
    ),
}


# Right code in plain 16 bits


def eager_layer_norm(x, weight, bias):
    deviation = (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt()
    return (x - x.mean(-1, keepdim=True)) / deviation * weight + bias


def eager_softmax(x):
    weights = (x - x.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True)


def eager_attention(q, k, v):
    """As transformers has it."""
    return wide((q @ k.mT) / 32**0.5).softmax(-1).to(q.dtype) @ v


def math_sdpa(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v)


def heads(scale):
    return lambda: (normal(2, 2, 64, 32, scale=scale), normal(2, 2, 64, 32, scale=scale), normal(2, 2, 64, 32))


def swiglu(x, gate, up_weight, down_weight):
    return (F.silu(x @ gate) * (x @ up_weight)) @ down_weight


def blocks(x, weights):
    for weight in weights:
        x = x + F.gelu(F.layer_norm(x, (32,)) @ weight)
    return x


def gru_cell(x, state, input_weight, state_weight, input_bias, state_bias):
    from_input = (x @ input_weight.T + input_bias).chunk(3, 1)
    from_state = (state @ state_weight.T + state_bias).chunk(3, 1)
    reset, update = (from_input[0] + from_state[0]).sigmoid(), (from_input[1] + from_state[1]).sigmoid()
    return (1 - update) * (from_input[2] + reset * from_state[2]).tanh() + update * state


def against_upcast(f, draw):
    return f, up(f), draw


COULD_NEED_PRECISION = {
    "eager layer norm": (
        eager_layer_norm,
        lambda x, weight, bias: F.layer_norm(x, (64,), weight, bias),
        arguments((32, 64), (64,), (64,)),
    ),
    "eager RMS norm": (
        lambda x, weight: rms_norm(x, 1e-6) * weight,
        lambda x, weight: F.rms_norm(x, (64,), weight, 1e-6),
        arguments((32, 64), (64,)),
    ),
    "eager attention": (
        lambda q, k, v: ((q @ k.mT) / 32**0.5).softmax(-1) @ v,
        sdpa,
        arguments(*[(2, 2, 32, 32)] * 3),
    ),
    "eager silu": (lambda x: x * x.sigmoid(), F.silu, matrix()),
    "eager gelu": (tanh_gelu, partial(F.gelu, approximate="tanh"), matrix()),
    "eager softmax": (eager_softmax, lambda x: x.softmax(-1), matrix(2)),
    "eager log-softmax": (lambda x: x - x.logsumexp(-1, keepdim=True), lambda x: x.log_softmax(-1), matrix(2)),
    "a matmul in 8 shards": (
        lambda a, b: sum(x @ y for x, y in zip(a.chunk(8, 1), b.chunk(8, 0), strict=True)),
        torch.mm,
        arguments((32, 256), (256, 32)),
    ),
    "a convolution by slices": (
        lambda x, w: sum(x[..., tap : tap + 61] * w[:, 0, tap, None] for tap in range(4)),
        partial(F.conv1d, groups=8),
        arguments((4, 8, 64), (8, 1, 4)),
    ),
    "eager cosine": (
        lambda a, b: (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1)),
        up(partial(F.cosine_similarity, dim=-1)),
        arguments((32, 64), (32, 64)),
    ),
    "eager lerp": (lambda a, b: a * 0.9 + b * 0.1, lambda a, b: a.lerp(b, 0.1), arguments((32, 64), (32, 64))),
    "eager rope": (lambda x: rotated(x, COS.to(x.dtype), SIN.to(x.dtype)), captured_rope(table_by_powers), SEQUENCES),
    "a weight's gradient in 16 chunks": (
        lambda x, w: torch.cat([chunk @ w for chunk in x.chunk(16)]),
        torch.mm,
        arguments((256, 32), (32, 32)),
    ),
    "16-bit logits": (
        lambda x, w, target: F.cross_entropy(wide(x @ w), target, reduction="none"),
        lambda x, w, target: F.cross_entropy(wide(x) @ wide(w), target, reduction="none"),
        lambda: (normal(64, 32), normal(32, 256, scale=0.7), torch.randint(256, (64,))),
    ),
    "eager attention against sdpa, scale 2": (eager_attention, sdpa, heads(2)),
    "eager attention against sdpa, scale 3": (eager_attention, sdpa, heads(3)),
    "eager attention against plain sdpa, scale 2": (eager_attention, math_sdpa, heads(2)),
    "eager attention against plain sdpa, scale 3": (eager_attention, math_sdpa, heads(3)),
    "sdpa against eager attention": (sdpa, eager_attention, heads(3)),
    "a temperature against upcast": against_upcast(lambda x: (x / 0.7).softmax(-1), matrix(4)),
    "a dot product against upcast": against_upcast(lambda a, b: (a * b).sum(), arguments((512,), (512,))),
    "a scalar gain against upcast": against_upcast(torch.mul, arguments((32, 64), (1,))),
    "swiglu against upcast": against_upcast(
        swiglu, lambda: (normal(32, 32), *arguments((32, 64), (32, 64), (64, 32), scale=0.2)())
    ),
    "12 blocks against upcast": against_upcast(blocks, lambda: (normal(32, 32), normal(12, 32, 32, scale=0.3))),
    "add and norm against upcast": against_upcast(
        lambda x, y: F.layer_norm(x + y, (64,)), lambda: (normal(32, 64) + 4, normal(32, 64))
    ),
    "a decay against upcast": against_upcast(
        lambda step, rate: (step[:, None] * -rate).exp(), lambda: (normal(64).abs(), normal(16).abs() * 8)
    ),
    "eager GRU cell": (
        gru_cell,
        torch.gru_cell,
        lambda: (
            *arguments((16, 32), (16, 32))(),
            *arguments((96, 32), (96, 32), scale=0.3)(),
            *arguments((96,), (96,))(),
        ),
    ),
    "a merged LoRA": (
        lambda x, w, a, b: x @ (w + a @ b),
        lambda x, w, a, b: x @ w + x @ a @ b,
        lambda: (*arguments((32, 32), (32, 32))(), *arguments((32, 4), (4, 32), scale=0.1)()),
    ),
}


# Code that is wrong only in its real dtype


def rows_of_sizes(smallest, largest, dtype):
    """Their sizes are powers of ten."""
    return (randn(32, 64) * torch.logspace(smallest, largest, 32)[:, None]).to(dtype)


def rows_with_offsets():
    x = rows_of_sizes(-1, 1, F32)
    x[:4] += 3
    return (x.bfloat16(),)


def running_sum(x):
    return sum(x.unbind(1), torch.zeros_like(x[:, 0]))


def small_rows_and_an_outlier():
    x = torch.rand(16, 600) * 0.01
    x[0] = 0
    x[0, 0] = 1000
    return (x.bfloat16(),)


def near_points():
    points = normal(32, 16)
    return points, points + normal(32, 16, scale=0.05)


def waves(x, position_dtype=None):
    positions = torch.arange(600).to(position_dtype or x.dtype)
    return (wide(x) * (positions.float() * 0.5).cos()).to(x.dtype)


_WRONG_OUTPUTS = {
    "float16 squares underflow in small rows": (
        lambda x: wide(x * x).sum(-1).sqrt().to(x.dtype),
        up(lambda x: x.norm(dim=-1)),
        lambda: (rows_of_sizes(-4.5, 0, F16),),
    ),
    "bfloat16 is flushed through float16": (
        lambda x, w: (x.half() @ w.half()).to(x.dtype),
        torch.mm,
        lambda: (rows_of_sizes(-9, 0, BF16), normal(64, 16)),
    ),
    "log(1 + x)": (lambda x: torch.log(1 + x), torch.log1p, lambda: (normal(32, 64).abs() * 2,)),
    "exp(x) - 1": (lambda x: x.exp() - 1, torch.expm1, matrix()),
    "log(1 + exp(x))": (lambda x: torch.log(1 + x.exp()), F.softplus, matrix(4)),
    "1 - sigmoid(x)": (lambda x: 1 - x.sigmoid(), lambda x: (-x).sigmoid(), matrix(4)),
    "log(softmax(x))": (lambda x: x.softmax(-1).log(), lambda x: x.log_softmax(-1), matrix(2.3, F16)),
    "one-pass variance in small rows": (
        lambda x: (x * x).mean(-1) - x.mean(-1) ** 2,
        lambda x: x.var(-1, correction=0),
        rows_with_offsets,
    ),
    "an accumulator beside an outlier": (running_sum, lambda x: x.sum(1), small_rows_and_an_outlier),
    "distances of near points": (
        lambda a, b: (a * a).sum(-1)[:, None] + (b * b).sum(-1) - 2 * a @ b.T,
        lambda a, b: (a[:, None] - b).square().sum(-1),
        near_points,
    ),
    "a hidden float16 overflow": (
        lambda x: (wide(x) * (wide(x * x).mean(-1, keepdim=True) + 1e-12).rsqrt()).to(x.dtype),
        up(partial(rms_norm, eps=1e-12)),
        lambda: (rows_of_sizes(-2, 2, F16) * 2,),
    ),
    "positions in bfloat16": (waves, partial(waves, position_dtype=F32), arguments((4, 600))),
    "argmax of a saturated sigmoid": (
        lambda x: x.sigmoid().argmax(-1),
        lambda x: wide(x).sigmoid().argmax(-1),
        matrix(4),
    ),
    "a count in bfloat16": (
        lambda x: (x > 0).to(x.dtype).cumsum(-1).long(),
        lambda x: (x > 0).cumsum(-1),
        arguments((4, 2000)),
    ),
    "an index through bfloat16": (
        lambda x: x.argmax(-1).to(x.dtype).long(),
        lambda x: x.argmax(-1),
        arguments((32, 2000)),
    ),
    "segment ids through bfloat16": (
        lambda x: torch.arange(600).to(x.dtype).long() + x.argmax() * 0,
        lambda x: torch.arange(600) + x.argmax() * 0,
        arguments((8,)),
    ),
}
WRONG = {name: (*parts, OUTPUTS_ONLY) for name, parts in _WRONG_OUTPUTS.items()}
WRONG["experts with a guard of 1e-3"] = (partial(looped_experts, guard=1e-3), looped_experts, expert_arguments)
