"""Takes one function through every order and chain of modes, and through each kind of check."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from ..._core.dtypes import DType
from ..._core.errors import NothingToDifferentiate
from ..._core.exceptions import is_unsupported, unasked
from ..._core.findings import Report, Stop
from ..._core.keys import Kind
from ..._judge.policy import Policy
from ..._report.words.gradients import Derivative, Undecided
from ..._report.words.skips import Part, Why
from ..._run.connection import require_connection
from ..._run.forms import Form
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run, keyed
from ..common.backward import broken_form
from .derived import Differentiated, WithRule
from .failures import cannot_tell, wrong_in
from .one_derivative import DerivativeCheck, Function, Sharpness
from .outputs import check_same_when_differentiated
from .point import Point, element_name, flat
from .precision import ModeRuns
from .settings import Settings

MODES = ("fwd", "rev")
Chain: TypeAlias = tuple[str, ...]  # modes, the one that was applied last first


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

        level: dict[Chain, Function] = {(): function}
        measured = self._check_level(level)
        self._require_connection(function, is_zero=measured[0].is_zero)
        for _ in range(1, self.order):
            level = self._next_level(level)
            measured += self._check_level(level)

        dtype = max((each.dtype for each in measured), key=lambda dtype: dtype.eps)
        return Sharpness(max(each.resolution for each in measured), dtype)

    def _check_level(self, level: Mapping[Chain, Function]) -> list[Sharpness]:
        __tracebackhide__ = True
        measured = []
        for chain, function in level.items():
            self.chain = chain
            check = DerivativeCheck(self.settings, self.policy, self.report)
            with unasked():
                measured.append(check.run(function))
                if "rev" in function.modes:
                    self._check_forms(function.modes["rev"].first)
            self.used = max(self.used, check.used)
            self.checked_chains += [(mode, *chain) for mode in function.modes]
        return measured

    def _require_connection(self, function: Function, *, is_zero: bool) -> None:
        __tracebackhide__ = True
        if "rev" in function.modes:
            require_connection(function.modes["rev"].first, of_some=True)
        elif is_zero:
            require_connection(function.point.results, of_some=True)

    def _point(self, program: Program, inside: DType | None) -> Point:
        __tracebackhide__ = True
        return Point(execute(Run(program, mode=Mode.TRACKED)), (), self.settings.rng, inside)

    def _function(self, point: Point, modes: Sequence[str]) -> Function:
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
        return Function(point, {mode: supported[mode] for mode in modes if mode in supported})

    def _next_level(self, level: Mapping[Chain, Function]) -> dict[Chain, Function]:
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
