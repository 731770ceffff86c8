"""Runs part of a library's shipped tests with and without --mlnumerics-audit, and compares outcomes and time.

The two runs go side by side, so that a busy machine slows both alike.
"""

import concurrent.futures
import re
import subprocess
import sys
import tempfile
import time

SUITES = {
    "SciPy": (
        "scipy.linalg.tests.test_basic",
        "scipy.special.tests.test_basic",
        "scipy.stats.tests.test_distributions",
    ),
    "scikit-learn": (
        "sklearn.preprocessing.tests.test_data",
        "sklearn.metrics.tests.test_regression",
        "sklearn.utils.tests.test_extmath",
    ),
    "optax": (
        "optax.losses._regression_test",
        "optax.schedules._schedule_test",
        "optax.transforms._clipping_test",
        "optax.tree_utils._tree_math_test",
    ),
}


def run(suite, flags):
    command = [sys.executable, "-m", "pytest", "-v", "-pno:randomly", "-m", "not slow and not xslow", *flags]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*command, "--pyargs", *SUITES[suite]], cwd=folder, capture_output=True, text=True, check=False
        )
    outcomes = re.findall(r"^(.*::.*) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)", done.stdout, re.M)
    return time.perf_counter() - start, outcomes, done.stdout


def compared(suite):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        (plain, before, _), (audited, after, output) = pool.map(run, [suite] * 2, [[], ["--mlnumerics-audit"]])
    findings = re.search(r"tolerance used =+\n(.*)", output)[1]
    outcomes = "the same" if before == after else "differ"
    return [suite, f"{len(before):,}", outcomes, f"{audited / plain:.2f} times", findings]


def tables():
    return {"audit": [["suite", "tests", "outcomes", "time", "findings"], *map(compared, SUITES)]}
