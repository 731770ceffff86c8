"""A program in one precision as a source of named results, and two or three of them as an experiment."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._core.dtypes import Array, DType
from .._execution.leaves import Leaf, coarsest
from .._execution.program import Program
from .._execution.runs import Backward, Call, backward, call
from .._numerics.nearby import Input, cotangent
from .sampling import Experiment, Runner

GRADIENT, WRITTEN = "gradient of {}", "{} after the call"
DIFFERENTIATED, STRIDED = "{} when differentiated", "gradient of {}, for a strided cotangent"


@dataclass(frozen=True)
class Wanted:
    """Which results there are, beyond the outputs and a gradient for each checked input."""

    written: Sequence[str] = ()
    # The outputs when differentiated, and the gradients for a strided cotangent, where they differ from the plain.
    differentiated: Sequence[str] = ()
    strided: Sequence[str] = ()


@dataclass(frozen=True)
class Variant:
    """`names` renames the outputs to those of the variant that this one is compared with."""

    program: Program
    precision: DType | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    loss_scale: float = 1.0
    minds_strides: bool = False

    def call(self, values: Sequence[Array] | None = None) -> Call:
        return call(self.program, self.precision, values)

    def backward(
        self,
        cotangents: Mapping[str, Array],
        values: Sequence[Array] | None = None,
        *,
        strided: bool = False,
        known: Mapping[str, Leaf] | None = None,
    ) -> Backward:
        __tracebackhide__ = True
        own = {theirs: ours for ours, theirs in self.names.items()}
        seeds = {
            own.get(name, name): u if self.loss_scale == 1 else u * self.loss_scale for name, u in cotangents.items()
        }
        layout = "transposed" if all(u.ndim > 1 for u in seeds.values()) else "strided"
        found = backward(self.program, seeds, self.precision, values, layout if strided else "contiguous", known)
        if self.loss_scale == 1:
            return found
        unscaled = {n: replace(g, values=g.dtype.store(g.values / self.loss_scale)) for n, g in found.gradients.items()}
        return replace(found, gradients=unscaled)

    def named(
        self,
        wanted: Wanted,
        called: Call | None,
        plain: Backward | None,
        strided: Backward | None = None,
        values: Sequence[Array] | None = None,
    ) -> dict[str, Leaf]:
        """The results of some runs, by the names that reports give them."""
        found = {self.names.get(name, name): y for name, y in (called or plain or _NOTHING).outputs.items()}
        if plain is not None:
            outputs = {self.names.get(name, name): y for name, y in plain.outputs.items()}
            found |= {DIFFERENTIATED.format(name): outputs[name] for name in wanted.differentiated}
        if called is not None and wanted.written:
            moved = (replace(x, values=new) for x, new in zip(self.program.inputs, values or (), strict=False))
            after = {leaf.name: leaf for leaf in (*self.program.leaves, *moved)} | called.written
            found |= {WRITTEN.format(name): after[name] for name in wanted.written}
        if plain is not None:
            found |= {GRADIENT.format(name): replace(g, role="gradient") for name, g in plain.gradients.items()}
            gradients = (strided or plain).gradients
            found |= {STRIDED.format(name): replace(gradients[name], role="gradient") for name in wanted.strided}
        return found

    def results(
        self, wanted: Wanted, cotangents: Mapping[str, Array], values: Sequence[Array] | None = None
    ) -> dict[str, Leaf]:
        needs_call = wanted.written or wanted.differentiated or not cotangents
        called = self.call(values) if needs_call else None
        plain = self.backward(cotangents, values) if cotangents else None
        strided = self.backward(cotangents, values, strided=True) if wanted.strided and self.minds_strides else None
        return self.named(wanted, called, plain, strided, values)


_NOTHING = Backward({}, {}, set(), set())


def cotangents_of(outputs: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """The same each time, and 0 where an output is not finite."""
    rng, found = np.random.default_rng(0), {}
    for name, y in outputs.items():
        values = y.dtype.store(cotangent(rng, y.values))
        values[~np.isfinite(y.values)] = 0
        found[name] = replace(y, values=values, role="seed")
    return found


def experiment(
    ours: Variant,
    truth: Variant,
    baseline: Variant | None,
    wanted: Wanted,
    cotangents: Mapping[str, Leaf],
    eps: float = 0.0,
) -> Experiment:
    """The inputs that both sides share, and the cotangents, move by their own eps or by `eps`."""
    theirs = {leaf.name: leaf for leaf in truth.program.inputs}
    shared = [x for x in ours.program.inputs if x.name in theirs and _are_equal(x.values, theirs[x.name].values)]

    def runner(variant: Variant) -> Runner:
        def run(values: Sequence[Array]) -> dict[str, Leaf]:
            moved = dict(zip((leaf.name for leaf in shared), values, strict=False))
            seeds = dict(zip(cotangents, values[len(shared) :], strict=True))
            return variant.results(wanted, seeds, [moved.get(x.name, x.values) for x in variant.program.inputs])

        return run

    inputs = [Input(x.values, x.dtype, max(x.dtype.eps, eps)) for x in shared]
    inputs += [Input(u.values, u.dtype, max(u.dtype.eps, eps), is_seed=True) for u in cotangents.values()]
    wide = truth.precision or coarsest(truth.program.inputs)
    if baseline is None or baseline.precision is truth.precision:
        return Experiment(inputs, runner(ours), runner(truth), wide, None, baseline is not None)
    return Experiment(inputs, runner(ours), runner(truth), wide, runner(baseline))


def with_loss_scale(variant: Variant, run: Callable[[Variant], Backward], exponent: int) -> tuple[Variant, Backward]:
    """As GradScaler does it: start high, and back off while a gradient overflows."""
    __tracebackhide__ = True
    for power in range(exponent, -exponent // 2 - 1, -2):
        found = run(scaled := replace(variant, loss_scale=2.0**power))
        if all(np.isfinite(leaf.values).all() for leaf in found.gradients.values()):
            break
    return scaled, found


def _are_equal(first: Array, second: Array) -> bool:
    return first is second or np.array_equal(first, second, equal_nan=True)
