"""Functions with one line that loses precision, which ends in `# lossy`. Model-written.

Each takes `narrow`, the dtype of that line. With float32 it is its own reference.
"""

import torch
import torch.nn.functional as F

from .hard_cases import randn


def running_sum(narrow, x):
    scaled = x.float() * 0.7
    total = torch.zeros_like(scaled[0])
    for row in scaled:
        total = (total + row).to(narrow).float()  # lossy
    return (total / 3).to(x.dtype)


def attention_scores(narrow, q, k, v):
    scores = q.float() @ k.float().mT
    scores = (scores * 0.25).to(narrow).float()  # lossy
    weights = scores.softmax(-1).to(v.dtype).float()
    return (weights @ v.float()).to(q.dtype)


def variance(narrow, x):
    wide = x.float()
    squares = wide.square().mean(-1, keepdim=True).to(narrow).float()  # lossy
    mean = wide.mean(-1, keepdim=True)
    scale = (squares - mean**2).rsqrt()
    return ((wide - mean) * scale).to(x.dtype)


def decay(narrow, x, gate):
    logs = F.logsigmoid(gate.float() + 2)
    cumulative = logs.cumsum(0).to(narrow).float()  # lossy
    inner = (x.float() * (-cumulative).exp()).cumsum(0)
    return (cumulative.exp() * inner).to(x.dtype)


def rotary_angles(narrow, x, frequencies):
    positions = torch.arange(len(x))[:, None] + 100
    angles = (positions * frequencies.float()).to(narrow).float()  # lossy
    first, second = x.float().chunk(2, -1)
    rotated = first * angles.cos() - second * angles.sin()
    return rotated.to(x.dtype)


def logits(narrow, x, w):
    hidden = F.gelu(x.float()).to(x.dtype).float()
    scores = (hidden @ w.float() + 30).to(narrow).float()  # lossy
    shifted = scores - scores.amax(-1, keepdim=True).detach()
    weights = shifted.exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


def residual_stream(narrow, x, w):
    stream = x.float() + 20
    update = (x.float() @ w.float()).tanh()
    stream = (stream + update).to(narrow).float()  # lossy
    normed = F.layer_norm(stream, stream.shape[-1:])
    return normed.to(x.dtype)


def moving_average(narrow, x):
    average = x[0].float()
    for row in x.float():
        target = row.abs()
        average = (0.99 * average + 0.01 * target).to(narrow).float()  # lossy
    return average.to(x.dtype)


def distances(narrow, a, b):
    a_wide, b_wide = a.float() + 3, b.float() + 3
    norms = a_wide.square().sum(-1)[:, None] + b_wide.square().sum(-1)
    products = (a_wide @ b_wide.T).to(narrow).float()  # lossy
    squared = norms - 2 * products
    return squared.sqrt().to(a.dtype)


def log_partition(narrow, x):
    scores = x.float() + 40
    total = scores.logsumexp(-1, keepdim=True).to(narrow).float()  # lossy
    log_weights = scores - total
    return log_weights.exp().to(x.dtype)


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, narrow):
        ctx.save_for_backward(x, weight)
        ctx.narrow = narrow
        return x * weight

    @staticmethod
    def backward(ctx, incoming):
        x, weight = ctx.saved_tensors
        total = torch.zeros_like(weight, dtype=torch.float32)
        for row in incoming.float() * x.float():
            total = (total + row).to(ctx.narrow).float()  # lossy
        return incoming * weight, total.to(weight.dtype), None


def weight_gradient(narrow, x, weight):
    return _Scale.apply(x, weight, narrow)


def stack_of_layers(narrow, x, w):
    hidden = x.float()
    hidden = (hidden @ w[0].float()).tanh()
    hidden = (hidden @ w[1].float()).tanh()
    hidden = (hidden + 12).to(narrow).float() - 12  # lossy
    hidden = (hidden @ w[2].float()).tanh()
    return hidden.to(x.dtype)


# Each function, the object whose source holds its lossy line, and a function that draws its arguments.
CASES = [
    (running_sum, running_sum, lambda: (randn(512, 32),)),
    (attention_scores, attention_scores, lambda: tuple(3 * randn(3, 32, 16))),
    (variance, variance, lambda: (randn(32, 64) + 5,)),
    (decay, decay, lambda: tuple(randn(2, 64, 16))),
    (rotary_angles, rotary_angles, lambda: (randn(32, 16), torch.rand(8))),
    (logits, logits, lambda: (randn(16, 32), randn(32, 64) / 3)),
    (residual_stream, residual_stream, lambda: (randn(16, 32), randn(32, 32) / 5)),
    (moving_average, moving_average, lambda: (randn(200, 32),)),
    (distances, distances, lambda: tuple(randn(2, 24, 16))),
    (log_partition, log_partition, lambda: (randn(16, 64),)),
    (weight_gradient, _Scale, lambda: (randn(512, 32), randn(32))),
    (stack_of_layers, stack_of_layers, lambda: (randn(16, 32), randn(3, 32, 32) / 6)),
]
