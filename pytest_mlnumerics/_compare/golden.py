"""Compares a tree with the one that an earlier run stored."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from .._backends import owner, trees
from .._backends.labelled import Labels
from .._core.files import write_whole
from .._core.trees import Walker, render, type_name
from .._core.under_hypothesis import in_example
from . import golden_file
from .assertions import run_comparison
from .engine import Mismatch, options_from_keywords
from .ignoring import Ignored
from .report import report


def golden_path(test_file: Path, test_id: str, name: str | None) -> Path:
    """The hash keeps apart the ids that differ only in case, or in characters that a file name cannot hold."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}; assert_golden takes one tree")
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", f"{test_id} {name or ''}").strip("-")[:80]
    digest = hashlib.sha256(ascii((test_id, name)).encode()).hexdigest()[:10]
    return test_file.parent / "goldens" / test_file.stem / f"{readable}.{digest}.safetensors"


def check_golden(tree: Any, file: Path, closeness: dict[str, Any], *, update: bool) -> bool:
    """Return whether the file was written."""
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
    if stored is not None and not update and _has_labels_as_keys(leaves, stored):
        leaves, on_devices = _flatten(tree, trees.without_labels(), ignored)
    ignored.require_matches([*leaves, *(stored or ())])
    # An update compares the tree with itself, so that it does not store a NaN that could never pass.
    expected = leaves if update or stored is None else {k: v for k, v in stored.items() if not ignored(k)}
    comparison = run_comparison("assert_golden", leaves | on_devices, expected, options)
    if comparison.mismatches:
        mismatches = tuple(map(_unwrap, comparison.mismatches))
        advice = "not written" if update else "if the change is right, run pytest with --mlnumerics-update"
        raise AssertionError(
            f"{report(comparison._replace(mismatches=mismatches), err_msg)}\ngolden file: {file} ({advice})"
        )
    content = golden_file.encode(leaves) if update else b""
    changed = update and (stored is None or content != golden_file.encode(stored))
    if changed:
        write_whole(file, content)
    return changed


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
