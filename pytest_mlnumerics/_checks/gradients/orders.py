"""Takes one function through every order and chain of modes, and through each kind of check."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._core.dtypes import FLOAT32, TF32, DType, coarser
from ..._core.errors import NothingToDifferentiate
from ..._core.exceptions import Unsupported, attempt, is_unsupported, unasked
from ..._core.findings import Finding, Report, Stop
from ..._core.messages import Message
from ..._judge.policy import Policy
from ..._judge.sides import Side
from ..._report.words.common import Hint
from ..._report.words.gradients import Derivative, Undecided
from ..._report.words.skips import Part, Why
from ..._run.connection import require_connection
from ..._run.plan import wider_precisions
from ..._run.runs import Results
from ..common.backward import broken_form
from .derived import Differentiated, WithRule
from .failures import cannot_tell, wrong_in
from .groups import check_formulas
from .outputs import check_outputs, check_same_when_differentiated, outputs_differ, outputs_differ_grossly
from .point import Point, element_name, flat
from .precision import ModeRuns, check_precision
from .rules import Settings

MODES = ("fwd", "rev")
Chain: TypeAlias = tuple[str, ...]  # modes, the one that was applied last first


class _Function(NamedTuple):
    """The user's function or a derivative of it, with the runs of each mode that it supports."""

    point: Point
    modes: dict[str, ModeRuns]


class Sharpness(NamedTuple):
    resolution: float  # the smallest relative error that the finite differences would have shown
    dtype: DType  # in which they were taken


@dataclass
class GradientCheck:
    """One call's way through every chain of modes, the lowest order first."""

    settings: Settings
    order: int
    modes: tuple[str, ...] | None
    policy: Policy
    report: Report

    chain: Chain = ()  # made the function that is being differentiated now
    checked_chains: list[Chain] = field(default_factory=list)
    detached: list[str] = field(default_factory=list)  # the outputs that have no gradient
    used: float = 0.0

    def run(self, first: Results) -> Sharpness:
        """`first` is the caller's own call."""
        __tracebackhide__ = True
        for leaf in first.run.program.inputs:
            if np.isnan(leaf.values).any():
                name = element_name(leaf, int(np.isnan(flat(leaf.values)).argmax()))
                raise cannot_tell(Undecided.NAN_ARGUMENT(name=name))
        own = Point(first.run.program, None, inside=self.policy.precision)
        if not own.size:
            raise NothingToDifferentiate("nothing to differentiate: the function returns no floating element")
        function = _Function(own, self._supported(own, self.modes or MODES))
        if "rev" in function.modes:
            self.detached = [y.name for y in own.outputs if y.name not in function.modes["rev"].first.differentiable]

        level: dict[Chain, _Function] = {(): function}
        measured = self._check_level(level)
        self._check_first_order(function, first, is_zero=not measured[0].resolution)
        for _ in range(1, self.order):
            level = self._next_level(level)
            measured += self._check_level(level)

        dtype = max((each.dtype for each in measured), key=lambda dtype: dtype.eps)
        # A formula's constants need be no more exact than float32, unless the caller works in float64.
        constants = 8 * min(own.coarsest.eps, FLOAT32.eps)
        return Sharpness(max(dtype.eps, constants, *(each.resolution for each in measured)), dtype)

    def _check_level(self, level: Mapping[Chain, _Function]) -> list[Sharpness]:
        __tracebackhide__ = True
        measured = []
        for chain, function in level.items():
            self.chain = chain
            with unasked():
                measured.append(self._check(function))
            self.checked_chains += [(mode, *chain) for mode in function.modes]
        return measured

    def _check_first_order(self, function: _Function, first: Results, *, is_zero: bool) -> None:
        __tracebackhide__ = True
        if not isinstance(function.point.program, WithRule):
            for runs in function.modes.values():
                check_same_when_differentiated(first, runs.first, self.policy, self.report)
        if "rev" in function.modes:
            require_connection(function.modes["rev"].first, of_some=True)
        elif is_zero:
            require_connection(function.point.results, of_some=True)

    def _supported(self, point: Point, modes: Iterable[str]) -> dict[str, ModeRuns]:
        """A mode without a rule is left out, unless the caller named it or it is the one that training needs."""
        __tracebackhide__ = True
        supported, lacking, autodiff = {}, {}, point.program.autodiff
        for mode in sorted(modes, reverse=True):  # so that a seed's cotangent does not depend on forward mode
            try:
                supported[mode] = ModeRuns.of(point, mode, self.settings.rng)
            except Exception as error:
                if not (is_unsupported(error) and autodiff.lacks_mode(error)):
                    raise
                lacking[mode] = error

        for mode, cause in lacking.items():
            is_for_training = mode == "rev" and not self.chain and not autodiff.needs_forward_mode(cause)
            is_last_hope = not supported and not self.chain
            if self.modes is not None or is_for_training or is_last_hope:
                notes = [Derivative.ERROR(error=cause)]
                if "fwd" in supported and self.modes is None:
                    notes.append(Derivative.ONLY_FORWARD())
                if point.program.takes_numpy:
                    notes.append(Derivative.USE_CHECK_VJP())
                raise wrong_in(mode, Derivative.NO_RULE(mode=mode), *notes, cause=cause)
            self.report.skip(Part.MODE(modes=[Derivative.NAMED_MODE(mode=mode), *self.chain]), Why.NO_RULE(error=cause))
        return {mode: supported[mode] for mode in modes if mode in supported}

    def _next_level(self, level: Mapping[Chain, _Function]) -> dict[Chain, _Function]:
        __tracebackhide__ = True
        following = {}
        for chain, (own, modes) in level.items():
            nests = own.program.autodiff.nests_forward_mode
            # Where forward mode does not nest, only reverse mode can differentiate it. That is rarely used, and much
            # of torch lacks it, so it is checked only if nothing else reaches this order.
            inner_modes = list(modes) if nests or "rev" not in modes else ["rev"]
            for mode in inner_modes:
                self.chain = (mode, *chain)
                derivative = Differentiated.of(own.program, own.outputs, mode, self.settings.rng)
                point = Point(derivative, None, inside=own.inside)
                outer_modes = ["rev"] if "fwd" in self.chain and not nests else list(modes)
                if supported := self._supported(point, outer_modes):
                    following[self.chain] = _Function(point, supported)
        if not following:
            raise wrong_in("rev", Derivative.NO_RULE(mode="rev"), self.report.skips[-1].why)
        return following

    def _check(self, function: _Function) -> Sharpness:
        __tracebackhide__ = True
        outcome = self._formula_and_precision(function)
        if isinstance(outcome, Finding) and outcome.is_wrong and not function.point.inside:
            outcome = self._with_inner_rounding(function, outcome)
        if isinstance(outcome, Finding):
            raise Stop(outcome)

        if "rev" in function.modes:
            # An array that cannot be written stays as it is, so a second backward pass would show nothing.
            tries_repeat = not self.chain and function.point.program.omits_cotangents
            if finding := broken_form(function.modes["rev"].first, self.policy, self.report, tries_repeat=tries_repeat):
                raise Stop(finding)
        return outcome

    def _with_inner_rounding(self, function: _Function, failure: Finding) -> Sharpness | Finding:
        """Only after a failure is it worth finding out whether the function computes in a narrower dtype."""
        __tracebackhide__ = True
        own = function.point
        inside = Side(own.results, own.results.keys()).coarsest
        if inside.eps > coarser(own.coarsest, FLOAT32).eps:
            return self._formula_and_precision(function._replace(point=own.with_inside(inside)))

        is_only_in_float32 = own.coarsest is FLOAT32 and self.report.has_skipped(Part.FLOAT64_DIFFERENCES())
        if failure.says(Derivative.WRONG) and is_only_in_float32:
            with_tf32 = self._formula_and_precision(function._replace(point=own.with_inside(TF32)))
            if isinstance(with_tf32, Sharpness):
                *evidence, _verdict = failure.notes
                return replace(failure, problem=Derivative.WITHIN_TF32(), notes=(*evidence, Hint.TF32()))
        return failure

    def _formula_and_precision(self, function: _Function) -> Sharpness | Finding:
        """The formula in the widest precision that works, and then the caller's dtype against that."""
        __tracebackhide__ = True
        own, wide = function.point, self._widest(function)
        try:
            check_outputs(own, wide.point if wide else None, self.policy, self.report)
            sharpness = self._against_wide(function, wide) if wide else None
            return sharpness or self._check_formula(own, function.modes)
        except Stop as stop:
            return stop.finding

    def _against_wide(self, function: _Function, wide: _Function) -> Sharpness | None:
        """None if it fails only because the function itself is another one in the wide dtype."""
        __tracebackhide__ = True
        own, sharpness = function.point, None
        policy = replace(self.policy, precision=own.inside, rtol=self.settings.rtol, atol=self.settings.atol)
        try:
            sharpness = self._check_formula(wide.point, function.modes)
            for mode in sorted(function.modes, reverse=True):
                used = check_precision(function.modes[mode], wide.modes[mode], own.coarsest, policy, self.report)
                self.used = max(self.used, used)
        except Stop as stop:
            is_explained = stop.finding.says(Hint.PRECISION) or stop.finding.says(Hint.TF32)
            differ = outputs_differ if sharpness else outputs_differ_grossly
            if is_explained or not differ(own, wide.point, self.policy, self.report):
                raise
            self.report.skip(Part.FLOAT64_DIFFERENCES(), Why.DIFFERS_WHEN_WIDE(dtype=wide.point.precision))
            return None
        return sharpness

    def _check_formula(self, point: Point, modes: Iterable[str]) -> Sharpness:
        __tracebackhide__ = True
        # Reverse mode comes first, since a wrong backward pass is the likelier news.
        resolution = check_formulas(point, sorted(modes, reverse=True), self.settings)
        return Sharpness(resolution, max(map(point.dtype, point.program.checked), key=lambda dtype: dtype.eps))

    def _widest(self, function: _Function) -> _Function | None:
        __tracebackhide__ = True
        own = function.point

        def widened(dtype: DType) -> _Function | Message:
            point = Point(own.program, dtype, inside=own.inside)
            if point.spans != own.spans:
                return Why.OTHER_SHAPES()
            return _Function(point, {mode: runs.widened(dtype) for mode, runs in function.modes.items()})

        for dtype in wider_precisions(own.program):
            wide: _Function | Message | Unsupported = attempt(widened, dtype)
            if isinstance(wide, _Function):
                return wide
            if not self.report.has_skipped(Part.FLOAT64_DIFFERENCES()):
                self.report.skip(Part.FLOAT64_DIFFERENCES(), Why.NOT_WIDENED(why=wide))
        return None
