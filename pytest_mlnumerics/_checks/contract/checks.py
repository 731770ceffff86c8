"""`check_contract`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ... import _backends
from ..._core import scope
from ..._core.arguments import check_name, checked_flag
from ..._core.axes import Axes
from ..._core.findings import Report
from ..._core.messages import Message
from ..._core.results import CheckResult
from ..._judge.policy import Policy, make_policy
from ..._report.conclusion import checking, conclude
from ..._report.words.skips import Part, Why
from ..._run.cotangents import cotangents_of
from ..._run.guarding import Guarding, guarded_region
from ..._run.leaves import Selectors, selected
from ..._run.plan import is_random, make_plan
from ..._run.prepare import CallStyle, Request
from ..._run.program import Program
from ..._run.runner import execute
from ..._run.runs import MemoryLog, Results, Run
from ..common.backward import gradients_if_wanted
from .batch import batched_arguments, check_batch
from .contract import Contract, stop_at
from .layouts import check_layouts, check_offsets, check_unused_outputs
from .memory import check_bounds, check_initialised
from .repeat import (
    check_after_larger_values,
    check_first_call,
    check_interleaved_calls,
    check_second_backward,
    check_second_call,
)

CLAUSES = ("bounds", "initialised", "inputs", "repeat", "layouts", "batch", "offsets", "races")
GUARDED_CLAUSES = ("bounds", "initialised")


@dataclass(frozen=True)
class ContractResult(CheckResult):
    """What `check_contract` covered.

        assert "bounds" in check_contract(kernel, (x,)).checked

    Attributes:
        checked: The clauses that hold.
        skipped: Each other clause, and each part of one that the function does not support, with the reason.
    """


def check_contract(
    f: Callable[..., Any],
    args: Any,
    *,
    deterministic: bool = False,
    batch_axis: int | Sequence[int | None] | None = None,
    large_offsets: bool = False,
    skip: Sequence[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    wrt: Selectors = None,
    mutates: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    grads: bool | None = None,
    precision: Any = None,
    formula_rtol: float | None = None,
    seed: int = 0,
    err_msg: str = "",
) -> ContractResult:
    """Check what a kernel owes its caller besides the right values, forward and backward. It needs no reference.

        check_contract(fused_rms_norm, (x, weight), batch_axis=(0, None))

    It stays within its tensors, reads no unwritten memory, leaves its inputs alone, keeps no state between calls, and
    respects strides. Under Triton's interpreter, its programs must not race either.

    Args:
        f: The function or module under test.
        args: Its arguments, as a tuple of arrays or trees, or one array.
        deterministic: Whether repeats and rows must agree bit for bit.
        batch_axis: The axis along which rows must be independent: an int, or an int or None for each argument.
        large_offsets: Whether to try rows that lie over 2^31 elements apart.
        skip: Clauses to leave out, among "bounds", "initialised", "inputs", "repeat", "layouts", "batch", "offsets"
            and "races".
        kwargs: Its keyword arguments, which are treated like `args`.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        mutates: The arguments that `f` is meant to write, selected as for `wrt`.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        precision: The dtype that `f` may round to inside, or "tf32".
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
        seed: The seed of the cotangents.
        err_msg: Text for the first line of a failure.

    Returns:
        A `ContractResult`.
    """
    __tracebackhide__ = True
    left_out = frozenset([skip] if isinstance(skip, str) else skip)
    for clause in left_out:
        check_name("clause", clause, CLAUSES)
    deterministic = checked_flag("deterministic", deterministic)
    unasked = _unasked_clauses(left_out, batch_axis, checked_flag("large_offsets", large_offsets))
    request = Request.of(f, args, kwargs, wrt, outputs).holding_captured_modules()
    keywords = {
        "err_msg": err_msg,
        "seed": seed,
        "grads": grads,
        "wrt": wrt,
        "precision": precision,
        "formula_rtol": formula_rtol,
    }
    policy = make_policy("check_contract", doubts_tails=True, **keywords)

    with checking(policy) as report:
        first_log = MemoryLog()
        plan = make_plan(request, CallStyle(request.framework, region=functools.partial(guarded_region, first_log)))
        program = replace(plan.program, region=None)
        if policy.grads is not False:
            report.skips += plan.skips
        written = frozenset(() if mutates is None else selected("mutates", mutates, [x.name for x in program.leaves]))
        plain = _plain_run(program, plan.first, Guarding(written, finds_races="races" not in left_out), policy, report)
        batched = {} if batch_axis is None else batched_arguments(plain.run, Axes.of("batch_axis", batch_axis))

        draws = is_random(program, plan.first) or plain.memory.saw_draws
        hides_draws = plain.memory.saw_seed or (draws and not plain.memory.saw_draws)
        contract = Contract(plain, policy, report, written, left_out, deterministic, draws, hides_draws)
        stop_at(contract.misuse([*first_log.faults, *plain.memory.faults]))

        steps: list[tuple[str, Callable[[Contract], None]]] = [
            ("repeat", check_second_call),  # first, or its faults would be blamed on whatever is tried next
            ("initialised", check_initialised),
            ("bounds", check_bounds),
            ("repeat", functools.partial(check_first_call, first=plan.first)),
            ("repeat", check_second_backward),
            ("repeat", check_interleaved_calls),
            ("layouts", check_layouts),
            ("batch", functools.partial(check_batch, arguments=batched)),
            ("offsets", check_offsets),
            ("layouts", check_unused_outputs),  # it runs without the guard, which has found nothing by now
            ("repeat", check_after_larger_values),  # last, since what that leaves behind would spoil the others
        ]
        tried = _clauses_to_try(contract, unasked)
        for clause, step in steps:
            if clause in tried:
                step(contract)
        if plain.run.cotangents and not program.autodiff.is_enabled():
            _check_without_gradients(contract, tried)

        clauses = [clause for clause in CLAUSES if clause != "races" or plain.memory.saw_kernel]
        report.checked += [clause for clause in clauses if not report.has_skipped(Part.CLAUSE(clause=clause))]
        return ContractResult(**vars(conclude(policy, report)))


def _unasked_clauses(left_out: frozenset[str], batch_axis: Any, large_offsets: bool) -> dict[str, Message]:
    unasked = {}
    if batch_axis is None:
        unasked["batch"] = Why.NO_BATCH_AXIS()
    if not large_offsets:
        unasked["offsets"] = Why.NO_LARGE_OFFSETS()
    return unasked | dict.fromkeys(left_out, Why.IN_SKIP())


def _plain_run(program: Program, first: Results, guarding: Guarding, policy: Policy, report: Report) -> Results:
    """With a backward pass, if the function has one."""
    __tracebackhide__ = True
    if not first.outputs and not guarding.mutates:
        raise ValueError("check_contract: f returns no array; return its results, or name what it writes in mutates=")
    run = Run(program).with_cotangents(cotangents_of(first.floating_outputs, policy.seed))
    results = gradients_if_wanted(run, policy, report, guarding, Part.BACKWARD_PASS())
    if results is None:
        return execute(Run(program.checking(set())), guarding=guarding)
    return results


def _clauses_to_try(contract: Contract, unasked: Mapping[str, Message]) -> set[str]:
    """Note a skip for each clause that is not asked for, or cannot be checked in full."""
    for clause, why in unasked.items():
        contract.report.skip(Part.CLAUSE(clause=clause), why, is_requested=True)

    program = contract.run.program
    inapplicable: dict[str, Message] = {}
    if scope.current.has_used_ranks:
        inapplicable |= dict.fromkeys((*GUARDED_CLAUSES, "inputs", "layouts", "offsets"), Why.ON_RANKS())
    elif not _backends.guard(program.framework).sees_memory:
        inapplicable |= dict.fromkeys(GUARDED_CLAUSES, Why.GUARD_IS_BLIND(framework=program.framework))
    elif gaps := contract.plain.memory.gaps:
        for clause in GUARDED_CLAUSES:  # they are still tried on what the guard can see, as of a compiled function
            contract.skip_clause(clause, Why.GUARD_MISSED_SOME(gap=gaps[0]))
    if not program.arrays.has_layouts:
        inapplicable |= dict.fromkeys(("layouts", "offsets"), Why.NO_LAYOUTS(framework=program.framework))
        inapplicable["inputs"] = Why.IMMUTABLE(framework=program.framework)

    for clause, why in inapplicable.items():
        contract.skip_clause(clause, why)
    return set(CLAUSES) - unasked.keys() - inapplicable.keys()


def _check_without_gradients(contract: Contract, tried: set[str]) -> None:
    """The caller has switched gradients off, and the function may then take another path."""
    __tracebackhide__ = True
    contract = contract.on(contract.run.without_derivative())
    stop_at(contract.misuse(contract.plain.memory.faults))
    if "initialised" in tried:
        check_initialised(contract)
    if "bounds" in tried:
        check_bounds(contract)
