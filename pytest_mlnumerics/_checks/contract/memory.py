"""The clauses `initialised`, `bounds` and `repeat`: no result depends on memory that is not the call's own."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..._backends.watching import Fills
from ..._core.dtypes import widen
from ..._core.exceptions import described
from ..._execution.keys import Key, Results
from ..._execution.leaves import Leaf, differing_bits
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
    contract.require_agreement(clause, when, found)


def check_second_call(contract: Contract) -> None:
    __tracebackhide__ = True
    with guarded(contract.case) as guard:
        first = Trial(contract.case, guard)
        first.backward()
        second = Trial(contract.case, guard)
        second.backward()
    contract.require_agreement("repeat", "in a second call", second.outcome.results)


def check_repeat(contract: Contract) -> None:
    __tracebackhide__ = True
    if contract.case.seeds:
        try:
            again = _second_backward(contract.case)
        except Exception as error:
            contract.skipped["repeat: a second backward pass"] = f"it is refused ({described(error)})"
        else:
            contract.require_agreement("repeat", "in a second backward pass", again)
    try:
        other = contract.on(_other(contract.case))
    except Exception as error:
        contract.skipped["repeat: calls on other values"] = f"they are refused ({described(error)})"
        return
    first, second = _interleaved(contract.case)
    when = "when another forward pass comes before the backward pass"
    contract.require_agreement("repeat", when, first)
    other.require_agreement("repeat", "after a call on other values", second)


def _second_backward(case: Case) -> Results:
    with guarded(case) as guard:
        trial = Trial(case, guard, twice=True)
        trial.backward()
        return trial.backward()


def _other(case: Case) -> Case:
    values = next(nearby.shrunk([widen(x) for x in case.program.values], np.random.default_rng(0)))[1]
    arguments = case.tensors
    return case.changed(
        {
            x.name: {"values": x.dtype.store(new)}
            for x, new in zip(case.program.inputs, values, strict=True)
            if x.name in arguments
        }
    )


def _interleaved(case: Case) -> tuple[Results, Results]:
    with guarded(case) as guard:
        first, second = Trial(case, guard), Trial(_other(case), guard)
        _require_kept(first, first.returned, "forward")
        first.backward()
        second.backward()
        _require_kept(first, first.gradients, "backward")
        return first.outcome.results, second.outcome.results


def _require_kept(trial: Trial, arrays: Mapping[Key, object], which: str) -> None:
    for name, array in arrays.items():
        if change := differing_bits(Leaf.of(name.name, array), trial.outcome.results[name], str(name)):
            raise Broken("repeat", which, f"a second call overwrites the first one's results: {change}")
