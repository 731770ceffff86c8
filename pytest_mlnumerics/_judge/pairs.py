"""Two runs that must agree, which is all that a check has to say, and the tolerance that applies to them."""

from __future__ import annotations

import enum
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .. import _backends
from .._core.dtypes import FLOAT32, FLOAT64, TF32, DType, as_dtype, coarser
from .._core.keys import Key
from .._core.messages import Message
from .._core.tolerances import Tolerance, amount_for, default_rtol, resolve
from .._run.leaves import Leaf, coarsest
from .._run.runs import Results
from .policy import Policy
from .sides import Side

# By default two formulas may differ by this many eps of the arguments' dtype. In bfloat16 that admits a constant that
# is typed to four digits, or a polynomial `exp2`.
FORMULA_EPS = 1 / 32


def default_formula_rtol(dtype: DType) -> float:
    eps = as_dtype("bfloat16").eps if dtype.is_narrow else dtype.eps  # float8 is only stored
    return max(FORMULA_EPS * eps, default_rtol(dtype.in_precision(FLOAT32)))


class Agreement(enum.Enum):
    ROUNDING = enum.auto()  # the same formula, and as precise
    ELEMENTS = enum.auto()  # each element within the dtype's default tolerance, plus the rounding that samples show
    LAST_BIT = enum.auto()  # within one eps, plus the same. It is for runs that make the same operations
    BITWISE = enum.auto()


@dataclass(frozen=True, eq=False)
class Pair:
    actual: Results
    expected: Results  # only its rounding sets a budget, so that a downcast on the other side cannot excuse itself
    reason: Message | None = None  # what sets the actual run apart, as in "in a second call"
    keys: Collection[Key] | None = None  # by default, all that `actual` has
    agreement: Agreement = Agreement.ROUNDING

    is_reference: bool = False  # whether the expected side is another function
    replayed: Side | None = None  # if the expected results are the actual run's own replay, the side that gave them
    loss_scale: float = 1.0  # the actual run has its cotangents multiplied by this, and its gradients were divided
    shifts_positions: bool = False  # whether the two runs read other entries of a table of positions

    @property
    def is_symmetric(self) -> bool:
        """Whether the sides are one function in one dtype, so that neither is more exact."""
        return not self.is_reference and self.actual.run.dtype is self.expected.run.dtype


class Allowance(NamedTuple):
    dtype: DType  # whose rounding the tolerance is meant for
    tolerance: Tolerance
    is_measured: bool = True  # or else the tolerance is the whole budget

    @property
    def is_default(self) -> bool:
        """Whether nobody has set a tolerance, which would replace both questions."""
        return self.is_measured and not self.dtype.is_narrow and self.tolerance == Tolerance(default_rtol(self.dtype))


@dataclass(frozen=True, eq=False)
class Comparison:
    """A pair under a policy."""

    pair: Pair
    policy: Policy

    @property
    def is_symmetric(self) -> bool:
        return self.pair.is_symmetric and self.policy.autocast is None

    @cached_property
    def working_dtype(self) -> DType:
        """The coarsest dtype of the arguments and the outputs."""
        side = self.pair.expected if self.is_symmetric else self.pair.actual
        dtype = coarser(side.run.program.input_dtype.in_precision(side.run.dtype), coarsest(side.outputs.values()))
        return coarser(dtype, self.policy.autocast or dtype)

    @cached_property
    def precision(self) -> DType | None:
        """What the function may round to inside, if the caller has said so."""
        precision, autocast = self.policy.precision, self.policy.autocast
        if autocast:
            return coarser(autocast, precision or autocast)
        if precision and self.is_symmetric and precision.eps <= self.working_dtype.eps:
            return None  # the expected side rounds that much by itself
        return precision or (TF32 if self._is_tf32_the_platforms() else None)

    def _is_tf32_the_platforms(self) -> bool:
        """Only `check_reference` asks whether a function is as precise as its dtype promises."""
        if self.policy.has_reference or self.working_dtype.part is not FLOAT32:
            return False
        program = self.pair.actual.run.program
        devices = {leaf.device or "cpu" for leaf in (*program.leaves, *self.pair.actual.values())}
        return any(map(_backends.state(program.framework).uses_tf32, devices))

    @property
    def accumulator(self) -> DType:
        """What any kernel may compute in, whatever the expected side does."""
        return FLOAT64 if self.working_dtype.eps <= FLOAT64.eps else FLOAT32

    @property
    def formula_rtol(self) -> float:
        if self.policy.formula_rtol is not None:
            return self.policy.formula_rtol
        return default_formula_rtol(coarser(self.working_dtype, self.precision or FLOAT64))

    def actual(self, key: Key) -> Leaf:
        """A result that is narrower than its twin is held to the twin's dtype."""
        actual, expected = self.pair.actual[key], self.pair.expected[key]
        if self.is_symmetric and actual.dtype.eps > expected.dtype.eps > 0:
            return actual.cast(expected.dtype)
        return actual

    def allowance(self, result: Leaf) -> Allowance:
        if self.policy.closeness is not None:
            return reference_allowance(result, self.policy)
        if not result.dtype.inexact:
            return Allowance(result.dtype, Tolerance(0.0, 0.0))

        # With no reference to show whose rounding reaches a result, each gets the tolerance of the coarsest dtype.
        dtype = self.working_dtype
        rtol, atol = amount_for(self.policy.rtol, result.dtype), amount_for(self.policy.atol, result.dtype)
        if rtol is not None or atol is not None:
            is_measured = atol is None and (rtol or 0) >= dtype.eps
            return Allowance(dtype, Tolerance(rtol or 0, atol, source="the call"), is_measured)
        if self.pair.agreement is Agreement.LAST_BIT:
            return Allowance(dtype, Tolerance(dtype.eps, source=f"one eps of {dtype}"))
        return Allowance(dtype, resolve(dtype, "cpu", [], measured=True))


def reference_allowance(result: Leaf, policy: Policy) -> Allowance:
    """The tolerance that the call, a marker, a hook or an ini option sets, as for `assert_close`."""
    closeness, device = policy.closeness, result.device or "cpu"
    assert closeness is not None
    if not result.dtype.inexact:  # a tolerance for a whole test suite is not meant for indices
        tolerance = resolve(result.dtype, device, [closeness.layer])
        return Allowance(result.dtype, tolerance, not closeness.is_explicit(result.dtype))
    dtype = coarser(result.dtype, policy.autocast or result.dtype)
    return Allowance(dtype, closeness.tolerance(dtype, device), not closeness.is_explicit(dtype))
