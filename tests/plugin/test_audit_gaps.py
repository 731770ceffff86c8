"""Calls that no tolerance would mend, and audits that have not seen everything."""

import json

import pytest

HEAD = """
import os, jax, jax.numpy as jnp, numpy as np, pytest, torch
from pytest_mlnumerics import assert_close
x, small = torch.linspace(1, 2, 4), torch.full((4,), 1e-8)

def near(actual, expected):
    assert all((actual[k] - expected[k]).abs().max() < 1e-5 for k in expected)

def test_it():
    {}
"""


def audited(run, pytester, statement, *options):
    result = run(HEAD.format(statement), "--mlnumerics-audit-fail", "--mlnumerics-report=r.json", *options)
    return result, json.loads((pytester.path / "r.json").read_text())


@pytest.mark.parametrize(
    ("statement", "flaw"),
    [
        ("torch.testing.assert_close([x + 0, 0 * small], [x, small])", None),
        ("near({0: x + 0, 1: small + 0}, {0: x, 1: small})", None),
        ("assert_close([x + 0, x * np.nan], [x, x * np.nan], equal_nan=True)", None),
        ("y = np.ones(3); np.testing.assert_allclose(y[1:], y[1:])", "the same expression"),
        ("m = torch.nn.Linear(2, 2)\n    old = m.state_dict()\n    assert_close(m.state_dict(), old)", "no snapshot"),
        (
            "m = torch.nn.ReLU(); m.register_buffer('x', x)\n    for name, old in m.state_dict().items():\n"
            "        assert torch.allclose(m.get_buffer(name), old)",
            "no snapshot",
        ),
        ("assert np.isclose(0.0, 1e-9)", None),
        ("assert_close(x[:0] + 1, x[:0])", None),
        ("np.allclose(0, 1)", "is false, and is dropped"),
        ("torch.isclose(\n x + 1,\n x,\n ).all()", "is false, and is dropped"),
        ("np.allclose(1, 1), 'message'", "result is dropped"),
        ("1.0 == pytest.approx(2.0)", "is dropped"),
    ],
)
def test_what_checks_nothing(run, pytester, statement, flaw):
    result, report = audited(run, pytester, statement, "-omlnumerics_audit_helpers=test_it.near")
    (site,) = report["sites"]
    assert result.ret == 1 and site["finding"] == "vacuous"
    assert flaw in site["flaw"] and flaw in result.stdout.str() if flaw else site["flaw"] is None


@pytest.mark.parametrize(
    "statement",
    [
        "assert_close({'w': x.detach()}, {'w': x})",
        "big = torch.ones(300, 300); assert torch.allclose(big.data, big)",
        "y = np.ones(3); np.testing.assert_allclose(y[:], y)",
        "m = torch.nn.Linear(2, 2); m.a = m.bias\n    s = m.state_dict()\n    assert_close(s['a'], s['bias'])",
    ],
)
def test_an_array_that_faces_its_own_memory_is_listed_and_fails_no_run(run, pytester, statement):
    result, report = audited(run, pytester, statement)
    assert result.ret == 0 and [site["finding"] for site in report["sites"]] == ["aliased"]
    assert "aliased: an array faced its own memory" in result.stdout.str()


@pytest.mark.parametrize(
    "statement",
    [
        "torch.testing.assert_close([x + 0, 0 * x], [x, 0 * x])",
        "y = torch.eye(3); assert_close(y.T, y)",
        "y = jnp.ones(3); assert_close(y, y)",
        "is_close = np.allclose(1, 1); assert is_close",
        "print(np.allclose(1, 1))",
        "assert np.isclose(1.0, 1.0) and True",
        "np.testing.assert_allclose(0, np.sin(np.pi), atol=1e-12)",
        "assert_close(x[:0] + 1, torch.zeros(0))",
        "for n in 0, 3: assert_close(x[:n] + 0, x[:n])",
    ],
)
def test_what_does_check(run, pytester, statement):
    result, report = audited(run, pytester, statement)
    assert result.ret == 0 and [site["finding"] for site in report["sites"]] == ["sound"] and not report["incomplete"]


@pytest.mark.parametrize(
    ("statement", "option", "gap", "status"),
    [
        ("pass", "-omlnumerics_audit_helpers=lib.typo", "lib.typo", 1),
        ("os._exit(1)", "-n1", "workers that ended", 1),
        ("assert False", "-x", "stopped before", 1),
        ("assert np.allclose([1, 2], [1, 2], atol=np.ones(2))", "-q", "could not be measured", 0),
    ],
)
def test_an_incomplete_audit_says_so(run, pytester, statement, option, gap, status):
    result, report = audited(run, pytester, statement, option)
    assert result.ret == status and gap in report["incomplete"][0]
    result.stdout.fnmatch_lines([f"incomplete: *{gap}*"])


@pytest.mark.parametrize("option", ["--collect-only", "-knothing"])
def test_a_run_that_measures_nothing_keeps_the_last_report(run, pytester, option):
    reports = [audited(run, pytester, "assert_close(x + 0, x)", *options)[1] for options in ([], [option])]
    assert reports[0]["sites"] and reports[0] == reports[1]
