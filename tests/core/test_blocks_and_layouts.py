import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mlnumerics._core.blocks import blocks
from pytest_mlnumerics._core.layouts import LAYOUTS, named_layout


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 100))
def test_blocks_cover_an_array_in_order(shape, limit):
    array = np.arange(np.prod(shape)).reshape(shape)
    parts = [array[index].ravel() for index in blocks(shape, limit)]
    assert max(part.size for part in parts) <= limit
    assert np.array_equal(np.concatenate(parts), array.ravel())


def test_tiles_cover_each_element_once():
    visits = np.zeros((300, 3, 70), int)
    for index in blocks(visits.shape, 4096, also_along=0):
        visits[index] += 1
    assert (visits == 1).all()


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "expanded"])
def test_a_layout_holds_its_values(name):
    values = np.arange(120.0).reshape(2, 3, 4, 5)
    layout = named_layout(name, values.shape)
    assert np.array_equal(layout.view(layout.fill(values)), values)
