import array_api_strict as xp
import dask.array as da
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from flax import nnx

from pytest_mlnumerics import allclose, assert_close, check_reference, objects_are_equal, tolerance
from pytest_mlnumerics._compare import golden_file


class Plain:
    def __init__(self, values):
        self.values, self.owner = values, self


class Slotted:
    __slots__ = ("values",)

    def __init__(self, values):
        self.values = values


class Quantised(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        made = cls._make_wrapper_subclass(cls, values.shape, dtype=torch.float64)
        made.halves = torch.as_tensor(values / 2)
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)

    def dequantize(self):
        return 2 * self.halves


WRAPPERS = {
    "array-api-strict": xp.asarray,
    "dask": da.from_array,
    "Series": lambda x: pd.Series(x, index=[7, 7, 9]),
    "DataFrame": lambda x: pd.DataFrame({"x": x, "name": ["a", None, "c"], "n": pd.array([1, None, 3], "Int64")}),
    "DataArray": lambda x: xr.DataArray(x, coords={"t": [1, 2, 3]}),
    "Dataset": lambda x: xr.Dataset({"x": ("t", x)}, coords={"t": [1, 2, 3]}),
    "an object": Plain,
    "slots": Slotted,
    "a tensor subclass": Quantised,
    "nested": lambda x: torch.nested.as_nested_tensor(
        [torch.as_tensor(x), torch.as_tensor(x[::-1].copy())], layout=torch.jagged
    ),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_values_are_compared_by_tolerance_everywhere(check_golden, kind, tmp_path):
    wrap, x = WRAPPERS[kind], np.array([3.0, 0, 1])
    near, far, file = x + 1e-13, x * 1.01, tmp_path / "golden.safetensors"
    assert_close(wrap(near), wrap(x))
    assert objects_are_equal(wrap(near), wrap(x)) and not objects_are_equal(wrap(far), wrap(x))
    assert not allclose(wrap(far), wrap(x))
    assert check_reference(lambda x: wrap(x + 1e-13), wrap, x, grads=False)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(lambda x: wrap(x * 1.01), wrap, x, grads=False)
    if kind != "an object":  # a file cannot hold its cycle
        check_golden(wrap(x), file, {}, update=True)
        assert not check_golden(wrap(near), file, {}, update=False)
        with pytest.raises(AssertionError, match="not close"):
            check_golden(wrap(far), file, {}, update=False)


def test_array_api_arrays_can_be_arguments():
    assert check_reference(lambda x: xp.expm1(x), lambda x: xp.exp(x) - 1, xp.asarray([0.5, 1], dtype=xp.float32))


def test_labels_are_exact_and_columns_pair_by_name():
    series = pd.Series([1.0, 2.0], index=[0.5, 1.5])
    assert "index labels differ at position 1" in str(allclose(series.set_axis([0.5, 1.5 + 1e-12]), series))
    array = xr.DataArray(np.ones((2, 2)), dims=("a", "b"))
    assert not allclose(array.T, array) and not allclose(array.assign_coords(a=[1, 2]), array)
    frame = pd.DataFrame({"x": [1.0], "y": [2.0]})
    assert allclose(frame[["y", "x"]], frame) and not allclose(frame.rename(columns={"x": "y", "y": "x"}), frame)
    assert allclose(series, {0.5: 1.0, 1.5: 2.0})


def test_a_golden_that_holds_a_series_label_by_label_still_serves(check_golden, tmp_path):
    file = tmp_path / "golden.safetensors"
    file.write_bytes(golden_file.encode({"['a']": np.array(1.0), "['b']": np.array(2.0)}))
    assert not check_golden(pd.Series({"a": 1.0, "b": 2.0}), file, {}, update=False)
    with pytest.raises(AssertionError, match="not close"):
        check_golden(pd.Series({"a": 1.0, "b": 3.0}), file, {}, update=False)


def test_variables_packed_floats_and_unreadable_subclasses():
    assert allclose(nnx.Param(jnp.ones(2) + 1e-7), jnp.ones(2)) and not allclose(jnp.ones(2), nnx.Param(jnp.zeros(2)))
    packed = torch.tensor([0x21, 0xF0], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert allclose(packed, np.array([0.5, 1, 0, -6]), ulps=0) and not allclose(packed, np.array([1, 0.5, 0, 6]))
    assert tolerance("float8_e8m0fnu", "jax").rtol == 1

    class Secret(Quantised):
        dequantize = torch.Tensor.dequantize

    with pytest.raises(TypeError, match="values of a Secret"):
        assert_close(Secret(np.ones(2)), np.ones(2))


def test_only_a_verdict_counts_and_other_objects_keep_their_identity():
    class Expression:
        def __eq__(self, other):
            return "a == b"

    with pytest.raises(TypeError, match="no verdict"):
        allclose(Expression(), Expression())
    assert not allclose(Plain(1), Slotted(1)) and not allclose(lambda: 0, lambda: 0)
    assert not allclose(np.random.default_rng(0), np.random.default_rng(0))
    with pytest.raises(TypeError, match="check_dtype"):
        assert_close(1, 1, check_dtype="no")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_fill_of_either_sign_sets_no_scale(sign):
    logits, filled = torch.linspace(1, 2, 64), sign * 3000.0 * (torch.arange(64) % 4 > 0)
    assert not allclose(logits * 1.01 + filled * (1 - 0.01 * logits / 3000 * sign), logits + filled)
    a = 100 * torch.randn(32, 64)
    assert_close(a.flip(1) @ a.flip(1).T, a @ a.T)


def test_ignore(check_golden, tmp_path):
    ours, theirs = {"w": np.ones(2), "log": {"step": 1}, "time": 3.0}, {"w": np.ones(2), "log": {"step": 2}}
    ignore, file = ['["log"]', "['time']"], tmp_path / "golden.safetensors"
    assert_close(ours, theirs, ignore=ignore)
    assert objects_are_equal(ours, theirs, ignore=ignore) and not allclose(ours, theirs, ignore=ignore[:1])
    assert not allclose(ours | {"w": np.zeros(2)}, theirs, ignore=ignore)
    check_golden(theirs, file, {}, update=True)
    assert not check_golden(ours, file, {"ignore": ignore}, update=False)
    with pytest.raises(ValueError, match="matches nothing"):
        assert_close(theirs, theirs, ignore=["['lo']"])
    with pytest.raises(ValueError, match="matches nothing"):
        check_golden(theirs, file, {"ignore": ["['lo']"]}, update=False)
