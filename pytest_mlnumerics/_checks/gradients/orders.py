"""Takes one function through every order and chain of modes, and through each kind of check."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ..._core.dtypes import FLOAT32, FLOAT64, DType
from ..._core.exceptions import Unsupported, attempt, described
from ..._execution.connection import require_connection
from ..._execution.keys import Key, Kind
from ..._execution.leaves import Leaf
from ..._execution.plan import wider_precisions
from ..._execution.program import Program
from ..._execution.runs import Backward, Call
from ..._execution.sampling import Run
from . import joint
from .derived import Derivative, WithRule
from .formula import check_formula
from .point import Point, element_name, flat
from .precision import Exercise, check_outputs, check_precision, check_primal, outputs_differ, questions
from .rules import CannotTell, Settings, WrongDerivative
from .strides import check_layouts
from .ties import check_ties_between_inputs

MODES = {"fwd": "forward", "rev": "reverse"}
# For each derivative of one order: itself, the modes that made it, and the modes that it supports.
_Level = list[tuple[Point, tuple[str, ...], dict[str, Exercise]]]


@dataclass(frozen=True)
class GradResult:
    """What a gradient check covered."""

    arguments: tuple[str, ...]
    order: int
    modes: tuple[str, ...]  # "fwd", "rev", and chains such as "fwd of rev"
    dtype: str  # in which the finite differences were taken
    resolution: float  # the smallest relative error of a whole derivative that the check could have seen
    skipped: Mapping[str, str] = field(default_factory=dict, compare=False)  # what was left out, and why


@dataclass
class GradientCheck:
    """One call's way through every chain of modes, the lowest order first."""

    settings: Settings
    order: int
    modes: tuple[str, ...] | None
    chains: list[str] = field(default_factory=list)
    resolution: float = 0.0
    used: float = 0.0
    precisions: set[DType] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)

    def run(self, program: Program, first: Call) -> GradResult:
        __tracebackhide__ = True
        for leaf in program.inputs:
            if np.isnan(leaf.values).any():
                name = element_name(leaf, int(np.isnan(flat(leaf.values)).argmax()))
                raise CannotTell(f"{name} is NaN; pass arguments without NaN")
        own = Point(program, None, inside=self.settings.precision)
        if not own.base.size:
            raise ValueError("nothing to differentiate: the function returns no floating element")
        level: _Level = [(own, (), self._supported(own, self.modes or MODES, ()))]
        runs = {mode: exercise.first for mode, exercise in level[0][2].items()}
        for order in range(1, self.order + 1):
            for point, chain, modes in level:
                with _naming(chain), _blaming_detached(point, runs.get("rev") if order == 1 else None):
                    self._check(point, modes)
                self.chains += [" of ".join((mode, *chain)) for mode in modes]
            if order == 1:
                self._check_first_order(own, first, runs)
            level = self._next(level) if order < self.order else []
        names = tuple(program.inputs[index].name for index in program.checked)
        dtype = max(self.precisions, key=lambda dtype: dtype.eps)
        # A formula's constants need be no more exact than float32, unless the caller works in float64.
        floor = max(dtype.eps, 8 * min(own.coarsest.eps, FLOAT32.eps))
        return GradResult(names, self.order, tuple(self.chains), dtype.name, max(self.resolution, floor))

    def _check_first_order(self, own: Point, first: Call, runs: Mapping[str, Backward]) -> None:
        __tracebackhide__ = True
        if not isinstance(own.program, WithRule):
            for mode, run in runs.items():
                with _naming(()):
                    check_primal(own, first, mode, run.outputs)
        if "rev" in runs or not self.resolution:
            inputs = own.program.inputs
            zeros = Backward({}, {x.name: Leaf(x.name, np.zeros(1), x.dtype) for x in inputs}, set(), set())
            require_connection(own.program, runs.get("rev", zeros), of_some=True)

    def _supported(self, point: Point, modes: Iterable[str], chain: tuple[str, ...]) -> dict[str, Exercise]:
        """A mode that is missing is left out, unless the caller named it. One that is broken raises."""
        __tracebackhide__ = True
        runs, lacking = {}, None
        for mode in modes:
            try:
                runs[mode] = Exercise.of(point, mode, questions(point, mode, self.settings.rng))
            except Exception as error:
                if not point.program.autodiff.lacks_mode(error):
                    raise
                self.skipped[f"{MODES[mode]} mode" + (f" of {' of '.join(chain)}" if chain else "")] = described(error)
                headline = f"the function does not support {MODES[mode]} mode ({mode!r})"
                lacking = WrongDerivative(mode, headline, str(error))
                lacking.__cause__ = error
        if lacking and (self.modes is not None or not runs):
            raise lacking
        return runs

    def _next(self, level: _Level) -> _Level:
        following, lacking = [], None
        for own, chain, modes in level:
            nests = own.program.autodiff.nests_forward_mode
            for mode in modes:
                # Where forward mode does not nest, only reverse mode can differentiate it. That is rarely
                # used, and much of torch lacks it, so it is checked only if nothing else reaches this order.
                if mode == "fwd" and not nests and "rev" in modes:
                    continue
                longer = (mode, *chain)
                wanted = ["rev"] if "fwd" in longer and not nests else list(modes)
                try:
                    with _naming(longer):
                        derived = Point(
                            Derivative.of(own.program, own.outputs, mode, self.settings.rng), None, inside=own.inside
                        )
                        following.append((derived, longer, self._supported(derived, wanted, longer)))
                except WrongDerivative as error:
                    if self.modes is not None:
                        raise
                    lacking = error
        if lacking and not following:
            raise lacking
        return following

    def _check(self, own: Point, exercises: dict[str, Exercise]) -> None:
        try:
            self._check_once(own, exercises)
        except WrongDerivative:
            # Only now is it worth finding out what the function computes in.
            outputs = [Key(Kind.OUTPUT, y.name) for y in own.outputs]
            inside = Run(own.program, None, own.seeds(np.zeros(own.base.size))).computes_in(outputs)
            if own.inside or inside.eps <= max(own.coarsest.eps, FLOAT32.eps):
                raise
            self._check_once(Point(own.program, None, inside=inside), exercises)

    def _check_once(self, own: Point, exercises: dict[str, Exercise]) -> None:
        wide, wide_exercises = None, exercises
        for precision in wider_precisions(own.program):
            found = attempt(_widened, own, precision, exercises)
            if found is not None and not isinstance(found, Unsupported):
                wide, wide_exercises = found
                break
            why = f"the function refuses that dtype ({found or 'its outputs have other shapes'})"
            self.skipped.setdefault("differences in float64", why)
        check_outputs(own, wide)
        modes = sorted(exercises, reverse=True)  # a wrong backward pass is the likelier news
        verified = False
        if wide is not None:
            try:
                self._check_formula(wide, modes)
                verified = True
                for mode in modes:
                    both = exercises[mode], wide_exercises[mode]
                    self.used = max(self.used, check_precision(own, wide, mode, both, self.settings, self.skipped))
            except (WrongDerivative, CannotTell) as error:
                if getattr(error, "is_explained", False) or not outputs_differ(own, wide, grossly=not verified):
                    raise
                why = f"the function itself differs in {wide.precision}, as with a default eps or random draws"
                self.skipped["differences in float64"], wide = why, None
        if wide is None:
            self._check_formula(own, modes)
        if "rev" in modes and own.program.arrays.has_layouts:
            check_layouts(own, exercises["rev"])

    def _check_formula(self, point: Point, modes: list[str]) -> None:
        try:
            self._check_formula_once(point, modes)
        except (WrongDerivative, CannotTell):
            # At a kink on 0 or 1 a right gradient may be the slope outside, which only a CPU can safely be asked for.
            edges = [i for i in point.probabilities if np.isin(point.values[i], (0, 1)).any()]
            if not edges or any((point.program.inputs[i].device or "cpu") != "cpu" for i in edges):
                raise
            unbounded = Point(point.program, point.precision, inside=point.inside)
            unbounded.is_bounded = False
            self._check_formula_once(unbounded, modes)

    def _check_formula_once(self, point: Point, modes: list[str]) -> None:
        checked = [index for index in point.program.checked if np.isfinite(point.values[index]).any()]
        if not checked:
            raise CannotTell("every argument is infinite; pass finite ones")
        self.precisions.update(map(point.dtype, checked))
        is_wide = all(point.dtype(index) is FLOAT64 for index in checked) and self.settings.eps is None
        confirmed = joint.confirm(point, modes, self.settings.rng) if is_wide else {}
        self.resolution = max([self.resolution, *confirmed.values()])
        alone, undecided = [index for index in checked if index not in confirmed], None
        for index in alone:
            try:
                self.resolution = max(self.resolution, check_formula(point, index, modes, self.settings))
            except CannotTell as error:  # a later input may still be plainly wrong
                undecided = error
        check_ties_between_inputs(point, alone, modes, self.settings)
        if undecided:
            raise undecided


def _widened(own: Point, precision: DType, exercises: dict[str, Exercise]) -> tuple[Point, dict[str, Exercise]] | None:
    wide = Point(own.program, precision, inside=own.inside)
    if wide.spans != own.spans:
        return None
    # Only the derivatives are wanted of these.
    found = {mode: Exercise.of(wide, mode, exercise.questions) for mode, exercise in exercises.items()}
    return wide, {mode: x._replace(first=replace(x.first, outputs={})) for mode, x in found.items()}


@contextlib.contextmanager
def _naming(chain: tuple[str, ...]) -> Iterator[None]:
    try:
        yield
    except WrongDerivative as error:
        if error.mode:
            path = " of ".join((error.mode, *chain))
            error.headline += f", in {MODES[error.mode]} mode ({path}), at order {len(chain) + 1}"
        raise


@contextlib.contextmanager
def _blaming_detached(point: Point, run: Backward | None) -> Iterator[None]:
    try:
        yield
    except WrongDerivative as error:
        detached = [y.name for y in point.outputs if run and y.name not in run.differentiable]
        if len(point.outputs) > 1 and (detached or any("it gives zero" in line for line in error.lines)):
            which = f"{', '.join(detached[:4])} has no gradient" if detached else "An output may be detached"
            error.lines += (f"{which}. If that is meant, pick the others with outputs=.",)
        raise
