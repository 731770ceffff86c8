import numpy as np
import pytest
import torch

from pytest_mlnumerics import assert_close, objects_are_equal


def test_the_matrix_works_under_given_beside_a_projects_device_fixture(run):
    source = """
        import pytest
        from hypothesis import given, settings, strategies as st

        @pytest.fixture
        def device():
            raise AssertionError("the marker supplies it")

        @pytest.mark.devices("cpu")
        @pytest.mark.dtypes("float32", "float64")
        @settings(max_examples=2)
        @given(n=st.integers())
        def test_drawn(n, device, dtype):
            assert device.type == "cpu"
    """
    run(source).assert_outcomes(passed=2)


def test_with_numpy_alone_the_matrix_has_its_dtypes(run, describe_machine):
    describe_machine("nothing")
    source = """
        import numpy as np, pytest

        @pytest.mark.devices
        @pytest.mark.dtypes
        def test_it(device, dtype):
            assert np.ones(2, dtype).dtype == dtype
    """
    outcomes = run(source).parseoutcomes()
    assert outcomes["passed"] >= 3 and set(outcomes) <= {"passed", "skipped"}


def test_the_end_of_a_run_lists_only_what_can_be_changed(run):
    source = """
        import jax.numpy as jnp, numpy as np, torch
        from pytest_mlnumerics import check_contract, check_reference

        def test_jax():
            assert "layouts" in check_contract(jnp.sin, jnp.arange(4.0), grads=False).skipped

        def test_without_gradients():
            check_reference(torch.tanh, lambda x: x.detach().tanh(), torch.randn(4))
    """
    output = run(source).stdout.str()
    assert "not checked in test_it.py::test_without_gradients" in output and "test_jax" not in output


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_scalars_are_counts(make, dtype):
    count = 200_000 if dtype == "float32" else 10**9
    step, following = ({"step": make(value, dtype)} for value in (count, count + 1))
    assert objects_are_equal(step, {"step": make(count, dtype)})
    assert not objects_are_equal(step, following)
    assert objects_are_equal(step, following, rtol=1e-4)
    assert objects_are_equal(make(1e20, dtype), make(1e20 * (1 + 4 * np.finfo(dtype).eps), dtype))


@pytest.mark.parametrize(("factor", "is_a_missed_tail"), [(1.0002, False), (0, True), (np.nan, True), (2, True)])
def test_a_missed_tail_needs_errors_of_its_size(factor, is_a_missed_tail):
    expected = torch.rand(4, 5, 5) + 1
    actual = expected.clone()
    actual[-1] *= factor
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, expected)
    assert ("misses its tail" in str(caught.value)) == is_a_missed_tail
