"""What each clause works with: the plain run, and the two ways in which another run can break a clause."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..._backends.watching import Fills
from ..._core.findings import Finding, Report, Stop, inconclusive, wrong
from ..._core.messages import Message
from ..._judge.compare import compare
from ..._judge.pairs import Agreement, Pair
from ..._judge.policy import Policy
from ..._report.words.common import Difference, Frame
from ..._report.words.contract import Broken
from ..._report.words.skips import Part, Why
from ..._run.elements import difference
from ..._run.guarding import CLEAN, Guarding
from ..._run.runner import execute
from ..._run.runs import MemoryFault, Results, Run


@dataclass(frozen=True)
class Contract:
    plain: Results  # what every other run must give
    policy: Policy
    report: Report
    mutates: frozenset[str]
    left_out: frozenset[str]  # the clauses in the caller's `skip=`
    deterministic: bool
    is_random: bool
    hides_draws: bool  # in a kernel, where the guard cannot make them independent of the layout

    @property
    def run(self) -> Run:
        return self.plain.run

    def execute(self, run: Run, fills: Fills | None = CLEAN) -> Results:
        __tracebackhide__ = True
        return execute(run, guarding=Guarding(self.mutates, fills, finds_races="races" not in self.left_out))

    def on(self, run: Run) -> Contract:
        """The same contract for other values."""
        __tracebackhide__ = True
        return replace(self, plain=self.execute(run))

    def skip_clause(self, clause: str, why: Message) -> None:
        if not self.report.has_skipped(Part.CLAUSE(clause=clause)):
            self.report.skip(Part.CLAUSE(clause=clause), Why.ACCEPT_WITH_SKIP(why=why))

    def misuse(self, faults: Iterable[MemoryFault], clause: str = "", when: Message | None = None) -> Finding | None:
        """The first misuse of memory. If that happens only `when` a `clause` is tried, that clause is to blame."""
        for fault in faults:
            if fault.clause not in self.left_out:
                blamed = clause if clause and fault.clause != "races" else fault.clause
                return broken(blamed, _under(when, fault.problem), is_backward=fault.is_backward)
        return None

    def disagreement(self, clause: str, when: Message, actual: Results) -> Finding | None:
        """Unless `actual` has the plain results, except for the function's own rounding."""
        __tracebackhide__ = True
        exact, rounded = [], []
        for key, leaf in actual.items():
            expected = self.plain[key]
            if self.deterministic or not leaf.dtype.inexact or leaf.dtype is not expected.dtype:
                exact.append(key)
            elif difference(key, leaf, expected):
                rounded.append(key)

        for agreement, keys in (Agreement.BITWISE, exact), (Agreement.ROUNDING, rounded):
            compared = compare(Pair(actual, self.plain, when, keys, agreement), self.policy)
            self.report.skips += compared.skips
            if compared.failure:
                return _as_broken_clause(clause, compared.failure)
        return None

    def require_agreement(self, clause: str, when: Message, actual: Results) -> None:
        __tracebackhide__ = True
        stop_at(self.disagreement(clause, when, actual))


def stop_at(finding: Finding | None) -> None:
    __tracebackhide__ = True
    if finding is not None:
        raise Stop(finding)


def broken(clause: str, problem: Message | None, *notes: Message, is_backward: bool) -> Finding:
    which_pass = "backward" if is_backward else "forward"
    return wrong(Broken.CLAUSE(clause=clause, which_pass=which_pass, problem=problem), *notes)


def _as_broken_clause(clause: str, finding: Finding) -> Finding:
    key, measurement = finding.key, finding.measurement
    assert key is not None
    if measurement is None:
        return broken(clause, _under(finding.reason, finding.problem), is_backward=key.is_derivative)
    problem = _under(finding.reason, Difference.NOT_CLOSE(key=key, measurement=measurement))
    if not finding.is_wrong:
        return inconclusive(Broken.UNDECIDED(problem=problem, doubt=finding.problem))
    return broken(clause, problem, Difference.DETAILS(measurement=measurement), is_backward=key.is_derivative)


def _under(when: Message | None, problem: Message | None) -> Message | None:
    return Frame.WITH_REASON(reason=when, problem=problem) if when else problem
