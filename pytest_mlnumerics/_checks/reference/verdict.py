"""Judges a run's outputs and gradients against the truth, and words the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._backends.numpy.storage import HOST
from ..._backends.protocols import View
from ..._compare.elements import Rule
from ..._compare.engine import ArrayMismatch, Options, compare_values
from ..._compare.report import details, summary, table
from ..._core import scope
from ..._core.dtypes import Array, DType
from ..._core.errors import InconclusiveCheck
from ..._execution.program import Leaf
from .budget import Allowance, Budget

_IN_DETAIL = 2


@dataclass(frozen=True)
class Contest:
    """Everything that a verdict needs, by the name of each output and gradient."""

    title: str
    framework: str
    ours: Mapping[str, Leaf]
    true: Mapping[str, Leaf]
    base: Mapping[str, Leaf] | None
    dtypes: Mapping[str, DType]  # whose tolerance applies
    budget: Budget | None
    options: Options
    notes: Sequence[str] = ()

    def judge(self) -> None:
        __tracebackhide__ = True
        quiet = replace(self.options, margin=None)
        allowance = Allowance({}, {})
        missing = self._mismatches(list(self.true), {}, quiet)
        for allowance in self.budget.allowances() if self.budget and missing else ():
            if not (missing := self._mismatches(list(self.true), allowance.trusted, quiet)):
                break
        if self.options.margin is not None:
            self._mismatches(list(self.true), allowance.trusted, self.options)
            self.options.margin.failed = bool(missing)
            scope.current.record(self.title.partition(" ")[0], self.options.margin)
        # No baseline excuses a zero in place of a value.
        lenient = {
            name: np.where(self.ours[name].values == 0, allowance.trusted[name], claimed)
            for name, claimed in allowance.claimed.items()
        }
        wrong = self._mismatches(list(missing), lenient, quiet)
        if wrong:
            raise AssertionError(
                self._report(f"{len(wrong)} of {len(self.true)} results are wrong", missing, wrong, allowance)
            )
        if missing:
            headline = (
                "inconclusive. The results are within the baseline's error, but rounding does not explain that error."
                " The reference behaves differently in this dtype (a default eps, an underflow):"
                " fix its settings, or pass rtol and atol"
            )
            raise InconclusiveCheck(self._report(headline, missing, wrong, allowance))
        for name in filter(lambda name: self._undefined(name).any(), self.true):
            raise InconclusiveCheck(f"{self.title}: inconclusive. The reference's {name} is NaN; use other arguments")

    def _undefined(self, name: str) -> Array:
        """Where the reference has no gradient, while ours is a number."""
        return np.isnan(self.true[name].values) & np.isfinite(self.ours[name].values) & name.startswith("gradient")

    def _views(self, name: str) -> tuple[View, View]:
        ours, true = self.ours[name], self.true[name]
        expected = np.where(self._undefined(name), ours.values, ours.dtype.round(true.values))
        return (
            View(ours.values, HOST, ours.dtype, ours.values.shape, self.framework, ours.device),
            View(expected, HOST, ours.dtype, expected.shape, "the reference, as", true.device),
        )

    def _mismatches(self, names: list[str], extra: Mapping[str, Array], options: Options) -> dict[str, ArrayMismatch]:
        found = {
            name: compare_values(*self._views(name), self.dtypes[name], options, extra.get(name)) for name in names
        }
        return {name: mismatch for name, mismatch in found.items() if mismatch}

    def _report(
        self,
        headline: str,
        missing: Mapping[str, ArrayMismatch],
        wrong: Mapping[str, ArrayMismatch],
        allowance: Allowance,
    ) -> str:
        rows = [["at the worst element of", "dtype", "our error", "baseline's", "budget", ""]]
        for name in self.true:
            status = "WRONG" if name in wrong else "unclear" if name in missing else "ok"
            rows.append([name, str(self.ours[name].dtype), *self._errors(name, allowance), status])
        lines = [f"{self.title}: {headline}", *(f"  {line}" for line in (*table(rows), *self.notes))]
        for name in list(wrong or missing)[:_IN_DETAIL]:
            budget = self.budget.description if self.budget else "and no measured budget"
            lines += ["", f"{name}: {summary(missing[name])}", *details(missing[name], budget)]
        return "\n".join(lines)

    def _errors(self, name: str, allowance: Allowance) -> list[str]:
        actual, expected = self._views(name)
        if not expected.data.size:
            return ["-"] * 3
        dtype = self.dtypes[name]
        rule = Rule.of(expected, dtype, self.options.tolerance(dtype, actual.device))
        ours, truth = actual.data.ravel(), expected.data.ravel()
        budget = rule.allowed(truth) + np.ravel(allowance.trusted.get(name, 0))
        error = np.where(ours == truth, 0, rule.error(ours, truth))
        worst = int(np.where(error == 0, 0, error / budget).argmax())  # NaN counts as the worst
        baseline = "-" if self.base is None else f"{rule.error(self.base[name].values.ravel(), truth)[worst]:.3g}"
        return [f"{error[worst]:.3g}", baseline, f"{budget[worst]:.3g}"]
