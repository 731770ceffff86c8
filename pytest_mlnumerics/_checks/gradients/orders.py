"""Takes one function through every order and chain of modes, and through each kind of check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._backends.records import Record
from ..._core.dtypes import FLOAT32, FLOAT64, TF32, DType, coarser
from ..._core.errors import NothingToDifferentiate
from ..._core.exceptions import Unsupported, attempt, is_unsupported, unasked
from ..._core.findings import Finding, Report, Stop
from ..._core.keys import Kind
from ..._core.messages import Message
from ..._judge.pairs import default_formula_rtol
from ..._judge.policy import Policy
from ..._report.words.common import Hint
from ..._report.words.gradients import Derivative, Undecided
from ..._report.words.skips import Part, Why
from ..._run.connection import require_connection
from ..._run.forms import Form
from ..._run.plan import wider_precisions
from ..._run.program import Program
from ..._run.recording import unverified_record
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run, keyed
from ..common.backward import broken_form
from .agreement import agreeing_inputs
from .derived import Differentiated, WithRule
from .failures import cannot_tell, wrong_in
from .formula import check_formula
from .outputs import check_outputs, check_same_when_differentiated, outputs_differ, outputs_differ_grossly
from .point import Calls, Point, element_name, flat
from .precision import ModeRuns, check_precision, check_precision_by_replays
from .replays import Replays
from .settings import Settings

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
    _why_not_float64: Message | None = None

    def run(self, first: Results) -> Sharpness:
        """`first` is the caller's own call."""
        __tracebackhide__ = True
        for leaf in first.run.program.inputs:
            if np.isnan(leaf.values).any():
                name = element_name(leaf, int(np.isnan(flat(leaf.values)).argmax()))
                raise cannot_tell(Undecided.NAN_ARGUMENT(name=name))
        program = first.run.program
        is_rule = isinstance(program, WithRule)
        if program.framework == "torch" and not is_rule:  # which takes the caller's arrays as they are
            outputs = Results(Run(program, mode=Mode.TRACKED), keyed(Kind.OUTPUT, first.floating_outputs))
            own = Point(outputs, (), self.settings.rng, self.policy.precision)
        else:
            own = self._point(program, self.policy.precision)
        if not own.size:
            raise NothingToDifferentiate("nothing to differentiate: the function returns no floating element")
        function = self._function(own, self.modes or MODES)
        for runs in () if is_rule else function.modes.values():
            check_same_when_differentiated(first, runs.first, self.policy, self.report)
        if "rev" in function.modes:
            self.detached = [y.name for y in own.outputs if y.name not in function.modes["rev"].first.differentiable]

        level: dict[Chain, _Function] = {(): function}
        measured = self._check_level(level)
        self._require_connection(function, is_zero=not measured[0].resolution)
        for _ in range(1, self.order):
            level = self._next_level(level)
            measured += self._check_level(level)

        dtype = max((each.dtype for each in measured), key=lambda dtype: dtype.eps)
        return Sharpness(max(self._settings_for(own).formula_rtol, *(each.resolution for each in measured)), dtype)

    def _check_level(self, level: Mapping[Chain, _Function]) -> list[Sharpness]:
        __tracebackhide__ = True
        measured = []
        for chain, function in level.items():
            self.chain = chain
            with unasked():
                measured.append(self._check(function))
            self.checked_chains += [(mode, *chain) for mode in function.modes]
        return measured

    def _require_connection(self, function: _Function, *, is_zero: bool) -> None:
        __tracebackhide__ = True
        if "rev" in function.modes:
            require_connection(function.modes["rev"].first, of_some=True)
        elif is_zero:
            require_connection(function.point.results, of_some=True)

    def _point(self, program: Program, inside: DType | None) -> Point:
        __tracebackhide__ = True
        return Point(execute(Run(program, mode=Mode.TRACKED)), (), self.settings.rng, inside)

    def _function(self, point: Point, modes: Sequence[str]) -> _Function:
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
        point.modes = list(supported)  # reverse mode comes first, since a wrong backward pass is the likelier news
        return _Function(point, {mode: supported[mode] for mode in modes if mode in supported})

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
                point = self._point(derivative, own.inside)
                outer_modes = ["rev"] if "fwd" in self.chain and not nests else list(modes)
                if (function := self._function(point, outer_modes)).modes:
                    following[self.chain] = function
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
            self._check_forms(function.modes["rev"].first)
        return outcome

    def _check_forms(self, backward: Results) -> None:
        __tracebackhide__ = True
        # An array that cannot be written stays as it is, so a second backward pass would show nothing.
        may_overwrite = not self.chain and backward.run.program.omits_cotangents

        def tries(form: Form) -> bool:
            return may_overwrite if form.is_repeat else self.settings.tries(form)

        finding = broken_form(backward, self.policy, self.report, tries)
        if finding and self.settings.repeat_atol:
            finding = broken_form(backward, replace(self.policy, atol=self.settings.repeat_atol), self.report, tries)
        if finding:
            raise Stop(finding)

    def _with_inner_rounding(self, function: _Function, failure: Finding) -> Sharpness | Finding:
        """Only after a failure is it worth finding out whether the function computes in a narrower dtype."""
        __tracebackhide__ = True
        own = function.point
        inside = own.forward.coarsest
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
        """The formula in the widest precision that can be had, and then the caller's dtype against that."""
        __tracebackhide__ = True
        own, wide = function.point, self._widest(function)
        try:
            check_outputs(own, wide.point if wide else None, self.policy, self.report)
            real, settings = wide.point if wide else own, self._settings_for(own)
            settled = agreeing_inputs(real, settings)
            if len(settled) < len(real.movable) and (sharpness := self._by_replays(function, real)):
                return sharpness
            if wide is None:
                return self._formula(own, settings, settled)
            sharpness = self._against_wide(function, wide, settled) or self._by_replays(function, own)
            return sharpness or self._formula(own, settings, {})
        except Stop as stop:
            return stop.finding
        finally:
            self._note_differences()

    def _by_replays(self, function: _Function, real: Point) -> Sharpness | None:
        """None if the records have a gap, or if the `real` run is in float64 throughout."""
        __tracebackhide__ = True
        own = function.point
        if all(real.dtype(index) is FLOAT64 for index in real.movable) and (record := _record_of(real)):
            real.calls.are_exact = record.gap is None and record.dtypes <= {FLOAT64}
            if record.gap is not None or real.calls.are_exact:
                return None
        replays = Replays.of({Mode(mode): runs.first for mode, runs in function.modes.items()})
        if replays is None:
            return None

        inside = coarser(own.forward.coarsest, own.inside or FLOAT64)
        settings = self._settings_for(own, inside)
        rounding = replays.rounding_of_constants(own.forward)
        settings = replace(settings, formula_rtol=max(settings.formula_rtol, rounding))
        calls = Calls(replays.execute, are_exact=True)
        results = calls.make(Run(own.program, FLOAT64, Mode.TRACKED))
        point = Point(results, own.modes, own.rng, None, calls, own.forward)
        sharpness = self._formula(point, settings, agreeing_inputs(point, settings))

        if coarser(own.coarsest, replays.coarsest).eps > FLOAT32.eps or own.coarsest is FLOAT32:
            policy = self._policy_for_precision(inside if inside.eps > own.coarsest.eps else own.inside)
            for mode in own.modes:
                used = check_precision_by_replays(function.modes[mode], own.coarsest, policy, self.report)
                self.used = max(self.used, used)
        return sharpness

    def _against_wide(self, function: _Function, wide: _Function, settled: Mapping[int, float]) -> Sharpness | None:
        """None if it fails only because the function itself is another one in the wide dtype."""
        __tracebackhide__ = True
        own, sharpness = function.point, None
        policy = self._policy_for_precision(own.inside)
        try:
            sharpness = self._formula(wide.point, self._settings_for(own), settled)
            for mode in own.modes:
                used = check_precision(function.modes[mode], wide.modes[mode], own.coarsest, policy, self.report)
                self.used = max(self.used, used)
        except Stop as stop:
            is_explained = stop.finding.says(Hint.PRECISION) or stop.finding.says(Hint.TF32)
            differ = outputs_differ if sharpness else outputs_differ_grossly
            if is_explained or not differ(own, wide.point, self.policy, self.report):
                raise
            self._why_not_float64 = Why.DIFFERS_WHEN_WIDE(dtype=wide.point.precision)
            return None
        return sharpness

    def _formula(self, point: Point, settings: Settings, settled: Mapping[int, float]) -> Sharpness:
        __tracebackhide__ = True
        dtype = max(map(point.dtype, point.program.checked), key=lambda dtype: dtype.eps)
        if point.precision is FLOAT64:
            self._why_not_float64 = None
        return Sharpness(check_formula(point, settings, settled), dtype)

    def _note_differences(self) -> None:
        if self._why_not_float64 and not self.report.has_skipped(Part.FLOAT64_DIFFERENCES()):
            self.report.skip(Part.FLOAT64_DIFFERENCES(), self._why_not_float64)

    def _settings_for(self, own: Point, inside: DType = FLOAT64) -> Settings:
        if self.policy.formula_rtol is not None:
            return replace(self.settings, formula_rtol=self.policy.formula_rtol)
        dtype = coarser(own.coarsest, coarser(own.inside or FLOAT64, inside))
        return replace(self.settings, formula_rtol=max(self.settings.formula_rtol, default_formula_rtol(dtype)))

    def _policy_for_precision(self, inside: DType | None) -> Policy:
        """The two sides of that comparison have the same formula, so `formula_rtol` has no part in it."""
        settings = self.settings
        return replace(self.policy, precision=inside, formula_rtol=None, rtol=settings.rtol, atol=settings.atol)

    def _widest(self, function: _Function) -> _Function | None:
        __tracebackhide__ = True
        own = function.point

        def widened(dtype: DType) -> _Function | Message:
            modes = {mode: runs.widened(dtype) for mode, runs in function.modes.items()}
            first = modes[own.modes[0]].first
            outputs = Results(Run(own.program, dtype, Mode.TRACKED), keyed(Kind.OUTPUT, first.outputs))
            point = Point(outputs, own.modes, own.rng, own.inside, forward=own.forward)
            return _Function(point, modes) if point.spans == own.spans else Why.OTHER_SHAPES()

        self._why_not_float64 = None
        for dtype in wider_precisions(own.program):
            wide: _Function | Message | Unsupported = attempt(widened, dtype)
            if isinstance(wide, _Function):
                return wide
            self._why_not_float64 = self._why_not_float64 or Why.NOT_WIDENED(why=wide)
        return None


def _record_of(point: Point) -> Record | None:
    __tracebackhide__ = True
    run = point.results.run
    return unverified_record(run.with_cotangents(point.vectors(point.weights)) if "rev" in point.modes else run)
