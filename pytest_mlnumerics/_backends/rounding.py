"""Rounds the values of a replay at random, by the same rule in every framework. See docs/error-model.md."""

from __future__ import annotations

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .._core.dtypes import FLOAT16, FLOAT32, FLOAT64, TF32, DType, coarser
from .operators import Family

if TYPE_CHECKING:
    from .records import Fingerprint

# A random integer has this many values.
DRAWS = 256

_NOISE = 0.625  # eps. Rounding to nearest moves by up to 0.5, and a sample must be able to flip whatever that can
_FLOAT32_NOISE = 4 * FLOAT32.eps  # a kernel's long sums and approximate functions lose more than one rounding
_FLOAT64_NOISE = 2.0**-40  # float64's default rtol is far wider in eps than float32's, and so is this
_FLOAT32_SPREAD, _FLOAT64_SPREAD = 11, 45  # steps of their grids, which move a value about as far as that noise
_TERM_SHARE = 0.5  # of that noise. The result gets all of it, and the terms only show what cancels
_FRACTION_BITS = (1 << 52) - 1  # of a float64
_BEYOND_FLOAT32 = (1 << 29) - 1  # a value with any of these bits lies on float64's own grid only by chance


def noise_of(dtype: DType) -> float:
    """The largest relative move of a value in `dtype`."""
    return _FLOAT64_NOISE if dtype.eps <= FLOAT64.eps else max(_NOISE * dtype.eps, _FLOAT32_NOISE)


def truncates_tf32(seed: int) -> bool:
    """cuBLAS rounds the operands of a matmul to TF32, and `tl.dot` drops their low bits. Samples do each in turn."""
    return seed % 4 >= 2


class Role(enum.Enum):
    """What a value is to the operator that makes or reads it."""

    RESULT = enum.auto()
    INPUT = enum.auto()  # an argument, a parameter or a cotangent
    CONSTANT = enum.auto()  # any other array that the function did not compute
    LITERAL = enum.auto()  # a number in a jaxpr, which was rounded when it was traced
    FACTOR = enum.auto()  # an operand of a matmul
    TERM = enum.auto()  # of a sum
    CONTENDER = enum.auto()  # an operand of argmax, of sort or of their kin
    INNER = enum.auto()  # a value inside a fused operator, which an eager one would round


class Site(NamedTuple):
    """A place in a record at which a value may be rounded."""

    role: Role
    dtype: DType  # as recorded
    varies: bool = True  # whether it depends on an input, as a rotary table does not
    line: str | None = None
    fingerprint: Fingerprint | None = None  # of a constant's values
    is_pointwise: bool = False


def is_mask_value(array: Any, site: Site) -> Any:
    """A fill such as `finfo.min` stands for infinity. In a row of nothing else, its noise would overflow an `exp`."""
    return abs(array) >= (1e300 if site.dtype is FLOAT64 else 1e30)


class Grid(NamedTuple):
    """How to round the bits of a float64: add a random offset, and clear those under `step`."""

    step: Any = 1
    lowest_offset: Any = 0
    offset_per_draw: Any = 0
    smallest_normal: Any = 0.0  # of float16, whose underflow matters

    @classmethod
    def of(cls, dtype: DType, spread: int) -> Grid:
        """A value moves at random within `spread` steps of the dtype, and then goes to the nearest one.

        So a spread of 0 rounds to nearest, and one of 1 is stochastic rounding.
        """
        step = max(round(dtype.eps / FLOAT64.eps), DRAWS)
        per_draw = spread * step // DRAWS
        smallest_normal = dtype.smallest_normal if dtype is FLOAT16 else 0.0
        return cls(step, (step - spread * step + per_draw) // 2, per_draw, smallest_normal)


@dataclass(frozen=True)
class Rounding:
    """How a sample is rounded. By default each result goes to its recorded dtype."""

    seed: int = 0
    everything: DType = FLOAT64  # what depends on an input goes to this dtype, if that is coarser than its own
    only: DType | None = None  # or only what was recorded in this dtype does
    spares_pointwise: bool = False  # or only matmuls and their kin, as under autocast
    factors: DType | None = None  # what the operands of a matmul go to
    precision: DType | None = None  # what a fused operator rounds to inside, if the caller has said so
    widened_to: DType | None = None  # what was recorded in a coarser dtype goes only to this one
    breaks_ties: bool = True  # either way, as another kernel may
    keeps_losses: bool = False  # whether a norm sums its weight's gradient as its real kernel does, maybe in 16 bits
    moves_inputs: DType | None = None  # by the noise of this dtype
    moves_constants: frozenset[Fingerprint | None] = frozenset()  # by their own rounding
    lines: frozenset[str | None] | None = None  # nothing but the results of these lines is rounded, and to nearest

    def grid(self, site: Site) -> Grid | None:
        if self.lines is not None:
            is_chosen = site.role is Role.RESULT and site.line in self.lines and site.dtype is not FLOAT64
            return Grid.of(site.dtype, 0) if is_chosen else None
        dtype = self._rounded_to(site)
        is_rounded_already = site.role in (Role.INPUT, Role.FACTOR) and dtype.eps <= site.dtype.eps
        if is_rounded_already:
            return None
        if dtype is TF32 and truncates_tf32(self.seed):
            return Grid(Grid.of(TF32, 0).step)
        if dtype.eps <= FLOAT32.eps:
            return Grid.of(dtype, _FLOAT32_SPREAD if dtype is FLOAT32 else _FLOAT64_SPREAD)
        # A kernel that rounds where this function does not rounds other values, which may lie further from the grid.
        return Grid.of(dtype, 2 if site.role is Role.RESULT and dtype.eps > site.dtype.eps else 1)

    def noise(self, site: Site) -> float:
        """The largest relative move of a value that is not rounded to a grid."""
        if self.lines is not None or (site.role is Role.CONTENDER and not self.breaks_ties):
            return 0.0
        if site.role is Role.INPUT:
            return noise_of(self.moves_inputs) if self.moves_inputs and site.varies else 0.0
        if site.role in (Role.CONSTANT, Role.LITERAL):
            # `1 - 0.999**step` magnifies the rounding of its literal, where Python would compute in float64.
            is_magnified = site.role is Role.LITERAL and site.dtype is FLOAT32
            is_chosen = site.fingerprint is not None and site.fingerprint in self.moves_constants
            return site.dtype.eps / 2 if is_magnified or is_chosen else 0.0
        if site.role is Role.FACTOR:
            # A 16-bit kernel may multiply and then sum, or add two halves of the sum, where a matmul rounds once.
            rounds_products = self.everything.eps > FLOAT32.eps and site.varies
            if rounds_products and self.only is None and not self.spares_pointwise:
                return _TERM_SHARE * noise_of(self.everything)
        if site.role is Role.INNER:
            return noise_of(coarser(self._rounded_to(site), self.factors or FLOAT64))
        return _TERM_SHARE * noise_of(self._rounded_to(site._replace(role=Role.RESULT)).in_precision(FLOAT32))

    def loses_nothing(self, source: DType, target: DType) -> bool:
        """Whether a cast needs no rounding, which saves a third of a sample's time."""
        is_upcast = target.in_precision(self.widened_to).eps <= source.in_precision(self.widened_to).eps
        return is_upcast and self.everything.eps <= min(FLOAT32.eps, source.eps)

    def _rounded_to(self, site: Site) -> DType:
        own = site.dtype.in_precision(self.widened_to)
        if site.role is Role.INNER:
            own = own.in_precision(self.precision)
        if site.role is Role.FACTOR:
            return self.factors or own
        is_spared = self.only not in (None, site.dtype) or (site.is_pointwise and self.spares_pointwise)
        is_spared |= not site.varies and self.everything.eps > FLOAT32.eps
        return own if is_spared else coarser(own, self.everything)


class Rounder(ABC):
    """Rounds real float64 arrays. A subclass gives it a framework's operations and random numbers."""

    xp: Any

    @abstractmethod
    def rounded(self, array: Any, site: Site) -> Any:
        """An element that the grid holds stays as it is, so an exact operation stays exact."""

    @abstractmethod
    def moved(self, array: Any, site: Site) -> Any:
        """Each element times a random factor near 1. The zeros and ones of a mask stay."""

    def with_noise_in_operands(
        self, family: Family, operands: Sequence[Any], sites: Sequence[Site], result: Site
    ) -> list[Any]:
        """The floating operands of an operator, as its kernel may read them. `sites` has one for each."""
        if family not in (Family.MULTIPLIES, Family.SUMS):
            return list(operands)
        if family is Family.SUMS:
            return [self.moved(x, result._replace(role=Role.TERM)) for x in operands]

        # A matrix of weights is large, and moving the other factor moves each product just as well.
        operands = [self.rounded(x, site._replace(role=Role.FACTOR)) for x, site in zip(operands, sites, strict=True)]
        factors = range(len(operands))[-2:]
        smaller = min(factors, key=lambda index: math.prod(operands[index].shape))
        operands[smaller] = self.moved(operands[smaller], result._replace(role=Role.FACTOR))
        return operands

    def result(self, family: Family, array: Any, site: Site) -> Any:
        if family in (Family.MOVES, Family.ORDERS) or site.dtype.is_narrow:
            return array
        array = self.rounded(array, site._replace(is_pointwise=family is Family.POINTWISE))
        # A mean that 16 bits happen to hold cancels exactly, where a fused kernel is left with float32's residue.
        leaves_residue = family is Family.SUMS and site.dtype.eps > FLOAT32.eps
        return self.moved(array, site._replace(role=Role.TERM)) if leaves_residue else array

    def unsaturated(self, array: Any) -> Any:
        """A sigmoid's 1 is rounded even in float64. If it passed for exact, `1 - y` would be held to be zero."""
        return self.xp.where(abs(array) == 1, array * (1 - FLOAT64.eps), array)

    def _onto_grid(self, array: Any, grid: Grid, draws: Any, reinterpret: Callable[[Any, str], Any]) -> Any:
        """No value crosses a power of two, so that a probability or a cosine stays one."""
        bits = reinterpret(array, "int64")
        moved = draws * grid.offset_per_draw
        moved += grid.lowest_offset
        moved += bits
        moved &= -grid.step
        ceiling = bits + _FRACTION_BITS
        ceiling &= ~_FRACTION_BITS
        moved = moved.clip(bits & ~_FRACTION_BITS, ceiling)
        stays = (bits & ((grid.step - 1) | _BEYOND_FLOAT32)) == 0
        stays |= array != array
        return self.xp.where(stays, array, reinterpret(moved, "float64"))

    def _subnormal_offset(self, array: Any, grid: Grid) -> Any:
        """What lifts a subnormal number into the lowest binade, which has the same spacing."""
        return self.xp.sign(array) * (abs(array) < grid.smallest_normal) * grid.smallest_normal

    def _times_noise(self, array: Any, noise: Any, draws: Any, site: Site) -> Any:
        """`draws` are floats here."""
        share = (draws - (DRAWS - 1) / 2) * (2 * noise / DRAWS)
        stays = self.xp.round(array) == array
        if site.role in (Role.CONTENDER, Role.CONSTANT):
            stays = is_mask_value(array, site)
        elif site.role in (Role.TERM, Role.FACTOR):
            # In 16 bits every large value is whole. It moves away from zero, so that a count survives `.long()`.
            share, stays = self.xp.where(stays, abs(share), share), (abs(array) == 1) | is_mask_value(array, site)
        moved = array + array * share
        return self.xp.where(stays | ((abs(array) < 1) & (abs(moved) > 1)), array, moved)
