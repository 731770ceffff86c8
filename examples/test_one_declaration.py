"""One declaration gives an op its tests against a reference, of its gradients, of its contract and under autocast."""

import pytest

from pytest_mlnumerics import op_suite

torch = pytest.importorskip("torch")


def rms_norm(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def plain_rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


TestRMSNorm = op_suite(
    rms_norm,
    reference=plain_rms_norm,
    inputs="rows d, d",
    batch_axis=(0, None),
    dtypes=["float32", "bfloat16"],
    max_examples=8,
    skip={"test_transforms": "compiling takes a minute on a CPU"},
)
