"""The one way to declare a case, and the outcome that is recorded for it."""

import time
import warnings
from dataclasses import dataclass, field

import torch
from torch.autograd.gradcheck import GradcheckError

from pytest_mlnumerics import InconclusiveCheck
from pytest_mlnumerics._run.checking import work_done

PASS, FAIL, INCONCLUSIVE = "pass", "fail", "inconclusive"


@dataclass(frozen=True)
class Outcome:
    group: tuple[str, ...]
    case: tuple[str, ...]
    expected: str  # the correct verdict: "pass" for correct code, and usually "fail" for a planted fault
    verdict: str
    calls: int  # of the code under test and of its reference
    samples: int  # of rounding noise
    peers: dict[str, str]  # the verdict of each tool that a user would use instead
    report: str = field(default="", compare=False)
    seconds: float = field(default=0.0, compare=False)  # of CPU time, without the peers

    @property
    def name(self):
        return " / ".join((*self.group, *self.case))


@dataclass
class RunningGroup:
    labels: tuple[str, ...]
    with_peers: bool
    outcomes: list[Outcome] = field(default_factory=list)


_running: list[RunningGroup] = []


def run_group(labels, declare_cases, *, with_peers):
    """Run the cases that `declare_cases` declares, from a fixed random state, and return their outcomes."""
    torch.manual_seed(0)
    _running.append(RunningGroup(labels, with_peers))
    try:
        declare_cases()
        return _running[-1].outcomes
    finally:
        _running.pop()


def case(*labels, expected, check, peers=None):
    """Declare a case, and run it at once, so that a Hypothesis example or a pytest hook can declare one too.

    `check` and each of `peers` take no arguments. They pass by returning and fail by raising an AssertionError. One
    that returns a string has given that as its verdict.
    """
    group = _running[-1]
    work_before = work_done.copy()
    start = time.process_time()
    verdict, report = verdict_of(check)
    seconds = time.process_time() - start
    work = work_done - work_before

    peer_verdicts = {}
    if peers and group.with_peers:
        for name, peer in peers.items():
            with torch.random.fork_rng():  # so that later cases draw the same values with and without the peers
                peer_verdicts[name] = verdict_of(peer)[0]
    labels = tuple(map(as_label, labels))
    group.outcomes.append(
        Outcome(group.labels, labels, expected, verdict, work["calls"], work["samples"], peer_verdicts, report, seconds)
    )


def expected_for(fault):
    return FAIL if fault else PASS


def as_label(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value)


def verdict_of(check):
    """Return the verdict and the report."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            returned = check()
    except InconclusiveCheck as error:
        return INCONCLUSIVE, str(error)
    except (AssertionError, GradcheckError) as error:
        return FAIL, str(error)
    except Exception as error:
        return f"raises {type(error).__name__}", str(error)
    return returned if isinstance(returned, str) else PASS, ""


def failure_report(check):
    """The report of a check that should fail, or an empty string if it passes. Other exceptions reach the caller."""
    try:
        check()
    except AssertionError as error:
        return str(error)
    return ""
