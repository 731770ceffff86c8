"""These tests run on CUDA if there is a card, and otherwise on the CPU, so that they do not rot."""

import pytest
import torch

from pytest_mlnumerics import available


@pytest.fixture
def card():
    return "cuda" if available("cuda") else "cpu"


@pytest.fixture
def randn(card):
    """Draws on the CPU, so that a case has the same values on every machine."""
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(card, dtype)


@pytest.fixture(scope="module")
def kernels():
    pytest.importorskip("triton")
    return pytest.importorskip("benchmarks.subjects.triton_kernels")
