"""Takes one function through every order and chain of modes, and through each kind of check."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ..._core.dtypes import FLOAT32, TF32, DType
from ..._core.errors import NothingToDifferentiate
from ..._core.exceptions import Unsupported, attempt, described, is_unsupported, unasked
from ..._execution.connection import require_connection
from ..._execution.keys import Key, Kind
from ..._execution.leaves import Leaf
from ..._execution.plan import wider_precisions
from ..._execution.program import Program
from ..._execution.runs import Call, Derivatives
from ..._judging import wording
from ..._judging.backward import broken_form
from .derived import Derivative, WithRule
from .failures import CannotTell, WrongDerivative
from .groups import check_formulas
from .point import Point, element_name, flat
from .precision import Exercise, check_outputs, check_precision, check_primal, outputs_differ
from .rules import Settings

MODES = {"fwd": "forward", "rev": "reverse"}
_Exercises = dict[str, Exercise]  # for each mode that is supported


@dataclass(frozen=True)
class GradResult:
    """What a gradient check covered, and how sharply.

        assert check_grads(torch.tanh, x).resolution < 1e-3

    Attributes:
        arguments: The names of the arguments and parameters whose gradients were checked.
        order: The highest order.
        modes: "fwd", "rev", and chains such as "fwd of rev".
        dtype: The dtype in which the finite differences were taken.
        resolution: The smallest relative error of a whole derivative that the check could have seen.
        skipped: What was left out, each with its reason.
        checked: The gradients, named as the other checks name them.
    """

    arguments: tuple[str, ...]
    order: int
    modes: tuple[str, ...]
    dtype: str
    resolution: float
    skipped: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def checked(self) -> tuple[str, ...]:
        """The gradients, named as the other checks name them."""
        return tuple(str(Key(Kind.GRADIENT, name)) for name in self.arguments)


@dataclass
class GradientCheck:
    """One call's way through every chain of modes, the lowest order first."""

    settings: Settings
    order: int
    modes: tuple[str, ...] | None
    chain: tuple[str, ...] = ()  # the modes that made the function which is being differentiated now
    detached: list[str] = field(default_factory=list)  # the outputs that have no gradient
    used: float = 0.0
    skipped: dict[str, str] = field(default_factory=dict)

    def run(self, program: Program, first: Call) -> GradResult:
        __tracebackhide__ = True
        for leaf in program.inputs:
            if np.isnan(leaf.values).any():
                name = element_name(leaf, int(np.isnan(flat(leaf.values)).argmax()))
                raise CannotTell(f"{name} is NaN; pass arguments without NaN")
        own = Point(program, None, inside=self.settings.precision)
        if not own.size:
            raise NothingToDifferentiate("nothing to differentiate: the function returns no floating element")
        exercises = self._supported(own, self.modes or MODES)
        self.detached = [
            y.name for y in own.outputs if "rev" in exercises and y.name not in exercises["rev"].first.differentiable
        ]
        level, chains, found = {self.chain: (own, exercises)}, [], []
        for order in range(1, self.order + 1):
            for self.chain, (point, modes) in level.items():
                with unasked():
                    found.append(self._check(point, modes))
                chains += [" of ".join((mode, *self.chain)) for mode in modes]
            if order == 1:
                self._check_first_order(own, first, exercises, is_zero=not found[0][0])
            level = self._next(level) if order < self.order else {}
        dtype = max((dtype for _, dtype in found), key=lambda dtype: dtype.eps)
        # A formula's constants need be no more exact than float32, unless the caller works in float64.
        resolution = max(dtype.eps, 8 * min(own.coarsest.eps, FLOAT32.eps), *(resolution for resolution, _ in found))
        names = tuple(program.inputs[index].name for index in program.checked)
        return GradResult(names, self.order, tuple(chains), dtype.name, resolution)

    def _check_first_order(self, own: Point, first: Call, exercises: _Exercises, *, is_zero: bool) -> None:
        __tracebackhide__ = True
        program = own.program
        for mode, exercise in () if isinstance(program, WithRule) else exercises.items():
            check_primal(own, first, mode, exercise.first)
        if "rev" in exercises:
            require_connection(program, exercises["rev"].first, of_some=True)
        elif is_zero:
            zeros = {x.name: Leaf(x.name, np.zeros(1), x.dtype) for x in program.inputs}
            require_connection(program, Derivatives({}, zeros, set(), set()), of_some=True)

    def _supported(self, point: Point, modes: Iterable[str]) -> _Exercises:
        """A mode without a rule is left out, unless the caller named it or it is the one that training needs."""
        __tracebackhide__ = True
        exercises, lacking, autodiff = {}, {}, point.program.autodiff
        for mode in sorted(modes, reverse=True):  # so that a seed's cotangent does not depend on forward mode
            try:
                exercises[mode] = Exercise.of(point, mode, self.settings.rng)
            except Exception as error:
                if not (is_unsupported(error) and autodiff.lacks_mode(error)):
                    raise
                lacking[mode] = error
        for mode, cause in lacking.items():
            is_needed = mode == "rev" and not self.chain and not autodiff.needs_forward_mode(cause)
            if self.modes is not None or is_needed or not (exercises or self.chain):
                hint = ['If forward mode alone is meant, pass modes="fwd".'] * ("fwd" in exercises and not self.modes)
                hint += ["For NumPy code and its hand-written gradient, use check_vjp."] * point.program.takes_numpy
                headline = f"the function does not support {MODES[mode]} mode ({mode!r})"
                raise WrongDerivative(mode, headline, (described(cause), *hint)) from cause
            self.skipped[" of ".join((f"{MODES[mode]} mode", *self.chain))] = (
                f"{described(cause)}; name the others in modes="
            )
        return {mode: exercises[mode] for mode in modes if mode in exercises}

    def _next(
        self, level: Mapping[tuple[str, ...], tuple[Point, _Exercises]]
    ) -> dict[tuple[str, ...], tuple[Point, _Exercises]]:
        __tracebackhide__ = True
        following = {}
        for chain, (own, modes) in level.items():
            nests = own.program.autodiff.nests_forward_mode
            # Where forward mode does not nest, only reverse mode can differentiate it. That is rarely used, and much
            # of torch lacks it, so it is checked only if nothing else reaches this order.
            for mode in modes if nests or "rev" not in modes else ["rev"]:
                self.chain = (mode, *chain)
                derived = Point(
                    Derivative.of(own.program, own.outputs, mode, self.settings.rng), None, inside=own.inside
                )
                if exercises := self._supported(derived, ["rev"] if "fwd" in self.chain and not nests else modes):
                    following[self.chain] = derived, exercises
        if not following:
            reason = next(reversed(self.skipped.values()))
            raise WrongDerivative("rev", "the function does not support reverse mode ('rev')", (reason,))
        return following

    def _check(self, own: Point, exercises: _Exercises) -> tuple[float, DType]:
        """The resolution of the finite differences, and their dtype."""
        __tracebackhide__ = True
        found = self._formula_and_precision(own, exercises)
        if isinstance(found, WrongDerivative) and not own.inside:
            # Only now is it worth finding out what the function computes in.
            inside = own.run().computes_in([Key(Kind.OUTPUT, y.name) for y in own.outputs])
            if inside.eps > max(own.coarsest.eps, FLOAT32.eps):
                found = self._formula_and_precision(own.with_inside(inside), exercises)
            elif found.index is not None and "differences in float64" in self.skipped and own.coarsest is FLOAT32:
                is_tf32 = isinstance(self._formula_and_precision(own.with_inside(TF32), exercises), tuple)
                headline = "the derivative is wrong in float32, and within TF32's rounding"
                found = (
                    replace(found, headline=headline, lines=found.lines[:-1], explained_by=TF32) if is_tf32 else found
                )
        if isinstance(found, Exception):
            raise found
        if "rev" in exercises:
            cotangents, plain = exercises["rev"].vectors[0], exercises["rev"].first
            repeats = not self.chain and own.program.omits_cotangents  # an array that cannot be written stays as it is
            if broken := broken_form(own.program, cotangents, plain, repeats=repeats):
                headline, *lines = wording.broken_form(*broken).split("\n")
                cause = broken.outcome.error if isinstance(broken.outcome, Unsupported) else None
                raise WrongDerivative("", headline, tuple(line.removeprefix("  ") for line in lines)) from cause
        return found

    def _formula_and_precision(
        self, own: Point, exercises: _Exercises
    ) -> tuple[float, DType] | WrongDerivative | CannotTell:
        """The formula in the widest precision that works, and then the caller's dtype against that."""
        __tracebackhide__ = True
        wide, wide_exercises = self._widest(own, exercises)
        modes, resolution = sorted(exercises, reverse=True), None  # a wrong backward pass is the likelier news
        try:
            check_outputs(own, wide)
            try:
                resolution = check_formulas(wide or own, modes, self.settings)
                for mode in modes if wide else ():
                    used, doubt = check_precision(
                        own, wide or own, mode, (exercises[mode], wide_exercises[mode]), self.settings
                    )
                    self.used = max(self.used, used)
                    self.skipped |= {f"the precision in {own.coarsest}": doubt} if doubt else {}
            except (WrongDerivative, CannotTell) as failure:
                is_explained = isinstance(failure, WrongDerivative) and failure.explained_by
                if not wide or is_explained or not outputs_differ(own, wide, grossly=resolution is None):
                    raise
                why = f"the function itself differs in {wide.precision}, as with a default eps or dropout; fix those"
                self.skipped["differences in float64"], wide = why, None
                resolution = check_formulas(own, modes, self.settings)
        except (WrongDerivative, CannotTell) as failure:
            return failure
        return resolution, max(map((wide or own).dtype, own.program.checked), key=lambda dtype: dtype.eps)

    def _widest(self, own: Point, exercises: _Exercises) -> tuple[Point | None, _Exercises]:
        __tracebackhide__ = True

        def widened(precision: DType) -> tuple[Point, _Exercises] | None:
            wide = Point(own.program, precision, inside=own.inside)
            return (
                (wide, {mode: x.at(wide, mode) for mode, x in exercises.items()}) if wide.spans == own.spans else None
            )

        for precision in wider_precisions(own.program):
            if (found := attempt(widened, precision)) and not isinstance(found, Unsupported):
                return found
            why = f"f does not support it ({found or 'its outputs have other shapes'}); check_reference is sharper then"
            self.skipped.setdefault("differences in float64", why)
        return None, {}
