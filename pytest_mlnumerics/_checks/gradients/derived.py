"""Programs made from programs: a derivative as a function to differentiate again, and hand-written rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..._backends import argument_trees, output_trees
from ..._core.exceptions import call_user
from ..._core.findings import Stop, wrong
from ..._core.trees import Path, render
from ..._report.words.gradients import Derivative
from ..._run.cotangents import random_factors
from ..._run.leaves import Leaf
from ..._run.program import Place, Program, floating, named_leaves


@dataclass(frozen=True, eq=False)
class Differentiated(Program):
    """The first derivative of a program in one mode. Its random cotangents or tangents are further inputs."""

    inner: Program = field(kw_only=True)
    mode: str = field(kw_only=True)

    @classmethod
    def of(cls, inner: Program, outputs: Sequence[Leaf], mode: str, rng: np.random.Generator) -> Differentiated:
        with_vectors = outputs if mode == "rev" else [inner.inputs[index] for index in inner.checked]

        def seed(leaf: Leaf) -> Leaf:
            values = leaf.dtype.store(np.where(np.isfinite(leaf.values), random_factors(rng, leaf.values), 0))
            name = f"the incoming {'gradient' if mode == 'rev' else 'tangent'} for {leaf.name}"
            role = "number" if leaf.role == "number" else "vector"
            # A backward pass must be differentiable in its incoming gradient too.
            return replace(leaf, name=name, data=values, layout=None, role=role, checked=mode == "rev", original=None)

        return cls(**inner.parts(inputs=(*inner.inputs, *map(seed, with_vectors))), inner=inner, mode=mode)

    def outputs(self, arrays: Sequence[Any]) -> dict[str, Any]:
        inner, split, end = self.inner, len(self.inner.inputs), len(self.inputs)
        own, vectors = [*arrays[:split], *arrays[end:]], arrays[split:end]
        if self.mode == "fwd":
            outputs, tangents = inner.jvp(own, vectors)
            return {f"the tangent for {name}": t for name, t in zip(outputs, tangents, strict=True)}
        gradients = zip(inner.checked, inner.vjp(own)[1](vectors), strict=True)
        return {
            f"the gradient for {inner.inputs[i].name}": self.autodiff.zeros_like(own[i]) if g is None else g
            for i, g in gradients
        }


@dataclass(frozen=True, eq=False)
class WithRule(Program):
    """A program whose derivative comes from the caller's `f_jvp` or `f_vjp`."""

    rule: Callable[..., Any] = field(kw_only=True)

    omits_cotangents = False

    @classmethod
    def of(cls, program: Program, rule: Callable[..., Any]) -> WithRule:
        return cls(**program.parts(), rule=rule)

    def jvp(self, arrays: Sequence[Any], tangents: Sequence[Any]) -> tuple[dict[str, Any], list[Any]]:
        by_key = {
            key: x.array(self.arrays, np.zeros_like(x.values)) for key, x in zip(self.keys, self.inputs, strict=False)
        }
        by_key.update(zip((self.keys[index] for index in self.checked), tangents, strict=True))

        def tangent_of(place: Place, leaf: Any) -> Any:
            return by_key[place.key] if place.key in by_key else self._no_tangent(leaf)

        result = call_user(self.rule, self.bind(arrays).args, self.map_arguments(tangent_of)[0])
        output, tangent = _pair(result, "f_jvp must return (output, tangent)")
        outputs = floating(output)
        derivatives = {f"output{render(path)}": leaf for path, leaf in output_trees.leaves(tangent)}
        return outputs, _picked(derivatives, list(outputs), "f_jvp")

    def vjp(
        self, arrays: Sequence[Any], *, twice: bool = False
    ) -> tuple[dict[str, Any], Callable[[Sequence[Any]], list[Any]]]:
        output, pullback = _pair(call_user(self.rule, *self.bind(arrays).args), "f_vjp must return (output, pullback)")
        outputs = floating(output)

        def gradients(cotangents: Sequence[Any]) -> list[Any]:
            by_name = dict(zip(outputs, cotangents, strict=True))

            def cotangent(path: Path, leaf: Any) -> Any:
                return by_name.get(f"output{render(path)}", self._no_tangent(leaf))

            derivatives = call_user(pullback, output_trees.map(cotangent, output))
            named = dict(named_leaves(derivatives if isinstance(derivatives, tuple | list) else (derivatives,), {}))
            return _picked(named, [self.inputs[index].name for index in self.checked], "the pullback")

        return outputs, gradients

    def _no_tangent(self, leaf: Any) -> Any:
        return leaf if leaf is None or argument_trees.open(leaf) else self.autodiff.no_tangent(leaf)


def _pair(result: Any, message: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{message}, not {type(result).__name__}")
    return result[0], result[1]


def _picked(derivatives: dict[str, Any], names: list[str], rule: str) -> list[Any]:
    for name in names:
        if derivatives.get(name) is None:
            raise Stop(wrong(Derivative.RULE_LACKS(rule=rule, name=name)))
    return [derivatives[name] for name in names]
