"""Finds out how the reference runs: in the arguments' own dtypes or only in wider ones, and whether backward."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..._core.dtypes import DType
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Report
from ..._core.keys import Key, Kind
from ..._core.messages import Message
from ..._judge.policy import Policy
from ..._report.words.common import NoGradients
from ..._report.words.reference import Reference
from ..._report.words.skips import Part, Why
from ..._run.cotangents import cotangents_of
from ..._run.derivatives import why_not_differentiable
from ..._run.elements import zeros_like
from ..._run.leaves import Leaf
from ..._run.plan import is_random, wider_precisions
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run, keyed
from ..._run.widening import draws_differ
from ..common.backward import go_on_without_gradients
from .conversion import Converted
from .pairing import (
    Pairing,
    like_partners,
    output_names,
    quantized_parameters,
    renamed,
    require_partners,
    require_same_shapes,
    require_same_structure,
)


@dataclass(frozen=True)
class ReferenceRuns:
    """What the reference gives, with its outputs named as f's are."""

    results: Results  # with derivatives if it has any. They are wider than the arguments only if they have to be
    plain: Results | None  # its plain call in the arguments' own dtypes, if it takes those
    report: Report  # what has been checked, noted and left out on the way


def run_reference(f: Results, reference: Program, mode: Mode, pairing: Pairing, policy: Policy) -> ReferenceRuns:
    """`f` is the caller's own call of the function under test, and `mode` says how to differentiate."""
    __tracebackhide__ = True
    program = f.run.program
    why_no_gradients = why_not_differentiable(program)
    if not why_no_gradients and not reference.autodiff.differentiates:
        why_no_gradients = NoGradients.NO_AUTODIFF()
    wants_gradients = policy.grads is not False and not why_no_gradients

    if pairing.parameters:
        reference = Converted.of(reference, f, pairing)
    reference = renamed(reference, pairing.layers)
    if wants_gradients:
        require_partners(program, reference)
    reference, differing = like_partners(program, reference)

    search = _Search(f, reference, policy)
    runs = search.with_derivatives(mode) if wants_gradients else search.without_derivatives()
    if isinstance(runs, Message):
        why_no_gradients, runs = runs, search.without_derivatives()

    # Nobody expects gradients of a function of integers or of NumPy arrays, so that is no skip.
    if why_no_gradients and (policy.grads or not why_not_differentiable(program)):
        go_on_without_gradients(why_no_gradients, policy, runs.report)
    if policy.grads is not False and (names := quantized_parameters(program)):
        runs.report.skip(Part.QUANTISED_PARAMETERS(), Why.QUANTISED(names=names))
    if differing:
        runs.report.notes.append(Reference.OTHER_WEIGHTS(names=differing))
    return runs


class _Search:
    """Tries the reference in one precision after another, the arguments' own first."""

    def __init__(self, f: Results, reference: Program, policy: Policy) -> None:
        __tracebackhide__ = True
        self._f, self._reference, self._policy = f, reference, policy
        self._dtypes = [None] if policy.autocast else [None, *wider_precisions(reference)]
        # It may lack the arguments' dtype, as an FFT lacks bfloat16.
        self._narrow = attempt(execute, Run(reference, mode=Mode.AS_GIVEN))
        self._declined: dict[DType | None, Unsupported | Message] = {}

    def without_derivatives(self) -> ReferenceRuns:
        __tracebackhide__ = True
        self._declined.clear()
        for dtype in self._dtypes:
            if (called := self._call(dtype)) is not None:
                return self._paired(dtype, called)
        raise self._last_error()

    def with_derivatives(self, mode: Mode) -> ReferenceRuns | Message:
        """Or why the reference has none."""
        __tracebackhide__ = True
        reference, why_none = self._reference, None
        for dtype in self._dtypes:
            if (called := self._call(dtype, only_for_what_is_not_floating=True)) is None:
                continue
            runs = self._paired(dtype, called)
            del called  # its graph takes much memory

            results = attempt(execute, replace(runs.results.run, mode=mode, vectors=self._vectors(runs.results, mode)))
            if isinstance(results, Unsupported):
                if reference.autodiff.needs_forward_mode(results.error) or reference.autodiff.needs_reverse_mode(
                    results.error
                ):
                    raise results.error
                self._declined[dtype] = results
                # A function that needs NumPy arrays cannot take the tracers that stand for them.
                takes_numpy = any(leaf.backend is not reference.arrays for leaf in reference.inputs)
                if takes_numpy or reference.autodiff.lacks_mode(results.error):
                    why_none = NoGradients.NOT_DIFFERENTIABLE(who="the reference", error=results)
            elif dtype and self._draws_differ(results):
                self._declined[dtype] = Why.DRAWS_FOLLOW_DTYPE()
            elif not results.differentiable:
                why_none = NoGradients.DETACHED(who="the reference")
            else:
                results = replace(results, run=_without_unused_cotangents(results))
                return replace(runs, results=results.holding({**runs.results, **results}))
        if why_none:
            return why_none
        raise self._last_error()

    def _call(self, dtype: DType | None, *, only_for_what_is_not_floating: bool = False) -> Results | None:
        """A plain call in `dtype`, unless the reference declines that."""
        __tracebackhide__ = True
        if dtype is None or (only_for_what_is_not_floating and self._gives_only_floats()):
            called = self._narrow
        else:
            called = attempt(execute, Run(self._reference, dtype))

        if isinstance(called, Unsupported):
            self._declined[dtype] = called
        elif self._draws_differ(called):
            self._declined[dtype] = Why.DRAWS_FOLLOW_DTYPE()
        else:
            return called
        return None

    def _gives_only_floats(self) -> bool:
        """Whether a differentiated run shows everything that the reference does."""
        narrow = self._narrow
        if isinstance(narrow, Unsupported):
            return False
        return len(narrow) == len(narrow.floating_outputs) and not is_random(self._reference, narrow)

    def _paired(self, dtype: DType | None, called: Results) -> ReferenceRuns:
        __tracebackhide__ = True
        narrow, report = self._narrow, Report()
        their_tree = called.tree if isinstance(narrow, Unsupported) else narrow.tree
        report.checked += require_same_structure(self._f.tree, their_tree, self._policy)

        if isinstance(why := self._declined.get(None), Unsupported):
            report.skip(Part.REFERENCE_IN_GIVEN_DTYPES(), Why.NEEDS_UPCAST(error=why))

        program = replace(self._reference, output_names=output_names(self._f, called))
        wide = _with_our_names(called, Run(program, dtype))
        require_same_shapes(self._f, keyed(Kind.OUTPUT, wide.floating_outputs))
        if isinstance(narrow, Unsupported):
            return ReferenceRuns(wide, None, report)
        return ReferenceRuns(wide, _with_our_names(narrow, Run(program)), report)

    def _vectors(self, called: Results, mode: Mode) -> dict[str, Leaf]:
        """Cotangents or tangents on the reference's device, in f's dtypes, so that both sides get the same values."""
        ours, theirs = self._f.floating_outputs, called.outputs
        if mode is Mode.FORWARD:
            ours = theirs = {leaf.name: leaf for leaf in self._reference.inputs if leaf.checked}
        vectors = {}
        for name, drawn in cotangents_of(ours, self._policy.seed).items():
            vectors[name] = replace(theirs[name], data=drawn.data, dtype=drawn.dtype, layout=None, role=drawn.role)
        return vectors

    def _draws_differ(self, wide: Results) -> bool:
        narrow = self._narrow
        if isinstance(narrow, Unsupported) or narrow is wide:
            return False
        return draws_differ(_with_our_names(narrow, replace(wide.run, dtype=None, mode=Mode.CALL, vectors={})), wide)

    def _last_error(self) -> Exception:
        return next(why.error for why in reversed(self._declined.values()) if isinstance(why, Unsupported))


def _with_our_names(called: Results, run: Run) -> Results:
    names, leaves = run.program.output_names, {}
    for key, leaf in called.items():
        if key.kind is Kind.OUTPUT:
            key = Key(Kind.OUTPUT, names.get(key.name, key.name))
        leaves[key] = leaf
    return replace(called.holding(leaves), run=run)


def _without_unused_cotangents(results: Results) -> Run:
    """An output for which the reference has no gradient gets a cotangent of zero, so that f's does not count."""
    run = results.run
    detached = run.cotangents.keys() - results.differentiable
    return replace(run, vectors={**run.vectors, **{name: zeros_like(run.vectors[name]) for name in detached}})
