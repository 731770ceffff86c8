import pytest


def test_precedence(run, pytester):
    pytester.makeini("""
        [pytest]
        mlnumerics_preset = torch
        mlnumerics_tolerances =
            float32 rtol=0.01 atol=0
            fp32@cuda rtol=0.5  # for TF32
            half rtol = 0.02, atol = 0.03
            bf16 ulps=4
    """)
    pytester.makeconftest("""
        from dataclasses import replace
        from pytest_mlnumerics import tolerance

        def pytest_mlnumerics_tolerance(dtype, device):
            if (dtype, device) == ("float16", "cpu"):
                return replace(tolerance(dtype), rtol=0.04)
    """)
    source = """
        import threading
        import numpy as np, pytest
        from hypothesis import given, strategies as st
        from pytest_mlnumerics import Tolerance, allclose, assert_close, tolerance

        def test_below_the_marker():
            assert tolerance("float64") == Tolerance(1e-7, 1e-7)
            assert tolerance("float32") == tolerance("complex64") == Tolerance(0.01, 0)
            assert tolerance("float16") == Tolerance(0.04, 0.03)
            assert tolerance("bfloat16").ulps == 4
            with pytest.raises(AssertionError, match="from the ini line 'float32 rtol=0.01 atol=0'"):
                assert_close(np.float32(1.1), np.float32(1))

        @pytest.mark.tolerance(rtol=0.1, atol=0.001)
        class TestMarked:
            @pytest.mark.tolerance(rtol={"float16": 0.2})
            def test_closest_wins(self, tolerance):
                assert (tolerance("float16"), tolerance("float32")) == (Tolerance(0.2, 0.001), Tolerance(0.1, 0.001))
                assert allclose(1.05, 1.0) and not allclose(1.05, 1.0, rtol=0.01)

            def test_in_a_thread(self):
                seen = []
                thread = threading.Thread(target=lambda: seen.append(tolerance("float32").rtol))
                thread.start(), thread.join()
                assert seen == [0.1]

            @given(x=st.floats(1, 2))
            def test_under_given(self, assert_close, allclose, tolerance, gradcheck, x):
                assert_close(1.05 * x, x)

        def test_nothing_leaks():
            assert not allclose(1.05, 1.0)
    """
    run(source).assert_outcomes(passed=5)


@pytest.mark.parametrize("lines", ['["float32 rtol=0.01", "bf16 atol=1"]', '"""\nfloat32 rtol=0.01\n"""'])
def test_toml(run, pytester, lines):
    pytester.makepyprojecttoml(f"[tool.pytest.ini_options]\nmlnumerics_tolerances = {lines}")
    run("def test_it(tolerance): assert tolerance('float32').rtol == 0.01").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("mlnumerics_tolerances = float32", "write 'dtype[@device] rtol="),
        ("mlnumerics_tolerances = float32 1e-3", "write 'dtype[@device] rtol="),
        ("mlnumerics_tolerances = float32 rtol=0,001", "write 'dtype[@device] rtol="),
        ("mlnumerics_tolerances = flaot32 rtol=1", "Did you mean 'float32'"),
        ("mlnumerics_tolerances = float32@cdua rtol=1", "Did you mean 'cuda'"),
        ("mlnumerics_tolerances = float32 rtl=1", "Did you mean 'rtol'"),
        ("mlnumerics_tolerances = float32 rtol=tiny", "must be a number"),
        ("mlnumerics_tolerances = float32 rtol=nan", "finite and at least 0"),
        ("mlnumerics_tolerances = float32 rtol=1\n  fp32 atol=1", "merge the two"),
        ("mlnumerics_preset = troch", "Did you mean 'torch'"),
        ("mlnumerics_require = cdua", "Did you mean 'cuda'"),
    ],
)
def test_a_bad_ini_line_is_a_usage_error(run, pytester, setting, message):
    pytester.makeini(f"[pytest]\n{setting}")
    result = run("def test_it(): pass")
    assert result.ret == pytest.ExitCode.USAGE_ERROR and message in result.stderr.str()


@pytest.mark.parametrize(
    "marker",
    [
        "tolerance(rtl=1)",
        "tolerance(1e-3)",
        "tolerance",
        "tolerance(rtol=-1)",
        "gradcheck(order=0)",
        "gradcheck(mode='rev')",
        "requires('cdua')",
        "requires",
        "requires_cuda(memory=1)",
        "requires_cuda(absent='yes')",
        "requires_torch('2.4+')",
        "autocast('float32')",
        "tf32('off')",
    ],
)
def test_a_bad_marker_is_an_error_even_beside_a_skip_or_xfail(run, marker):
    result = run(f"""
        import pytest
        @pytest.mark.xfail
        @pytest.mark.{marker}
        @pytest.mark.requires_api("no.such.module")
        def test_it(): pass
    """)
    result.assert_outcomes(errors=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.re_match_lines([r"E +(TypeError|ValueError)"])
    result.stdout.no_fnmatch_line("*pytest_mlnumerics*.py:*")


@pytest.mark.parametrize("args", [(), ("--assert=plain",)])
def test_assert_allclose_shows_the_whole_report(run, args):
    source = """
        import unittest
        import numpy as np
        from hypothesis import given, strategies as st
        from pytest_mlnumerics import allclose

        x = np.arange(1.0, 9)

        def test_plain():
            assert allclose(2 * x, x)

        @given(st.integers(3, 9))
        def test_given(k):
            assert allclose(k * x, x)

        class TestCase(unittest.TestCase):
            def test_it(self):
                self.assertTrue(allclose(4 * x, x))

        def test_another_failure():
            assert not allclose(5 * x, x)
            assert x.size == 0
    """
    result = run(source, *args)
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines([f"*likely cause*factor of {k}" for k in (2, 3, 4)])
    result.stdout.no_fnmatch_line("*factor of 5")


@pytest.mark.parametrize(("ini", "expected"), [("", (False, True)), ("False", (True, True)), ("true", (False, False))])
def test_the_default_of_check_dtype(run, pytester, ini, expected):
    pytester.makeini(f"[pytest]\nmlnumerics_check_dtype = {ini}" if ini else "[pytest]")
    source = f"""
        import numpy as np, pytest
        from pytest_mlnumerics import allclose, assert_close, objects_are_equal

        def verdicts(**options):
            pair = np.ones(2, "f"), np.ones(2)
            assert not objects_are_equal(*pair)
            try:
                assert_close(*pair, **options)
            except AssertionError:
                return False, bool(allclose(*pair, **options))
            return True, bool(allclose(*pair, **options))

        def test_ini():
            assert verdicts() == {expected}

        @pytest.mark.tolerance(check_dtype=True)
        class TestMarked:
            def test_class(self):
                assert verdicts() == (False, False) and verdicts(check_dtype=False) == (True, True)

            @pytest.mark.tolerance(check_dtype=False)
            def test_own(self):
                assert verdicts() == (True, True)
    """
    run(source).assert_outcomes(passed=3)


def test_a_false_allclose_that_nobody_looks_at_fails_its_test(run):
    source = """
        import pytest
        from pytest_mlnumerics import allclose

        @pytest.fixture
        def rejection():
            return allclose(1.0, 2.0)

        def test_dropped():
            allclose([1.0, 2.0], [1.0, 3.0])

        def test_kept(request):
            request.node.result = allclose(1.0, 2.0)

        def test_looked_at(rejection):
            assert not rejection and not allclose(1.0, 2.0)
    """
    result = run(source)
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["allclose at *test_it.py:9 is false, and was never used*", "1 of 2 leaves differ"])
