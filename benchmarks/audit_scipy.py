"""Runs part of SciPy's shipped tests with and without --mlnumerics-audit, and compares outcomes and time."""

import re
import subprocess
import sys
import tempfile
import time

from tables import print_table

SUITE = ("scipy.linalg", "scipy.special.tests.test_basic", "scipy.stats.tests.test_distributions")


def run(folder, *flags):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "-pno:randomly",
        "-m",
        "not slow and not xslow",
        *flags,
        "--pyargs",
    ]
    start = time.perf_counter()
    output = subprocess.run([*command, *SUITE], cwd=folder, capture_output=True, text=True, check=False).stdout
    outcomes = re.findall(r"^(.*::.*) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)", output, re.M)
    return time.perf_counter() - start, outcomes, output


def main():
    with tempfile.TemporaryDirectory() as folder:
        runs = [run(folder, *flags) for _ in range(2) for flags in ((), ("--mlnumerics-audit", *sys.argv[1:]))]
    plain, audited = (min(seconds for seconds, *_ in runs[side::2]) for side in (0, 1))
    same = all(outcomes == runs[0][1] for _, outcomes, _ in runs)
    findings = re.search(r"tolerance used =+\n(.*)", runs[1][2])[1]
    row = [f"{len(runs[0][1]):,}", same, f"{plain:.0f} s", f"{audited:.0f} s ({audited / plain:.2f}x)", findings]
    print_table(["tests", "same outcomes", "plain", "audited", "found"], [row])


if __name__ == "__main__":
    main()
