"""Checks that a cotangent gives the same gradient however it lies in memory."""

from __future__ import annotations

from ..._core.exceptions import Unsupported
from ..._execution.cotangents import in_each_layout
from ..._execution.keys import Kind, keyed
from ..._execution.sampling import Run
from ..._judging.findings import Expectation, wrong
from ..._judging.judge import judge
from ..._judging.wording import layout_crash
from .point import Point
from .precision import Exercise, standard_of, worst_element
from .rules import WrongDerivative


def check_layouts(own: Point, plain: Exercise) -> None:
    for layout, held, gradients, contiguous in in_each_layout(own.program, plain.questions[0], plain.first.gradients):
        if isinstance(gradients, Unsupported):
            raise WrongDerivative("rev", layout_crash(layout, gradients)) from gradients.error
        # Another layout may sum in another order.
        expected = Expectation(Run(own.program, None, held), keyed(Kind.GRADIENT, contiguous))
        for key, finding in wrong(judge(keyed(Kind.GRADIENT, gradients), expected, standard_of(own))).items():
            where, ours, theirs, _ = worst_element(key, finding)
            raise WrongDerivative(
                "rev",
                f"the derivative with respect to {key.name} is wrong for a non-contiguous incoming gradient"
                f" (layout {layout!r})",
                where,
                f"with that layout: {ours:.9g}",
                f"when contiguous:  {theirs:.9g}",
                "verdict: the backward pass ignores strides; call .contiguous() on the incoming gradient",
            )
