"""Compares a tree with the one that an earlier run stored."""

from __future__ import annotations

import operator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .._backends import owner, trees
from .._backends.labelled import Labels
from .._core.trees import Walker, render, type_name
from .._core.under_hypothesis import in_example
from . import golden_file
from .assertions import run_comparison
from .engine import Mismatch, compare
from .ignoring import Ignored
from .options import options_from_keywords
from .report import report


def check_golden(tree: Any, file: Path, closeness: dict[str, Any], *, update: bool) -> bytes | None:
    """Return the file's new content, if it is to be updated and no longer matches."""
    __tracebackhide__ = True
    if in_example():
        raise ValueError(
            "assert_golden cannot run under @given: each example has other inputs, and a golden file holds one result."
            " Use fixed inputs, or check_reference"
        )
    ignored = Ignored(closeness.get("ignore") or ())
    options, err_msg = options_from_keywords({k: v for k, v in closeness.items() if k != "ignore"})
    stored = golden_file.read(file) if file.exists() else None
    if stored is None and not update:
        raise AssertionError(f"there is no golden file {file}; run pytest with --mlnumerics-update to write it")
    leaves, on_devices = _flatten(tree, trees, ignored)
    ours = leaves | on_devices
    if stored is not None and _has_labels_as_keys(leaves, stored):
        ours = operator.or_(*_flatten(tree, trees.without_labels(), ignored))
    ignored.require_matches([*ours, *(stored or ())])
    if stored is not None:
        expected = {path: leaf for path, leaf in stored.items() if not ignored(path)}
        if not (comparison := run_comparison("assert_golden", ours, expected, options)).mismatches:
            return None
    if update:  # the tree must match itself, which a NaN does not
        comparison = compare(leaves | on_devices, leaves, replace(options, margin=None))
        if not comparison.mismatches:
            return golden_file.encode(leaves)
    mismatches = tuple(map(_unwrap, comparison.mismatches))
    advice = "not written" if update else "if the change is right, run pytest with --mlnumerics-update"
    raise AssertionError(
        f"{report(comparison._replace(mismatches=mismatches), err_msg)}\ngolden file: {file} ({advice})"
    )


def _unwrap(mismatch: Mismatch) -> Mismatch:
    """The keys of a flattened tree are paths already."""
    return mismatch if mismatch.path is None else mismatch._replace(path=(None, "{}", mismatch.path[2]))


def _has_labels_as_keys(leaves: dict[str, Any], stored: dict[str, Any]) -> bool:
    """A file may hold a table as a mapping from each label to its value."""
    return any(isinstance(leaf, Labels) and path not in stored for path, leaf in leaves.items())


def _flatten(tree: Any, walker: Walker, ignored: Ignored) -> tuple[dict[str, Any], dict[str, Any]]:
    """The leaves on the host by path, and those that lie on another device, whose tolerance may differ."""
    found: dict[str, Any] = {}
    on_devices = {}

    def add(path: str, value: Any) -> None:
        if path in found:
            raise ValueError(f"two leaves have the path {path}; use keys whose repr differs")
        found[path] = value

    for path, leaf in walker.leaves(tree, empty_nodes=True):
        if ignored(where := render(path)):
            continue
        if backend := owner(leaf):
            view = backend.view(leaf)
            add(where, backend.to_numpy(leaf) if view.mask is None else view.data)
            if view.device != "cpu" and view.label is None:
                on_devices[where] = leaf
            if view.mask is not None:
                add(f"{where}.mask", view.mask)
        elif leaf is None or isinstance(leaf, bool | int | float | str):
            add(where, leaf)
        elif isinstance(leaf, complex):
            add(where, np.asarray(leaf))
        elif node := walker.open(leaf):
            add(where, f"<empty {node.kind}>")
        else:
            raise TypeError(
                f"a golden file cannot hold the {type_name(leaf)} at tree{where};"
                " pass arrays, numbers, strings and None"
            )
    return found, on_devices
