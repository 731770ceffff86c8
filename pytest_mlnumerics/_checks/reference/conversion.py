"""`parameters=`: a reference that computes its parameters from f's, so that gradients flow back to those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._core.exceptions import call_user
from ..._execution.leaves import Leaf
from ..._execution.program import Bound, Program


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
        given = dict(zip((leaf.name for leaf in self.leaves), arrays, strict=True))
        found = call_user(self.convert, {_name(x): given[x.name] for x in self.inputs if x.role == "parameter"})
        if not isinstance(found, Mapping):
            raise TypeError(f"parameters= must return a dict of the reference's parameters, not {type(found).__name__}")
        theirs = [x for x in self.inner.inputs if x.role == "parameter"]
        for leaf in theirs:
            if (shape := getattr(found.get(_name(leaf)), "shape", None)) is None or tuple(shape) != leaf.values.shape:
                raise ValueError(
                    f"parameters= must give the reference's {_name(leaf)!r} of shape {leaf.values.shape}, and gives"
                    f" {'none' if shape is None else tuple(shape)}. It has: {', '.join(map(_name, theirs))}"
                )
        bound = self.inner.bind(
            [found[_name(x)] if x in theirs else given[x.name] for x in self.inner.leaves], writable=writable
        )
        names = {x.name for x in theirs}
        return bound._replace(arrays=lambda: {name: x for name, x in bound.arrays().items() if name not in names})


def _name(parameter: Leaf) -> str:
    return parameter.name.removeprefix("parameter ")
