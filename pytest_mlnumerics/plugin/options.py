"""Command-line and ini options."""

from __future__ import annotations

import itertools
from typing import Any

import pytest

_REPORT = "--mlnumerics-report"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("mlnumerics", "testing ML numerics").addoption
    for name, text in (
        ("require", "capabilities whose absence is an error instead of a skip, such as cuda,amp"),
        ("devices", "run only these cases of the devices marker, such as cpu,cuda"),
        ("dtypes", "run only these cases of the dtypes marker, such as float32,bf16"),
    ):
        add(f"--mlnumerics-{name}", action="append", default=[], metavar="NAMES", help=text)
    add("--mlnumerics-update", action="store_true", help="write the files of assert_golden")
    add("--mlnumerics-guard", action="store_true", help="run every test as if it had the guard_memory marker")
    add(
        _REPORT,
        nargs="?",
        const="",
        action="append",
        metavar="FILE",
        help="show how much of its tolerance each check used; =FILE.json or .html writes that, and .patch the edits",
    )
    add("--mlnumerics-audit", action="store_true", help="the same for the assertions of NumPy, torch and JAX")
    add("--mlnumerics-audit-fail", action="store_true", help="audit, and fail the run if a call is vacuous")
    parser.addini("mlnumerics_tolerances", "lines of 'dtype[@device] rtol=... atol=...'", "linelist")
    parser.addini("mlnumerics_preset", "the default tolerances: scaled, exact, torch or jax")
    parser.addini("mlnumerics_check_dtype", "the default of check_dtype in comparisons", "bool", None)
    parser.addini("mlnumerics_audit_helpers", "the dotted names of the suite's own closeness assertions", "linelist")
    parser.addini("mlnumerics_framework", "the default of framework= in the markers: torch, jax or numpy")
    parser.addini("mlnumerics_require", "as --mlnumerics-require", "linelist")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    # A bare flag would take the test path after it for its file.
    for position, (flag, following) in enumerate(itertools.pairwise(args)):
        if flag == _REPORT and not following.lower().endswith((".json", ".html", ".patch")):
            args[position] = f"{_REPORT}="
            early_config.known_args_namespace.file_or_dir = parser.parse_known_args(args).file_or_dir
    # Before any conftest, which may wrap an assertion in a partial or a default argument.
    _start_audit(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _start_audit(config, config.option)


def _start_audit(config: pytest.Config, given: Any) -> None:
    audits = given.mlnumerics_audit or given.mlnumerics_audit_fail
    if (audits or given.mlnumerics_report) and not config.pluginmanager.has_plugin("mlnumerics-audit"):
        from .audit import AuditPlugin

        config.pluginmanager.register(AuditPlugin(config, audits=audits), "mlnumerics-audit")
