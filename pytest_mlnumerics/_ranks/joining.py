"""Makes one result of those of all ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from array_api_compat import array_namespace

from .._backends import output_trees, owner, trees
from .._compare.engine import compare
from .._compare.options import make_options
from .._compare.report import report
from .._core.scope import Shards
from .._core.trees import Path, render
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
    leaves = [_by_path(reply.result) for reply in replies]
    whole = set[str]().union(*(reply.whole for reply in replies))
    tree = replies[0].result
    if any(own.keys() != leaves[0].keys() for own in leaves):
        tree = _united(dict(enumerate(reply.result for reply in replies)), "output", merges=axes != {"": None})
    paths = [path for path, _ in output_trees.leaves(tree, empty_nodes=True)]
    if unused := sorted(axes.keys() - {prefix for path in paths for prefix in _prefixes(path)}):
        raise ValueError(f"join names output{unused[0]}, which the function does not return")
    shards = {}

    def join(path: Path) -> Any:
        __tracebackhide__ = True
        text = render(path)
        name, by_rank = f"output{text}", {rank: own[text] for rank, own in enumerate(leaves) if text in own}
        parts = list(by_rank.values())
        first = parts[0]
        prefix = next((prefix for prefix in _prefixes(path) if prefix in axes), None)
        if prefix is None:
            raise ValueError(f"join has no entry for {name}; give it an axis, or None if the ranks agree on it")
        if (axis := axes[prefix]) is None or text in whole or not (owner(first) and first.ndim):
            _require_agreement(name, by_rank)
            return first
        if not -first.ndim <= axis < first.ndim:
            raise ValueError(f"join={axis} is no axis of {name}, whose shape is {tuple(first.shape)}")
        axis %= first.ndim
        kinds = [(x.dtype, *x.shape[:axis], *x.shape[axis + 1 :]) if owner(x) else None for x in parts]
        if len(set(kinds)) > 1:
            found = "; ".join(f"rank {rank}: {_kind(x)}" for rank, x in by_rank.items())
            raise AssertionError(f"on_ranks: the parts of {name} cannot be joined along axis {axis}. {found}")
        shards[name] = Shards(
            axis, [by_rank[rank].shape[axis] if rank in by_rank else 0 for rank in range(len(leaves))]
        )
        return array_namespace(first).concat(parts, axis=axis)

    found = {render(path): join(path) for path in paths}
    return output_trees.map(lambda path, _: found[render(path)], tree), shards


def _by_path(tree: Any) -> dict[str, Any]:
    return {render(path): leaf for path, leaf in output_trees.leaves(tree, empty_nodes=True)}


def _prefixes(path: Path) -> list[str]:
    prefixes = [""]
    while path is not None:
        prefixes.append(render(path))
        path = path[0]
    return prefixes


def _united(results: dict[int, Any], name: str, *, merges: bool) -> Any:
    """A tree with the leaves of every rank. Only dicts may differ, and only if they are to be merged."""
    __tracebackhide__ = True
    first_rank, first = next(iter(results.items()))

    def below(key: Any, holders: Iterable[int]) -> Any:
        return _united({rank: results[rank][key] for rank in holders}, f"{name}[{key!r}]", merges=merges)

    if merges and all(isinstance(x, dict) for x in results.values()):
        keys = dict.fromkeys(key for x in results.values() for key in x)
        return {key: below(key, (rank for rank, x in results.items() if key in x)) for key in keys}
    if type(first) in (list, tuple) and all(type(x) is type(first) and len(x) == len(first) for x in results.values()):
        return type(first)(below(index, results) for index in range(len(first)))
    for rank, result in results.items():
        if odd := sorted(_by_path(result).keys() ^ _by_path(first).keys()):
            advice = "" if merges else ". If each rank has its own part, pass join="
            raise AssertionError(f"on_ranks: only one of ranks {first_rank} and {rank} returns {name}{odd[0]}{advice}")
    return first


def _kind(value: Any) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if owner(value) else type(value).__name__


def _require_agreement(name: str, parts: dict[int, Any]) -> None:
    """Up to the default tolerance, since each rank may have computed it for itself."""
    __tracebackhide__ = True
    options, groups = replace(make_options(equal_nan=True), margin=None), list[list[int]]()
    for rank, part in parts.items():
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
