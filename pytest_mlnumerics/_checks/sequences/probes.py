"""Measures how the observed results of a batch depend on the changed positions, in outputs and in gradients.

Code without such a path repeats its results bit for bit when those positions change, and gives them a gradient of
exactly zero. Only where that fails, as for an FFT or an expert layer, must the error model tell rounding from a leak.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._core.dtypes import FLOAT32, Array, DType
from ..._core.exceptions import Unsupported, attempt
from ..._core.keys import Key, Kind
from ..._judge.pairs import Agreement, Pair
from ..._run.elements import largest_distance, largest_finite_size, largest_size, picked, same_bits, zeros_like
from ..._run.leaves import Leaf
from ..._run.runner import execute, session
from ..._run.runs import Results, Run
from .batch import Batch

# A gradient under this share of the largest is what a mask of -30 leaves. No float32 result can show it.
NEGLIGIBLE_GRADIENT = FLOAT32.eps**1.5


@dataclass(frozen=True)
class Probe:
    """What is observed must not depend on what is changed."""

    batch: Batch
    others: Mapping[str, Array]  # the values that changed positions get
    cotangents: Mapping[str, Leaf]
    changed: Array  # rows by positions
    observed: Array
    dtype: DType | None = None  # to which the runs are widened

    def at(self, changed: Array, observed: Array) -> Probe:
        shape = self.batch.real.shape
        return replace(self, changed=np.broadcast_to(changed, shape), observed=np.broadcast_to(observed, shape))

    def with_rows(self, rows: Array) -> Probe:
        """Of a batch without padding."""
        cotangents = {}
        for name, leaf in self.cotangents.items():
            by_row = leaf.values.reshape(self.batch.rows, self.batch.length, *leaf.shape[1:])
            cotangents[name] = replace(leaf, data=by_row[rows].reshape(len(rows) * self.batch.length, *leaf.shape[1:]))
        others = {name: values[rows] for name, values in self.others.items()}
        return Probe(
            self.batch.with_rows(rows), others, cotangents, self.changed[rows], self.observed[rows], self.dtype
        )

    def changed_batch(self) -> Batch:
        return self.batch.changed(self.changed, self.others)

    def observing(self) -> dict[str, Leaf]:
        """The cotangents, with zeros for what is not observed."""
        cotangents = {}
        for name, leaf in self.cotangents.items():
            values = leaf.values.copy()
            values[~self.batch.entries(self.observed, name)] = 0
            cotangents[name] = replace(leaf, data=values)
        return cotangents


class InOutputs:
    """The difference between a run with the changed values and one without."""

    def __init__(self) -> None:
        self._plain: Results | None = None

    def sizes(self, probes: Sequence[Probe]) -> list[float]:
        """For each probe, the largest difference, as a share of the largest value. They all have one batch."""
        __tracebackhide__ = True
        pairs = (self.pair(probe) for probe in probes)
        return [max(_distance(pair.expected[key], pair.actual[key]) for key in pair.actual) for pair in pairs]

    def pair(self, probe: Probe) -> Pair:
        """The changed values are the larger, so their run is the noisier, and is the one to sample."""
        __tracebackhide__ = True
        batch, plain = probe.batch, self._plain
        picks = {Key(Kind.OUTPUT, name): batch.entries(probe.observed, name) for name in batch.layouts}
        if plain is None or plain.run.program is not batch or plain.run.dtype is not probe.dtype:
            plain = self._plain = execute(Run(batch, probe.dtype), picks)
        before = plain.holding({key: picked(leaf, picks[key]) for key, leaf in plain.items()})
        after = execute(Run(probe.changed_batch(), probe.dtype, picks=picks), picks)
        return Pair(before, after, agreement=Agreement.LAST_BIT)


class InParameters(InOutputs):
    """Token ids have no gradient. But that of the parameters, for the observed results, must not change with them."""

    def pair(self, probe: Probe) -> Pair:
        __tracebackhide__ = True
        keys = [Key(Kind.GRADIENT, probe.batch.inputs[index].name) for index in probe.batch.checked]
        plain = Run(probe.batch, probe.dtype).with_cotangents(probe.observing())
        after = execute(replace(plain, program=probe.changed_batch()), keys)
        return Pair(execute(plain, keys), after, agreement=Agreement.LAST_BIT)


class InGradients:
    """The gradient of the changed positions, for the observed results."""

    def sizes(self, probes: Sequence[Probe]) -> list[float]:
        """All through one forward pass, unless that has given its saved tensors away, as a compiled one does."""
        __tracebackhide__ = True
        run, sizes = _backward_run(probes[0]), []
        with session(run) as start:
            execution = start(run, keeps_graph=True)
            for probe in probes:
                results = attempt(execution.backward, probe.observing())
                if isinstance(results, Unsupported):
                    results = execute(_backward_run(probe))
                sizes.append(max(_share_at(results[key], mask) for key, mask in _changed_elements(probe).items()))
        return [size if size > NEGLIGIBLE_GRADIENT else 0.0 for size in sizes]

    def pair(self, probe: Probe) -> Pair:
        """Zeros against the gradient. Other rounding leaves a leak as it is, and changes a mere residue."""
        __tracebackhide__ = True
        picks = _changed_elements(probe)
        gradients = execute(replace(_backward_run(probe), picks=picks), picks)
        return Pair(
            gradients.holding({key: zeros_like(leaf) for key, leaf in gradients.items()}),
            gradients,
            agreement=Agreement.ELEMENTS,
        )


def _backward_run(probe: Probe) -> Run:
    batch = probe.batch.checking({leaf.name for leaf in probe.batch.sequences if leaf.checked})
    return Run(batch, probe.dtype).with_cotangents(probe.observing())


def _changed_elements(probe: Probe) -> dict[Key, Array]:
    sequences = [leaf for leaf in probe.batch.sequences if leaf.checked]
    return {Key(Kind.GRADIENT, leaf.name): probe.batch.spread(probe.changed, leaf) for leaf in sequences}


def _share_at(gradient: Leaf, mask: Array) -> float:
    return largest_size(picked(gradient, mask)) / (largest_finite_size(gradient) or 1)


def _distance(after: Leaf, before: Leaf) -> float:
    if same_bits(after, before):
        return 0.0
    return largest_distance(after, before) / (largest_finite_size(before) or 1)
