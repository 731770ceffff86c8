import html.parser
import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
import torch

PLANTED = """
import jax.numpy as jnp, numpy as np, pytest, torch
from numpy import allclose
from numpy.testing import assert_allclose

x = np.linspace(1, 2, 50)
t, j = torch.tensor(x).float(), jnp.asarray(x)

def test_numpy():
    assert_allclose(x * (1 + 1e-9), x)  # sound
    assert_allclose(x * (1 + 9e-8), x)  # tight
    assert_allclose(x + 1e-4, x, rtol=0.3)  # loose
    assert_allclose(actual=x + 1e-4, desired=x, atol=5)  # vacuous
    assert allclose(1.001e-9 * x, 1e-9 * x)  # vacuous
    assert_allclose(x[:0], 1)  # vacuous
    assert_allclose(x * np.nan, x * np.nan)  # vacuous
    assert_allclose(x * np.nan, np.nan)  # sound
    assert_allclose(np.ma.array(x, mask=True), 7)  # vacuous
    assert_allclose(1e-12 * x, 0, atol=1e-9)  # sound
    assert np.allclose([[1, 2], [1, 2]], [1, 2], 0.5)  # loose

def test_torch():
    torch.testing.assert_close({"a": [t + 0, 1e-9 * t]}, {"a": [t, 1e-9 * t]})  # vacuous
    torch.testing.assert_close(1e-7 * t, 1.01e-7 * t)  # vacuous
    torch.testing.assert_close((t * 1.01).bfloat16(), t.bfloat16(), rtol=0, atol=5.0)  # vacuous
    torch.testing.assert_close(t + 1.05e-5, t)  # tight
    assert torch.allclose(t * 1.001, t, atol=0.5)  # loose

def test_jax():
    assert jnp.allclose(j, j)  # sound
    assert jnp.allclose(j * 1.009, j, rtol=1e-2)  # tight

def test_expected_to_fail():
    assert not np.allclose(x, 2 * x)
    with pytest.raises(AssertionError):
        assert_allclose(x, 2 * x)

@pytest.mark.xfail
def test_known_to_fail():
    assert_allclose(x, x, atol=5)
    assert_allclose(x, 2 * x)
"""


@pytest.fixture
def audit(run, pytester):
    def audited(source, *args, **options):
        result = run(source, "--mlnumerics-audit", "--mlnumerics-report=out/r.json", *args, **options)
        report = json.loads((pytester.path / "out" / "r.json").read_text())
        assert report["version"] == 1
        return result, report["sites"]

    return audited


@pytest.mark.parametrize("workers", ["0", "2"])
def test_planted_assertions_get_exactly_their_findings(audit, workers):
    result, sites = audit(PLANTED, "-n", workers)
    result.assert_outcomes(passed=4, xfailed=1)
    lines = enumerate(PLANTED.strip().splitlines(), 1)
    planted = {number: line.rpartition("# ")[2] for number, line in lines if "# " in line}
    assert {site["line"]: site["finding"] for site in sites} == planted
    assert all(site["calls"] == 1 and site["file"] == "test_it.py" for site in sites)
    listed = re.findall(r"test_it.py:(\d+) (\w+)", result.stdout.str())
    assert {int(line): finding for line, finding in listed} == {n: f for n, f in planted.items() if f != "sound"}


def test_a_suggestion_pasted_in_passes_and_is_sound(audit):
    lines = PLANTED.strip().splitlines()
    suggested = [site for site in audit(PLANTED)[1] if site["suggestion"]]
    assert len(suggested) == 11
    for site in suggested:
        call = re.sub(r", ([ar]tol=[^,)]+|0\.5)", "", lines[site["line"] - 1].partition(")  #")[0])
        lines[site["line"] - 1] = "{}, rtol={rtol}, atol={atol})".format(call, **site["suggestion"])
    result, sites = audit("\n".join(lines))
    result.assert_outcomes(passed=4, xfailed=1)
    assert {site["line"] for site in sites if site["finding"] == "sound"} >= {site["line"] for site in suggested}


def test_audit_fail_is_about_vacuous_calls_alone(run):
    assert run(PLANTED, "--mlnumerics-audit").ret == pytest.ExitCode.OK
    assert run(None, "--mlnumerics-audit-fail").ret == pytest.ExitCode.TESTS_FAILED
    assert run(None, "--mlnumerics-audit-fail", "-k", "jax").ret == pytest.ExitCode.OK


def test_conftest_helpers_count_and_libraries_do_not(audit, pytester):
    pytester.makeconftest("""
        import functools, pytest
        from numpy.testing import assert_allclose

        lenient = functools.partial(assert_allclose, atol=9)

        @pytest.fixture
        def check():
            return lambda a, b: lenient(a, b)
    """)
    pytester.makepyfile(solver="import numpy as np\ndef converged(a, b): return np.allclose(a, b, atol=9)")
    source = """
        import solver

        def test_it(check):
            for _ in range(1000):
                check(1.0, 1.0)
            assert solver.converged(1, 2)
    """
    result, sites = audit(source, fresh=True)  # where NumPy is first imported after the audit has begun
    result.assert_outcomes(passed=1)
    assert [(site["line"], site["via"], site["calls"], site["finding"]) for site in sites] == [
        (5, "conftest.py:8", 1000, "vacuous")
    ]


def test_nothing_changes_for_the_suite(audit):
    source = """
        import pickle, warnings
        import jax, jax.numpy as jnp, numpy as np, pytest, torch

        def scripted(a):
            return torch.allclose(a, a)

        @pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
        def test_traced_calls():
            assert jax.jit(lambda a: jnp.allclose(a, a))(jnp.ones(2))
            assert jax.jit(jnp.allclose)(1.0, 1.0)
            assert torch.jit.script(scripted)(torch.ones(2))
            with torch._dynamo.config.patch(capture_scalar_outputs=True):
                assert torch.compile(scripted, backend="eager")(torch.ones(2))

        class Duck:
            def __array_function__(self, function, types, args, kwargs):
                warnings.warn("quack", stacklevel=2)
                return {np.allclose: "dispatched"}[function]

        def test_results_errors_and_warnings():
            with pytest.warns(UserWarning) as caught:
                assert np.allclose(Duck(), Duck()) == "dispatched"
            assert [warning.filename for warning in caught] == [__file__]
            with pytest.raises(ValueError, match="broadcast"):
                np.allclose([1, 2], [1, 2, 3])
            assert pickle.loads(pickle.dumps(np.allclose)) is np.allclose
    """
    originals = np.allclose, np.testing.assert_allclose, torch.allclose, torch.testing.assert_close, jnp.allclose
    result, sites = audit(source)
    result.assert_outcomes(passed=2)
    assert sites == []
    after = np.allclose, np.testing.assert_allclose, torch.allclose, torch.testing.assert_close, jnp.allclose
    assert list(map(id, after)) == list(map(id, originals))


OURS = """
    import numpy as np, pytest, torch
    from pytest_mlnumerics import assert_close, check_reference

    x = np.linspace(1, 2, 600).reshape(20, 30)

    def test_passing():
        assert type(np.allclose).__name__ != "Watcher"
        assert_close(x * 1.005, x, rtol=0.01, atol=0)
        assert_close(x + 0, x, atol=0.5)
        check_reference(torch.sin, torch.sin, torch.ones(3))

    @pytest.mark.gradcheck
    def test_marked():
        return torch.sin, torch.ones(3)

    @pytest.mark.parametrize("label", ["<script>alert(1)</script>"])
    def test_failing(label):
        assert_close(np.where(x > 1.9, 0, x), x)
"""


def test_the_report_covers_our_own_checks(run, pytester):
    result = run(OURS, "--mlnumerics-report=r.json", "--mlnumerics-report", "r.html")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(
        ["*test_it.py:9 loose*", "nearest to failing*", "*test_it.py:8 assert_close, used 50%*"]
    )
    sites = json.loads((pytester.path / "r.json").read_text())["sites"]
    assert sorted((site["line"], site["check"], site["finding"]) for site in sites) == [
        (8, "assert_close", "sound"),
        (9, "assert_close", "loose"),
        (10, "check_reference", "sound"),
        (12, "check_grads", "sound"),
        (18, "assert_close", "failed"),
    ]
    assert [max(row) > 1 for row in sites[0]["heat"]] == [False] * 18 + [True] * 2

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.append((tag, dict(attrs))), texts.append
    parser.feed((pytester.path / "r.html").read_text())
    assert "test_it.py::test_failing[<script>alert(1)</script>]" in texts
    assert [tag for tag, _ in tags if tag in ("script", "svg")] == ["svg", "script"]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in tags)


def test_a_bare_report_flag_leaves_the_path_after_it(run, pytester):
    pytester.makepyfile(test_other="def test_other(): assert False")
    run("def test_it(): pass", "--mlnumerics-report", "test_it.py").assert_outcomes(passed=1)


@pytest.mark.parametrize("path", ["r.txt", "test_it.py/r.json", "folder.json"])
def test_a_report_that_cannot_be_written_is_refused_first(run, pytester, path):
    pytester.mkdir("folder.json")
    result = run("def test_it(): open('ran', 'w').close()", f"--mlnumerics-report={path}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR and not (pytester.path / "ran").exists()
