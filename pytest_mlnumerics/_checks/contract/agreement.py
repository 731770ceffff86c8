"""Decides whether two ways to run a case give the same results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..._compare.options import make_options
from ..._compare.report import details, summary
from ..._execution.keys import Key, Results
from ..._execution.leaves import coarsest, differing_bits
from ..._execution.sampling import Run
from ..._judging.backward import own_standard
from ..._judging.findings import Allowance, Expectation, Verdict, not_passed, wrong
from ..._judging.judge import judge
from ..._judging.wording import mismatch_of
from .trials import Case, Outcome, run


@dataclass(eq=False)
class Broken(Exception):
    clause: str
    which: str  # pass: "forward" or "backward"
    headline: str
    lines: Sequence[str] = ()
    doubt: Verdict | None = None  # set if it is only inconclusive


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
        standard = replace(
            own_standard(dtype),
            doubts_tails=True,
            allowance=lambda y: Allowance(dtype, make_options().for_check().tolerance(dtype, y.device or "cpu")),
        )
        expected = Expectation(Run(self.case.program, None, self.case.cotangents), self.plain)
        findings = judge({key: found[key] for key in changes}, expected, standard)
        for key, finding in (wrong(findings) or not_passed(findings)).items():
            mismatch, doubt = mismatch_of(finding), None if wrong(findings) else finding.verdict
            lines = [line.strip() for line in details(mismatch, "plus its own rounding noise")[2:]]
            raise Broken(clause, _pass_of(key), f"{when}, {key} changes: {summary(mismatch)}", lines, doubt)


def unsupported_by_f(outcome: object) -> str:
    """The reason for a part of a clause that is left out."""
    return f"f does not support it ({outcome}); if that is meant, nothing needs to change"


def _pass_of(key: Key) -> str:
    return "backward" if key.is_derivative else "forward"
