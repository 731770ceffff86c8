"""Measures the rounding of a reference: first as it computes, and then with more of it rounded as `f` may round."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace

from .._backends.rounding import Rounding
from .._core.dtypes import FLOAT32, TF32, DType, as_dtype, coarser
from .._core.keys import Key
from .._run.elements import has_equal_values
from .._run.leaves import Leaf
from .._run.perturbing import with_noise
from .pairs import Comparison
from .sampling import MAX_SAMPLES, Budgets, Sample, Sampler

# A result with this few elements may equal its plain value by luck, so it is sampled this many more times.
FEW_ELEMENTS = 8
LUCKY_SAMPLES = 8


def sample_reference_noise(budgets: Budgets, comparison: Comparison, sampler: Sampler) -> dict[Key, DType]:
    """Return the results that the reference's own rounding does not explain, each with the dtype tried next."""
    pair = comparison.pair
    baseline = pair.baseline(budgets) if pair.baseline else {}
    if baseline:
        for key, budget in budgets.items():
            budget.add(baseline[key], is_baseline=True)

    reference = _RoundedReference(comparison, baseline, sampler)
    as_it_computes = Rounding() if baseline else Rounding(reference.accumulator)
    missing = sampler.fill(budgets, functools.partial(reference.sample, as_it_computes))

    precision = _precision_of_f(comparison, as_it_computes)
    hides_roundings = reference.has_opaque_results or (
        as_it_computes.saw_sums_of_products and precision.eps > FLOAT32.eps
    )
    if not hides_roundings and all(dtype.eps >= precision.eps for dtype in as_it_computes.seen):
        return {}

    in_matmuls, everywhere = {}, {}
    for key, budget in missing.items():
        if _rounds_only_matmuls(baseline.get(key), precision, comparison):
            in_matmuls[key] = budget
        else:
            everywhere[key] = budget
    sampler.fill(everywhere, functools.partial(reference.sample, Rounding(precision)))
    sampler.fill(in_matmuls, functools.partial(reference.sample, Rounding(precision, pointwise=False)))
    return dict.fromkeys(missing, precision)


def _precision_of_f(comparison: Comparison, reference_rounding: Rounding) -> DType:
    """The coarsest dtype that a correct kernel may compute in."""
    if comparison.precision:
        return comparison.precision
    dtype = comparison.working_dtype
    if dtype.is_narrow:  # float8 is only stored
        dtype = as_dtype("bfloat16")
    return coarser(dtype, reference_rounding.coarsest)


def _rounds_only_matmuls(baseline: Leaf | None, precision: DType, comparison: Comparison) -> bool:
    if precision is TF32:
        return True
    if comparison.precision or baseline is None:
        return False
    # A kernel with a float32 result may feed 16-bit operands to a matmul, but has no reason to round the rest.
    return 0 < baseline.dtype.eps < precision.eps


class _RoundedReference:
    """Takes samples of a reference, also of results that it computes out of sight, as in NumPy or a Triton kernel."""

    def __init__(self, comparison: Comparison, baseline: Sample, sampler: Sampler) -> None:
        self._expected = comparison.pair.expected
        self._baseline = baseline
        self._sampler = sampler
        self._run = replace(self._expected.run, dtype=None) if baseline else self._expected.run
        self._is_opaque: dict[Key, bool] = {}
        self.accumulator = comparison.working_dtype.in_precision(FLOAT32)

    @property
    def has_opaque_results(self) -> bool:
        return any(self._is_opaque.values())

    def sample(self, rounding: Rounding, keys: Collection[Key], seed: int) -> Sample:
        sample: dict[Key, Leaf] = {}
        if visible := [key for key in keys if not self._is_opaque.get(key)]:
            sample.update(self._sampler.take(self._run, visible, rounding, seed))
        for key in visible:
            if key in sample and key not in self._is_opaque:
                self._is_opaque[key] = self._never_moves(key, sample, rounding)

        # An opaque result counts as one operation, whose operands move.
        if opaque := [key for key in keys if self._is_opaque.get(key)]:
            moved = with_noise(self._expected.run, coarser(rounding.dtype, self.accumulator), seed)
            sample.update(self._sampler.take(moved, opaque, None, seed))
        return sample

    def _never_moves(self, key: Key, sample: Sample, rounding: Rounding) -> bool:
        if not self._shows_no_rounding(key, sample):
            return False
        retries = LUCKY_SAMPLES if sample[key].size <= FEW_ELEMENTS else 0
        seeds = range(MAX_SAMPLES + 1, MAX_SAMPLES + 1 + retries)
        return all(self._shows_no_rounding(key, self._sampler.take(self._run, [key], rounding, seed)) for seed in seeds)

    def _shows_no_rounding(self, key: Key, sample: Sample) -> bool:
        """Whether a sample equals the plain result, although that result is not known to be exact."""
        if key not in sample:
            return True
        if not self._baseline:
            return has_equal_values(sample[key], self._expected[key])
        plain = self._baseline[key]
        is_exact = self._expected.run.dtype is not None and has_equal_values(plain, self._expected[key])
        return not is_exact and has_equal_values(sample[key], plain)
