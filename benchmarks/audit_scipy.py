"""Runs part of SciPy's shipped tests with and without --mlnumerics-audit, and compares outcomes and time.

The two runs go side by side, so that a busy machine slows both alike. Arguments go to the audited one.
"""

import concurrent.futures
import re
import subprocess
import sys
import tempfile
import time

from tables import print_table

SUITE = ("scipy.linalg.tests.test_basic", "scipy.special.tests.test_basic", "scipy.stats.tests.test_distributions")


def run(flags):
    command = [sys.executable, "-m", "pytest", "-v", "-pno:randomly", "-m", "not slow and not xslow", *flags]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*command, "--pyargs", *SUITE], cwd=folder, capture_output=True, text=True, check=False)
    outcomes = re.findall(r"^(.*::.*) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)", done.stdout, re.M)
    return time.perf_counter() - start, outcomes, done.stdout


def main():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        (plain, before, _), (audited, after, output) = pool.map(run, [[], ["--mlnumerics-audit", *sys.argv[1:]]])
    findings = re.search(r"tolerance used =+\n(.*)", output)[1]
    row = [f"{len(before):,}", before == after, f"{plain:.0f} s", f"{audited:.0f} s ({audited / plain:.2f}x)", findings]
    print_table(["tests", "same outcomes", "plain", "audited", "found"], [row])


if __name__ == "__main__":
    main()
