"""The clauses `layouts` and `offsets`: no result depends on how its inputs lie in memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..._core.exceptions import Unsupported, attempt, is_out_of_memory
from ..._core.findings import Stop
from ..._core.keys import Key, Kind
from ..._core.layouts import LAYOUTS, FarLayout, Layout, named_layout
from ..._core.messages import Message
from ..._report.words.common import Frame
from ..._report.words.contract import Broken, LaidOut, When
from ..._report.words.skips import Part, Why
from ..._run.elements import difference
from ..._run.guarding import CLEAN
from ..._run.leaves import Leaf
from ..._run.runner import execute
from ..._run.runs import Results, Run
from ..common.backward import broken_form
from .contract import Contract, broken
from .tensors import tensors_of, with_tensors

# The tensors take these layouts in turn, for a kernel that uses one tensor's strides for another.
MIXED_LAYOUTS = ("transposed", "strided", "contiguous", "offset")
# A message names the layouts of this many tensors.
NAMED_TENSORS = 4


class _Change(NamedTuple):
    layout: Layout
    description: Message
    repeats_values: bool = False


def check_layouts(contract: Contract) -> None:
    __tracebackhide__ = True
    contract = replace(contract, deterministic=False)  # another layout may sum in another order
    tensors = {key: leaf for key, leaf in tensors_of(contract.run).items() if leaf.size and leaf.backend.has_layouts}
    written = {Key(Kind.ARGUMENT, name) for name in contract.mutates}
    for layout in LAYOUTS:
        # A tensor that is written cannot repeat its elements.
        keys = [key for key in tensors if layout != "expanded" or key not in written]
        _try(contract, "layouts", _named_changes(tensors, dict.fromkeys(keys, layout)))
    if len(tensors) > 1:
        _try(contract, "layouts", _named_changes(tensors, dict(zip(tensors, itertools.cycle(MIXED_LAYOUTS)))))


def check_offsets(contract: Contract) -> None:
    __tracebackhide__ = True
    tensors = {key: leaf for key, leaf in tensors_of(contract.run).items() if leaf.size > 1}
    # A vector has no row stride to multiply, so it is spread only if there is nothing else.
    spread = {key: leaf for key, leaf in tensors.items() if len(leaf.shape) > 1} or tensors
    changes = {key: _Change(FarLayout.of(leaf.shape), LaidOut.SPREAD(key=key)) for key, leaf in spread.items()}
    if not changes:
        contract.skip_clause("offsets", Why.NO_TWO_ELEMENTS())
        return

    earlier_skips = len(contract.report.skips)
    try:
        if not _try(replace(contract, deterministic=False), "offsets", changes):
            contract.skip_clause("offsets", contract.report.skips[earlier_skips].why)
    except (RuntimeError, MemoryError) as error:  # it is this clause that needs the room, and not the function
        if not is_out_of_memory(error):
            raise
        contract.skip_clause("offsets", Why.NO_ROOM(error=error))


def check_unused_outputs(contract: Contract) -> None:
    __tracebackhide__ = True
    run = contract.run
    if not (run.cotangents and run.program.omits_cotangents):
        return
    if finding := broken_form(execute(run), contract.policy, contract.report):
        raise Stop(broken("layouts", finding.problem, *finding.notes, is_backward=True))


def _named_changes(tensors: Mapping[Key, Leaf], wanted: Mapping[Key, str]) -> dict[Key, _Change]:
    """Those of the `wanted` layouts that would change anything for a tensor of that shape."""
    changes = {}
    for key, name in wanted.items():
        leaf = tensors[key]
        contiguous, layout = named_layout("contiguous", leaf.shape), named_layout(name, leaf.shape)
        if layout != (leaf.layout or contiguous) and (name == "contiguous" or layout != contiguous):
            changes[key] = _Change(layout, LaidOut.NAMED(key=key, layout=name), repeats_values=name == "expanded")
    return changes


def _try(contract: Contract, clause: str, changes: Mapping[Key, _Change]) -> bool:
    """Make all changes at once, and each alone after a miss or an exception. Return whether anything was compared."""
    __tracebackhide__ = True
    if not changes:
        return False
    layouts = LaidOut.ALL(each=[change.description for change in changes.values()][:NAMED_TENSORS])
    when, part = When.LAID_OUT(layouts=layouts), Part.OF_CLAUSE(clause=clause, part=layouts)

    runs = attempt(_laid_out_and_plain, contract, clause, changes)
    if isinstance(runs, Unsupported):
        if len(changes) > 1:
            return _try_each(contract, clause, changes)
        # A caller chooses the layout of an argument, but autograd chooses that of an incoming gradient.
        if clause == "layouts" and next(iter(changes)).kind is Kind.COTANGENT:
            problem = Frame.WITH_REASON(reason=when, problem=Broken.RAISES(error=runs))
            raise Stop(broken(clause, problem, is_backward=True))
        contract.report.skip(part, Why.UNSUPPORTED(error=runs))
        return False

    actual, plain = runs
    finding = contract.misuse(actual.memory.faults, clause, when) or plain.disagreement(clause, when, actual)
    if finding is None:
        return True
    if contract.hides_draws and not actual.memory.faults:
        contract.skip_clause(clause, Why.HIDDEN_DRAWS(layouts=layouts))
        return False
    if plain is not contract and not actual.memory.faults and _only_indices_differ(actual, plain.plain):
        contract.report.skip(part, Why.REPEATS_TIE())
        return False
    if len(changes) > 1:
        _try_each(contract, clause, changes)  # to blame one tensor, if one is enough
    raise Stop(finding)


def _try_each(contract: Contract, clause: str, changes: Mapping[Key, _Change]) -> bool:
    __tracebackhide__ = True
    were_compared = [_try(contract, clause, {key: change}) for key, change in changes.items()]
    return any(were_compared)


def _laid_out_and_plain(contract: Contract, clause: str, changes: Mapping[Key, _Change]) -> tuple[Results, Contract]:
    __tracebackhide__ = True
    fills = CLEAN if clause == "layouts" else None  # a fence would touch every page between far elements
    actual = contract.execute(_changed(contract.run, changes), fills)
    if not any(change.repeats_values for change in changes.values()):
        return actual, contract
    # An expanded tensor repeats some values in place of others, so it needs plain results of its own.
    return actual, contract.on(_changed(contract.run, changes, only_values=True))


def _changed(run: Run, changes: Mapping[Key, _Change], *, only_values: bool = False) -> Run:
    tensors, changed = tensors_of(run), {}
    for key, (layout, _, repeats_values) in changes.items():
        values = tensors[key].values
        if repeats_values:
            values = layout.view(layout.fill(values)).copy()
        changed[key] = replace(tensors[key], data=values, layout=None if only_values else layout)
    return with_tensors(run, changed)


def _only_indices_differ(actual: Results, expected: Results) -> bool:
    outputs = [key for key in actual if key.kind is Kind.OUTPUT]
    differing = [actual[key] for key in outputs if difference(key, actual[key], expected[key])]
    return bool(differing) and not any(leaf.dtype.inexact for leaf in differing)
