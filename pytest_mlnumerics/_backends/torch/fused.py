"""Replays the fused operators inside which a kernel rounds, or whose random draws must be kept."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from ..._core.dtypes import FLOAT32, FLOAT64
from ..._core.exceptions import call_user
from ..operators import ADDITIONS, FUSED_ATTENTION, GELUS, NORM_BACKWARD, SOFTMAX_BACKWARD, SOFTMAXES, Family
from ..rounding import Role, Site, is_mask_value, noise_of
from .modes import each_operator
from .rounder import TorchRounder
from .steps import Call, family, mapped, name_of


def dropout(mask: torch.Tensor, x: torch.Tensor, dropped: float, is_training: bool | None) -> list[torch.Tensor]:
    mask = mask.to(x.device, copy=True)
    if is_training is False:
        return [x.clone(), mask]
    scale = 1 / (1 - dropped) if dropped < 1 else 0
    if x.device.type == "cpu":  # whose kernel rounds the scale to the dtype of `x`
        return [x * (mask.to(x.dtype) * scale), mask]
    return [x * mask * scale, mask]


def with_hidden_error(name: str, args: Sequence[Any], result: Any, rounder: TorchRounder, site: Site) -> Any:
    """An operator's result, with the error that a kernel for it may have beside its last rounding."""
    if name in ADDITIONS and _cancels_everywhere(result, args[0]):
        # That hides all the rounding before it, where a fused kernel is left with a residue.
        return rounder.moved(args[0], site._replace(role=Role.TERM)) - args[0] + result
    if name not in (*GELUS, *SOFTMAXES, SOFTMAX_BACKWARD) or not result.numel():
        return result
    accumulator = 2 * rounder.rounding.noise(site._replace(role=Role.TERM))
    if name in GELUS:
        # `1 + erf` cancels in the tail, and a polynomial for erf errs alike at nearby values. The first argument is its
        # factor, forward and backward.
        error = rounder.uniform(result) + rounder.uniform(result.new_zeros(()))
        return result + args[0] * error * (accumulator / 2)
    if not result.ndim:
        return result
    if name == SOFTMAX_BACKWARD:
        return result + args[1] * _error_of_row_sum(args[0], args[1], args[2], accumulator, rounder, site)
    if result.shape[args[1]] == 1:
        return result

    # A kernel may round the logsumexp that it subtracts.
    total = args[0].logsumexp(args[1], True).nan_to_num(0, 0, 0)
    total = total.masked_fill(is_mask_value(total, site), 0)
    shift = total * rounder.uniform(total) * max(accumulator, noise_of(rounder.rounding.precision or FLOAT64))
    return result + shift if name == "_log_softmax" else (result * shift.exp()).clamp(max=1)


def _cancels_everywhere(total: torch.Tensor, term: Any) -> bool:
    if total.dtype != getattr(term, "dtype", None) or not total.numel():
        return False
    return not total[(0,) * total.ndim] and not total.any()  # the first element nearly always settles it


def _error_of_row_sum(
    incoming: torch.Tensor, weights: torch.Tensor, axis: int, accumulator: float, rounder: TorchRounder, site: Site
) -> torch.Tensor:
    """A fused attention takes the sum that softmax's backward pass subtracts from its own rounded output.

    In that sum, terms of the size of the incoming gradient may have cancelled. With one key the output is exact.
    """
    rows = incoming.square().mean(axis, True)
    terms = (rows.maximum(rows.nanmedian() * (rows > 0)) * weights.square().sum(axis, True)).sqrt()
    # It also computes the scores anew, with other rounding. Their size is about half the range of the logarithms.
    scores = -weights.log().nan_to_num(0, 0, 0).amin(axis, True) / 2
    output = rounder.rounding.noise(site._replace(role=Role.INNER)) if incoming.shape[axis] > 1 else accumulator
    return terms * rounder.uniform(terms) * (accumulator / 4 * scores).clamp(min=output)


@functools.cache
def has_shared_means(op: Any) -> bool:
    """A norm's backward pass subtracts means from a whole row, so their rounding does not average out."""
    return bool(NORM_BACKWARD.fullmatch(name_of(op))) and op in decomposition_table


def step_by_step(op: Any, args: Any, kwargs: Any, rounder: TorchRounder, site: Site) -> Any:
    """By torch's decomposition, with each sum rounded as a kernel's accumulator is."""
    inside = site._replace(dtype=site.dtype.in_precision(FLOAT32))

    def operator(inner: Any, args: Any, kwargs: Any) -> Any:
        if inner.is_view or inner._schema.is_mutable or family(inner) is not Family.SUMS:
            return call_user(inner, *args, **kwargs)
        terms = _each_tensor(lambda x: rounder.moved(x, inside._replace(role=Role.TERM)), args)
        return _each_tensor(lambda y: rounder.result(Family.SUMS, y, inside), call_user(inner, *terms, **kwargs))

    with each_operator(operator):
        return call_user(decomposition_table[op], *args, **kwargs)


def _each_tensor(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return mapped(lambda x: change(x) if isinstance(x, torch.Tensor) else x, tree)


def is_attention(name: str) -> bool:
    return bool(FUSED_ATTENTION.fullmatch(name))


def attention(step: Call, given: Mapping[str, Any], rounder: TorchRounder | None, site: Site) -> list[Any]:
    """Any of torch's fused attentions or their backward passes, as the plain formula. Most have no float64 kernel."""
    formula = _Attention(given, rounder, site)
    if step.name.endswith("backward"):
        return formula.backward(given.get("grad_out", given.get("grad_out_")), given["out"], given["logsumexp"], step)

    output, logsumexp = formula.forward()
    results: list[Any] = [output, None]
    if (place := step.results[1]) is not None and all(place.shape):  # a kernel may pad it
        results[1] = logsumexp.new_zeros(place.shape)
        _by_query(results[1], output)[...] = logsumexp
    return results + [None] * (len(step.results) - 2)


class _Attention:
    def __init__(self, given: Mapping[str, Any], rounder: TorchRounder | None, site: Site) -> None:
        self._rounder, self._site = rounder, site
        self._query = given["query"]
        self._groups = self._query.shape[-3] // given["key"].shape[-3]
        self._key, self._value = (given[name].repeat_interleave(self._groups, -3) for name in ("key", "value"))
        self._scale = self._query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
        self._bias = given.get("attn_mask", given.get("attn_bias"))
        self._is_causal = given.get("is_causal", False)

    def forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        scores = self._scores()
        logsumexp = scores.logsumexp(-1, True)
        logsumexp = logsumexp.masked_fill(logsumexp == -math.inf, 0)  # a row without keys gives zeros
        weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, True), 0)
        return self._product(self._inner(weights), self._value), logsumexp

    def backward(self, incoming: torch.Tensor, output: torch.Tensor, logsumexp: torch.Tensor, step: Call) -> list[Any]:
        weights = (self._scores() - _by_query(logsumexp, output)).exp()  # which may cover another call's keys too
        of_weights = self._inner(self._product(incoming, self._value.mT))
        row_sums = self._product(incoming[..., None, :], output[..., None])[..., 0]
        of_scores = self._inner(weights * (of_weights - row_sums))

        of_query = self._product(of_scores, self._key) * self._scale
        of_key = self._product(of_scores.mT, self._query) * self._scale
        of_value = self._product(self._inner(weights).mT, incoming)
        gradients = [of_query, *(x.unflatten(-3, (-1, self._groups)).sum(-3) for x in (of_key, of_value))]
        of_bias = [of_scores.sum_to_size(place.shape) if place else None for place in step.results[3:]]
        return gradients + of_bias

    def _scores(self) -> torch.Tensor:
        scores: torch.Tensor = self._product(self._query, self._key.mT)
        if self._rounder is not None:  # with draws that start anew, so that both passes round the scores alike
            scores = TorchRounder(self._rounder.rounding).rounded(scores, self._site._replace(role=Role.INNER))
        scores = scores.mul(self._scale)
        if self._bias is not None:
            scores = scores.add(self._bias)
        if self._is_causal:
            is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
            scores = scores.masked_fill(is_future, -math.inf)
        return scores

    def _product(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if self._rounder is not None:
            sites = [self._site] * 2
            left, right = self._rounder.with_noise_in_operands(Family.MULTIPLIES, (left, right), sites, self._site)
        return left @ right

    def _inner(self, values: torch.Tensor) -> torch.Tensor:
        return self._rounder.rounded(values, self._site._replace(role=Role.INNER)) if self._rounder else values


def _by_query(logsumexp: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """A view with one column for each row of the output."""
    return logsumexp.view(*output.shape[:-2], -1)[..., : output.shape[-2], None]
