"""Adds to a failed comparison the line at which a NaN began, and the first wrong layer."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import _backends
from ..._backends import argument_trees, owner
from ..._core.exceptions import Unsupported, attempt, call_user
from ..._execution.keys import Kind
from ..._execution.leaves import Leaf, same_bits
from ..._execution.plan import Plan, make_plan
from ..._execution.prepare import Request, Way, prepare
from ..._execution.program import floating
from ..._execution.runs import call
from ..._judging import wording
from ..._judging.findings import not_passed, wrong
from ..._locating.layers import LayerVerdict, first_wrong_layer
from ..._locating.origins import began_at
from .comparison import Comparison, compare
from .terms import Terms
from .truth import run_reference

_BATCH_AXES = 3  # that a layer for one example may be mapped over


@dataclass(frozen=True)
class Places:
    lines: list[str]
    names_a_layer: bool
    record: dict[str, Any] | None  # for the JSON report


def find_places(comparison: Comparison, terms: Terms) -> Places:
    # Wrong outputs need no backward pass to find, which halves the work.
    is_backward = all(key.is_derivative for key in wrong(comparison.findings))
    own_terms = replace(terms, mutates=None, layers=None, title="the layer", grads=None if is_backward else False)
    # A parameter whose gradient is right in the whole model needs no second look.
    doubtful = {key.name for key in not_passed(comparison.findings) if key.is_derivative}
    cleared = {id(x.original) for x in comparison.program.inputs if x.role == "parameter" and x.name not in doubtful}
    judge = functools.partial(_judge_layer, comparison, own_terms, cleared - {id(None)})
    # With parameters=, the reference's layers do not hold the weights that it ran with.
    location = (
        None
        if terms.parameters
        else first_wrong_layer(comparison.program, comparison.reference.run.program, terms.layers or {}, judge)
    )
    lines = list(location.lines if location else [])
    record: dict[str, Any] = {}
    if location is not None:
        record |= {"layer": location.layer, "layers": location.depths}
    if origin := _origin(comparison):
        lines.insert(0, f"began at: {origin}")
        record["began_at"] = origin
    return Places(lines, bool(location and location.layer), record or None)


def _origin(comparison: Comparison) -> str | None:
    for key, found in comparison.findings.items():
        if found.budget is None and key.kind in (Kind.OUTPUT, Kind.GRADIENT) and not key.when:
            excused = np.isinf(found.expected.data) & (found.actual.data == found.expected.data)
            if (~np.isfinite(found.actual.data) & ~excused).any():
                return began_at(comparison.program, key, comparison.cotangents, excused).text
    return None


def _judge_layer(
    whole: Comparison,
    terms: Terms,
    cleared: Collection[int],
    ours: Any,
    theirs: Sequence[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> LayerVerdict:
    """A small reference check. The layer is the first argument, so that its parameters pair by their own names."""
    reference = whole.reference.run.program
    request = Request(_in_turn, (theirs[0] if len(theirs) == 1 else tuple(theirs), *args), kwargs)
    program = prepare(request, Way(reference.framework, region=reference.region))
    returned = call(program).outputs
    plan = _plan(whole, ours, args, kwargs, returned)
    if plan.first.outputs.keys() != returned.keys():  # one may return its attention weights, say, and the other None
        common = [name for name in returned if name in plan.first.outputs]
        select = functools.partial(lambda names, tree: {name: floating(tree)[name] for name in names}, common)
        program, selected = (replace(side, select=select) for side in (program, plan.program))
        plan = replace(plan, program=selected, first=call(selected))
    equal = {x.name: x.values for x in program.inputs}
    paired = {x.name for x in plan.program.inputs if x.name in equal and same_bits(x.values, equal[x.name])}
    checked = {x.name for x in plan.program.inputs if x.checked and x.name in paired and id(x.original) not in cleared}
    plan, program = replace(plan, program=plan.program.checking(checked)), program.checking(checked)
    comparison = compare(plan, run_reference(plan, program, terms), terms)
    findings = {key._replace(name=_shown(key.name, key.is_derivative)): x for key, x in comparison.findings.items()}
    if not wrong(findings) and not_passed(findings):
        raise ValueError("its check is inconclusive")
    used = max((found.used for found in findings.values()), default=0.0)
    if not wrong(findings):
        return LayerVerdict(False, used)
    baseline = {key._replace(name=_shown(key.name, key.is_derivative)): x for key, x in comparison.baseline().items()}
    lines = [*wording.rows(findings, baseline), *map(_shown, comparison.notes)]
    lines += wording.worst_in_detail(findings, baseline, 1)
    return LayerVerdict(True, used, not all(key.is_derivative for key in wrong(findings)), lines)


def _plan(
    whole: Comparison, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], theirs: Mapping[str, Leaf]
) -> Plan:
    """Our layer's call. In another framework it may take one example, where its partner takes a batch."""
    f = whole.program
    device = next((x.device for x in f.leaves if x.backend is f.arrays and x.device), None)
    if f.framework == whole.reference.run.program.framework:
        moved = device not in (None, "cpu")
        return make_plan(
            Request(_in_turn, (layer, *args), kwargs),
            Way(f.framework, device=device if moved else None, region=f.region),
        )

    def converted(_: object, leaf: Any) -> Any:
        return f.arrays.adopt(np.array(backend.to_numpy(leaf)), device) if (backend := owner(leaf)) else leaf

    args, kwargs = argument_trees.map(converted, (args, kwargs))
    function: Callable[..., Any] = _in_turn
    plans, errors = [], []
    for _ in range(_BATCH_AXES + 1):
        plan = attempt(make_plan, Request(function, (layer, *args), kwargs))
        if isinstance(plan, Unsupported):
            errors.append(plan.error)
        elif all(y.values.shape == theirs.get(name, y).values.shape for name, y in plan.first.outputs.items()):
            plans.append(plan)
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
    return functools.reduce(lambda result, layer: call_user(layer, result), others, call_user(first, *args, **kwargs))


def _shown(name: str, is_parameter: bool = False) -> str:
    """A name in the layer's own terms, in which it is no argument of itself."""
    name = re.sub(r"output\['(output.*)'\]", r"\1", name).replace("args[0].", "parameter " * is_parameter)
    return re.sub(r"\bargs\[(\d+)\]", lambda found: f"args[{int(found[1]) - 1}]", name)
