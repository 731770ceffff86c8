"""Checks a loss, which is one number for all sequences of a call.

Each sequence must add its own term, and the loss may be any function of their sum: a mean, its root, its exponential.
Then the gradient at one sequence depends on the others only through that function's slope, which is a common factor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..._core.dtypes import FLOAT32, Array, coarser, widen
from ..._core.findings import Stop, inconclusive, wrong
from ..._core.keys import Key, Kind
from ..._core.messages import Message
from ..._core.tolerances import default_rtol
from ..._judge.compare import compare
from ..._judge.pairs import Agreement, Pair
from ..._report.words.common import Difference, Frame
from ..._report.words.sequences import Cause, Loss, Untestable
from ..._run.leaves import Leaf
from ..._run.runner import execute
from ..._run.runs import Results, Run
from .batch import Batch
from .layouts import LOSS
from .subject import Subject

# What undoes the usual functions of a sum.
_INVERSES: tuple[Callable[[Array], Array], ...] = (np.positive, np.square, np.log)


def check_losses(subject: Subject, batch: Batch, arrangement: Message) -> None:
    __tracebackhide__ = True
    for name in subject.losses:
        _Loss(subject, replace(batch, layouts={name: LOSS}), name, arrangement).check()


def halves_of_rows(batch: Batch) -> list[Array]:
    """Masks over rows and positions. Any two sequences are apart in one of them."""
    rows = np.arange(batch.rows)[:, None]
    bits = range((batch.rows - 1).bit_length())
    return [batch.real & (rows >> bit & 1 == half) for bit in bits for half in (0, 1)]


class _Loss:
    def __init__(self, subject: Subject, batch: Batch, name: str, arrangement: Message) -> None:
        self._subject, self._batch, self._arrangement = subject, batch, arrangement
        self._key, self._dtype = Key(Kind.OUTPUT, name), subject.dtypes[-1]
        self._others = batch.other_values(subject.policy.seed, 1.0)  # larger ones could overflow an exponential
        self._plain = execute(Run(batch, self._dtype), [self._key])

    def check(self) -> None:
        __tracebackhide__ = True
        batch = self._batch
        if not np.isfinite(self._plain[self._key].values).all():
            raise Stop(wrong(Loss.NOT_FINITE(key=self._key, arrangement=self._arrangement), Cause.NAN_FROM_PADDING()))
        if self._value(batch.real) == self._value(batch.real & False):
            raise Stop(inconclusive(Untestable.INDEPENDENT()))
        if not batch.real.all():
            changed = execute(Run(self._changed(~batch.real), self._dtype), [self._key])
            self._require(Pair(self._plain, changed, agreement=Agreement.ELEMENTS), Loss.SEES_PADDING)

        sequences = {leaf.name for leaf in batch.sequences if leaf.checked}
        parameters = sum(leaf.size for leaf in batch.inputs if leaf.checked)
        if self._subject.has_gradients and sequences:
            for changed_part in [*halves_of_rows(batch), *([] if batch.real.all() else [~batch.real])]:
                self._require_a_common_factor(batch.checking(sequences), changed_part)
        elif self._subject.has_gradients and parameters > 3:
            for half in halves_of_rows(batch)[::2]:
                self._require_separate_terms(half)
        else:
            for half in halves_of_rows(batch)[::2]:
                self._require_values_that_add_up(half)

    def _require_a_common_factor(self, batch: Batch, changed: Array) -> None:
        __tracebackhide__ = True
        observed = batch.real & ~changed
        picks = {Key(Kind.GRADIENT, x.name): batch.spread(observed, x) for x in batch.sequences if x.checked}
        before = execute(replace(self._backward(batch), picks=picks), picks)
        after = execute(replace(self._backward(batch.changed(changed, self._others)), picks=picks), picks)

        old, new = _flat(before), _flat(after)
        is_large = np.abs(old) > np.abs(old).mean() / 2
        factor = float(np.median((new[is_large] / old[is_large]).real)) if is_large.any() else 1.0
        # Where the loss is at its minimum, or saturated, the factor is zero and says nothing.
        scaled = _combined(before, [factor if np.isfinite(factor) and factor else 1.0], [before])
        wording = Loss.MIXES if (changed & batch.real).any() else Loss.GRADIENT_SEES_PADDING
        self._require(Pair(scaled, after, agreement=Agreement.ELEMENTS), wording)

    def _require_separate_terms(self, half: Array) -> None:
        """Token ids have no gradient. That of the parameters is a factor times a term for each half.

        So with two sets of ids for each half, any of the four gradients is a combination of the other three.
        """
        __tracebackhide__ = True
        keys = [Key(Kind.GRADIENT, self._batch.inputs[index].name) for index in self._batch.checked]
        first, *others = (execute(self._backward(self._changed(part)), keys) for part in self._four_ways(half))
        columns = np.stack([_flat(each) for each in others], axis=1)
        weights = np.linalg.lstsq(columns, _flat(first), rcond=None)[0]
        self._require(Pair(_combined(first, weights, others), first, agreement=Agreement.ELEMENTS), Loss.MIXES)

    def _require_values_that_add_up(self, half: Array) -> None:
        """Without any gradient, only the usual functions of a sum can be told from a loss that mixes."""
        __tracebackhide__ = True
        values = np.array([self._value(part) for part in self._four_ways(half)])
        dtype = coarser(self._plain[self._key].dtype, self._batch.input_dtype.in_precision(self._dtype))
        dtype = coarser(dtype, self._subject.policy.precision or dtype)
        rtol = max(dtype.eps, default_rtol(dtype.in_precision(FLOAT32)))
        for inverse in _INVERSES:
            sums, reach = inverse(values), np.abs(inverse(values * (1 + rtol)) - inverse(values))
            if abs(sums @ [1, -1, -1, 1]) <= reach.sum():
                return
        raise Stop(wrong(Loss.NO_SUM(key=self._key, arrangement=self._arrangement), Cause.LOSS_THAT_MIXES()))

    def _four_ways(self, half: Array) -> list[Array]:
        """What is changed: nothing, either half, and both."""
        rest = self._batch.real & ~half
        return [(half & first) | (rest & second) for first, second in itertools.product((False, True), repeat=2)]

    def _changed(self, where: Array) -> Batch:
        return self._batch.changed(where, self._others)

    def _value(self, changed: Array) -> float:
        return float(execute(Run(self._changed(changed), self._dtype), [self._key])[self._key].values.real.item())

    def _backward(self, batch: Batch) -> Run:
        loss = self._plain[self._key]
        return Run(batch, self._dtype).with_cotangents({loss.name: replace(loss, data=np.ones_like(loss.values))})

    def _require(self, pair: Pair, wording: Loss) -> None:
        __tracebackhide__ = True
        report = compare(pair, self._subject.policy)
        self._subject.report.skips += report.skips
        if (failure := report.failure) is None:
            return
        if not failure.is_wrong or failure.measurement is None:
            raise Stop(inconclusive(Frame.OF_RESULT(key=failure.key, problem=failure.problem)))
        if self._subject.is_random:
            raise Stop(inconclusive(Untestable.RANDOM()))
        worst = Difference.WORST_VALUE(key=failure.key, worst=failure.measurement.worst_element())
        cause = Cause.LOSS_THAT_MIXES() if wording is Loss.MIXES else Cause.LOSS_OVER_PADDING()
        raise Stop(wrong(wording(key=self._key, arrangement=self._arrangement), worst, cause, key=self._key))


def _flat(gradients: Mapping[Key, Leaf]) -> Array:
    values: Array = np.concatenate([widen(leaf.values).reshape(-1) for leaf in gradients.values()])
    return np.where(np.isfinite(values), values, 0)


def _combined(like: Results, weights: Sequence[float] | Array, terms: Sequence[Results]) -> Results:
    leaves = {}
    for key, leaf in like.items():
        total = sum(weight * widen(term[key].values) for weight, term in zip(weights, terms, strict=True))
        leaves[key] = replace(leaf, data=leaf.dtype.store(np.asarray(total))).beside(leaf)
    return like.holding(leaves)
