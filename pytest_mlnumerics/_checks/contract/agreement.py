"""Decides whether two ways to run a case give the same results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..._compare.engine import make_options
from ..._compare.report import details, summary
from ..._core.dtypes import Array
from ..._execution.leaves import Leaf, coarsest, differing_bits
from ..._judging.judge import WRONG, Standard, judge
from ..._judging.sampling import Experiment, Runner
from ..._judging.variants import GRADIENT
from ..._judging.wording import mismatch_of
from ..._numerics.nearby import Input
from .trials import INCOMING, Case, Outcome, Scenario, run


class Broken(Exception):
    def __init__(self, clause: str, which: str, headline: str, *lines: str) -> None:
        super().__init__(headline)
        self.clause, self.which, self.headline, self.lines = clause, which, headline, lines


def plainly(case: Case) -> Mapping[str, Leaf]:
    return run(case).results


@dataclass(frozen=True)
class Contract:
    """A case, its plain results, and what the clauses have had to leave out."""

    case: Case
    plain: Mapping[str, Leaf]
    deterministic: bool
    is_random: bool
    hides_draws: bool  # in a kernel, where the guard cannot make them independent of the layout
    left_out: frozenset[str]  # the clauses that the caller skips
    skipped: dict[str, str] = field(default_factory=dict)

    def require_clean(self, outcome: Outcome, clause: str | None = None, when: str = "") -> Mapping[str, Leaf]:
        """The results, unless memory was misused. If that happens only `when` a `clause` is tried, that is to blame."""
        for own, which, fault in outcome.faults:
            if own not in self.left_out:
                raise Broken(clause or own, which, f"{when}, {fault}" if when else fault)
        return outcome.results

    def require_agreement(
        self,
        clause: str,
        when: str,
        scenario: Scenario,
        plain: Scenario | None = None,
        found: Mapping[str, Leaf] | None = None,
    ) -> None:
        """`found` is the scenario's result, if that is known already."""
        __tracebackhide__ = True
        found = scenario(self.case) if found is None else found
        expected = self.plain if plain is None else plain(self.case)
        changes = {name: text for name, leaf in found.items() if (text := differing_bits(leaf, expected[name], name))}
        for name, text in changes.items():
            if (
                self.deterministic
                or not found[name].dtype.inexact
                or found[name].values.shape != expected[name].values.shape
            ):
                raise Broken(clause, _pass_of(name), f"{when}, {text}")
        if not changes:
            return
        options, dtype = make_options(), coarsest([*self.case.program.inputs, *found.values()])
        standard = Standard(lambda leaf: (dtype, options.tolerance(dtype, leaf.device or "cpu")), dtype, equal_nan=True)
        moved = {x.name: x for x in self.case.program.inputs} | {
            INCOMING.format(n): u for n, u in self.case.seeds.items()
        }
        inputs = [Input(x.values, x.dtype, dtype.eps, x.role == "seed") for x in moved.values()]

        def runner(way: Scenario) -> Runner:
            def results(values: Sequence[Array]) -> Mapping[str, Leaf]:
                return way(self.case.changed({name: {"values": x} for name, x in zip(moved, values, strict=True)}))

            return results

        experiment = Experiment(inputs, runner(scenario), runner(plain or plainly), dtype) if inputs else None
        for name, finding in judge(found, {name: expected[name] for name in changes}, standard, experiment).items():
            if finding.status == WRONG:
                mismatch = mismatch_of(finding)
                lines = [line.strip() for line in details(mismatch, "plus its own rounding noise")[2:]]
                raise Broken(clause, _pass_of(name), f"{when}, {name} changes: {summary(mismatch)}", *lines)


def _pass_of(name: str) -> str:
    return "backward" if name.startswith(GRADIENT.format("")) else "forward"
