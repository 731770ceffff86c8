"""Judges a suite's own assertion, whose rule is unknown, by calling it again with wrong results."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _backends
from .._backends import owner, trees
from .._compare.elements import Rule
from .._compare.margin import Margin
from .._compare.scale import largest_magnitude
from .._core.audit_limits import LOOSE_ERROR
from .._core.dtypes import coarser
from .._core.tolerances import Tolerance

_EXPECTED = re.compile("ref|exp|desired|want|target|gold|base|tru", re.IGNORECASE)
_MOST_PROBED = 8  # leaves of a tree, each of which takes two calls. The smallest are the likeliest to hide


def measure_helper(
    helper: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> Margin | None:
    """For a call that passed and gave `result`. None if it does not compare two sets of floating arrays."""
    try:
        with np.errstate(all="ignore"):
            return _measure(helper, args, kwargs, result)
    except Exception:
        return None


def _measure(helper: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Margin | None:
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    holders = [key for key, value in given.items() if any(map(_is_floating, _leaves(value)))][:2]
    if len(holders) < 2:
        return None
    names = dict(enumerate(inspect.signature(helper).parameters))
    # The result under test comes first, unless its parameter's name says that this is the reference.
    actual, expected = sorted(holders, key=lambda key: bool(_EXPECTED.match(str(names.get(key, key)))))
    margin, sizes = Margin(arrays=1), {}
    for number, (left, right) in enumerate(zip(_leaves(given[actual]), _leaves(given[expected]), strict=True)):
        if _is_floating(left) and (backend := owner(left)) and (other := owner(right)):
            views = backend.view(left), other.view(right)
            if views[0].shape != views[1].shape:
                return None
            if 0 not in views[1].shape:
                rule = Rule(coarser(views[0].dtype, views[1].dtype), Tolerance(0.0, 0.0), 0.0, None, True)
                margin.add(*views, rule, True)
                sizes[number] = largest_magnitude(views[1]) if views[1].dtype.inexact else 1.0

    def passes(number: int, factor: float) -> bool:
        # Every array is a copy, since the helper may write to them.
        changed = {
            key: _scaled(value, {number: factor} if key == actual else {}) if key in holders else value
            for key, value in given.items()
        }
        return _passes(helper, [changed[i] for i in range(len(args))], {key: changed[key] for key in kwargs}, result)

    smallest = sorted(filter(sizes.get, sizes), key=sizes.__getitem__)[:_MOST_PROBED]
    margin.used, margin.tolerance = 0.0, ""
    margin.zeros_pass = any(passes(number, 0) for number in smallest)
    margin.loose_error_passes = margin.zeros_pass or any(passes(number, 1 + LOOSE_ERROR) for number in smallest)
    return margin


def _passes(helper: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], result: Any) -> bool:
    """Whatever the helper prints, logs, warns of or draws, the test does not see."""
    with contextlib.ExitStack() as quiet:
        for name in _backends.loaded():
            quiet.callback(_backends.state(name).randomness().rewind)
        quiet.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        quiet.enter_context(contextlib.redirect_stdout(io.StringIO()))
        quiet.enter_context(contextlib.redirect_stderr(io.StringIO()))
        quiet.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        try:
            return is_rejection(result) or not is_rejection(helper(*args, **kwargs))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # pytest.fail is no Exception
            return False


def is_rejection(result: Any) -> bool:
    """A helper may return its verdict instead of raising."""
    is_flag = isinstance(result, bool) or (
        owner(result) is not None and result.shape == () and "bool" in str(result.dtype)
    )
    return is_flag and not result


def _leaves(value: Any) -> list[Any]:
    return [leaf for _, leaf in _backends.argument_trees.leaves(value)]


def _is_floating(leaf: Any) -> bool:
    dtype = backend.describe(leaf)[0] if (backend := owner(leaf)) else None
    return dtype is not None and dtype.inexact


def _scaled(value: Any, factors: dict[int, float]) -> Any:
    """`factors` are by a leaf's place among `_leaves`."""
    by_id = {id(leaf): factors[number] for number, leaf in enumerate(_leaves(value)) if number in factors}
    return trees.map(lambda _, leaf: leaf * by_id.get(id(leaf), 1) if _is_floating(leaf) else leaf, value)
