"""The plugin in suites that wrap their assertions, type their options loosely, and upgrade their libraries."""

import json
import os
import sys

import numpy as np
import pytest
import torch

from pytest_mlnumerics import available
from pytest_mlnumerics._core import files, private
from pytest_mlnumerics.plugin.settings import names
from pytest_mlnumerics.plugin.tolerances import ini_layers


def audit(run, pytester, source, *flags):
    result = run(source, "--mlnumerics-audit", "--mlnumerics-report=r.json", *flags)
    return result, {site["line"]: site for site in json.loads((pytester.path / "r.json").read_text())["sites"]}


def test_each_kind_of_assertion_is_measured_at_the_tests_line(run, pytester):
    source = """
        import chex, numpy as np, pytest, torch
        from pytest_mlnumerics import assert_close
        def wrapper(x): np.testing.assert_allclose(x + 0, x, atol=1e-6)
        @pytest.mark.parametrize("size", [SIZE])
        def test_it(size):
            x = np.full(2, size)
            wrapper(x)
            assert np.isclose(x + 0, x).all()
            assert torch.isclose(torch.tensor(x), torch.tensor(x)).all()
            assert {"a": size} == pytest.approx({"a": size})
            np.testing.assert_array_almost_equal(x + 0, x)
            chex.assert_trees_all_close({"x": x + 0}, {"x": x}, atol=1e-6)
            assert_close(x + 0, x, atol=1e-6)
    """
    for size, finding in (("1e-13", "vacuous"), ("1.0", "sound")):
        result, sites = audit(run, pytester, source.replace("SIZE", size), "--mlnumerics-audit-fail")
        assert {line: site["finding"] for line, site in sites.items()} == dict.fromkeys(range(7, 14), finding)
        assert (sites[7]["via"], sites[8]["via"], result.ret) == ("test_it.py:3", None, finding == "vacuous")


def test_a_suites_own_helpers_are_judged_by_calling_them_again(run, pytester):
    pytester.makeini("[pytest]\nmlnumerics_audit_helpers = test_it.near, test_it.TestIt.near; nowhere.near")
    source = """
        import numpy as np, pytest
        def near(label, ref, got, limit):
            print("called")
            if np.abs(got - ref).max() > limit: pytest.fail(label)
        class TestIt:
            def near(self, a, b): return bool(np.abs(a - b).max() < 0.5)
            def test_it(self, capsys):
                x = np.ones(3)
                near("a", x, x + 0, 2)
                near("b", x, x + 0, 0.5)
                near("c", x, x + 0, 1e-3)
                assert self.near(x + 0, x) and not self.near(x, -x)
                assert capsys.readouterr().out.count("called") == 3
    """
    result, sites = audit(run, pytester, source)
    result.assert_outcomes(passed=1)
    assert [sites[line]["finding"] for line in (9, 10, 11, 12)] == ["vacuous", "loose", "sound", "loose"]
    result.stdout.fnmatch_lines(["*names nowhere.near, but no module*"])


def test_an_audit_that_saw_nothing_says_so(run):
    run("def test_it(): pass", "--mlnumerics-audit").stdout.fnmatch_lines(
        ["*saw no comparison*mlnumerics_audit_helpers*"]
    )


def test_markers_beside_optimizers_given_methods_and_frozen_flags(run):
    source = """
        import pytest, torch
        from hypothesis import given, strategies as st

        @pytest.mark.autocast("bfloat16", "cpu")
        def test_a_step_is_seen():
            weight = torch.ones(1, 1, requires_grad=True)
            before = weight @ torch.ones(1, 1)
            with torch.no_grad():
                weight += 1
            assert weight @ torch.ones(1, 1) == 2 * before

        class TestIt:
            @pytest.mark.dtypes("float32", "bf16")
            @given(n=st.booleans())
            def test_function(self, dtype, n, assert_close):
                assert_close(n, n)

        @pytest.fixture(scope="module")
        def frozen():
            torch.backends.disable_global_flags()
            yield
            torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True

        @pytest.mark.tf32(False)
        def test_tf32(frozen):
            assert not torch.backends.cudnn.allow_tf32
    """
    run(source).assert_outcomes(passed=4)
    assert torch.backends.cudnn.allow_tf32


def test_the_allclose_fixture_takes_the_keywords_of_pytest_allclose(allclose, request):
    wave = np.sin(np.arange(20.0))
    assert allclose(np.roll(wave, 1), wave, xtol=1, print_fail=0) and not allclose(np.roll(wave, 2), wave, xtol=1)
    assert allclose(a=wave + 1e-3, b=wave, atol=0.01, record_rmse=True)
    assert dict(request.node.user_properties)["rmse"] == pytest.approx(1e-3)


def test_a_write_that_fails_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    file = tmp_path / "report.json"
    files.write_whole(file, b"old")
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        files.write_whole(file, b"new")
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"old"


@pytest.mark.parametrize(
    "text",
    [
        "cuda,amp",
        " cuda ; amp",
        "cuda,\xa0amp",
        "cuda;amp  # both",
        "cuda\namp # needed on the runner's card",
        '["cuda", "amp"]',
    ],
)
def test_names_as_people_type_them(text):
    assert names([text]) == ["cuda", "amp"]


@pytest.mark.parametrize(
    "text", ["FP32@CUDA RTOL = 1e-3 ; atol=0", "float32 @ cuda: rtol=1e-3, atol=0 # for a card with TF32"]
)
def test_tolerances_as_people_type_them(text):
    found, clean = (ini_layers([line], "")[0] for line in (text, "float32@cuda rtol=1e-3 atol=0"))
    assert (found[0], found[1].rtol, found[1].atol) == (clean[0], clean[1].rtol, clean[1].atol)
    assert len(ini_layers(["half rtol=0.1; bf16 rtol=0.2"], " Torch ")) == 3


def test_a_broken_private_interface_costs_one_convenience(monkeypatch, assert_close):
    monkeypatch.setattr(private, "_lost", set())
    monkeypatch.setattr(sys.modules["hypothesis.control"], "currently_in_test_context", lambda: True)
    monkeypatch.delattr(sys.modules["hypothesis.control"], "current_build_context")
    with pytest.warns(RuntimeWarning, match="can no longer reach Hypothesis's running example"):
        assert_close(1.0, 1.0)
    assert_close(1.0, 1.0)


def test_a_registered_backend(run, pytester):
    pytester.makeconftest("""
        from pytest_mlnumerics import Backend
        def pytest_mlnumerics_backend(array_type):
            return Backend("boxed", lambda box: box.open()) if array_type.__name__ == "Box" else None
    """)
    source = """
        class Box:
            def __init__(self, *values): self.open = lambda: values
        def test_it(allclose):
            assert allclose(Box(1 + 1e-12), Box(1.0)) and not allclose(Box(1.1), Box(1.0))
    """
    run(source).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("machine", "dtype", "native"),
    [
        ("H100", "float8_e5m2", True),
        ("H100", "float8_e4m3fnuz", False),
        ("H100", "float8_e8m0fnu", False),
        ("B200", "float8_e8m0fnu", True),
        ("ROCm", "float8_e4m3fnuz", True),
        ("busy card", "float32", False),
    ],
)
def test_what_a_card_can_do(describe_machine, machine, dtype, native):
    describe_machine(machine)
    assert available("dtype", dtype, "cuda") == native and available("cuda") == (machine in ("H100", "B200"))


@pytest.mark.parametrize(
    "line",
    [
        "mlnumerics_require = cpu ; needed on the runner",
        "mlnumerics_require = cpu ; the runner's",
        "mlnumerics_tolerances = float32 rtol=1e-3 ; for a card with TF32",
        "mlnumerics_preset = torch ; for now",
        "mlnumerics_audit_helpers = lib.check ; our own",
    ],
)
def test_a_comment_after_a_semicolon_says_to_use_a_hash(run, pytester, line):
    pytester.makeini(f"[pytest]\n{line}")
    result = run("def test_it(): pass", "--mlnumerics-audit")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*use `#` for a comment"])
