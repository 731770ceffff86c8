import os

import pytest


def pytest_ignore_collect():
    """With a GPU, Triton compiles its kernels, unless the environment says otherwise."""
    return None if os.environ.get("TRITON_INTERPRET") else True


@pytest.fixture(autouse=True)
def _needs_triton():
    pytest.importorskip("triton")
