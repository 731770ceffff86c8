"""The clauses `layouts` and `offsets`: no result depends on how its inputs lie in memory."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace

from ..._core.exceptions import Unsupported, attempt, described, is_out_of_memory
from ..._core.layouts import LAYOUTS, FarLayout, Layout, named_layout
from ..._execution.keys import Kind, Results
from ..._execution.leaves import Leaf, differing_bits
from ..._execution.runs import backward
from ..._judging import wording
from ..._judging.backward import broken_form
from .agreement import Broken, Contract, unsupported_by_f
from .trials import CLEAN, INCOMING, Case, run

_MIXTURE = ("transposed", "strided", "contiguous", "offset")


def check_layouts(contract: Contract) -> None:
    __tracebackhide__ = True
    case, contract = contract.case, replace(contract, deterministic=False)  # another layout may sum in another order
    tensors = {name: leaf for name, leaf in case.tensors.items() if leaf.values.size and leaf.backend.has_layouts}
    for layout in LAYOUTS:
        # A tensor that is written cannot repeat its elements.
        names = [name for name in tensors if layout != "expanded" or name not in case.mutates]
        _try(contract, "layouts", _named(tensors, dict.fromkeys(names, layout)))
    if len(tensors) > 1:
        _try(contract, "layouts", _named(tensors, dict(zip(tensors, itertools.cycle(_MIXTURE)))))


def check_offsets(contract: Contract) -> None:
    __tracebackhide__ = True
    tensors = {name: leaf for name, leaf in contract.case.tensors.items() if leaf.values.size > 1}
    # A vector has no row stride to multiply, so it is spread only if there is nothing else.
    chosen = {name: leaf for name, leaf in tensors.items() if leaf.values.ndim > 1} or tensors
    layouts = {name: ("spread over 2^31 elements", FarLayout.of(leaf.values.shape)) for name, leaf in chosen.items()}
    known = len(contract.skipped)
    try:
        is_checked = _try(replace(contract, deterministic=False), "offsets", layouts)
    except (RuntimeError, MemoryError) as error:  # it is this clause that needs the room, and not the function
        if not is_out_of_memory(error):
            raise
        contract.skipped["offsets"] = f"the device has no room for 2^32 elements ({described(error)})"
        return
    if not is_checked:
        reasons = list(contract.skipped.values())[known:]
        contract.skipped["offsets"] = reasons[0] if reasons else "no tensor has two elements"


def check_unused_outputs(contract: Contract) -> None:
    __tracebackhide__ = True
    program, cotangents = contract.case.program, contract.case.cotangents
    if (
        cotangents
        and program.omits_cotangents
        and (broken := broken_form(program, cotangents, backward(program, cotangents)))
    ):
        raise Broken("layouts", "backward", wording.broken_form(*broken))


def _named(tensors: Mapping[str, Leaf], wanted: Mapping[str, str]) -> dict[str, tuple[str, Layout]]:
    """The layouts that differ from the tensors' own."""
    found = {}
    for name, layout in wanted.items():
        shape = tensors[name].values.shape
        own, new = tensors[name].layout or named_layout("contiguous", shape), named_layout(layout, shape)
        if new != own and (layout == "contiguous" or new != named_layout("contiguous", shape)):
            found[name] = layout, new
    return found


def _try(contract: Contract, clause: str, layouts: Mapping[str, tuple[str, Layout]]) -> bool:
    """All at once, and one by one after a miss or a unsupported. Return whether anything was compared."""
    __tracebackhide__ = True
    if not layouts:
        return False
    when = " and ".join(f"{name} is {label}" for name, (label, _) in itertools.islice(layouts.items(), 4))
    alone = [{name: layout} for name, layout in layouts.items()] if len(layouts) > 1 else []
    fills = CLEAN if clause == "layouts" else None  # a fence would touch every page between the elements
    has_repeats = any(label == "expanded" for label, _ in layouts.values())
    outcome, plain = attempt(run, _laid_out(layouts, contract.case), fills), contract
    if has_repeats and not isinstance(outcome, Unsupported):
        # An expanded tensor repeats some values in place of others, so it needs plain results of its own.
        other = attempt(contract.on, _laid_out(layouts, contract.case, values_only=True))
        outcome, plain = (other, plain) if isinstance(other, Unsupported) else (outcome, other)
    if isinstance(outcome, Unsupported):
        # A caller chooses the layout of an argument, but autograd chooses that of an incoming gradient.
        if clause == "layouts" and layouts.keys() <= set(map(INCOMING.format, contract.case.cotangents)) and not alone:
            raise Broken(clause, "backward", f"when {when}, it raises {outcome}")
        if not alone:
            contract.skipped[f"{clause}: {when}"] = unsupported_by_f(outcome)
        return any([_try(contract, clause, one) for one in alone])  # noqa: C419  (each must be tried)
    try:
        found = contract.require_clean(outcome, clause, f"when {when}")
        plain.require_agreement(clause, f"when {when}", found)
    except Broken:
        if contract.hides_draws and not outcome.faults:
            way_out = "To tell, pass its seed as an integer argument, or switch the draws off"
            contract.skipped.setdefault(clause, f"results change when {when}, but so may its random draws. {way_out}")
            return False
        if has_repeats and not outcome.faults and _only_indices_differ(outcome.results, plain.plain):
            contract.skipped[f"{clause}: {when}"] = (
                "its repeated elements tie, and the function picks others; that is right"
            )
            return False
        for one in alone:
            _try(contract, clause, one)
        raise
    return True


def _only_indices_differ(found: Results, plain: Results) -> bool:
    differing = [y for name, y in found.items() if name.kind is Kind.OUTPUT and differing_bits(y, plain[name])]
    return bool(differing) and not any(y.dtype.inexact for y in differing)


def _laid_out(layouts: Mapping[str, tuple[str, Layout]], case: Case, *, values_only: bool = False) -> Case:
    changes = {}
    for name, (label, layout) in layouts.items():
        values = case.tensors[name].values
        held = layout.view(layout.fill(values)).copy() if label == "expanded" else values
        changes[name] = {"values": held, "layout": None if values_only else layout}
    return case.changed(changes)
