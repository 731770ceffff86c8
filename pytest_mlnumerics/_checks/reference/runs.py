"""One run of a function, as its outputs and its gradients under a shared cotangent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..._core.dtypes import Array, DType
from ..._execution.program import Leaf, Program
from ..gradients.subject import Subject, flat, unflat


@dataclass(frozen=True)
class Side:
    """A program in one precision. `names` renames its outputs to those of the side that it is compared with."""

    program: Program
    precision: DType | None = None
    names: Mapping[str, str] = field(default_factory=dict)

    def tree(self) -> tuple[Any, dict[str, bool]]:
        """What the function returns, and for each floating output whether it has a gradient."""
        program = self.program
        with program.running(), program.precision(self.precision):
            tree = program.run(program.build([leaf.values for leaf in program.inputs], self.precision))
            return tree, {name: program.autodiff.is_differentiable(y) for name, y in program.floating(tree).items()}

    def results(self, cotangents: Mapping[str, Array], values: Sequence[Array] | None = None) -> dict[str, Leaf]:
        """The floating outputs by name, and with `cotangents` the gradients too."""
        with self.program.running():
            subject = Subject(self.program, self.precision, values)
            found = {self.names.get(y.name, y.name): y for y in subject.outputs}
            if cotangents:
                weights = np.concatenate([flat(cotangents[name]) for name in found])
                for index, gradient in subject.pull(weights).items():
                    leaf = self.program.inputs[index]
                    found[f"gradient of {leaf.name}"] = replace(leaf, values=unflat(gradient, leaf.values))
        return found

    def attempt(self, like: Mapping[str, Leaf], outputs: Sequence[str], values: Sequence[Array]) -> list[Array]:
        """`results` at the inputs and then the cotangents in `values`, or NaN if the function rejects those."""
        split = len(self.program.inputs)
        try:
            found = self.results(dict(zip(outputs, values[split:], strict=True)), values[:split])
            return [found[name].values.reshape(leaf.values.shape) for name, leaf in like.items()]
        except Exception:
            return [np.full_like(leaf.values, np.nan) for leaf in like.values()]
