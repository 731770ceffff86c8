"""`parameters=`: a reference that computes its parameters from f's, so that gradients flow back to those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..._core.exceptions import call_user
from ..._run.leaves import Leaf, selected
from ..._run.program import Bound, Program
from ..._run.runs import Results
from .pairing import Pairing

_CONVERTED = ("parameter", "buffer")
_ONLY_CONVERTED = "converted "  # before the name of a buffer of f whose final value is not compared


@dataclass(frozen=True, eq=False)
class Converted(Program):
    """Its inputs are f's parameters and buffers, and then the inputs of the reference that those do not replace."""

    inner: Program = field(kw_only=True)
    convert: Callable[[dict[str, Any]], Mapping[str, Any]] = field(kw_only=True)
    sources: Mapping[str, str] = field(kw_only=True)  # the inputs that `convert` takes, by its names for them
    targets: tuple[Leaf, ...] = field(kw_only=True)  # the inputs of the reference that it gives
    partners: Mapping[str, str] = field(kw_only=True)  # f's name for each buffer of the reference that is compared

    @classmethod
    def of(cls, reference: Program, f: Results, pairing: Pairing) -> Converted:
        assert pairing.parameters is not None
        theirs, own = ([x for x in side.inputs if x.role in _CONVERTED] for side in (reference, f.run.program))
        if not theirs or not own:
            raise ValueError("parameters= needs modules with parameters on both sides")
        backend, device = theirs[0].backend, theirs[0].device
        moved = [Leaf(x.name, x.values, x.dtype, backend, device, role=x.role, checked=x.checked) for x in own]

        given = {_name(x): x.array(backend, x.values) for x in moved}
        converted = _converted(pairing.parameters, given)
        targets = tuple(x for x in theirs if x.role == "parameter" or _name(x) in converted)
        passed_on = {id(given[_name(x)]): x.name for x in moved if x.role == "buffer"}
        origins = {x.name: passed_on.get(id(converted[_name(x)])) for x in targets if x.role == "buffer"}
        partners = {target: origin for target, origin in origins.items() if origin}
        lost = [x.name for x in moved if x.role == "buffer" and x.name in f.written and x.name not in partners.values()]
        if lost and len(partners) < len(origins):
            raise ValueError(f"f writes its {lost[0]}, which can be compared only if parameters= passes it on as it is")
        if pairing.mutates is not None:
            named = selected("mutates", pairing.mutates, [x.name for x in f.run.program.leaves])
            partners = {target: origin for target, origin in partners.items() if origin in named} or partners

        sources = {
            _name(x): x.name if x.role == "parameter" or x.name in partners.values() else _ONLY_CONVERTED + x.name
            for x in moved
        }
        inputs = (
            *(replace(x, name=sources[_name(x)]) for x in moved),
            *(x for x in reference.inputs if x not in targets),
        )
        parts = reference.parts(inputs=inputs, sources=sources, targets=targets, partners=partners)
        return cls(**parts, inner=reference, convert=pairing.parameters)

    def bind(self, arrays: Sequence[Any], *, writable: bool = True) -> Bound:
        array_of = dict(zip((leaf.name for leaf in self.leaves), arrays, strict=True))
        converted = _converted(self.convert, {short: array_of[name] for short, name in self.sources.items()})
        for leaf in self.targets:
            array_of[leaf.name] = converted.get(_name(leaf))
            shape = getattr(array_of[leaf.name], "shape", None)
            if shape is None or tuple(shape) != leaf.shape:
                raise ValueError(
                    f"parameters= must give the reference's {_name(leaf)!r} of shape {leaf.shape}, and gives"
                    f" {'none' if shape is None else tuple(shape)}. It has: {', '.join(map(_name, self.targets))}"
                )
        bound = self.inner.bind([array_of[leaf.name] for leaf in self.inner.leaves], writable=writable)
        hidden = {leaf.name for leaf in self.targets} - self.partners.keys()

        def read() -> dict[str, Any]:
            return {self.partners.get(name, name): x for name, x in bound.arrays().items() if name not in hidden}

        return bound._replace(arrays=read)


def _converted(convert: Callable[..., Any], ours: dict[str, Any]) -> Mapping[str, Any]:
    converted = call_user(convert, dict(ours))
    if not isinstance(converted, Mapping):
        raise TypeError(f"parameters= must return a dict of the reference's parameters, not {type(converted).__name__}")
    return converted


def _name(leaf: Leaf) -> str:
    return leaf.name.removeprefix(f"{leaf.role} ")
