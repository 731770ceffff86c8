"""How many planted kernel bugs each source of inputs finds within 100 examples, over 10 seeds.

Each source draws a float32 matrix with sides up to 129, and indices into its rows. A find is a result that differs
from the right one where that is finite. Further bugs need structured inputs, and are tried on what people write
without a strategy for those.
"""

from functools import partial

import hypothesis.extra.numpy as hnp
import numpy as np
import torch
from hypothesis import strategies as st

from pytest_mlnumerics.strategies import indices, masks, offsets, operands, shapes, tensors

from ..harness.cases import FAIL, case
from ..harness.drawing import examples
from ..harness.tables import count_of, verdicts

SEEDS, EXAMPLES = 10, 100


def blocked_sum(x, block, needs):
    """Drops what is left after the last whole block, if that is `needs` long."""
    tail = x.shape[1] % block
    return x[:, : x.shape[1] - tail].sum(1) if x.shape[1] > block and needs(tail) else x.sum(1)


def raw_memory(x, offset):
    memory = torch.empty(0).set_(x.untyped_storage())[offset:]
    return memory[: x.numel()].view(x.shape) if len(memory) >= x.numel() else torch.zeros_like(x)


def scatter(x, rows, accumulate):
    return x.new_zeros(len(x)).index_put_((rows,), x.new_ones(len(rows)), accumulate)


def naive_softmax(x):
    return x.exp() / x.exp().sum(1, keepdim=True)


def rms_norm(x, eps):
    return (x.double() / (x.double().square().mean(1, keepdim=True) + eps).sqrt()).float()


def unit_rows(x, least):
    return (x.double() / x.double().norm(dim=1, keepdim=True).clamp_min(least)).float()


def standardized(x, least):
    centred = x.double() - x.double().mean(1, keepdim=True)
    return (centred / centred.abs().amax(1, keepdim=True).clamp_min(least)).float() if x.shape[1] > 1 else x


# name: (right, wrong)
OPS = {
    "a tail past the last block of 32": (lambda x, _: x.sum(1), lambda x, _: blocked_sum(x, 32, bool)),
    "a tail of one, past a block of 64": (lambda x, _: x.sum(1), lambda x, _: blocked_sum(x, 64, lambda n: n == 1)),
    "strides ignored": (lambda x, _: x, lambda x, _: raw_memory(x, x.storage_offset())),
    "storage offset ignored": (lambda x, _: x, lambda x, _: raw_memory(x, 0) if x.is_contiguous() else x),
    "duplicate indices": (lambda x, i: scatter(x, i, True), lambda x, i: scatter(x, i, False)),
    "a tie in argmax": (lambda x, _: x.argmax(1), lambda x, _: x.shape[1] - 1 - x.flip(1).argmax(1)),
    "squeeze on a size of 1": (lambda x, _: x.sum(1), lambda x, _: x.sum(1, keepdim=True).squeeze()),
    "a missing epsilon": (lambda x, _: rms_norm(x, 1e-6), lambda x, _: rms_norm(x, 0)),
    "overflow in a softmax": (lambda x, _: x.softmax(1), lambda x, _: naive_softmax(x)),
    "overflow in a norm": (lambda x, _: x.double().norm(dim=1).float(), lambda x, _: x.square().sum(1).sqrt()),
    "a zero row": (lambda x, _: unit_rows(x, 1e-300), lambda x, _: unit_rows(x, 0)),
    "a constant row": (lambda x, _: standardized(x, 1e-300), lambda x, _: standardized(x, 0)),
    "a maximum that starts at 0": (lambda x, _: x.amax(1), lambda x, _: x.amax(1).clamp_min(0)),
    "the sign of exactly 0": (lambda x, _: x.sign(), lambda x, _: torch.where(x < 0, -1.0, 1.0)),
}


def segments(bounds):
    return torch.arange(1.0, 25).tensor_split(bounds[1:-1].tolist())


def first_of_each_segment(bounds, checks_length):
    padded = torch.arange(1.0, 26)[bounds[:-1].long()]
    return padded * (bounds.diff() > 0) if checks_length else padded


def masked_softmax(mask, fill):
    return torch.linspace(0, 1, mask.shape[1]).expand(mask.shape).masked_fill(~mask, fill).softmax(1)


def log_determinant(matrix, jitter):
    return torch.linalg.cholesky(matrix.double() + jitter * torch.eye(len(matrix))).diagonal().log().sum()


def entropy(p):
    return -(p * p.log()).sum(1)


def random_covariance():
    factor = torch.randn(6, 12)
    return factor @ factor.T / 12


def brightened(image, clips):
    brighter = image * 1.2
    return brighter.clamp(max=255).floor() if clips else brighter.floor() % 256


def one_pass_deviation(x):
    return (x.square().mean(1) - x.mean(1).square()).clamp_min(0).sqrt().double() / x.double().std(1, correction=0)


def of_ordinary_size(x):
    """NaN, which is not judged, for the rows on which a variance overflows or is zero for other reasons."""
    spread, size = x.double().std(1), x.abs().amax(1)
    return torch.where((size < 1e4) & (spread > size / 2000) & (size > 0.1), 1.0, torch.nan)


def added_by_repeating(pair):
    """It takes the smaller operand for a suffix of the larger, and so mishandles an inner side of 1."""
    shape = torch.broadcast_shapes(*(x.shape for x in pair))
    return sum(x.flatten().repeat(shape.numel() // x.numel()).view(shape) for x in pair)


# The strategy, and what people write without it.
HEADS = (
    operands("b h t d", dims={"t": 256, "d": 64}).map(lambda args: args[0][..., :2, :2]),
    lambda: torch.randn(1, 1, 2, 2),
)
IMAGES = tensors((8, 8), min_value=0, max_value=255), lambda: torch.rand(8, 8)
ROWS = tensors((4, 64), values="edge"), lambda: torch.randn(4, 64)
PAIRS = operands("... d, ... d", broadcast=True), lambda: (torch.randn(2, 3, 4), torch.randn(4))
OFFSETS = (
    offsets(24, allow_empty=True),
    lambda: torch.cat([torch.tensor([0, 24]), 1 + torch.randperm(23)[:3]]).sort()[0],
)
MASKS = masks((6, 16), allow_empty_rows=True), lambda: torch.ones(6, 16).tril().bool()
MATRICES = tensors((6, 6), values="positive_definite"), random_covariance
PROBABILITIES = tensors((4, 8), values="probabilities"), lambda: torch.randn(4, 8).softmax(1)
# name: (inputs, right, wrong)
STRUCTURED = {
    "the mean of an empty segment": (
        OFFSETS,
        lambda b: torch.stack([part.sum() / max(len(part), 1) for part in segments(b)]),
        lambda b: torch.stack([part.mean() for part in segments(b)]),
    ),
    "a read from an empty segment": (
        OFFSETS,
        lambda b: first_of_each_segment(b, True),
        lambda b: first_of_each_segment(b, False),
    ),
    "NaN in a fully masked row": (
        MASKS,
        lambda m: masked_softmax(m, -torch.inf).nan_to_num(),
        lambda m: masked_softmax(m, -torch.inf),
    ),
    "a fully masked row that attends to all": (
        MASKS,
        lambda m: masked_softmax(m, -torch.inf).nan_to_num(),
        lambda m: masked_softmax(m, -1e9),
    ),
    "a mask taken for a length": (MASKS, lambda m: m.float(), lambda m: (torch.arange(16) < m.sum(1, True)).float()),
    "a fixed jitter on a nearly singular matrix": (
        MATRICES,
        lambda a: log_determinant(a, 0),
        lambda a: log_determinant(a, 1e-7),
    ),
    "batch and head strides swapped, at realistic sizes": (
        HEADS,
        torch.clone,
        lambda x: x.transpose(0, 1).reshape(x.shape),
    ),
    "a pixel that wraps around": (IMAGES, lambda x: brightened(x, True), lambda x: brightened(x, False)),
    "a variance in one pass": (ROWS, of_ordinary_size, one_pass_deviation),
    "broadcasting by repetition": (PAIRS, sum, added_by_repeating),
    "the logarithm of a probability of 0": (PROBABILITIES, lambda p: torch.special.entr(p).sum(1), entropy),
}


@st.composite
def ours(draw):
    x = draw(tensors(shapes(min_dims=2, max_dims=2), values="edge", layout="any"))
    return x, draw(indices(len(x)))


@st.composite
def from_hypothesis(draw):
    shape = hnp.array_shapes(min_dims=2, max_dims=2, max_side=129)
    x = draw(hnp.arrays(np.float32, shape, elements={"allow_nan": False, "allow_infinity": False}))
    rows = draw(hnp.arrays(np.int64, st.integers(1, len(x)), elements=st.integers(0, len(x) - 1)))
    return torch.from_numpy(x), torch.from_numpy(rows)


def from_randn(number):
    torch.manual_seed(number)
    sides = torch.randint(1, 130, (EXAMPLES, 2)).tolist()
    return [(torch.randn(shape), torch.randint(shape[0], shape[:1])) for shape in sides]


def shows_bug(right, wrong, example):
    expected, actual = right(*example).double(), wrong(*example).double()
    close = actual.shape == expected.shape and (actual.isclose(expected, 1e-3, 1e-4) | ~expected.isfinite()).all()
    return not close


def assert_no_bug_shows(right, wrong, inputs):
    assert not any(shows_bug(right, wrong, example) for example in inputs)


def declare_plain(seed):
    our_inputs = examples(ours(), EXAMPLES, seed)
    other_inputs = {"hypothesis": examples(from_hypothesis(), EXAMPLES, seed), "randn": from_randn(seed)}
    for name, op in OPS.items():
        peers = {peer: partial(assert_no_bug_shows, *op, inputs) for peer, inputs in other_inputs.items()}
        case(name, expected=FAIL, check=partial(assert_no_bug_shows, *op, our_inputs), peers=peers)


def declare_structured(name):
    (strategy, usual), *op = STRUCTURED[name]
    for seed in range(SEEDS):
        our_inputs = [(x,) for x in examples(strategy, EXAMPLES, seed)]
        peers = {"by hand": partial(assert_no_bug_shows, *op, [(usual(),) for _ in range(EXAMPLES)])}
        case(f"seed {seed}", expected=FAIL, check=partial(assert_no_bug_shows, *op, our_inputs), peers=peers)


def groups():
    plain = {("plain", f"seed {seed}"): partial(declare_plain, seed) for seed in range(SEEDS)}
    return plain | {("structured", name): partial(declare_structured, name) for name in STRUCTURED}


def tables(outcomes):
    table = [["bugs", "inputs", "runs that find the bug"]]
    for kind, peer, title in (
        ("plain", None, '`tensors(values="edge", layout="any")`'),
        ("plain", "hypothesis", "`hypothesis.extra.numpy.arrays`"),
        ("plain", "randn", "`randn` at random sizes"),
        ("structured", None, "our strategies"),
        ("structured", "by hand", "the usual hand-made inputs"),
    ):
        own = [outcome for outcome in outcomes if outcome.group[0] == kind]
        table.append([kind, title, count_of(FAIL, verdicts(own, FAIL, peer))])
    return {"strategies": table}
