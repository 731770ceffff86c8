import pytest

USES_EVERYTHING = """
    import pytest
    from pytest_mlnumerics import requires_api

    @requires_api("os.path")
    @pytest.mark.tolerance(rtol=0.1)
    def test_it(assert_close, allclose, tolerance, gradcheck, assert_golden):
        assert_close(1.05, 1.0)
"""


@pytest.mark.parametrize(
    ("autoload", "flag", "conftest"),
    [(a, f, c) for a in (True, False) for f in (True, False) for c in (True, False) if a or f or c],
)
def test_any_way_of_loading_works(run, pytester, monkeypatch, autoload, flag, conftest):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "" if autoload else "1")
    pytester.makeconftest("import pytest_mlnumerics\npytest_plugins = ['pytest_mlnumerics']" * conftest)
    run(USES_EVERYTHING, "-W", "error", *["-p", "mlnumerics"] * flag, fresh=True).assert_outcomes(passed=1)


@pytest.mark.parametrize("order", [("other", "mlnumerics"), ("mlnumerics", "other")])
def test_another_plugins_fixture_wins(run, pytester, order):
    pytester.syspathinsert()
    pytester.makepyfile(other="import pytest\n@pytest.fixture\ndef allclose(): return 'theirs'")
    source = "def test_it(allclose, assert_close): assert allclose == 'theirs'"
    result = run(source, "-p", order[0], "-p", order[1])
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["mlnumerics: the fixture 'allclose' is defined elsewhere*"])


@pytest.mark.parametrize("in_conftest", [False, True])
def test_a_projects_marker_stays_its_own_under_autoload(run, pytester, in_conftest):
    if in_conftest:
        pytester.makeconftest("def pytest_configure(config): config.addinivalue_line('markers', 'gradcheck: ours')")
    else:
        pytester.makeini("[pytest]\nmarkers = gradcheck: ours")
    source = "import pytest\n@pytest.mark.gradcheck('slow')\ndef test_it(): pass"
    result = run(source)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["mlnumerics: the marker 'gradcheck' is the project's own*"])
    run(source, "-p", "mlnumerics").assert_outcomes(errors=1)


def test_an_unmarked_suite_is_not_touched(run, describe_machine):
    runtimes = describe_machine("H100")
    result = run("""
        import pytest

        @pytest.fixture
        def device(): return "mine"

        @pytest.mark.parametrize("dtype, tolerance", [("any", 3)])
        def test_it(device, dtype, tolerance):
            assert (device, dtype, tolerance) == ("mine", "any", 3)
    """)
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= mlnumerics*")
    assert not runtimes["torch"].asked
