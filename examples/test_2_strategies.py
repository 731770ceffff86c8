"""Drawn tensors find the bugs that randn hides."""

import numpy as np
from hypothesis import find, given, settings

from pytest_mlnumerics import check_reference, requires_jax, requires_torch
from pytest_mlnumerics.strategies import dtypes, jax_arrays, ndarrays, operands, shapes, tensors


@requires_torch
@settings(max_examples=30)
@given(operands("... t d, h d", dtypes(), layout="any"))
def test_linear_in_any_shape_dtype_and_layout(args):
    import torch

    check_reference(torch.nn.functional.linear, lambda x, w: x @ w.T, args, grads=False)


@requires_torch
@given(tensors(shapes(min_dims=1), "bfloat16", values="edge"))
def test_softmax_survives_extreme_logits(x):
    assert x.softmax(-1).isfinite().all()


@requires_jax
@settings(max_examples=20)
@given(jax_arrays((4, 33), unique=True))
def test_sorting_distinct_values(x):
    assert (np.diff(x.sort()) > 0).all()


def test_a_missing_epsilon_shrinks_to_a_single_zero():
    def breaks_normalization(x):
        with np.errstate(all="ignore"):
            return np.isnan(x / np.abs(x).max()).any()

    found = find(ndarrays(values="edge"), breaks_normalization)
    assert found.size == 1 and found.item() == 0
