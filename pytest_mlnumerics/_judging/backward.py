"""Holds a backward pass to its own plain gradients, in each form in which the incoming gradient may come."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .._core.dtypes import DType
from .._core.exceptions import Unsupported
from .._core.tolerances import Tolerance, default_rtol
from .._execution.cotangents import Form, in_each_form
from .._execution.keys import Kind, keyed
from .._execution.leaves import Leaf, coarsest
from .._execution.program import Program
from .._execution.runs import Derivatives
from .._execution.sampling import Run
from .findings import Allowance, Expectation, Findings, Standard, wrong
from .judge import judge


class BrokenForm(NamedTuple):
    form: Form
    outcome: Findings | Unsupported  # the wrong gradients, or the exception


def own_standard(dtype: DType, precision: DType | None = None) -> Standard:
    """For f against itself. With no reference to show what reaches a result, each has the coarsest tolerance."""
    return Standard(lambda _: Allowance(dtype, Tolerance(default_rtol(dtype))), dtype, precision, equal_nan=True)


def broken_form(
    program: Program, cotangents: Mapping[str, Leaf], plain: Derivatives, *, repeats: bool = False
) -> BrokenForm | None:
    __tracebackhide__ = True
    standard = own_standard(coarsest([*program.inputs, *cotangents.values()]))
    for form, gradients, expected in in_each_form(program, cotangents, plain, repeats=repeats):
        if isinstance(gradients, Unsupported):
            if form.is_repeat and program.autodiff.lacks_mode(gradients.error):
                continue  # torch.compile has given the saved tensors' memory away
            return BrokenForm(form, gradients)
        own = Expectation(Run(program, None, form.cotangents), keyed(Kind.GRADIENT, expected))
        if findings := wrong(judge(keyed(Kind.GRADIENT, gradients), own, standard)):
            return BrokenForm(form, findings)
    return None
