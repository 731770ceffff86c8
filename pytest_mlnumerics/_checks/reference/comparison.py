"""Says which runs of a function and of its reference must agree: outputs, writes and derivatives."""

from __future__ import annotations

import contextlib
import functools
import unittest
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ... import _backends
from ..._core.dtypes import FLOAT16
from ..._core.exceptions import Unsupported, attempt, first_supported, is_unsupported
from ..._core.findings import Report, Skip, Stop, inconclusive, wrong
from ..._core.keys import Key, Kind
from ..._core.messages import Message
from ..._core.under_hypothesis import in_example
from ..._judge.compare import compare
from ..._judge.pairs import Agreement, Pair, reference_allowance
from ..._judge.policy import Policy
from ..._report.words.common import Backward, Doubt
from ..._report.words.reference import Reference
from ..._report.words.skips import Part, Why
from ..._run.connection import require_connection
from ..._run.derivatives import changed_outputs
from ..._run.elements import change, largest_finite_size, non_finite_positions, scaled
from ..._run.forms import Deviation, deviations
from ..._run.leaves import Leaf
from ..._run.plan import Plan
from ..._run.prepare import CallStyle, Request, prepare
from ..._run.program import Program
from ..._run.runner import execute, session
from ..._run.runs import Mode, Results, Run
from ..common.backward import name_of, raises_for
from .captured import captured_names
from .draws import doubting_failures, why_draws_explain, with_draws_of
from .pairing import Pairing, compared_writes, require_dtypes_of_arguments, require_same_shapes
from .reference_runs import ReferenceRuns, run_reference

# The loss scales that float16 autocast tries in turn. The first is GradScaler's.
LOSS_SCALES = [2.0**power for power in range(16, -9, -2)]


@dataclass(frozen=True)
class Compared:
    """A report, and what the search for the place of a failure needs."""

    report: Report
    run: Run  # of f, with its cotangents as they were after loss scaling
    reference: Program


def compare_with_reference(
    plan: Plan, reference: Request, styles: Sequence[CallStyle], pairing: Pairing, policy: Policy
) -> Compared:
    """The reference is called in the first of `styles` that it supports."""
    __tracebackhide__ = True

    def in_mode(plan: Plan, styles: Sequence[CallStyle], way: tuple[Mode, bool]) -> Compared:
        __tracebackhide__ = True
        mode, is_mixed = way
        plan = _with_program(plan, replace(plan.program, may_use_forward_mode=True)) if is_mixed else plan

        def in_style(style: CallStyle) -> tuple[ReferenceRuns, str | None]:
            __tracebackhide__ = True
            program = replace(prepare(reference, style), may_use_forward_mode=is_mixed)
            program, why_other_draws = with_draws_of(plan.first, program)
            return run_reference(plan.first, program, mode, pairing, policy), why_other_draws

        theirs, why_other_draws = first_supported(styles, in_style)
        # The reference may read a captured module's values without being differentiable in them.
        if unread := theirs.results.unconnected & captured_names(theirs.results.run.program):
            checked = {leaf.name for leaf in plan.program.inputs if leaf.checked} - unread
            plan = _with_program(plan, plan.program.checking(checked))
            plan = replace(
                plan, skips=[*plan.skips, Skip(Part.CAPTURED_PARAMETERS(), Why.UNREAD(names=sorted(unread)))]
            )
            theirs, why_other_draws = first_supported(styles, in_style)
        compared = compare_runs(plan, theirs, pairing, policy)
        why = why_other_draws or why_draws_explain(compared.report, plan.first, compared.reference)
        doubting_failures(compared.report, why)
        return compared

    autodiff = _backends.autodiff("jax" if "jax" in _backends.loaded() else "numpy")
    # The last is for a custom_vjp against a while_loop, which have no mode in common.
    ways = [(Mode.REVERSE, False), (Mode.FORWARD, False), (Mode.REVERSE, True)]
    compared = first_supported(ways, functools.partial(in_mode, plan, styles), autodiff.needs_forward_mode)
    if not (compared.run.cotangents and plan.program.has_aliases):
        return compared

    # Gradients that are swapped between two arguments add up to the right one.
    apart = in_mode(plan.unaliased(), [replace(style, unaliased=True) for style in styles], ways[0])
    for finding in apart.report.findings:
        if finding.key and finding.key.is_derivative:
            reason = Reference.ALSO_UNALIASED(reason=finding.reason) if finding.reason else Reference.UNALIASED()
            compared.report.findings.append(replace(finding, reason=reason))
    compared.report.skips += apart.report.skips
    return compared


def _with_program(plan: Plan, program: Program) -> Plan:
    return replace(plan, program=program, first=replace(plan.first, run=Run(program)))


def compare_runs(plan: Plan, theirs: ReferenceRuns, pairing: Pairing, policy: Policy) -> Compared:
    __tracebackhide__ = True
    report = theirs.report
    if policy.grads is not False:
        report.skips[:0] = plan.skips
    pair = _pair_of_calls(plan.first, theirs, pairing, policy)
    reference = theirs.results.run.program
    if not theirs.results.run.is_differentiated:
        report.add(compare(pair, policy))
        _require_something_to_compare(pair, policy, report)
        return Compared(report, pair.actual.run, reference)

    scale, differentiated = _differentiate(plan.program, theirs.results.run, policy)
    for name in sorted(differentiated.overwritten - plan.first.written.keys()):
        report.skip(Part.WRITE(name=name), Why.WRITES_WHEN_DIFFERENTIATED())
    if not differentiated.differentiable:
        report.notes.append(Reference.DETACHED())
    ours = {**pair.actual, **_scaled_derivatives(differentiated, 1 / scale)}
    pair = replace(
        pair,
        actual=replace(pair.actual.holding(ours), run=differentiated.run),
        expected=pair.expected.holding({**pair.expected, **theirs.results.derivatives}),
        loss_scale=scale,
    )
    report.add(compare(pair, policy))
    if keys := changed_outputs(plan.first, differentiated):
        report.add(
            compare(replace(pair, actual=differentiated, keys=keys, reason=Backward.WHEN_DIFFERENTIATED()), policy)
        )

    if differentiated.run.cotangents:
        _compare_other_forms(differentiated, scale, theirs, policy)
        if not report.not_passed:
            # Without a record of connections, the test takes other inputs, at which only the reference may run.
            side = differentiated if plan.program.autodiff.records_connections else theirs.results
            require_connection(side, of_some=False)
    _require_something_to_compare(pair, policy, report)
    return Compared(report, differentiated.run, reference)


def _pair_of_calls(first: Results, theirs: ReferenceRuns, pairing: Pairing, policy: Policy) -> Pair:
    """The outputs and the writes of both sides. It stops the check if their shapes or dtypes differ."""
    __tracebackhide__ = True
    if not theirs.results.run.is_differentiated:
        first = replace(first, run=Run(first.run.program.checking(set())))
    narrow = theirs.results if theirs.plain is None else theirs.plain
    written = compared_writes(first, narrow, pairing.mutates, theirs.report)
    stepped = _stepped(first.run.program, theirs.results, written, policy)
    ours, wide, narrow = (_with_writes(called, written, stepped) for called in (first, theirs.results, narrow))
    if not ours and not theirs.report.checked:
        raise ValueError(
            f"{policy.check}: the reference returns nothing to compare; return its results, even in-place ones"
        )

    assert policy.closeness is not None
    checks_dtypes = policy.closeness.check_dtype and not policy.autocast
    if checks_dtypes and theirs.plain is None:
        require_dtypes_of_arguments(first, theirs.results)
    require_same_shapes(ours, narrow, and_dtypes=checks_dtypes and theirs.plain is not None)
    require_same_shapes(ours, wide)
    return Pair(ours, wide, is_reference=not policy.autocast)  # under autocast the function is its own reference


def _stepped(f: Program, wide: Results, written: Collection[str], policy: Policy) -> list[str]:
    """The arguments whose change is compared too, since a step may be far under the tolerance of what it is added to.

    A buffer is none of them. The step of a running statistic may be under its rounding.
    """
    moved = {leaf.name for leaf in wide.run.program.inputs} & wide.written.keys() & set(written)
    candidates = [leaf for leaf in f.inputs if leaf.name in moved and leaf.role != "buffer"]
    return [leaf.name for leaf in candidates if reference_allowance(leaf, policy).is_measured]


def _with_writes(called: Results, written: Collection[str], stepped: Collection[str]) -> Results:
    """The outputs of a call, the final values of what is `written`, and the changes of what is `stepped`."""
    before = {leaf.name: leaf for leaf in called.run.program.leaves}
    after = before | called.written
    leaves = {key: leaf for key, leaf in called.items() if key.kind is Kind.OUTPUT}
    leaves |= {Key(Kind.WRITTEN, name): after[name] for name in written}
    leaves |= {Key(Kind.CHANGE, name): change(before[name], after[name]) for name in stepped}
    return called.holding(leaves)


def _require_something_to_compare(pair: Pair, policy: Policy, report: Report) -> None:
    """With zero weights, say, a kernel that does nothing would pass. A drawn example may well be like that."""
    results = [leaf for leaf in pair.expected.values() if leaf.size]
    if report.not_passed or not pair.expected or any(not x.dtype.inexact or largest_finite_size(x) for x in results):
        return
    if results and not in_example() and all(reference_allowance(leaf, policy).is_measured for leaf in results):
        report.findings.append(inconclusive(Doubt.NOTHING_TO_COMPARE()))
    else:
        report.skip(Part.ZEROS(), Why.NOTHING_TO_COMPARE(), is_requested=in_example())


def _differentiate(f: Program, reference: Run, policy: Policy) -> tuple[float, Results]:
    """The loss scale, and f's derivatives for the reference's vectors times that scale.

    As with GradScaler, the scale starts high, and backs off while a gradient overflows.
    """
    __tracebackhide__ = True
    scales = LOSS_SCALES if policy.autocast is FLOAT16 else [1.0]
    for scale in scales:
        vectors = {name: scaled(leaf, scale) for name, leaf in reference.vectors.items()}
        run = Run(f, mode=reference.mode, vectors=vectors)
        with blaming_f(differentiated=f), session(run) as start:
            execution = start(run)
            results = replace(execution.finish(), overwritten=execution.overwritten_inputs())
        if scale == scales[-1] or not any(non_finite_positions(leaf).size for leaf in results.derivatives.values()):
            break

    # Whoever repeats this run needs its cotangents on f's device.
    for name, cotangent in results.run.cotangents.items():
        if output := results.outputs.get(name):
            vectors[name] = replace(output, data=cotangent.data, role=cotangent.role)
    return scale, replace(results, run=replace(results.run, vectors=vectors))


def _scaled_derivatives(results: Results, factor: float) -> dict[Key, Leaf]:
    return {key: scaled(leaf, factor) for key, leaf in results.derivatives.items()}


def _compare_other_forms(plain: Results, scale: float, theirs: ReferenceRuns, policy: Policy) -> None:
    """Add to the report each form of cotangent for which f's gradients change, up to the first that is wrong."""
    __tracebackhide__ = True
    for deviation in deviations(plain):
        compared = compare(_pair_for_form(deviation, scale, theirs, policy), policy)
        theirs.report.add(compared)
        if compared.wrong:
            return


def _pair_for_form(deviation: Deviation, scale: float, theirs: ReferenceRuns, policy: Policy) -> Pair:
    """The reference gets the cotangents in the same layout, for which it may have a kernel that rounds more."""
    __tracebackhide__ = True
    form, actual, _, keys = deviation
    if isinstance(actual, Unsupported):
        raise Stop(raises_for(form, actual))

    cotangents = {}
    for name, leaf in form.cotangents.items():
        cotangents[name] = replace(
            theirs.results.run.vectors[name], data=scaled(leaf, 1 / scale).data, layout=leaf.layout
        )
    expected = attempt(execute, theirs.results.run.with_cotangents(cotangents), keys)
    if isinstance(expected, Unsupported):
        contiguous = {name: replace(leaf, layout=None) for name, leaf in cotangents.items()}
        expected = execute(theirs.results.run.with_cotangents(contiguous), keys)

    actual = actual.holding({**actual, **_scaled_derivatives(actual, 1 / scale)})
    reason = Backward.FOR_FORM(form=name_of(form))
    return Pair(actual, expected, reason, keys, Agreement.ELEMENTS, is_reference=not policy.autocast)


@contextlib.contextmanager
def blaming_f(differentiated: Program | None = None) -> Iterator[None]:
    """The other side got through this pass, so an exception is a finding."""
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        if isinstance(error, AssertionError | unittest.SkipTest) or not is_unsupported(error):
            raise
        if differentiated is None:
            raise Stop(wrong(Reference.FORWARD_RAISES(error=error), cause=error)) from error
        if differentiated.autodiff.needs_forward_mode(error) or differentiated.autodiff.needs_reverse_mode(error):
            raise
        notes: list[Message] = [Reference.NO_BACKWARD()]
        if differentiated.autodiff.lacks_mode(error):
            notes.insert(0, Reference.NOT_DIFFERENTIABLE())
        raise Stop(wrong(Reference.BACKWARD_RAISES(error=error), *notes, cause=error)) from error
