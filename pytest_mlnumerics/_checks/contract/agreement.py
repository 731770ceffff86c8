"""Decides whether two ways to run a case give the same results."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ..._compare.engine import make_options
from ..._compare.report import details, summary
from ..._execution.keys import Key, Results
from ..._execution.leaves import Leaf, coarsest, differing_bits
from ..._execution.sampling import Run
from ..._judging.findings import Allowance, Expectation, Standard, not_passed, wrong
from ..._judging.judge import judge
from ..._judging.wording import DOUBTS, mismatch_of
from .trials import Case, Outcome, run


class Broken(Exception):
    def __init__(self, clause: str, which: str, headline: str, *lines: str, doubt: str | None = None) -> None:
        super().__init__(headline)
        self.clause, self.which, self.headline, self.lines, self.doubt = clause, which, headline, lines, doubt


@dataclass(frozen=True)
class Contract:
    """A case, its plain results, and what the clauses have had to leave out."""

    case: Case
    plain: Results
    deterministic: bool
    is_random: bool
    hides_draws: bool  # in a kernel, where the guard cannot make them independent of the layout
    left_out: frozenset[str]  # the clauses that the caller skips
    skipped: dict[str, str] = field(default_factory=dict)

    def require_clean(self, outcome: Outcome, clause: str | None = None, when: str = "") -> Results:
        """The results, unless memory was misused. If that happens only `when` a `clause` is tried, that is to blame."""
        for own, which, fault in outcome.faults:
            if own not in self.left_out:
                raise Broken(clause or own, which, f"{when}, {fault}" if when else fault)
        return outcome.results

    def on(self, case: Case) -> Contract:
        """The same contract for other values."""
        return replace(self, case=case, plain=run(case).results)

    def require_agreement(self, clause: str, when: str, found: Results) -> None:
        """`found` must be the plain results, but for the function's own rounding."""
        __tracebackhide__ = True
        changes = {
            key: text for key, leaf in found.items() if (text := differing_bits(leaf, self.plain[key], str(key)))
        }
        for key, text in changes.items():
            is_alike = (
                found[key].values.shape == self.plain[key].values.shape and found[key].dtype is self.plain[key].dtype
            )
            if self.deterministic or not is_alike or not found[key].dtype.inexact:
                raise Broken(clause, _pass_of(key), f"{when}, {text}")
        dtype = coarsest([*self.case.program.inputs, *found.values()])

        def allowance(leaf: Leaf) -> Allowance:
            return Allowance(dtype, make_options().tolerance(dtype, leaf.device or "cpu"))

        expected = Expectation(Run(self.case.program, None, self.case.seeds), self.plain)
        findings = judge({key: found[key] for key in changes}, expected, Standard(allowance, dtype, equal_nan=True))
        for key, finding in (wrong(findings) or not_passed(findings)).items():
            mismatch = mismatch_of(finding)
            lines = [line.strip() for line in details(mismatch, "plus its own rounding noise")[2:]]
            doubt = None if wrong(findings) else DOUBTS[finding.verdict]
            raise Broken(clause, _pass_of(key), f"{when}, {key} changes: {summary(mismatch)}", *lines, doubt=doubt)


def _pass_of(key: Key) -> str:
    return "backward" if key.is_derivative else "forward"
