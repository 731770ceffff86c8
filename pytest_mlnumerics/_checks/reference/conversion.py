"""`parameters=`: a reference that computes its parameters from f's, so that gradients flow back to those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._core.exceptions import call_user
from ..._run.leaves import Leaf
from ..._run.program import Bound, Program


@dataclass(frozen=True, eq=False)
class Converted(Program):
    """Its inputs are f's parameters, and then the other inputs of the reference."""

    inner: Program = field(kw_only=True)
    convert: Callable[[dict[str, Any]], Mapping[str, Any]] = field(kw_only=True)

    @classmethod
    def of(cls, reference: Program, ours: Program, convert: Any) -> Converted:
        theirs, own = ([x for x in side.inputs if x.role == "parameter"] for side in (reference, ours))
        if not theirs or not own:
            raise ValueError("parameters= needs modules with parameters on both sides")
        backend, device = theirs[0].backend, theirs[0].device
        moved = (Leaf(x.name, x.values, x.dtype, backend, device, role="parameter", checked=x.checked) for x in own)
        inputs = (*moved, *(x for x in reference.inputs if x not in theirs))
        return cls(**reference.parts(inputs=inputs), inner=reference, convert=convert)

    def bind(self, arrays: Sequence[Any], *, writable: bool = True) -> Bound:
        array_of = dict(zip((leaf.name for leaf in self.leaves), arrays, strict=True))
        ours = {_name(leaf): array_of[leaf.name] for leaf in self.inputs if leaf.role == "parameter"}
        converted = call_user(self.convert, ours)
        if not isinstance(converted, Mapping):
            raise TypeError(
                f"parameters= must return a dict of the reference's parameters, not {type(converted).__name__}"
            )

        theirs = [leaf for leaf in self.inner.inputs if leaf.role == "parameter"]
        for leaf in theirs:
            array_of[leaf.name] = converted.get(_name(leaf))
            shape = getattr(array_of[leaf.name], "shape", None)
            if shape is None or tuple(shape) != leaf.shape:
                raise ValueError(
                    f"parameters= must give the reference's {_name(leaf)!r} of shape {leaf.shape}, and gives"
                    f" {'none' if shape is None else tuple(shape)}. It has: {', '.join(map(_name, theirs))}"
                )
        bound = self.inner.bind([array_of[leaf.name] for leaf in self.inner.leaves], writable=writable)
        names = {leaf.name for leaf in theirs}
        return bound._replace(arrays=lambda: {name: x for name, x in bound.arrays().items() if name not in names})


def _name(parameter: Leaf) -> str:
    return parameter.name.removeprefix("parameter ")
