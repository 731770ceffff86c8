"""Cuts the rows of a batch to different lengths, for `check_padding` and `check_packing`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..._core.findings import Finding
from ..._core.messages import Message
from ..._report.words.sequences import Place
from .batch import Batch
from .differences import has_wrong_nan


def ragged(batch: Batch, lengths: Sequence[int], rows: int) -> Batch:
    """With the real positions of each row at its start."""
    batch = batch.with_rows(np.resize(np.arange(batch.rows), rows))
    return replace(batch, real=np.arange(batch.length) < np.resize(lengths, rows)[:, None])


def with_usual_lengths(batch: Batch) -> Batch:
    """There are only four lengths, which repeat, since JAX compiles for each."""
    full = batch.length
    lengths = [_odd_half(full), 1, full, full - 1]
    return ragged(batch, lengths, max(batch.rows, len(lengths)))


def with_equal_lengths(batch: Batch, *, is_full: bool = False) -> Batch:
    """For these, code may take a shorter path, such as a reshape or a kernel without a mask."""
    return ragged(batch, [batch.length if is_full else _odd_half(batch.length)], max(batch.rows, 2))


def _odd_half(length: int) -> int:
    return min((length // 2) | 1, length - 1)


def affected_result(batch: Batch, finding: Finding, position: int) -> Message | str:
    """What sees too much: a position, or a pooled output as a whole."""
    assert finding.key is not None
    return finding.key.name if batch.is_pooled(finding.key.name) else Place.POSITION(position=position)


def without_rows(finding: Finding) -> Message:
    """The headline for a wrong result that has no rows, such as a parameter's gradient."""
    wording = Place.NOT_FINITE if has_wrong_nan(finding) else Place.WRONG
    return wording(key=finding.key)
