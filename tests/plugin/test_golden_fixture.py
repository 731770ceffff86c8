import pytest

from pytest_mlnumerics.plugin.goldens import _file_name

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


def test_any_test_id_gets_its_own_safe_name():
    ids = ["t[a/b]", "t[a-b]", "t[A-b]", "t[../../x]", "t[\0:*]", "t[" + "é" * 500 + "]", "t[" + "x" * 500 + "]"]
    files = [_file_name(test_id, name) for test_id in ids for name in (None, "", "x")]
    assert len({file.lower() for file in files}) == len(files)
    assert all("/" not in file and len(file) < 110 for file in files)
    assert (
        _file_name("test_it[a/b]", "steps") == "test_it-a-b-steps.8d5dcccbd0.safetensors"
    )  # as users' files are named


@pytest.mark.parametrize(
    ("marker", "rest"),
    [
        ("", "assert False"),
        ("", "pytest.skip()"),
        ("", "pytest.xfail()"),
        ("", "request.addfinalizer(lambda: 1 / 0)"),
        ("", "allclose(1.0, 2.0)"),
        ("", "request.addfinalizer(lambda: [allclose(1.0, 2.0)])"),
        ("@pytest.mark.xfail", "pass"),
    ],
)
def test_an_update_writes_only_for_a_test_that_passes(run, pytester, marker, rest):
    source = "import pytest\n{}\ndef test_it(assert_golden, allclose, request):\n    assert_golden({})\n    {}"
    run(source.format("", 1.0, "pass"), "--mlnumerics-update")
    (file,) = pytester.path.glob("goldens/*/*")
    before = file.read_bytes()
    result = run(source.format(marker, 2.25, rest), "--mlnumerics-update")
    result.stdout.fnmatch_lines(["golden files not written, since their tests did not pass: 1"])
    assert file.read_bytes() == before


MODULE = """
    import pytest

    @pytest.mark.parametrize("size", {sizes})
    def test_a(assert_golden, size):
        for name in {names}:
            assert_golden(size, name)

    def test_a_later(assert_golden):
        {before}
        assert_golden(0, "two words")
"""


@pytest.mark.parametrize(
    ("options", "unread"),
    [
        ([], ["test_a-1-backward", "test_a-2-backward", "test_a-2-forward"]),
        (["-n2"], ["test_a-1-backward", "test_a-2-backward", "test_a-2-forward"]),
        (["-k", "not later"], ["test_a-1-backward"]),
        (["test_it.py::test_a"], ["test_a-1-backward"]),
        (["test_it.py::test_a_later"], []),
    ],
)
def test_goldens_that_are_no_longer_read_are_named_and_kept(run, pytester, options, unread):
    run(MODULE.format(sizes=[1, 2], names=["forward", "backward"], before=""), "--mlnumerics-update")
    result = run(MODULE.format(sizes=[1], names=["forward"], before="pytest.skip()"), *options)
    named = [line.rpartition("/")[2].partition(".")[0] for line in result.outlines if line.endswith(".safetensors")]
    assert named == unread
    assert len(list(pytester.path.glob("goldens/*/*"))) == 5
