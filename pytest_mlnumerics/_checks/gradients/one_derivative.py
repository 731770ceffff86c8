"""Checks one derivative: its formula in the widest precision that can be had, and then its precision against that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._backends.records import Record
from ..._core.dtypes import FLOAT32, FLOAT64, TF32, DType, coarser
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Finding, Report, Stop
from ..._core.keys import Kind
from ..._core.messages import Message
from ..._judge.pairs import default_formula_rtol
from ..._judge.policy import Policy
from ..._report.words.common import Hint
from ..._report.words.gradients import Derivative
from ..._report.words.skips import Part, Why
from ..._run.plan import wider_precisions
from ..._run.recording import unverified_record
from ..._run.runs import Mode, Results, Run, keyed
from .agreement import agreeing_inputs
from .formula import check_formula
from .outputs import check_outputs, outputs_differ, outputs_differ_grossly
from .point import Calls, Point
from .precision import ModeRuns, check_precision, check_precision_by_replays
from .replays import Replays
from .settings import Settings


class Function(NamedTuple):
    """The user's function or a derivative of it, with the runs of each mode that it supports."""

    point: Point
    modes: dict[str, ModeRuns]


class Sharpness(NamedTuple):
    resolution: float  # the smallest relative error that the finite differences would have shown
    dtype: DType  # in which they were taken
    is_zero: bool = False  # whether the whole derivative is


@dataclass
class DerivativeCheck:
    settings: Settings
    policy: Policy
    report: Report

    used: float = 0.0  # the share of its budget that the precision has taken
    _why_not_float64: Message | None = None

    def run(self, function: Function) -> Sharpness:
        __tracebackhide__ = True
        outcome = self._formula_and_precision(function)
        if isinstance(outcome, Finding) and outcome.is_wrong and not function.point.inside:
            outcome = self._with_inner_rounding(function, outcome)
        if isinstance(outcome, Finding):
            raise Stop(outcome)
        resolution = max(outcome.resolution, self._settings_for(function.point).formula_rtol)
        return Sharpness(resolution, outcome.dtype, is_zero=not outcome.resolution)

    def _with_inner_rounding(self, function: Function, failure: Finding) -> Sharpness | Finding:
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

    def _formula_and_precision(self, function: Function) -> Sharpness | Finding:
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

    def _by_replays(self, function: Function, real: Point) -> Sharpness | None:
        """None if the records have a gap, or if the `real` run is in float64 throughout."""
        __tracebackhide__ = True
        own = function.point
        if all(real.dtype(index) is FLOAT64 for index in real.movable) and (record := _record_of(real)):
            real.calls.are_exact = record.gap is None and record.dtypes <= {FLOAT64}
            if record.gap is not None or real.calls.are_exact:
                return None
        if not all(leaf.backend.has_float64(leaf.device) for leaf in own.program.inputs):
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

    def _against_wide(self, function: Function, wide: Function, settled: Mapping[int, float]) -> Sharpness | None:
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

    def _widest(self, function: Function) -> Function | None:
        __tracebackhide__ = True
        own = function.point

        def widened(dtype: DType) -> Function | Message:
            modes = {mode: runs.widened(dtype) for mode, runs in function.modes.items()}
            first = modes[own.modes[0]].first
            outputs = Results(Run(own.program, dtype, Mode.TRACKED), keyed(Kind.OUTPUT, first.outputs))
            point = Point(outputs, own.modes, own.rng, own.inside, forward=own.forward)
            return Function(point, modes) if point.spans == own.spans else Why.OTHER_SHAPES()

        self._why_not_float64 = None
        for dtype in wider_precisions(own.program):
            wide: Function | Message | Unsupported = attempt(widened, dtype)
            if isinstance(wide, Function):
                return wide
            self._why_not_float64 = self._why_not_float64 or Why.NOT_WIDENED(why=wide)
        return None


def _record_of(point: Point) -> Record | None:
    __tracebackhide__ = True
    run = point.results.run
    return unverified_record(run.with_cotangents(point.vectors(point.weights)) if "rev" in point.modes else run)
