import dataclasses

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from pytest_mlnumerics import Tolerance, tolerance
from pytest_mlnumerics._core.dtypes import as_dtype


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bfloat16", ["bf16", "BFloat16", "torch.bfloat16", torch.bfloat16, jnp.bfloat16, ml_dtypes.bfloat16]),
        ("float16", ["half", "fp16", np.float16, np.dtype(">f2"), torch.half]),
        ("float32", ["FP32", "np.float32", jnp.float32, jnp.dtype("float32")]),
        ("float8_e4m3fn", [torch.float8_e4m3fn, jnp.float8_e4m3fn]),
        ("bool", [bool, torch.bool, np.bool_]),
    ],
)
def test_every_spelling_is_one_dtype(name, spellings):
    assert {as_dtype(spelling).name for spelling in spellings} == {name}


@pytest.mark.parametrize(
    ("dtype", "preset", "expected"),
    [
        ("float64", None, Tolerance(1e-7)),
        ("float32", None, Tolerance(1e-5)),
        ("complex64", None, Tolerance(1e-5)),
        ("float16", "scaled", Tolerance(2e-3)),
        ("bfloat16", None, Tolerance(1.6e-2)),
        ("float8_e4m3fn", None, Tolerance(0.125, None, 1)),
        ("int32", None, Tolerance(0, 0)),
        ("float32", "exact", Tolerance(0, 0)),
        ("float64", "jax", Tolerance(1e-15, 1e-15)),
        ("float8_e5m2", "jax", Tolerance(0.1, 0.1)),
    ],
)
def test_defaults(dtype, preset, expected):
    assert tolerance(dtype, preset) == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64])
def test_the_torch_preset_is_torchs_table(dtype):
    ours = tolerance(dtype, "torch")
    assert (ours.rtol, ours.atol) == torch.testing._comparison.default_tolerances(dtype)


def test_a_tolerance_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        tolerance("float32").rtol = 1


def test_unknown_names_suggest_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'float32'"):
        tolerance("flaot32")
    with pytest.raises(ValueError, match="Did you mean 'torch'"):
        tolerance("float32", "troch")
    with pytest.raises(TypeError, match="not a dtype"):
        tolerance(None)
