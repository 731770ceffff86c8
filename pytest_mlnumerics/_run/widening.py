"""Makes a real run in a wider dtype, for a function that cannot be replayed in one."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from .. import _backends
from .._backends.protocols import Flat
from .._core.dtypes import DType
from .._core.exceptions import Unsupported, attempt
from .._core.keys import Key, Kind
from .._core.messages import Message
from .._report.words.skips import Why
from .elements import largest_distance, largest_finite_size, non_finite_positions
from .leaves import coarsest
from .plan import is_random
from .runner import execute
from .runs import Mode, Results, Run, keyed


def widened(narrow: Results, keys: Collection[Key], dtype: DType) -> Results | Unsupported | Message:
    """Some of a run's results with its inputs in `dtype`, or why it has none."""
    __tracebackhide__ = True
    wide = attempt(execute, replace(narrow.run, dtype=dtype), keys)
    if isinstance(wide, Unsupported):
        return wide
    if any(key not in wide or wide[key].shape != narrow[key].shape for key in keys):
        return Why.OTHER_SHAPES()
    return Why.DRAWS_FOLLOW_DTYPE() if draws_differ(narrow, wide) else wide


def draws_differ(narrow: Results, wide: Results) -> bool:
    """Whether a function draws other random numbers in a wider dtype."""
    program = narrow.run.program
    is_known_to_draw = is_random(program, narrow)
    if not is_known_to_draw and program.framework != "jax":
        return False
    return differ_beyond_rounding(narrow, wide) and (is_known_to_draw or _draws_from_a_key_of_its_own(narrow))


def differ_beyond_rounding(first: Results, second: Results) -> bool:
    """Another dropout mask changes some elements by their own size. The rounding of `first` leaves half the digits."""
    dtype = coarsest(first.run.program.inputs).in_precision(first.run.dtype)
    for key in first.keys() & second.keys():
        one, other = first[key], second[key]
        if one.dtype.inexact and one.shape == other.shape and not non_finite_positions(one).size:
            share = math.sqrt(max(dtype.eps, one.dtype.eps))
            if key.kind is not Kind.CHANGE and largest_distance(one, other) > share * largest_finite_size(other):
                return True
    return False


def _draws_from_a_key_of_its_own(called: Results) -> bool:
    """Only a trace shows that of a JAX function."""
    draws = False

    def tracing(function: Flat, arrays: Sequence[Any]) -> list[Any]:
        nonlocal draws
        draws = _backends.state("jax").draws(function, arrays)
        return function(arrays)

    keys = keyed(Kind.OUTPUT, called.floating_outputs)
    execute(Run(called.run.program, mode=Mode.TRACKED), keys, interpreter=tracing)
    return draws
