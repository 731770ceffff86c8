"""The clauses `initialised`, `bounds` and `repeat`: no result depends on memory that is not the call's own."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from ..._backends.watching import Fills
from ..._execution.leaves import Leaf, differing_bits
from ..._execution.plan import described
from ..._numerics import nearby
from .agreement import Broken, Contract
from .trials import Case, Trial, guarded, run

# NaN in the usual floats, which a maximum or a comparison can swallow; and then a huge number, which they cannot.
_POISONS = (0xFF, 0x7B)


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
    contract.require_agreement(clause, when, lambda case: run(case, fills).results, found=found)


def check_second_call(contract: Contract) -> None:
    __tracebackhide__ = True
    with guarded(contract.case) as guard:
        first = Trial(contract.case, guard)
        first.backward()
        second = Trial(contract.case, guard)
        second.backward()
    contract.require_agreement("repeat", "in a second call", _second_call, found=second.outcome.results)


def check_repeat(contract: Contract) -> None:
    __tracebackhide__ = True
    if contract.case.seeds:
        try:
            again = _second_backward(contract.case)
        except Exception as error:
            contract.skipped["repeat: a second backward pass"] = f"it is refused ({described(error)})"
        else:
            contract.require_agreement("repeat", "in a second backward pass", _second_backward, found=again)
    try:
        alone = run(_other(contract.case)).results
    except Exception as error:
        contract.skipped["repeat: calls on other values"] = f"they are refused ({described(error)})"
        return
    first, second = _interleaved(contract.case)
    when = "when another forward pass comes before the backward pass"
    contract.require_agreement("repeat", when, lambda case: _interleaved(case)[0], found=first)
    plain = functools.partial(lambda known, case: known if case is contract.case else run(_other(case)).results, alone)
    contract.require_agreement(
        "repeat", "after a call on other values", lambda case: _interleaved(case)[1], plain, second
    )


def _second_call(case: Case) -> Mapping[str, Leaf]:
    with guarded(case) as guard:
        for _ in range(2):
            trial = Trial(case, guard)
            trial.backward()
        return trial.outcome.results


def _second_backward(case: Case) -> Mapping[str, Leaf]:
    with guarded(case) as guard:
        trial = Trial(case, guard, twice=True)
        trial.backward()
        return trial.backward()


def _other(case: Case) -> Case:
    inputs = [nearby.Input(x.values, x.dtype, x.dtype.eps) for x in case.program.inputs]
    values = next(nearby.shrunk(inputs, np.random.default_rng(0)))[1]
    arguments = case.tensors
    return case.changed(
        {x.name: {"values": new} for x, new in zip(case.program.inputs, values, strict=True) if x.name in arguments}
    )


def _interleaved(case: Case) -> tuple[Mapping[str, Leaf], Mapping[str, Leaf]]:
    with guarded(case) as guard:
        first, second = Trial(case, guard), Trial(_other(case), guard)
        _require_kept(first, first.returned, "forward")
        first.backward()
        second.backward()
        _require_kept(first, first.gradients, "backward")
        return first.outcome.results, second.outcome.results


def _require_kept(trial: Trial, arrays: Mapping[str, object], which: str) -> None:
    for name, array in arrays.items():
        if change := differing_bits(Leaf.of(name, array), trial.outcome.results[name], name):
            raise Broken("repeat", which, f"a second call overwrites the first one's results: {change}")
