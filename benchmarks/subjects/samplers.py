"""Samplers of torch, JAX, NumPy and transformers, and ones with a planted fault.

Each entry is a function of nothing, which gives the sampler, what is expected of it, and its arguments.
"""

import itertools

import jax
import numpy as np
import scipy.stats
import torch
import torch.nn.functional as F

from pytest_mlnumerics import on_ranks

ROWS, CLASSES = 64, 32
BLOCK = 256


def logits(dtype=torch.float32):
    return (2 * torch.randn(ROWS, CLASSES)).to(dtype)


def activations(dtype=torch.float32):
    return torch.randn(8, 128).to(dtype)


def key():
    return jax.random.key(int(torch.randint(2**31, ())))


def generator():
    return np.random.default_rng(int(torch.randint(2**31, ())))


def multinomial(scores):
    return scores.softmax(-1).multinomial(1)[:, 0]


def by_gumbel(scores, uniform):
    return (scores - (-uniform.float().log()).log()).argmax(-1)


def of_logits(sample, probabilities=lambda x: x.softmax(-1), dtype=torch.float32):
    def build():
        x = logits(dtype)
        return sample, probabilities(x), (x,)

    return build


def kept(probabilities, is_kept):
    return F.normalize(probabilities * is_kept, p=1, dim=-1)


def top_k(scores, k=8):
    return kept(scores.softmax(-1), scores >= scores.topk(k).values[:, -1:])


def top_p(scores, p=0.9, *, with_the_crossing_token=True):
    ordered, order = scores.double().softmax(-1).sort(descending=True)
    total = ordered.cumsum(-1) - (ordered if with_the_crossing_token else 0)
    total[:, 0] = 0
    return kept(scores.softmax(-1), torch.empty_like(total).scatter(-1, order, total) < p)


def min_p(scores, p=0.05):
    probabilities = scores.softmax(-1)
    return kept(probabilities, probabilities >= p * probabilities.amax(-1, keepdim=True))


def warped(name, value):
    def sample(scores):
        import transformers

        return multinomial(getattr(transformers, name)(value)(None, scores))

    return sample


def speculative(*, from_the_residual):
    def sample(scores):
        target, draft = scores.softmax(-1), (0.7 * scores).softmax(-1)
        proposed = draft.multinomial(1)
        is_accepted = torch.rand(proposed.shape) < target.gather(1, proposed) / draft.gather(1, proposed)
        fallback = (target - draft).clamp(min=0) if from_the_residual else target
        return torch.where(is_accepted, proposed, fallback.multinomial(1))[:, 0]

    return sample


def dropout(x, p=0.1, scale=1 / 0.9, uniform=None):
    uniform = torch.rand(x.shape) if uniform is None else uniform
    return (x.float() * (uniform >= p) * scale).to(x.dtype)


def beside_dropout(sample, dtype=torch.float32):
    return lambda: (sample, lambda x: F.dropout(x, 0.1), (activations(dtype),))


def beside_normal(sample):
    return lambda: (sample, scipy.stats.norm(), ())


def jax_categorical():
    scores = logits()
    return jax.jit(jax.random.categorical), scores.softmax(-1), (key(), jax.numpy.asarray(scores.numpy()))


def of_a_key(sample, expected):
    return lambda: (jax.jit(sample), expected, (key(),))


def of_a_generator(sample, expected):
    return lambda: (sample, expected, (generator(),))


def two_masks(first, second):
    return jax.random.bernoulli(first, 0.9, (BLOCK,)), jax.random.bernoulli(second, 0.9, (BLOCK,))


ZIPF = 1 / np.arange(1, CLASSES + 1) / (1 / np.arange(1, CLASSES + 1)).sum()
RIGHT = {
    "torch": {
        "multinomial": of_logits(multinomial),
        "multinomial in bfloat16": of_logits(multinomial, dtype=torch.bfloat16),
        "gumbel_softmax": of_logits(lambda x: F.gumbel_softmax(x).argmax(-1)),
        "gumbel_softmax beside multinomial": lambda: (
            lambda x: F.gumbel_softmax(x).argmax(-1),
            multinomial,
            (logits(),),
        ),
        "speculative decoding": of_logits(speculative(from_the_residual=True)),
        "randn in bfloat16": beside_normal(lambda: torch.randn(BLOCK, dtype=torch.bfloat16)),
        "rand in float16": lambda: (lambda: torch.rand(BLOCK).half(), torch.distributions.Uniform(0, 1), ()),
        "poisson": lambda: (torch.poisson, scipy.stats.poisson(np.arange(1.0, 33)), (torch.arange(1.0, 33),)),
        "dropout in bfloat16": beside_dropout(dropout, torch.bfloat16),
        "dropout1d": lambda: (lambda x: x * F.dropout(torch.ones(8, 1)), F.dropout1d, (activations()[:, :16],)),
    },
    "JAX": {
        "categorical": jax_categorical,
        "normal": of_a_key(lambda key: jax.random.normal(key, (BLOCK,)), scipy.stats.norm()),
        "gumbel": of_a_key(lambda key: jax.random.gumbel(key, (BLOCK,)), scipy.stats.gumbel_r()),
        "bernoulli from a split key": of_a_key(lambda key: two_masks(*jax.random.split(key)), [0.1, 0.9]),
    },
    "NumPy": {
        "choice": of_a_generator(lambda rng: rng.choice(CLASSES, ROWS, p=ZIPF), ZIPF),
        "gamma": of_a_generator(lambda rng: rng.gamma(0.3, size=ROWS), scipy.stats.gamma(0.3)),
        "standard_cauchy": of_a_generator(lambda rng: rng.standard_cauchy(BLOCK), scipy.stats.cauchy()),
    },
    "transformers": {
        "top-k": of_logits(warped("TopKLogitsWarper", 8), top_k),
        "top-p": of_logits(warped("TopPLogitsWarper", 0.9), top_p),
        "min-p": of_logits(warped("MinPLogitsWarper", 0.05), min_p),
    },
}


def rarely_masked(scores):
    return torch.where(torch.rand(ROWS) < 1e-3, scores.argmin(-1), top_k(scores).multinomial(1)[:, 0])


def with_seed(seed, shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def with_cycling_seeds():
    steps = itertools.count()
    return of_logits(lambda x: by_gumbel(x, with_seed(next(steps) % 16, x.shape)))()


def with_overlapping_streams():
    """Each call draws 256 numbers, and advances the offset by 64."""
    stream, offsets = torch.randn(64 * 70_000), itertools.count(0, 64)
    return beside_normal(lambda: stream[(offset := next(offsets)) : offset + BLOCK])()


def two_rows_share(scores):
    uniform = torch.rand(scores.shape)
    uniform[40] = uniform[3]
    return by_gumbel(scores, uniform)


def by_one_uniform(scores):
    return (scores.softmax(-1).cumsum(-1) < torch.rand(())).sum(-1).clamp(max=CLASSES - 1)


def with_a_wrong_last_row(x):
    return dropout(x, torch.tensor([0.1] * 7 + [0.13])[:, None])


def normal_and_uniform(key):
    return jax.random.normal(key, (BLOCK,)), jax.scipy.special.ndtri(jax.random.uniform(key, (BLOCK,), minval=1e-9))


FAULTS = {
    "a temperature 10% off": of_logits(lambda x: multinomial(x / 1.1)),
    "a temperature 10% off, beside a sampler": lambda: (lambda x: multinomial(x / 1.1), multinomial, (logits(),)),
    "top-p without the token that crosses": of_logits(
        lambda x: top_p(x, with_the_crossing_token=False).multinomial(1)[:, 0], top_p
    ),
    "speculative decoding that resamples from the target": of_logits(speculative(from_the_residual=False)),
    "Gumbel noise from bfloat16 uniforms": of_logits(lambda x: by_gumbel(x, torch.rand(x.shape, dtype=torch.bfloat16))),
    "Gumbel noise from float16 uniforms": of_logits(lambda x: by_gumbel(x, torch.rand(x.shape, dtype=torch.float16))),
    "a masked token that wins once in 1,000": of_logits(rarely_masked, top_k),
    "that token, beside a sampler": lambda: (rarely_masked, lambda x: top_k(x).multinomial(1)[:, 0], (logits(),)),
    "dropout at 0.11": beside_dropout(lambda x: dropout(x, 0.11)),
    "dropout at 0.11 in bfloat16": beside_dropout(lambda x: dropout(x, 0.11), torch.bfloat16),
    "dropout at 0.13 in the last row": beside_dropout(with_a_wrong_last_row),
    "dropout without its rescale": beside_dropout(lambda x: dropout(x, scale=1)),
    "a normal clipped at 3": beside_normal(lambda: torch.randn(BLOCK).clamp(-3, 3)),
    "a normal clipped at 4": beside_normal(lambda: torch.randn(BLOCK).clamp(-4, 4)),
    "a normal clipped at 3, beside a sampler": lambda: (
        lambda x: torch.randn_like(x).clamp(-3, 3),
        torch.randn_like,
        (activations(),),
    ),
    "a constant seed": beside_dropout(lambda x: dropout(x, uniform=with_seed(0, x.shape))),
    "seeds that repeat after 16 calls": with_cycling_seeds,
    "streams that overlap between calls": with_overlapping_streams,
    "Gumbel noise that rows share": of_logits(lambda x: by_gumbel(x, torch.rand(CLASSES))),
    "Gumbel noise that two rows share": of_logits(two_rows_share),
    "one uniform for all rows": of_logits(by_one_uniform),
    "a block that repeats its stream": beside_dropout(
        lambda x: dropout(x, uniform=torch.rand(BLOCK).repeat(4).view(x.shape))
    ),
    "a key for two masks": of_a_key(lambda key: two_masks(key, key), [0.1, 0.9]),
    "a key for a normal and a uniform": of_a_key(normal_and_uniform, scipy.stats.norm()),
    "ranks with one seed": beside_dropout(on_ranks(lambda x: F.dropout(x, 0.1), split=0, join=0)),
}
