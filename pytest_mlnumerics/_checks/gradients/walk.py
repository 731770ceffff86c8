"""Takes one function through every order and chain of modes, and through each kind of check."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ..._core.dtypes import FLOAT32, FLOAT64, DType
from ..._execution.program import Program
from .claims import CannotTell, Settings, WrongDerivative
from .derived import Derivative
from .formula import check_formula
from .precision import check_outputs, check_precision, outputs_differ
from .saturation import with_second_opinion
from .strides import check_layouts
from .subject import Subject, element_name, flat

MODES = {"fwd": "forward", "rev": "reverse"}
# For each derivative of one order: itself, the modes that made it, and the modes that it supports.
_Level = list[tuple[Subject, tuple[str, ...], list[str]]]


@dataclass(frozen=True)
class GradResult:
    """What a gradient check covered."""

    arguments: tuple[str, ...]
    order: int
    modes: tuple[str, ...]  # "fwd", "rev", and chains such as "fwd of rev"
    dtype: str  # in which the finite differences were taken
    resolution: float  # the smallest relative error of a whole derivative that the check could have seen


def exercise(subject: Subject, mode: str) -> None:
    if mode == "rev":
        subject.pull(subject.cotangent(np.ones_like(subject.base)))
    else:
        index = subject.program.checked[0]
        subject.push(index, np.ones_like(flat(subject.values[index])))


def supported_modes(own: Subject, modes: Iterable[str], *, named: bool) -> list[str]:
    found, lacking = [], None
    for mode in modes:
        try:
            exercise(own, mode)
            found.append(mode)
        except Exception as error:
            if not own.program.autodiff.lacks_mode(error):
                raise
            lacking = WrongDerivative(mode, f"the function does not support {MODES[mode]} mode ({mode!r})", str(error))
            lacking.__cause__ = error
    if lacking and (named or not found):
        raise lacking
    return found


@dataclass
class Walk:
    """One call's walk through every chain of modes, the lowest order first."""

    settings: Settings
    order: int
    modes: tuple[str, ...] | None
    chains: list[str] = field(default_factory=list)
    resolution: float = 0.0
    used: float = 0.0
    precisions: set[DType] = field(default_factory=set)

    def run(self, program: Program) -> GradResult:
        for leaf in program.inputs:
            if (nans := np.isnan(flat(leaf.values))).any():
                raise CannotTell(f"{element_name(leaf, int(nans.argmax()))} is NaN; pass arguments without NaN")
        own = Subject(program, None)
        if not own.base.size:
            raise ValueError("nothing to differentiate: the function returns no floating element")
        level: _Level = [(own, (), supported_modes(own, self.modes or MODES, named=self.modes is not None))]
        self._descend(level)
        names = tuple(program.inputs[index].name for index in program.checked)
        dtype = max(self.precisions, key=lambda dtype: dtype.eps)
        return GradResult(names, self.order, tuple(self.chains), dtype.name, max(self.resolution, dtype.eps))

    def _descend(self, level: _Level) -> None:
        for order in range(1, self.order + 1):
            for own, chain, modes in level:
                with self._naming(chain):
                    self._check(own, modes)
                self.chains += [" of ".join((mode, *chain)) for mode in modes]
            if order < self.order:
                level = self._next(level)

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
                wanted = ["rev"] if "fwd" in longer and not nests else modes
                try:
                    with self._naming(longer):
                        derived = Subject(Derivative(own, mode, self.settings.rng), None)
                        following.append(
                            (derived, longer, supported_modes(derived, wanted, named=self.modes is not None))
                        )
                except WrongDerivative as error:
                    if self.modes is not None:
                        raise
                    lacking = error
        if lacking and not following:
            raise lacking
        return following

    @contextlib.contextmanager
    def _naming(self, chain: tuple[str, ...]) -> Iterator[None]:
        try:
            yield
        except WrongDerivative as error:
            if error.mode:
                path = " of ".join((error.mode, *chain))
                error.headline += f", in {MODES[error.mode]} mode ({path}), at order {len(chain) + 1}"
            raise

    def _check(self, own: Subject, modes: list[str]) -> None:
        wide = _widest(own, modes)
        check_outputs(own, wide)
        modes = sorted(modes, reverse=True)  # a wrong backward pass is the likelier news
        verified = False
        if wide is not None:
            try:
                self._check_formula(wide, modes)
                verified = True
                for mode in modes:
                    check = functools.partial(check_precision, wide=wide, mode=mode, settings=self.settings)
                    used = with_second_opinion(check, own, own.program.checked, [mode], self.settings)
                    self.used = max(self.used, used)
            except (WrongDerivative, CannotTell):
                if not outputs_differ(own, wide, grossly=not verified):
                    raise
                wide = None
        if wide is None:
            self._check_formula(own, modes)
        if "rev" in modes and own.program.arrays.has_layouts:
            check_layouts(own, self.settings)

    def _check_formula(self, subject: Subject, modes: list[str]) -> None:
        undecided = None
        for index in subject.program.checked:
            if np.isfinite(subject.values[index]).any():
                check = functools.partial(check_formula, index=index, modes=modes, settings=self.settings)
                try:
                    resolution = with_second_opinion(check, subject, [index], modes, self.settings)
                    self.resolution = max(self.resolution, resolution)
                except CannotTell as error:  # a later input may still be plainly wrong
                    undecided = error
                self.precisions.add(subject.dtype(index))
        if undecided or not self.precisions:
            raise undecided or CannotTell("every argument is infinite; pass finite ones")


def _widest(own: Subject, modes: list[str]) -> Subject | None:
    """The same program in the widest precision that it accepts, if that is wider than its own."""
    for precision in (FLOAT64, FLOAT32):
        if all(leaf.dtype.eps <= precision.eps for leaf in own.program.inputs):
            break
        try:
            with warnings.catch_warnings(record=True):  # a kernel may warn before it refuses
                wide = Subject(own.program, precision)
                for mode in modes:
                    exercise(wide, mode)
        except Exception:
            continue
        if wide.spans == own.spans:
            return wide
    return None
