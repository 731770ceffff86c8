"""Adds to a failed comparison the line at which a NaN began, and the first wrong layer."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import _backends
from ..._backends import argument_trees, owner
from ..._execution.leaves import Leaf, same_bits
from ..._execution.plan import Plan, make_plan
from ..._execution.prepare import Request, prepare
from ..._execution.program import floating
from ..._execution.runs import call
from ..._judging import wording
from ..._judging.judge import OK, WRONG, share_beside_baseline
from ..._judging.variants import GRADIENT
from ..._locating.layers import Verdict, first_wrong_layer
from ..._locating.origins import began_at
from .comparison import Comparison, Terms, compare
from .pipeline import paired_reference

_BATCH_AXES = 3  # that a layer for one example may be mapped over
_PLAINLY = 2  # times what the baseline explains: a block that far off is searched before it is judged


@dataclass(frozen=True)
class Places:
    lines: list[str]
    names_a_layer: bool
    record: dict[str, Any] | None  # for the JSON report


def find_places(comparison: Comparison, terms: Terms) -> Places:
    program = comparison.ours.program
    wrong = [name for name, found in comparison.findings.items() if found.status == WRONG]
    # Wrong outputs need no backward pass to find, which halves the work.
    is_backward = all(name.startswith(GRADIENT.format("")) for name in wrong)
    own_terms = replace(terms, mutates=None, layers=None, title="the layer", grads=None if is_backward else False)
    judge = functools.partial(_judge_layer, comparison, own_terms)
    location = first_wrong_layer(program, comparison.reference.truth.program, terms.layers or {}, judge)
    lines = list(location.lines if location else [])
    record: dict[str, Any] = {}
    if location is not None:
        record |= {"layer": location.layer, "layers": location.depths}
    if origin := _origin(comparison):
        lines.insert(0, f"began at: {origin}")
        record["began_at"] = origin
    return Places(lines, bool(location and location.layer), record or None)


def _origin(comparison: Comparison) -> str | None:
    ours, cotangents = comparison.ours, comparison.reference.cotangents
    own = {theirs: name for name, theirs in ours.names.items()}
    gradients = {GRADIENT.format(x.name): x.name for x in ours.program.inputs}
    for name, found in comparison.findings.items():
        excused = np.isinf(found.expected.data) & (found.actual.data == found.expected.data)
        if not found.is_finite and (~np.isfinite(found.actual.data) & ~excused).any():
            if name in gradients:
                seeds = {own.get(name, name): u.values * ours.loss_scale for name, u in cotangents.items()}
                return began_at(ours.program, gradients[name], seeds, excused).text
            if re.fullmatch(r"output\S*", name):
                return began_at(ours.program, own.get(name, name), {}, excused).text
    return None


def _judge_layer(
    whole: Comparison,
    terms: Terms,
    ours: Any,
    theirs: Sequence[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    may_suspect: bool,
) -> Verdict:
    """A small reference check. The layer is the first argument, so that its parameters pair by their own names."""
    reference = whole.reference.truth.program
    request = Request(_in_turn, (theirs[0] if len(theirs) == 1 else tuple(theirs), *args), kwargs)
    program = prepare(request, reference.framework, region=reference.region)
    returned = call(program).outputs
    plan = _plan(whole, ours, args, kwargs, returned)
    if plan.first.outputs.keys() != returned.keys():  # one may return its attention weights, say, and the other None
        common = [name for name in returned if name in plan.first.outputs]
        select = functools.partial(lambda names, tree: {name: floating(tree)[name] for name in names}, common)
        program, selected = (replace(side, select=select) for side in (program, plan.program))
        plan = replace(plan, program=selected, first=call(selected))
    equal = {x.name: x.values for x in program.inputs}
    paired = {x.name for x in plan.program.inputs if x.name in equal and same_bits(x.values, equal[x.name])}
    cleared = _with_right_gradients(whole)
    checked = {x.name for x in plan.program.inputs if x.checked and x.name in paired and id(x.original) not in cleared}
    plan, program = replace(plan, program=plan.program.checking(checked)), program.checking(checked)
    partner = paired_reference(plan, program, terms)
    if not (terms.unbiased or terms.options.is_explicit or terms.autocast):
        look = compare(plan, partner, replace(terms, sampled=False))
        used = share_beside_baseline(look.findings, look.baseline, terms.factor)
        if used is not None and (used <= 1 or (may_suspect and used > _PLAINLY)):
            return Verdict(used > 1, used)
    comparison = compare(plan, partner, terms)
    findings = {_shown(name): found for name, found in comparison.findings.items()}
    wrong = [name for name, found in findings.items() if found.status == WRONG]
    if not wrong and any(found.status != OK for found in findings.values()):
        raise ValueError("its check is inconclusive")

    def lines() -> list[str]:
        baseline = {_shown(name): leaf for name, leaf in comparison.baseline().items()}
        return [
            *wording.rows(findings, baseline),
            *map(_shown, comparison.notes),
            *wording.worst_in_detail(findings, 1),
        ]

    is_forward = any(not name.startswith(GRADIENT.format("")) for name in wrong)
    used = max((found.used for found in findings.values()), default=0.0)
    return Verdict(True, used, is_forward, lines) if wrong else Verdict(False, used)


def _with_right_gradients(whole: Comparison) -> set[int]:
    """The ids of the parameters whose gradients are right in the whole model, and so need no second look."""
    wrong = {name.partition(", ")[0] for name, found in whole.findings.items() if found.status != OK}
    parameters = (x for x in whole.ours.program.inputs if x.role == "parameter" and x.original is not None)
    return {id(x.original) for x in parameters if GRADIENT.format(x.name) not in wrong}


def _plan(
    whole: Comparison, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], theirs: Mapping[str, Leaf]
) -> Plan:
    """Our layer's call. In another framework it may take one example, where its partner takes a batch."""
    f = whole.ours.program
    device = next((x.device for x in f.leaves if x.backend is f.arrays and x.device), None)
    if f.framework == whole.reference.truth.program.framework:
        moved = device not in (None, "cpu")
        return make_plan(Request(_in_turn, (layer, *args), kwargs), device=device if moved else None, region=f.region)

    def converted(_: object, leaf: Any) -> Any:
        return f.arrays.adopt(np.array(backend.to_numpy(leaf)), device) if (backend := owner(leaf)) else leaf

    args, kwargs = argument_trees.map(converted, (args, kwargs))
    function: Callable[..., Any] = _in_turn
    plans, errors = [], []
    for _ in range(_BATCH_AXES + 1):
        try:
            plan = make_plan(Request(function, (layer, *args), kwargs))
            if all(y.values.shape == theirs.get(name, y).values.shape for name, y in plan.first.outputs.items()):
                plans.append(plan)
        except Exception as error:
            errors.append(error)
        function = _backends.autodiff(f.framework).over_batch(function)
    if not plans:
        raise errors[0] if errors else ValueError("its outputs have other shapes")
    # A layer that takes any shape, as a norm over everything does, may mean either. Then nothing can be said of it.
    first = plans[0].first.outputs
    if not all(
        np.allclose(y.values, first[name].values, 0.02, 1e-3) for p in plans for name, y in p.first.outputs.items()
    ):
        raise ValueError("it gives other results for a batch than for each example")
    return plans[0]


def _in_turn(layers: Any, /, *args: Any, **kwargs: Any) -> Any:
    first, *others = layers if type(layers) is tuple else (layers,)
    return functools.reduce(lambda result, layer: layer(result), others, first(*args, **kwargs))


def _shown(name: str) -> str:
    name = (
        re.sub(r"output\['(output.*)'\]", r"\1", name).replace("of args[0].", "of parameter ").replace("args[0].", "")
    )
    return re.sub(r"\bargs\[(\d+)\]", lambda found: f"args[{int(found[1]) - 1}]", name)
