"""Makes one result of those of all ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from array_api_compat import array_namespace

from .._backends import output_trees, owner, trees
from .._compare.engine import compare
from .._compare.options import make_options
from .._compare.report import report
from .._core.scope import Shards
from .._core.trees import render
from .messages import Reply
from .running import named


def join_axes(join: Any) -> dict[str, int | None]:
    """By the path of the result, or of the part of it, that each is for."""
    axes = {render(path): axis for path, axis in trees.leaves(join)}
    if any(axis is not None and type(axis) is not int for axis in axes.values()):
        raise TypeError(f"join must be an axis or None, or a tree of those, not {join!r}")
    return axes


def joined(replies: Sequence[Reply], axes: dict[str, int | None]) -> tuple[Any, dict[str, Shards]]:
    """The result, and how each output that was concatenated is made up."""
    __tracebackhide__ = True
    leaves = [{render(path): leaf for path, leaf in output_trees.leaves(x.result, empty_nodes=True)} for x in replies]
    for rank, own in enumerate(leaves):
        if odd := sorted(own.keys() ^ leaves[0].keys()):
            raise AssertionError(f"on_ranks: only one of ranks 0 and {rank} returns output{odd[0]}")
    if unused := [prefix for prefix in axes if not any(_is_below(path, prefix) for path in leaves[0])]:
        raise ValueError(f"join names output{unused[0]}, which the function does not return")
    shards = {}

    def join(text: str, first: Any) -> Any:
        __tracebackhide__ = True
        name, parts = f"output{text}", [own[text] for own in leaves]
        prefix = next((prefix for prefix in axes if _is_below(text, prefix)), None)
        if prefix is None:
            raise ValueError(f"join has no entry for {name}; give it an axis, or None if the ranks agree on it")
        if (axis := axes[prefix]) is None or text in replies[0].whole or not (owner(first) and first.ndim):
            _require_agreement(name, parts)
            return first
        if not -first.ndim <= axis < first.ndim:
            raise ValueError(f"join={axis} is no axis of {name}, whose shape is {tuple(first.shape)}")
        axis %= first.ndim
        kinds = [(x.dtype, *x.shape[:axis], *x.shape[axis + 1 :]) if owner(x) else None for x in parts]
        if len(set(kinds)) > 1:
            found = "; ".join(f"rank {rank}: {_kind(x)}" for rank, x in enumerate(parts))
            raise AssertionError(f"on_ranks: the parts of {name} cannot be joined along axis {axis}. {found}")
        shards[name] = Shards(axis, [x.shape[axis] for x in parts])
        return array_namespace(first).concat(parts, axis=axis)

    found = dict(zip(leaves[0], map(join, leaves[0], leaves[0].values()), strict=True))
    return output_trees.map(lambda path, _: found[render(path)], replies[0].result), shards


def _kind(value: Any) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if owner(value) else type(value).__name__


def _is_below(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith((f"{prefix}.", f"{prefix}["))


def _require_agreement(name: str, parts: Sequence[Any]) -> None:
    """Up to the default tolerance, since each rank may have computed it for itself."""
    __tracebackhide__ = True
    options, groups = replace(make_options(equal_nan=True), margin=None), list[list[int]]()
    for rank, part in enumerate(parts):
        alike = (group for group in groups if not compare(part, parts[group[0]], options).mismatches)
        if group := next(alike, None):
            group.append(rank)
        else:
            groups.append([rank])
    if len(groups) > 1:
        most, *others = sorted(groups, key=len, reverse=True)
        odd = [rank for group in others for rank in group]
        details = report(compare(parts[odd[0]], parts[most[0]], options))
        raise AssertionError(
            f"on_ranks: {name} on {named(odd)} differs from that on {named(most)}. Is a reduction missing?"
            f" If each rank has its own part, pass join=.\n{details}"
        )
