"""Runs a function beside its reference, and judges the outputs, the writes and the gradients."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..._compare.engine import Options
from ..._core.dtypes import FLOAT16, DType, coarser
from ..._core.tolerances import Tolerance
from ..._execution.connection import require_connection
from ..._execution.leaves import Leaf, coarsest, same_bits
from ..._execution.plan import Plan, described
from ..._execution.runs import Backward
from ..._judging.judge import OK, Finding, Standard, judge
from ..._judging.variants import GRADIENT, Variant, Wanted, experiment, with_loss_scale
from .pairing import (
    check_dtypes_without_baseline,
    check_leaves,
    check_structure,
    compared_writes,
    output_names,
)
from .truth import Reference

_NO_BACKWARD = "If f has no backward pass, pass grads=False."
_LOSS_SCALE = 16  # GradScaler's first exponent


@dataclass(frozen=True)
class Terms:
    """What the caller asked for."""

    title: str
    options: Options
    grads: bool | None = None
    factor: float = 2.0
    unbiased: bool = False
    mutates: Any = None
    layers: Mapping[str, Any] | None = None
    autocast: DType | None = None
    sampled: bool = True  # or else the tolerance is the whole budget, for a first look

    def tolerance(self, leaf: Leaf) -> tuple[DType, Tolerance]:
        dtype = coarser(leaf.dtype, self.autocast) if self.autocast and leaf.dtype.inexact else leaf.dtype
        return dtype, self.options.tolerance(dtype, leaf.device or "cpu")

    def standard(self, leaves: list[Leaf]) -> Standard:
        dtype, options = coarsest(leaves), self.options
        dtype = coarser(dtype, self.autocast or dtype)
        return Standard(
            self.tolerance,
            dtype,
            self.factor,
            options.equal_nan,
            options.outliers_among,
            self.unbiased,
            not self.autocast,
        )


@dataclass(frozen=True)
class Comparison:
    findings: dict[str, Finding]
    exact: list[str]  # the outputs that are not floating
    skipped: dict[str, str]
    notes: list[str]
    ours: Variant
    reference: Reference
    baseline: Callable[[], Mapping[str, Leaf]]  # its results, for the report


def compare(plan: Plan, reference: Reference, terms: Terms) -> Comparison:
    __tracebackhide__ = True
    title, truth = terms.title, reference.truth
    exact = check_structure(title, plan.first.tree, reference.base_call.tree, reference.true_call.others, terms.options)
    program = plan.program if reference.true_backward else plan.program.checking(set())
    ours = Variant(program, None, output_names(plan.first.outputs, reference.true_call.outputs), minds_strides=True)
    written, skipped = compared_writes(program, plan.first, truth.program, reference.base_call, terms.mutates)
    wanted, notes = Wanted(written), list(reference.notes)
    results = ours.named(wanted, plan.first, None)
    if not results and not exact:
        raise ValueError(f"{title}: the reference returns nothing to compare; return its results, even in-place ones")
    _check_forms(ours, results, reference, wanted, terms)
    cotangents = {name: u.values for name, u in reference.cotangents.items()}
    if reference.true_backward:
        with blaming(f"{title}: the backward pass", ours):
            exponent = _LOSS_SCALE if terms.autocast is FLOAT16 else 0
            ours, plain = with_loss_scale(ours, lambda scaled: scaled.backward(cotangents), exponent)
        strided = _strided(ours, cotangents, skipped)
        wanted = Wanted(
            written,
            [ours.names.get(name, name) for name in _differing(plain.outputs, plan.first.outputs)],
            _differing(strided.gradients, plain.gradients) if strided else [],
        )
        results = ours.named(wanted, plan.first, plain, strided)
        notes += [] if plain.differentiable else [f"No output of f has a gradient. {_NO_BACKWARD}"]
    true = truth.named(wanted, reference.true_call, reference.true_backward)
    baseline = _working(reference, cotangents, skipped) if not terms.autocast else None
    eps = terms.autocast.eps if terms.autocast else 0.0
    trial = (
        None
        if (terms.options.is_explicit and not terms.unbiased) or not terms.sampled
        else experiment(ours, truth, baseline, wanted, reference.cotangents, eps)
    )
    standard = terms.standard([*program.inputs, *plan.first.outputs.values()])
    findings = judge(results, true, replace(standard, factor=0) if terms.options.is_explicit else standard, trial)
    if reference.true_backward and all(found.status == OK for found in findings.values()):
        require_connection(program, plain, of_some=False)
    skipped = plan.skipped | reference.skipped | skipped
    return Comparison(
        findings,
        exact,
        skipped,
        notes,
        ours,
        reference,
        lambda: baseline.results(wanted, cotangents) if baseline else {},
    )


@contextlib.contextmanager
def blaming(what: str, ours: Variant | None = None) -> Iterator[None]:
    """The other side got through this step, so an exception is a finding."""
    __tracebackhide__ = True
    try:
        yield
    except (AssertionError, unittest.SkipTest):
        raise
    except Exception as error:
        hint = f"\n{_NO_BACKWARD}" if ours else ""
        if ours and ours.program.autodiff.lacks_mode(error):
            hint = f"\nf is not differentiable, but the reference is.{hint}"
        raise AssertionError(f"{what} raises {type(error).__name__}: {error}{hint}") from error


def _check_forms(ours: Variant, results: dict[str, Leaf], reference: Reference, wanted: Wanted, terms: Terms) -> None:
    __tracebackhide__ = True
    dtypes = terms.options.check_dtype and not terms.autocast
    true = reference.truth.named(wanted, reference.true_call, None)
    if reference.baseline is not None:
        check_leaves(terms.title, results, reference.baseline.named(wanted, reference.base_call, None), dtypes=dtypes)
    elif dtypes:
        check_dtypes_without_baseline(terms.title, results, reference.true_call.outputs, ours.program)
    check_leaves(terms.title, results, true, dtypes=False)


def _strided(ours: Variant, cotangents: Mapping[str, Any], skipped: dict[str, str]) -> Backward | None:
    if not ours.program.arrays.has_layouts or all(u.size < 2 for u in cotangents.values()):
        return None
    try:
        return ours.backward(cotangents, strided=True)
    except Exception as error:
        skipped["a strided cotangent"] = f"the backward pass of f refuses it ({described(error)})"
        return None


def _working(reference: Reference, cotangents: Mapping[str, Any], skipped: dict[str, str]) -> Variant | None:
    """The baseline, unless its backward pass raises where the truth's ran."""
    baseline = reference.baseline
    if baseline is not None and cotangents and reference.truth.precision is not None:
        try:
            baseline.backward(cotangents)
        except Exception as error:
            skipped["the baseline"] = f"the reference's backward pass refuses these dtypes ({described(error)})"
            return None
    return baseline


def _differing(first: Mapping[str, Leaf], second: Mapping[str, Leaf]) -> list[str]:
    return [name for name, leaf in first.items() if not same_bits(leaf.values, second[name].values)]


def gradients_only(comparison: Comparison) -> dict[str, Finding]:
    prefix = GRADIENT.format("")
    return {f"{name}, passed apart": found for name, found in comparison.findings.items() if name.startswith(prefix)}
