"""The clauses `initialised`, `bounds` and `repeat`: no result depends on memory that is not the call's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ..._backends.watching import Fills
from ..._core.dtypes import Array, largest_finite, widen
from ..._core.exceptions import Unsupported, attempt
from ..._execution.keys import Key, Kind, Results, keyed
from ..._execution.leaves import Leaf, differing_bits
from ..._execution.plan import Plan
from ..._execution.runs import call
from .agreement import Broken, Contract, unsupported_by_f
from .trials import Case, Trial, guarded, run

# NaN in the usual floats, which a maximum or a comparison can swallow; and then a huge number, which they cannot.
_POISONS = (0xFF, 0x7B)
_LARGER = 1.5  # far past any tolerance, and near enough to be the same problem


def check_initialised(contract: Contract) -> None:
    for poison in _POISONS:
        _check_fills(contract, "initialised", f"when new memory holds bytes of {poison:#x}", Fills(poison, 0))


def check_bounds(contract: Contract) -> None:
    for poison in _POISONS:
        _check_fills(
            contract, "bounds", f"when the memory around each tensor holds bytes of {poison:#x}", Fills(0, poison)
        )


def _check_fills(contract: Contract, clause: str, when: str, fills: Fills) -> None:
    __tracebackhide__ = True
    outcome = run(contract.case, fills)
    # A stray write of zeros shows only in a poisoned fence. One that follows a poisoned index is the poison's doing.
    found = contract.require_clean(outcome, clause, when) if fills.empty else contract.require_clean(outcome)
    contract.require_agreement(clause, when, found)


def check_second_call(contract: Contract) -> None:
    __tracebackhide__ = True
    with guarded(contract.case) as guard:
        first = Trial(contract.case, guard)
        first.backward()
        second = Trial(contract.case, guard)
        second.backward()
    contract.require_agreement("repeat", "in a second call", second.outcome.results)


def check_first_call(contract: Contract, plan: Plan) -> None:
    """An autotuner or a lazy cache makes the very first call unlike all later ones, which agree with each other."""
    __tracebackhide__ = True
    first, later = (keyed(Kind.OUTPUT, x.outputs | x.integers) for x in (plan.first, call(plan.program)))
    forward = replace(contract, case=replace(contract.case, cotangents={}), plain=later)
    forward.require_agreement("repeat", "in the very first call", first)


def check_repeat(contract: Contract) -> None:
    __tracebackhide__ = True
    if contract.case.cotangents:
        if isinstance(again := attempt(_second_backward, contract.case), Unsupported):
            contract.skipped["repeat: a second backward pass"] = unsupported_by_f(again)
        else:
            contract.require_agreement("repeat", "in a second backward pass", again)
    if isinstance(other := attempt(contract.on, _smaller(contract.case)), Unsupported):
        contract.skipped["repeat: calls on other values"] = unsupported_by_f(other)
        return
    first, second = _interleaved(contract.case)
    when = "when another forward pass comes before the backward pass"
    contract.require_agreement("repeat", when, first)
    other.require_agreement("repeat", "after a call on other values", second)


def check_after_larger_values(contract: Contract) -> None:
    """A running maximum in a workspace that is never reset shows only after a call that raises it."""
    __tracebackhide__ = True

    def larger(values: Array) -> Array:
        size = largest_finite(values)  # a probability or a cosine stays one
        return values * (1 / size if 1 / _LARGER < size <= 1 else _LARGER)

    if isinstance(unsupported := attempt(run, _with_values(contract.case, larger)), Unsupported):
        contract.skipped["repeat: a call on larger values"] = unsupported_by_f(unsupported)
    contract.require_agreement("repeat", "after a call on larger values", run(contract.case).results)


def _second_backward(case: Case) -> Results:
    with guarded(case) as guard:
        trial = Trial(case, guard, twice=True)
        trial.backward()
        return trial.backward()


def _smaller(case: Case) -> Case:
    rng = np.random.default_rng(0)
    return _with_values(case, lambda values: values * rng.uniform(0.5, 0.85, values.shape))


def _with_values(case: Case, change: Callable[[Array], Array]) -> Case:
    """For the floating arguments. What would overflow, as a mask's value may, stays as it is."""
    changes = {}
    for leaf in (leaf for leaf in case.program.inputs if leaf.name in case.tensors):
        new = leaf.dtype.store(change(widen(leaf.values)))
        changes[leaf.name] = {"values": np.where(np.isfinite(new), new, leaf.values)}
    return case.changed(changes)


def _interleaved(case: Case) -> tuple[Results, Results]:
    with guarded(case) as guard:
        first, second = Trial(case, guard), Trial(_smaller(case), guard)
        _require_kept(first, first.returned, "forward")
        first.backward()
        second.backward()
        _require_kept(first, first.gradients, "backward")
        return first.outcome.results, second.outcome.results


def _require_kept(trial: Trial, arrays: Mapping[Key, object], which: str) -> None:
    for name, array in arrays.items():
        if change := differing_bits(Leaf.of(name.name, array), trial.outcome.results[name], str(name)):
            raise Broken("repeat", which, f"a second call overwrites the first one's results: {change}")
