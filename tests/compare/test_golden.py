from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch

from pytest_mlnumerics._compare import golden_file
from pytest_mlnumerics._core import dtypes

VERSION_1 = {
    "weights": [torch.tensor([[1.5, -2.0]], dtype=torch.bfloat16), torch.tensor([0.25, 3.0])],
    "phase": np.array([1 + 2j], np.complex64),
    "step": 7,
    "name": "adam",
    "rest": (None, []),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "goldens" / "it.safetensors"


def test_a_file_of_version_1_opens_whole(check_golden):
    stored = Path(__file__).with_name("version_1.safetensors")
    check_golden(VERSION_1, stored, {"preset": "exact"}, update=False)
    with pytest.raises(AssertionError, match=r"\['step'\]"):
        check_golden({**VERSION_1, "step": 8}, stored, {}, update=False)


def test_only_an_update_writes(check_golden, file):
    with pytest.raises(AssertionError, match="--mlnumerics-update"):
        check_golden([torch.ones(2)], file, {}, update=False)
    assert not file.parent.exists()
    assert check_golden([torch.ones(2)], file, {}, update=True)
    written = file.read_bytes(), file.stat().st_mtime_ns
    assert not check_golden([torch.ones(2)], file, {}, update=True)
    with pytest.raises(AssertionError, match=r"\[0\]: 2 of 2"):
        check_golden([torch.zeros(2)], file, {}, update=False)
    assert (file.read_bytes(), file.stat().st_mtime_ns) == written
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("name", [*dtypes.FLOATS, *dtypes.NARROW_FLOATS, *dtypes.COMPLEX, "uint64", "int4", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 2)])
def test_every_dtype_round_trips(check_golden, file, name, shape):
    values = np.resize([1, 2, 4, 4], shape).astype(dtypes.as_dtype(name).numpy).T
    check_golden(values, file, {}, update=True)
    (stored,) = golden_file.read(file).values()
    assert (stored.dtype, stored.shape, stored.tobytes()) == (values.dtype, values.shape, values.tobytes())


def test_a_file_from_torch_checks_jax(check_golden, file):
    check_golden({"y": torch.tensor([0.1, 2]).bfloat16()}, file, {}, update=True)
    check_golden({"y": jnp.array([0.1, 2], "bfloat16")}, file, {}, update=False)
    with pytest.raises(AssertionError, match="dtypes differ"):
        check_golden({"y": jnp.array([0.1, 2])}, file, {}, update=False)
    with safetensors.safe_open(file, "numpy") as opened:
        assert '"version": 1' in opened.metadata()["pytest-mlnumerics"]


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-3], "damaged"),
        (lambda content: content[:-1] + b"\x01", "checksum"),
        (lambda content: b"", "damaged"),
        (lambda content: content.replace(b'version\\": 1', b'version\\": 2'), "newer"),
    ],
)
def test_a_bad_file_is_an_error_and_is_left_alone(check_golden, file, spoil, message, update):
    check_golden(torch.ones(2), file, {}, update=True)
    file.write_bytes(spoiled := spoil(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        check_golden(torch.ones(2), file, {}, update=update)
    assert file.read_bytes() == spoiled


def test_what_could_never_pass_is_not_stored(check_golden, file):
    with pytest.raises(AssertionError, match="equal_nan"):
        check_golden(torch.tensor([np.nan]), file, {}, update=True)
    with pytest.raises(TypeError, match="cannot hold"):
        check_golden([object()], file, {}, update=True)
    assert not file.exists()


def test_an_update_writes_only_what_no_longer_matches(check_golden, file):
    values = np.float32([1, 2, 3])
    assert check_golden(values, file, {}, update=True)
    assert not check_golden(values * np.float32(1 + 2e-7), file, {}, update=True)
    assert check_golden(values * np.float32(1 + 2e-7), file, {"preset": "exact"}, update=True)
    assert check_golden(values.astype(np.float64), file, {}, update=True)


@pytest.mark.parametrize(
    "metadata", [None, {"pytest-mlnumerics": "[" * 100_000}, {"pytest-mlnumerics": "[]"}], ids=["none", "deep", "list"]
)
def test_a_file_with_other_metadata_is_called_damaged(check_golden, tmp_path, metadata):
    safetensors.numpy.save_file({}, file := tmp_path / "it.safetensors", metadata)
    with pytest.raises(ValueError, match="is damaged"):
        check_golden(1.0, file, {}, update=False)
