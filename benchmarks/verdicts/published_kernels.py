"""Whole suites for the kernels of liger-kernel and fla, under Triton's interpreter, in float32 and bfloat16."""

import statistics
from functools import partial

from ..harness import record
from ..harness.cases import FAIL, PASS, case
from ..harness.suites import run_suite
from ..harness.tables import count_of, false_alarms, verdicts
from ..subjects.published_faults import FAULTS
from ..subjects.published_kernels import FLA, LIGER

CONFIRMATION = "without this package"


def declare(suite, faults):
    run_suite(suite, lambda test: FAIL if any(part in test for part in faults) else PASS, "test_")
    for part, confirm in faults.items():
        case(CONFIRMATION, part, expected=FAIL, check=confirm)


def groups():
    declared = {}
    for library, suites in ("liger-kernel", LIGER), ("fla", FLA):
        for name, suite in suites.items():
            declared[library, name] = partial(declare, suite, FAULTS.get((library, name), {}))
    return declared


def tables(outcomes):
    tests = [outcome for outcome in outcomes if outcome.verdict != "skipped" and CONFIRMATION not in outcome.case]
    seconds = [value for (name, _), value in record.read_seconds().items() if name == "published_kernels"]
    confirmations = [outcome.verdict for outcome in outcomes if CONFIRMATION in outcome.case]
    return {
        "published kernels": [
            ["suites", "false alarms", "red for their faults", "confirmed", "median suite", "slowest suite"],
            [
                len(seconds),
                false_alarms(tests),
                verdicts(tests, FAIL).count(FAIL),
                count_of(FAIL, confirmations),
                f"{statistics.median(seconds):.0f} s",
                f"{max(seconds):.0f} s",
            ],
        ]
    }
