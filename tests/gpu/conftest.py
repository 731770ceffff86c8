"""These tests run on CUDA if there is a card, and otherwise on the CPU, so that they do not rot.

`scripts/test-gpu` runs them without the other tests' conftest.py, which needs JAX.
"""

import os

import pytest
import torch

from pytest_mlnumerics import available

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
