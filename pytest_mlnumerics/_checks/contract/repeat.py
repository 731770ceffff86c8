"""The clause `repeat`: no result depends on the calls that came before."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.dtypes import Array, largest_finite, widen
from ..._core.exceptions import Unsupported, attempt
from ..._core.findings import Stop
from ..._core.keys import Key, Kind
from ..._judge.repeats import FIRST_REPEATS, has_a_pattern
from ..._report.words.contract import Broken, When
from ..._report.words.skips import Part, Why
from ..._run.elements import difference
from ..._run.guarding import Guarding
from ..._run.leaves import Leaf
from ..._run.runner import Execution, execute, session
from ..._run.runs import Mode, Results, Run, keyed
from .contract import Contract, broken
from .tensors import holding, tensors_of, with_tensors

# Values this many times as large are far past any tolerance, and near enough to be the same problem.
LARGER_FACTOR = 1.5


def check_second_call(contract: Contract) -> None:
    __tracebackhide__ = True
    run = contract.run
    with session(run, Guarding(contract.mutates)) as start:
        first = start(run)  # its arrays stay allocated during the second call
        earlier = first.finish()
        second = start(run).finish()
    contract.require_agreement("repeat", When.SECOND_CALL(), second)

    # Samples of the rounding are further calls, and would take a state that each call changes for noise.
    varying = [key for key, leaf in second.items() if leaf.dtype.inexact and difference(key, leaf, earlier[key])]
    repeats = [contract.execute(run) for _ in range(FIRST_REPEATS if varying else 0)]
    if any(has_a_pattern([repeat[key] for repeat in repeats]) for key in varying):
        without_samples = replace(contract, plain=earlier, policy=replace(contract.policy, factor=0))
        without_samples.require_agreement("repeat", When.SECOND_CALL(), second)


def check_first_call(contract: Contract, first: Results) -> None:
    """An autotuner or a lazy cache makes the very first call unlike all later ones, which agree with each other."""
    __tracebackhide__ = True
    later = execute(Run(first.run.program, mode=Mode.AS_GIVEN))
    forward = replace(contract, plain=replace(later, run=contract.run.without_derivative()))
    forward.require_agreement("repeat", When.FIRST_CALL(), first.holding(keyed(Kind.OUTPUT, first.outputs)))


def check_second_backward(contract: Contract) -> None:
    __tracebackhide__ = True
    run = contract.run

    def second_backward() -> Results:
        with session(run, Guarding(contract.mutates)) as start:
            execution = start(run, keeps_graph=True)
            execution.finish()
            return execution.finish()

    if not run.cotangents:
        return
    again = attempt(second_backward)
    if isinstance(again, Unsupported):
        contract.report.skip(Part.SECOND_BACKWARD(), Why.UNSUPPORTED(error=again))
    else:
        contract.require_agreement("repeat", When.SECOND_BACKWARD(), again.holding(again.derivatives))


def check_interleaved_calls(contract: Contract) -> None:
    """Two forward passes come before their backward passes, as in a model that uses a layer twice."""
    __tracebackhide__ = True
    rng = np.random.default_rng(0)
    smaller = _with_values(contract.run, lambda values: values * rng.uniform(0.5, 0.85, values.shape))
    other = attempt(contract.on, smaller)
    if isinstance(other, Unsupported):
        contract.report.skip(Part.OTHER_VALUES(), Why.UNSUPPORTED(error=other))
        return

    with session(contract.run, Guarding(contract.mutates)) as start:
        first: Execution = start(contract.run)
        second: Execution = start(smaller)
        assert first.watch is not None
        _require_kept(first.watch.returned, first.results)
        first_results, second_results = first.finish(), second.finish()
        if contract.run.program.arrays.has_layouts:
            _require_kept(first.watch.gradients, first_results)
    contract.require_agreement("repeat", When.INTERLEAVED(), first_results)
    other.require_agreement("repeat", When.AFTER_OTHER_VALUES(), second_results)


def check_after_larger_values(contract: Contract) -> None:
    """A running maximum in a workspace that is never reset shows only after a call that raises it."""
    __tracebackhide__ = True
    larger = attempt(contract.execute, _with_values(contract.run, _larger))
    if isinstance(larger, Unsupported):
        contract.report.skip(Part.LARGER_VALUES(), Why.UNSUPPORTED(error=larger))
    contract.require_agreement("repeat", When.AFTER_LARGER_VALUES(), contract.execute(contract.run))


def _larger(values: Array) -> Array:
    size = largest_finite(values)
    if 1 / LARGER_FACTOR < size <= 1:  # a probability or a cosine must stay within 1
        return values * (1 / size)
    return values * LARGER_FACTOR


def _with_values(run: Run, change: Callable[[Array], Array]) -> Run:
    """For the floating arguments. What would overflow, as a mask's value may, stays as it is."""
    tensors, changed = tensors_of(run), {}
    for leaf in run.program.inputs:
        if (key := Key(Kind.ARGUMENT, leaf.name)) in tensors:
            values = leaf.dtype.store(change(widen(leaf.values)))
            changed[key] = holding(leaf, np.where(np.isfinite(values), values, leaf.values))
    return with_tensors(run, changed)


def _require_kept(arrays: Mapping[Key, Any], earlier: Results) -> None:
    """The arrays that a call has returned must still hold what was read from them `earlier`."""
    __tracebackhide__ = True
    for key, array in arrays.items():
        if change := difference(key, Leaf.of_result(key.name, array), earlier[key]):
            raise Stop(broken("repeat", Broken.OVERWRITTEN(difference=change), is_backward=key.is_derivative))
