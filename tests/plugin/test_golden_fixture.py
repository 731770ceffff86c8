SOURCE = """
    import numpy as np, pytest

    @pytest.mark.xdist_group("all")
    @pytest.mark.parametrize("label", ["a/b", "a::b", "A/b"])
    def test_it(assert_golden, label):
        assert_golden({{"y": np.full(3, {value}), "label": label}})
        assert_golden(np.arange(3), name="steps")
"""


def test_goldens_are_written_only_on_request_and_then_compared(run, pytester):
    run(SOURCE.format(value=1.0)).assert_outcomes(failed=3)
    assert not (pytester.path / "goldens").exists()
    result = run(None, "--mlnumerics-update", "-n", "2", "--dist=loadgroup")
    result.stdout.fnmatch_lines(["golden files written: 6"])
    assert len(list((pytester.path / "goldens" / "test_it").iterdir())) == 6
    run(None).assert_outcomes(passed=3)
    run(None, "--mlnumerics-update").stdout.no_fnmatch_line("golden files written*")
    run(SOURCE.format(value=1.001)).assert_outcomes(failed=3)


def test_the_fixture_refuses_what_would_overwrite_its_own_file(run):
    source = """
        from hypothesis import given, strategies as st

        @given(k=st.integers())
        def test_given(assert_golden, k):
            assert_golden(k)

        def test_twice(assert_golden):
            assert_golden(1)
            assert_golden(2)
    """
    result = run(source, "--mlnumerics-update")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*cannot run under @given*", "*give each call its own name*"])
