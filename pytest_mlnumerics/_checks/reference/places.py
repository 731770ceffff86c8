"""Adds to a failed comparison the line at which a NaN began, and the first wrong layer."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import _backends
from ..._backends import argument_trees, owner
from ..._core.exceptions import Unsupported, attempt, call_user
from ..._core.findings import Location, Report
from ..._core.keys import Kind
from ..._core.messages import Message
from ..._judge.policy import Policy
from ..._locating.layers import LayerVerdict, first_wrong_layer
from ..._locating.origins import began_at
from ..._report.words.common import Difference
from ..._report.words.locating import Layer
from ..._report.words.reference import Reference
from ..._run.elements import same_bits
from ..._run.leaves import Leaf
from ..._run.plan import Plan, make_plan
from ..._run.prepare import CallStyle, Request, prepare
from ..._run.program import Program, floating
from ..._run.runner import execute
from ..._run.runs import Mode, Results, Run
from .comparison import Compared, compare_runs
from .pairing import Pairing
from .reference_runs import run_reference

# A layer that takes one example may be mapped over up to this many axes of a batch.
MAX_BATCH_AXES = 3


def locate(compared: Compared, pairing: Pairing, policy: Policy) -> Location:
    origin = _origin(compared)
    if pairing.parameters:  # the reference's layers do not hold the weights that it ran with
        return Location(origin)

    report, f = compared.report, compared.run.program
    # Wrong outputs need no backward pass to find, which halves the work.
    policy = replace(policy, grads=None if _is_only_backward(report) else False)
    # A parameter whose gradient is right in the whole model needs no second look.
    doubtful = {finding.key.name for finding in report.not_passed if finding.key and finding.key.is_derivative}
    parameters = [leaf for leaf in f.inputs if leaf.role == "parameter" and leaf.original is not None]
    cleared = {id(leaf.original) for leaf in parameters if leaf.name not in doubtful}

    judge = functools.partial(_judge_layer, compared, policy, cleared)
    return replace(first_wrong_layer(f, compared.reference, pairing.layers, judge), began_at=origin)


def _is_only_backward(report: Report) -> bool:
    return all(finding.key and finding.key.is_derivative for finding in report.wrong)


def _origin(compared: Compared) -> Message | None:
    """Where the first NaN or infinity that the reference lacks began."""
    for finding in compared.report.wrong:
        key, measurement = finding.key, finding.measurement
        if key is None or measurement is None or finding.reason or key.kind not in (Kind.OUTPUT, Kind.GRADIENT):
            continue
        actual, expected = measurement.actual.values, measurement.expected.values
        if measurement.budget is None:
            excused = np.isinf(expected) & (actual == expected)
            if (~np.isfinite(actual) & ~excused).any():
                return began_at(compared.run, key, excused)
    return None


def _judge_layer(
    whole: Compared,
    policy: Policy,
    cleared: Collection[int],
    ours: Any,
    theirs: Sequence[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> LayerVerdict | Message:
    """A small reference check. The layer is the first argument, so that its parameters pair by their own names."""
    request = Request(_in_turn, (theirs[0] if len(theirs) == 1 else tuple(theirs), *args), kwargs)
    reference = prepare(request, CallStyle(whole.reference.framework, region=whole.reference.region))
    their_outputs = _call(reference).floating_outputs
    plan = _plan(whole, ours, args, kwargs, their_outputs)
    if isinstance(plan, Message):
        return plan

    f, first = plan.program, plan.first
    if (
        first.floating_outputs.keys() != their_outputs.keys()
    ):  # one may return its attention weights, and the other None
        select = functools.partial(_selected, [name for name in their_outputs if name in first.floating_outputs])
        f, reference = replace(f, select=select), replace(reference, select=select)
        first = _call(f)

    their_inputs = {leaf.name: leaf for leaf in reference.inputs}
    paired = [leaf for leaf in f.inputs if leaf.name in their_inputs and same_bits(leaf, their_inputs[leaf.name])]
    checked = {leaf.name for leaf in paired if leaf.checked and id(leaf.original) not in cleared}
    f, reference = f.checking(checked), reference.checking(checked)
    plan = replace(plan, program=f, first=replace(first, run=Run(f)))

    runs = run_reference(plan.first, reference, Mode.REVERSE, Pairing(), policy)
    return _verdict(compare_runs(plan, runs, Pairing(), policy).report)


def _verdict(report: Report) -> LayerVerdict | Message:
    used = max((finding.measurement.used for finding in report.findings if finding.measurement), default=0.0)
    if not report.not_passed:
        return LayerVerdict(False, used)
    if not report.wrong:
        return Layer.UNDECIDED()

    findings = []
    for finding in report.findings:
        assert finding.key is not None
        name = _as_in_the_layer(finding.key.name, is_parameter=finding.key.is_derivative)
        findings.append(replace(finding, key=finding.key._replace(name=name)))
    notes = [Difference.TABLE(findings=findings)]
    for note in report.notes:
        if note.topic is Reference.OTHER_WEIGHTS:
            note = Reference.OTHER_WEIGHTS(names=[_as_in_the_layer(name) for name in note.facts["names"]])
        notes.append(note)
    notes.append(Difference.IN_DETAIL(findings=Report(findings).wrong[:1]))
    return LayerVerdict(True, used, not _is_only_backward(report), notes)


def _call(program: Program) -> Results:
    return execute(Run(program, mode=Mode.AS_GIVEN))


def _selected(names: Sequence[str], tree: Any) -> dict[str, Any]:
    outputs = floating(tree)
    return {name: outputs[name] for name in names}


def _plan(
    whole: Compared, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], theirs: Mapping[str, Leaf]
) -> Plan | Message:
    """Our layer's call. In another framework it may take one example, where its partner takes a batch."""
    f = whole.run.program
    device = next((leaf.device for leaf in f.leaves if leaf.backend is f.arrays and leaf.device), None)
    if f.framework == whole.reference.framework:
        style = CallStyle(f.framework, device=None if device == "cpu" else device, region=f.region)
        return make_plan(Request(_in_turn, (layer, *args), kwargs), style)

    def converted(_: object, leaf: Any) -> Any:
        return f.arrays.adopt(np.array(backend.to_numpy(leaf)), device) if (backend := owner(leaf)) else leaf

    args, kwargs = argument_trees.map(converted, (args, kwargs))
    function: Callable[..., Any] = _in_turn
    plans, errors = [], []
    for _ in range(MAX_BATCH_AXES + 1):
        plan = attempt(make_plan, Request(function, (layer, *args), kwargs))
        if isinstance(plan, Unsupported):
            errors.append(plan)
        elif all(leaf.shape == theirs.get(name, leaf).shape for name, leaf in plan.first.floating_outputs.items()):
            plans.append(plan)
        function = _backends.autodiff(f.framework).over_batch(function)
    if not plans:
        return Layer.RAISES(error=errors[0]) if errors else Layer.OTHER_SHAPES()

    # A layer that takes any shape, as a norm over everything does, may mean either. Then nothing can be said of it.
    for other in plans[1:]:
        for name, leaf in other.first.floating_outputs.items():
            if not np.allclose(leaf.values, plans[0].first.outputs[name].values, rtol=0.02, atol=1e-3):
                return Layer.AMBIGUOUS_BATCH()
    return plans[0]


def _in_turn(layers: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call one layer, or a tuple of layers of which each takes the result of the one before."""
    first, *others = layers if type(layers) is tuple else (layers,)
    result = call_user(first, *args, **kwargs)
    for layer in others:
        result = call_user(layer, result)
    return result


def _as_in_the_layer(path: str, *, is_parameter: bool = False) -> str:
    """The path of an array of `_in_turn` as the layer itself would have it, which is no argument of its own call."""
    path = re.sub(r"output\['(output.*)'\]", r"\1", path)
    path = path.replace("args[0].", "parameter " if is_parameter else "")
    return re.sub(r"\bargs\[(\d+)\]", lambda match: f"args[{int(match[1]) - 1}]", path)
