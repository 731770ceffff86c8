"""A check's backward pass: whether there is one, and whether it takes every form of incoming gradient."""

from __future__ import annotations

from collections.abc import Callable

from ..._core.exceptions import Unsupported
from ..._core.findings import Finding, Report, wrong
from ..._core.messages import Message
from ..._judge.compare import compare
from ..._judge.pairs import Agreement, Pair
from ..._judge.policy import Policy
from ..._report.text import word
from ..._report.words.common import Backward, Difference, NoGradients
from ..._report.words.skips import Part, Why
from ..._run.derivatives import try_derivative
from ..._run.forms import Form, deviations, is_first_pass
from ..._run.guarding import Guarding
from ..._run.runs import Results, Run


def gradients_if_wanted(
    run: Run, policy: Policy, report: Report, guarding: Guarding | None = None, part: Message | None = None
) -> Results | None:
    """The results of a differentiated run, unless the caller has passed `grads=False` or the function has none."""
    __tracebackhide__ = True
    if policy.grads is False:
        return None
    results = try_derivative(run, guarding=guarding)
    if isinstance(results, Results):
        return results
    go_on_without_gradients(results, policy, report, part)
    return None


def go_on_without_gradients(why: Message, policy: Policy, report: Report, part: Message | None = None) -> None:
    """Note that the gradients are left out, or raise if the caller insists on them."""
    if policy.grads:
        raise ValueError(word(NoGradients.REQUIRED(why=why)))
    if policy.grads is None:
        report.skip(part or Part.GRADIENTS(), Why.NO_GRADIENTS(why=why))


def broken_form(
    plain: Results, policy: Policy, report: Report, tries: Callable[[Form], bool] = is_first_pass
) -> Finding | None:
    """The first form of incoming gradient for which a backward pass raises, or differs from its `plain` self."""
    __tracebackhide__ = True
    for form, actual, expected, keys in deviations(plain, tries):
        if isinstance(actual, Unsupported):
            if form.is_repeat and isinstance(actual.error, RuntimeError):
                if not plain.run.program.autodiff.lacks_mode(actual.error):  # as with torch.compile's donated buffers
                    report.skip(Part.SECOND_PASS(), Why.UNSUPPORTED(error=actual))
                continue
            return raises_for(form, actual)

        compared = compare(Pair(actual, expected, keys=keys, agreement=Agreement.ELEMENTS), policy)
        report.skips += compared.skips
        if compared.wrong:
            first = compared.wrong[0]
            problem = Backward.CHANGES(key=first.key, form=name_of(form))
            return wrong(problem, _advice_for(form), Difference.IN_DETAIL(findings=[first]), key=first.key)
    return None


def raises_for(form: Form, failure: Unsupported) -> Finding:
    return wrong(Backward.RAISES(form=name_of(form), error=failure), _advice_for(form), cause=failure.error)


def name_of(form: Form) -> Message:
    if form.absent:
        return Backward.UNUSED_OUTPUTS(names=form.absent)
    if form.is_repeat:
        return Backward.SECOND_PASS()
    return Backward.STRIDED(layout=form.layout)


def _advice_for(form: Form) -> Message:
    if form.absent:
        return Backward.ADVICE_FOR_UNUSED()
    if form.is_repeat:
        return Backward.ADVICE_FOR_SECOND()
    return Backward.ADVICE_FOR_STRIDED()
