"""The clauses `initialised` and `bounds`: no result depends on memory that the call has not written."""

from __future__ import annotations

from ..._backends.watching import Fills
from ..._report.words.contract import When
from .contract import Contract, stop_at

# The first makes NaN in the usual floats, which a maximum or a comparison can swallow. The second makes a huge number,
# which they cannot.
POISON_BYTES = (0xFF, 0x7B)


def check_initialised(contract: Contract) -> None:
    __tracebackhide__ = True
    for poison in POISON_BYTES:
        when = When.NEW_MEMORY_HOLDS(poison=poison)
        results = contract.execute(contract.run, Fills(empty=poison, fence=0))
        # A stray write that follows a poisoned index is the poison's doing.
        stop_at(contract.misuse(results.memory.faults, "initialised", when))
        contract.require_agreement("initialised", when, results)


def check_bounds(contract: Contract) -> None:
    __tracebackhide__ = True
    for poison in POISON_BYTES:
        results = contract.execute(contract.run, Fills(empty=0, fence=poison))
        stop_at(contract.misuse(results.memory.faults))  # a stray write of zeros shows only in a poisoned fence
        contract.require_agreement("bounds", When.FENCES_HOLD(poison=poison), results)
