"""`check_contract`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ... import _backends
from ..._core.arguments import check_name, checked_flag, checked_grads, checked_int
from ..._core.errors import InconclusiveCheck
from ..._core.exceptions import Unsupported, attempt
from ..._execution.checking import checking, counted, titled
from ..._execution.cotangents import cotangents_of
from ..._execution.leaves import Selectors, selected
from ..._execution.plan import Plan, is_random, make_plan
from ..._execution.prepare import Request, Way
from ..._judging.wording import DOUBTS
from .agreement import Broken, Contract
from .batch import batch_axes, check_batch
from .layouts import check_layouts, check_offsets, check_unused_outputs
from .memory import (
    check_after_larger_values,
    check_bounds,
    check_first_call,
    check_initialised,
    check_repeat,
    check_second_call,
)
from .trials import Case, Outcome, guarding_call, run

CLAUSES = ("bounds", "initialised", "inputs", "repeat", "layouts", "batch", "offsets")


@dataclass(frozen=True)
class ContractResult:
    """What `check_contract` covered.

        assert "bounds" in check_contract(kernel, (x,)).checked

    Attributes:
        checked: The clauses that hold.
        skipped: Each other clause, and each part of one that the function does not support, with the reason.
    """

    checked: tuple[str, ...]
    skipped: Mapping[str, str]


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
    seed: int = 0,
    err_msg: str = "",
) -> ContractResult:
    """Check what a kernel owes its caller besides the right values, forward and backward. It needs no reference.

        check_contract(fused_rms_norm, (x, weight), batch_axis=(0, None))

    It stays within its tensors, reads no unwritten memory, leaves its inputs alone, keeps no state between calls, and
    respects strides.

    Args:
        f: The function or module under test.
        args: Its arguments, as a tuple of arrays or trees, or one array.
        deterministic: Whether repeats and rows must agree bit for bit.
        batch_axis: The axis along which rows must be independent: an int, or an int or None for each argument.
        large_offsets: Whether to try rows that lie over 2^31 elements apart.
        skip: Clauses to leave out, among "bounds", "initialised", "inputs", "repeat", "layouts", "batch" and "offsets".
        kwargs: Its keyword arguments, which are treated like `args`.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        mutates: The arguments that `f` is meant to write, selected as for `wrt`.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        seed: The seed of the cotangents.
        err_msg: Text for the first line of a failure.

    Returns:
        A `ContractResult`.
    """
    __tracebackhide__ = True
    left_out = frozenset([skip] if isinstance(skip, str) else skip)
    for clause in left_out:
        check_name("clause", clause, CLAUSES)
    exact, far = checked_flag("deterministic", deterministic), checked_flag("large_offsets", large_offsets)
    request = Request.of(f, args, kwargs, wrt, outputs)
    grads, seed, title = checked_grads(grads, wrt), checked_int("seed", seed, 0), titled("check_contract", err_msg)
    with checking(title):
        first = Outcome()
        watched = make_plan(request, Way(request.framework, region=functools.partial(guarding_call, first)))
        plan = replace(watched, program=replace(watched.program, region=None))
        case, outcome, skipped = _first_run(plan, mutates, grads, seed)
        outcome.faults[:0] = first.faults
        axes = {} if batch_axis is None else batch_axes(case, batch_axis)
        unasked = {"batch": "no batch_axis was given"} if batch_axis is None else {}
        unasked |= {} if far else {"offsets": "large_offsets is off"}
        unasked |= dict.fromkeys(left_out, "it is in skip")
        skipped = {**({} if grads is False else plan.skipped), **skipped, **_inapplicable(case, outcome)}
        draws = is_random(plan.program, plan.first) or outcome.drew
        hides_draws = outcome.drew_seed or (draws and not outcome.drew)
        contract = Contract(case, outcome.results, exact, draws, hides_draws, left_out)
        steps: list[tuple[str, Callable[[Contract], None]]] = [
            ("repeat", check_second_call),  # first, or its faults would be blamed on whatever is tried next
            ("initialised", check_initialised),
            ("bounds", check_bounds),
            ("repeat", functools.partial(check_first_call, plan=watched)),
            ("repeat", check_repeat),
            ("layouts", check_layouts),
            ("batch", functools.partial(check_batch, arguments=axes)),
            ("offsets", check_offsets),
            ("layouts", check_unused_outputs),  # it runs without the guard, which has found nothing by now
            ("repeat", check_after_larger_values),  # last, since what that leaves behind would spoil the others
        ]
        guarded = _backends.guard(case.program.framework).sees_memory
        steps = [
            (clause, step)
            for clause, step in steps
            # What the guard can see of a compiled function is still tried, though the clause is not listed as checked.
            if clause not in unasked and (clause not in skipped or (guarded and clause in CLAUSES[:2]))
        ]
        try:
            contract.require_clean(outcome)
            for _, step in steps:
                step(contract)
            if case.cotangents and not case.program.autodiff.is_enabled():
                _check_without_gradients(contract, [step for clause, step in steps if clause in CLAUSES[:2]])
        except Broken as error:
            if error.doubt:
                raise InconclusiveCheck(f"{title} is inconclusive: {error.headline}. {DOUBTS[error.doubt]}") from None
            headline = f"{title}: {error.clause} is broken in the {error.which} pass: {error.headline}"
            raise AssertionError("\n  ".join([headline, *error.lines])) from None
        asked = {what: why for what, why in (skipped | contract.skipped).items() if what not in unasked}
        counted(
            {what: why + "; name the clause in skip= to accept that" * (what in CLAUSES) for what, why in asked.items()}
        )
        skipped = asked | unasked
        return ContractResult(tuple(clause for clause in CLAUSES if clause not in skipped), skipped)


def _first_run(plan: Plan, mutates: Selectors, grads: bool | None, seed: int) -> tuple[Case, Outcome, dict[str, str]]:
    """With a backward pass, if the function has one."""
    __tracebackhide__ = True
    program = plan.program
    written = frozenset(() if mutates is None else selected("mutates", mutates, [x.name for x in program.leaves]))
    if not plan.first.outputs and not written and not plan.first.integers:
        raise ValueError("check_contract: f returns no array; return its results, or name what it writes in mutates=")
    cotangents, why = cotangents_of(plan.first.outputs, seed), "nothing in it has a gradient"
    if grads is not False and program.checked and cotangents and program.autodiff.differentiates:
        outcome = attempt(run, case := Case(program, cotangents, written))
        if isinstance(outcome, Unsupported):
            if not program.autodiff.lacks_mode(outcome.error):
                raise outcome.error
            why = f"f is not differentiable ({outcome})"
        elif outcome.has_gradients:
            return case, outcome, {}
    if grads:
        raise ValueError(f"grads=True, but {why}")
    case = Case(program.checking(set()), {}, written)
    return case, run(case), {} if grads is False else {"the backward pass": f"{why}; pass grads=False if that is meant"}


def _inapplicable(case: Case, outcome: Outcome) -> dict[str, str]:
    program = case.program
    found: dict[str, str] = {}
    if not _backends.guard(program.framework).sees_memory:
        found |= dict.fromkeys(CLAUSES[:2], f"the guard cannot see {program.framework}'s allocations")
    elif outcome.unseen:
        found |= dict.fromkeys(CLAUSES[:2], f"the guard checked what it saw, but {outcome.unseen[0]}")
    if not program.arrays.has_layouts:
        found |= dict.fromkeys(("layouts", "offsets"), f"{program.framework} arrays have no layouts")
        found["inputs"] = f"{program.framework} arrays cannot be written"
    return found


def _check_without_gradients(contract: Contract, steps: Sequence[Callable[[Contract], None]]) -> None:
    """The caller has switched gradients off, and the function may then take another path."""
    __tracebackhide__ = True
    case = replace(contract.case, cotangents={})
    contract = replace(contract, case=case, plain=contract.require_clean(run(case)))
    for step in steps:
        step(contract)
