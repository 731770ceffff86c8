"""A program with the cotangents or tangents of its derivative, run plainly or with random rounding."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .. import _backends
from .._backends.rounding import Rounder, Rounding, noise_of
from .._core.dtypes import FLOAT32, FLOAT64, TF32, DType, widen
from .._core.exceptions import Unsupported, attempt
from .checking import work_done
from .keys import Key, Kind, Results, change
from .leaves import Leaf
from .program import Program


@dataclass(frozen=True)
class Run:
    """Cotangents are by output and tangents by input. With `precision`, the inputs are widened to it."""

    program: Program
    precision: DType | None = None
    cotangents: Mapping[str, Leaf] = field(default_factory=dict)
    tangents: Mapping[str, Leaf] = field(default_factory=dict)

    def with_vectors(self, mode: str, vectors: Mapping[str, Leaf]) -> Run:
        return replace(self, cotangents=vectors) if mode == "rev" else replace(self, tangents=vectors)

    def results(self, keys: Collection[Key], rounder: Rounder | None = None) -> Results:
        """It makes only the passes that `keys` need."""
        __tracebackhide__ = True
        found = self._pass(keys, rounder, differentiated=True) if self.cotangents or self.tangents else {}
        return found | self._pass(keys, rounder, differentiated=False) if set(keys) - set(found) else found

    def sample(self, keys: Collection[Key], rounding: Rounding | None, seed: int) -> Results:
        """A function whose operations cannot be seen runs as it is. One that raises gives no results."""
        work_done["samples"] += 1
        rounder = rounding and _backends.rounder(self.program.framework)(rounding, seed)
        for candidate in dict.fromkeys((rounder, None)):
            if not isinstance(found := attempt(self.results, keys, candidate), Unsupported):
                return {key: found[key] for key in keys if key in found}
        return {}

    def computes_in(self, keys: Collection[Key]) -> DType:
        """The coarsest dtype in which the function is seen to round what depends on its arguments."""
        self.sample(keys, rounding := Rounding(), 0)
        return rounding.coarsest

    def moved(self, dtype: DType, seed: int, *, ties: bool = False) -> Run:
        """With the inputs moved by the noise of `dtype`, or of their own if that is less. With `ties`, zeros too."""
        rounder, rng = Rounder(Rounding(), seed), np.random.default_rng(seed)

        def move(leaf: Leaf) -> Leaf:
            if leaf.role == "buffer" and (leaf.values == np.round(widen(leaf.values).real)).all():
                return leaf  # a mask, which may be compared with 1
            own = leaf.dtype.in_precision(self.precision)
            noise = noise_of(dtype if dtype.eps > FLOAT32.eps else min(dtype, leaf.dtype, key=lambda x: x.eps))
            values = leaf.dtype.in_precision(FLOAT32 if noise > FLOAT32.eps else FLOAT64).store(leaf.values)
            new = np.asarray(rounder.moved(values, noise))
            if ties and (zeros := values == 0).any():  # what has no negative value gets none
                new[zeros] = noise * rng.uniform(-1 if (values.real < 0).any() else 0, 1, zeros.sum())
            if dtype.eps > FLOAT32.eps and dtype is not TF32 and not own.is_complex:
                new = dtype.round(new)  # so that every operation reads the same
            sizes = np.abs(new)
            np.copyto(new, values, where=~(sizes <= own.largest) | ((sizes > 1) & (np.abs(values) <= 1)))
            return replace(leaf, values=own.store(new), dtype=own, original=None)

        cotangents, tangents = ({n: move(x) for n, x in given.items()} for given in (self.cotangents, self.tangents))
        program = replace(self.program, inputs=tuple(map(move, self.program.inputs)))
        return replace(self, program=program, cotangents=cotangents, tangents=tangents)

    def scaled(self, factor: float) -> Run:
        """With the arguments times `factor`, and a module's own arrays as they are."""
        inputs = (
            replace(x, values=x.dtype.store(widen(x.values) * factor), original=None) if x.role == "argument" else x
            for x in self.program.inputs
        )
        return replace(self, program=replace(self.program, inputs=tuple(inputs)))

    def _pass(self, keys: Collection[Key], rounder: Rounder | None, *, differentiated: bool) -> Results:
        __tracebackhide__ = True
        program, order = self.program, list[Key]()
        checked = [program.inputs[index] for index in program.checked]
        vectors = [replace(u, values=program.autodiff.conjugate(u.values)) for u in self.cotangents.values()]
        vectors += [
            self.tangents.get(x.name) or replace(x, values=np.zeros_like(x.values)) for x in checked if self.tangents
        ]

        def compute(arrays: Sequence[Any]) -> list[Any]:
            __tracebackhide__ = True
            own, given = arrays[: len(program.leaves)], arrays[len(program.leaves) :]
            found = self._derivative(keys, own, given) if differentiated else _called(program, own)
            order[:] = (key for key in found if key in keys or key._replace(kind=Kind.CHANGE) in keys)
            return [found[key] for key in order]

        with program.running(self.precision, differentiated=differentiated):
            arrays = program.build(program.values, self.precision, differentiated=differentiated)
            arrays += [u.array(program.arrays, u.values, self.precision, u.layout) for u in vectors if differentiated]
            constant = [leaf.role == "buffer" or not leaf.dtype.inexact for leaf in program.leaves]
            constant += [False] * (len(arrays) - len(constant))
            found = rounder.evaluate(compute, arrays, constant) if rounder else compute(arrays)
            results = {key: Leaf.of(key.name, array) for key, array in zip(order, found, strict=True)}
        for leaf in program.leaves:
            if (key := Key(Kind.GRADIENT, leaf.name)) in results:
                results[key] = replace(results[key], values=program.autodiff.conjugate(results[key].values))
            if (key := Key(Kind.CHANGE, leaf.name)) in keys and not differentiated:
                results[key] = change(leaf, results[Key(Kind.WRITTEN, leaf.name)])
        return results

    def _derivative(self, keys: Collection[Key], arrays: Sequence[Any], vectors: Sequence[Any]) -> dict[Key, Any]:
        __tracebackhide__ = True
        program, found = self.program, {}
        if not any(key.is_derivative for key in keys):
            outputs = program.outputs(arrays)
        elif self.tangents:
            outputs, tangents = program.jvp(arrays, vectors)
            found = {Key(Kind.TANGENT, name): tangent for name, tangent in zip(outputs, tangents, strict=True)}
        else:
            (outputs, pullback), by_name = program.vjp(arrays), dict(zip(self.cotangents, vectors, strict=True))
            for index, gradient in zip(program.checked, pullback([by_name[name] for name in outputs]), strict=True):
                key = Key(Kind.GRADIENT, program.inputs[index].name)
                found[key] = program.autodiff.zeros_like(arrays[index]) if gradient is None else gradient
        return found | {Key(Kind.OUTPUT, name): y for name, y in outputs.items()}


def _called(program: Program, arrays: Sequence[Any]) -> dict[Key, Any]:
    __tracebackhide__ = True
    bound = program.bind(arrays)
    found = {Key(Kind.OUTPUT, name): y for name, y in program.named(program.invoke(bound)).items()}
    return found | {Key(Kind.WRITTEN, name): x for name, x in bound.arrays().items()}
