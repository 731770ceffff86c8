import re

import numpy as np
import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

import pytest_mlnumerics
from pytest_mlnumerics._backends import owner
from pytest_mlnumerics._core.dtypes import FLOATS, NARROW_FLOATS, as_dtype, widen
from pytest_mlnumerics.strategies import masks, ndarrays, offsets, operands, shapes, tensors

quick = settings(max_examples=12, phases=[Phase.generate])
every_float = pytest.mark.parametrize("dtype", [name for name in (*FLOATS, *NARROW_FLOATS) if "e8m0" not in name])
SMALL = shapes(min_dims=2, max_dims=3, max_side=9)


@every_float
@quick
@given(data=st.data())
def test_each_promise_holds_in_the_drawn_dtype(dtype, data):
    eps, shape = as_dtype(dtype).eps, data.draw(SMALL)
    matrix = widen(data.draw(ndarrays((*shape[:-1], shape[-2]), dtype, values="positive_definite")))
    assert (matrix == matrix.swapaxes(-1, -2)).all() and (np.linalg.eigvalsh(matrix) > 0).all()
    q = widen(data.draw(ndarrays(shape, dtype, values="orthogonal")))
    q = q if shape[-2] >= shape[-1] else q.swapaxes(-1, -2)
    assert np.abs(q.swapaxes(-1, -2) @ q - np.eye(q.shape[-1])).max() <= 8 * eps
    p = widen(data.draw(ndarrays(shape, dtype, values="probabilities")))
    assert p.min() >= 0 and np.abs(p.sum(-1) - 1).max() <= 2 * eps
    assert (np.diff(widen(data.draw(ndarrays(shape, dtype, values="sorted")))) >= 0).all()


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
@quick
@given(data=st.data())
def test_masks_offsets_and_mixed_operands(framework, data):
    def draw(strategy):
        array = data.draw(strategy)
        assert owner(array).name == framework
        return owner(array).to_numpy(array)

    assert draw(masks(SMALL, framework=framework)).any(-1).all()
    found = draw(offsets(20, framework=framework))
    assert (found[0], found[-1], found.dtype) == (0, 20, np.int32) and (np.diff(found) > 0).all()
    both = operands(
        "n n, n", ("float32", "int32"), values=("positive_definite", "sorted"), dims={"n": (1, 9)}, framework=framework
    )
    a, b = (owner(x).to_numpy(x) for x in data.draw(both))
    assert np.isfinite(np.linalg.cholesky(a)).all() and b.dtype == np.int32 and (np.diff(b) >= 0).all()


def test_they_shrink():
    assert find(offsets(9, allow_empty=True), lambda x: (x.diff() == 0).any()).tolist() == [0, 0, 9]
    assert find(masks(SMALL, allow_empty_rows=True), lambda x: not x.any(-1).all()).tolist() == [[False]]
    assert find(tensors(values="positive_definite"), lambda x: True).tolist() == [[1]]


@pytest.mark.parametrize("strategy", [masks((9, 9)), offsets(7), tensors((9, 9), values="orthogonal")], ids=range(3))
def test_they_print_as_code(strategy):
    seen = []

    @given(x=strategy)
    def fails(x):
        seen.append(x)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        fails()
    code = re.search(r"x=(.*\)),", "\n".join(caught.value.__notes__))[1]
    assert torch.equal(eval(code, {"torch": torch, "pytest_mlnumerics": pytest_mlnumerics}), seen[-1])


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (tensors((2, 3), values="positive_definite"), "square"),
        (tensors(3, "int32", values="probabilities"), "cannot be drawn in int32"),
        (tensors((2, 2), values="orthogonal", min_value=0), "min_value"),
        (tensors((2, 2), values="sorted", layout="expanded"), "repeats"),
        (operands("n, n", ("float32",)), "one for each"),
        (offsets(0), "allow_empty"),
        (offsets(200, dtype="int8"), "cannot hold"),
    ],
    ids=range(7),
)
def test_impossible_requests(strategy, message):
    with pytest.raises(InvalidArgument, match=message):
        find(strategy, lambda _: True)
