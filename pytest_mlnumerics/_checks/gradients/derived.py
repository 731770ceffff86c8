"""Programs made from programs: a derivative as a function to differentiate again, and hand-written rules."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._backends import trees
from ..._core.rounding import random_factors
from ..._core.trees import Path, render
from ..._execution.program import Leaf, Program
from .subject import Subject


class Derivative(Program):
    """The first derivative of a program in one mode. Its random cotangents or tangents are further inputs."""

    def __init__(self, own: Subject, mode: str, rng: np.random.Generator) -> None:
        self._inner, self._mode = own.program, mode
        vars(self).update({key: value for key, value in vars(own.program).items() if key not in vars(self)})
        inner = self._inner.inputs
        checked = [inner[index] for index in self._inner.checked]
        seeded, produced = (own.outputs, checked) if mode == "rev" else (checked, own.outputs)
        kind = "gradient" if mode == "rev" else "tangent"
        self.output_names = [f"the {kind} for {leaf.name}" for leaf in produced]

        def seed(leaf: Leaf) -> Leaf:
            values = np.where(np.isfinite(leaf.values), leaf.dtype.round(random_factors(rng, leaf.values)), 0)
            # A backward pass must be differentiable in its incoming gradient too.
            return replace(
                leaf, name=f"the incoming {kind} for {leaf.name}", values=values, layout=None, checked=mode == "rev"
            )

        self.inputs = [*inner, *map(seed, seeded)]

    def outputs(self, arrays: Sequence[Any]) -> list[Any]:
        split = len(self._inner.inputs)
        rule = self._inner.vjp if self._mode == "rev" else self._inner.jvp
        return rule(arrays[:split], arrays[split:])


class WithRule(Program):
    """A program whose derivative comes from the caller's `f_jvp` or `f_vjp`."""

    rule: Callable[..., Any]
    rule_output: Any = None

    def jvp(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        by_input = {i: self.array(leaf, np.zeros_like(leaf.values)) for i, leaf in enumerate(self.inputs)}
        by_input.update(zip(self.checked, tangents, strict=True))
        result = self.rule(self.arguments(arrays), self.like_arguments(by_input))
        self.rule_output, tangent = _pair(result, "f_jvp must return (output, tangent)")
        return _pick(tangent, "output", self.output_names, "f_jvp")

    def vjp(self, arrays: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        result = self.rule(*self.arguments(arrays))
        self.rule_output, pullback = _pair(result, "f_vjp must return (output, pullback)")
        by_name = dict(zip(self.output_names, cotangents, strict=True))

        def cotangent(path: Path, leaf: Any) -> Any:
            return by_name.get(f"output{render(path)}", self.no_tangent(leaf))

        gradients = pullback(trees.map(cotangent, self.rule_output))
        gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
        return _pick(gradients, "args", [self.inputs[index].name for index in self.checked], "the pullback")


def _pair(result: Any, message: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{message}, not {type(result).__name__}")
    return result[0], result[1]


def _pick(tree: Any, root: str, names: list[str], source: str) -> list[Any]:
    found = {f"{root}{render(path)}": leaf for path, leaf in trees.leaves(tree) if leaf is not None}
    for name in itertools.filterfalse(found.__contains__, names):
        raise AssertionError(f"{source} gives no derivative for {name}")
    return [found[name] for name in names]
