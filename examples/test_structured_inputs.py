"""Ops that need more than random numbers: a Cholesky solve, and a softmax over ragged sequences."""

import itertools

import pytest
from hypothesis import given, settings

from pytest_mlnumerics import check_reference
from pytest_mlnumerics.strategies import offsets, operands, tensors

torch = pytest.importorskip("torch")


@settings(max_examples=20)
@given(operands("n n, n k", values=("positive_definite", "typical"), dims={"n": (1, 8), "k": (1, 3)}))
def test_a_cholesky_solve(args):
    def solve(a, b):
        return torch.cholesky_solve(b, torch.linalg.cholesky((a + a.T) / 2))

    check_reference(solve, lambda a, b: torch.linalg.solve((a + a.T) / 2, b), args)


def ragged_softmax(x, bounds):
    segment = torch.repeat_interleave(bounds.diff()).long()
    largest = x.new_zeros(len(bounds) - 1).scatter_reduce(0, segment, x.detach(), "amax", include_self=False)
    weights = (x - largest[segment]).exp()
    return weights / x.new_zeros(len(bounds) - 1).index_add(0, segment, weights)[segment]


def one_by_one(x, bounds):
    return torch.cat([x[start:end].softmax(0) for start, end in itertools.pairwise(bounds)])


@settings(max_examples=20)
@given(tensors(24), offsets(24, allow_empty=True))
def test_a_ragged_softmax(x, bounds):
    check_reference(ragged_softmax, one_by_one, (x, bounds))
