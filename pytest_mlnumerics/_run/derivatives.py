"""Finds out whether a function has gradients, and whether differentiating it changes its outputs."""

from __future__ import annotations

from .._core.exceptions import is_unsupported
from .._core.findings import Stop, wrong
from .._core.keys import Key, Kind
from .._core.messages import Message
from .._report.words.common import Backward, NoGradients
from .elements import same_bits
from .guarding import Guarding
from .program import Program
from .runner import execute
from .runs import Results, Run


def why_not_differentiable(program: Program) -> Message | None:
    """What rules gradients out before anything is run."""
    if not program.checked:
        return NoGradients.NO_INPUTS()
    if not program.autodiff.differentiates:
        return NoGradients.NO_AUTODIFF()
    return None


def try_derivative(run: Run, who: str = "f", guarding: Guarding | None = None) -> Results | Message:
    """The results of a differentiated run, or why the function has no derivative. A broken derivative raises."""
    __tracebackhide__ = True
    if why := why_not_differentiable(run.program):
        return why
    if not run.vectors:
        return NoGradients.DETACHED(who=who)
    try:
        results = execute(run, guarding=guarding)
    except Exception as error:
        if not (is_unsupported(error) and run.program.autodiff.lacks_mode(error)):
            raise
        return NoGradients.NOT_DIFFERENTIABLE(who=who, error=error)
    is_connected = any(key.name not in results.unconnected for key in results.derivatives)
    return results if results.differentiable and is_connected else NoGradients.DETACHED(who=who)


def changed_outputs(plain: Results, differentiated: Results) -> list[Key]:
    """The outputs for which a custom rule, or a path that only gradients take, gives other bits than the plain call."""
    __tracebackhide__ = True
    changed = []
    for name, before in plain.floating_outputs.items():
        after = differentiated.get(Key(Kind.OUTPUT, name))
        if after is None:
            raise Stop(wrong(Backward.OUTPUT_IS_LOST(before=before)))
        if after.dtype is not before.dtype or after.shape != before.shape:
            raise Stop(wrong(Backward.OUTPUT_CHANGES(before=before, after=after)))
        if not same_bits(after, before):
            changed.append(Key(Kind.OUTPUT, name))
    return changed
