"""Ports copies of SciPy's and optax's tests to our `assert_close`, and applies the patch that the report writes."""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ..verdicts.real_assertions import SUITES

# What a maintainer would write first: the suite's own assertions, with their names and keywords, on ours.
CONFTEST = """
import chex
import jax
import numpy as np
from optax._src import test_utils
from scipy._lib import _array_api
from scipy.conftest import pytest_configure, xp

from pytest_mlnumerics import assert_close


def assert_allclose(actual, desired, rtol=None, atol=None, equal_nan=True, err_msg="", **others):
    actual, desired = np.broadcast_arrays(np.asarray(actual), np.asarray(desired))
    assert_close(actual, desired, rtol=rtol, atol=atol, equal_nan=equal_nan, check_dtype=False)


def assert_trees_all_close(actual, desired, rtol=None, atol=None, **others):
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(desired), strict=True):
        assert_allclose(*leaves, rtol=rtol, atol=atol)


np.testing.assert_allclose = _array_api.xp_assert_close = assert_allclose
chex.assert_trees_all_close = test_utils.assert_trees_all_close = assert_trees_all_close
"""


def run(folder, *flags):
    command = [sys.executable, "-m", "pytest", "-v", "--tb=no", "-pno:randomly", "-m", "not slow and not xslow", *flags]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout
    return re.findall(r"^(\S+::.*) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)", output, re.M), output


def row_for(library, folder):
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "pytest.ini").write_text("[pytest]")
    for module in SUITES[library]:
        source = Path(importlib.util.find_spec(module).origin)
        (package := folder / module.replace(".", "_")).mkdir()
        shutil.copy(source, package / "test_it.py")
        (package / "__init__.py").write_text("")
        if library == "scipy":  # its tests import from their package, and read its data
            shutil.copy(source.parent / "__init__.py", package)
            (package / "data").symlink_to(source.parent / "data")

    before, output = run(folder, "--mlnumerics-report=edits.patch")
    counts = re.search(r"tolerances of ([\d,]+) of ([\d,]+) calls, and sets ([\d,]+)", output).groups()
    deleted, measured, replaced = (int(count.replace(",", "")) for count in counts)
    subprocess.run(["git", "apply", "--whitespace=nowarn", "edits.patch"], cwd=folder, check=True)
    after, _ = run(folder)
    passed = sum(outcome == "PASSED" for _, outcome in before)
    changed = sum(old != new for old, new in zip(before, after, strict=True))
    share = f"{deleted:,} of {measured:,} ({deleted / measured:.0%})"
    return [{"scipy": "SciPy"}.get(library, library), f"{passed:,} of {len(before):,}", share, replaced, changed]


def tables():
    table = [["six test modules of", "tests that pass on ours", "tolerances deleted", "replaced", "outcomes changed"]]
    for library in SUITES:
        with tempfile.TemporaryDirectory() as folder:
            table.append(row_for(library, Path(folder)))
    return {"porting": table}
