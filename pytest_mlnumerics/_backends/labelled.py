"""Opens pandas and xarray objects: their values are arrays, and their labels one exact leaf. Neither is imported."""

from __future__ import annotations

import collections
import hashlib
import sys
from typing import Any, NoReturn

import numpy as np

from .._core.trees import ATTRIBUTE, ITEM, LABELLED, Node


class Labels(str):
    """The labels along each axis. As a string it is their digest, which a golden file can hold."""

    axes: dict[str, list[Any]]

    @classmethod
    def of(cls, axes: dict[str, list[Any]]) -> Labels:
        labels = cls(f"labels with digest {hashlib.sha256(repr(sorted(axes.items())).encode()).hexdigest()[:32]}")
        labels.axes = axes
        return labels

    def difference(self, other: str) -> str:
        for axis in {**self.axes, **other.axes} if isinstance(other, Labels) else ():
            ours, theirs = (side.axes.get(axis) for side in (self, other) if isinstance(side, Labels))
            if ours is None or theirs is None:
                return f"only one has {axis}"
            for position, (left, right) in enumerate(zip(ours, theirs, strict=False)):
                if repr(left) != repr(right):
                    return f"{axis} differ at position {position}: {left!r} and {right!r}"
            if len(ours) != len(theirs):
                return f"{axis} differ in number: {len(ours):,} and {len(theirs):,}"
        return "the labels differ"


class _LabelsKey:
    """Equal to no column's name."""

    def __repr__(self) -> str:
        return "labels"


_LABELS = _LabelsKey()


def is_labelled(value: Any) -> bool:
    kinds = (("pandas", "Index Series DataFrame"), ("xarray", "DataArray Variable Dataset"))
    return any(
        isinstance(value, getattr(library, name))
        for module, names in kinds
        if (library := sys.modules.get(module))
        for name in names.split()
    )


def open_labelled(value: Any) -> Node | None:
    if pandas := sys.modules.get("pandas"):
        if isinstance(value, pandas.Index):
            return _node({"labels": Labels.of({"index labels": value.tolist()})}, ATTRIBUTE)
        if isinstance(value, pandas.Series):
            return _node(
                {"index": Labels.of({"index labels": value.index.tolist()}), "values": _column(value)}, ATTRIBUTE
            )
        if isinstance(value, pandas.DataFrame):
            seen: collections.Counter[Any] = collections.Counter()
            columns: dict[Any, Any] = {_LABELS: Labels.of({"index labels": value.index.tolist()})}
            for name, column in value.items():
                columns[(name, seen[name]) if seen[name] else name] = _column(column)
                seen[name] += 1
            return _node(columns)
    if xarray := sys.modules.get("xarray"):
        if isinstance(value, xarray.DataArray | xarray.Variable):
            axes = {"dimensions": list(value.dims), **_coordinates(value)}
            return _node({"coords": Labels.of(axes), "values": value.to_numpy()}, ATTRIBUTE)
        if isinstance(value, xarray.Dataset):
            variables = {name: array.variable for name, array in value.data_vars.items()}
            return _node({_LABELS: Labels.of(_coordinates(value)), **variables})
    return None


def _node(children: dict[Any, Any], step: str = ITEM) -> Node:
    def rebuild(_: list[Any]) -> NoReturn:
        raise TypeError("a pandas or xarray object cannot be rebuilt from other arrays; use its values")

    return Node(LABELLED, children, rebuild, step)


def _coordinates(value: Any) -> dict[str, list[Any]]:
    coordinates = getattr(value, "coords", {})
    return {f"the coordinates {name!r} over {x.dims}": x.to_numpy().ravel().tolist() for name, x in coordinates.items()}


def _column(column: Any) -> Any:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufc":
        return column.to_numpy()
    held = getattr(column.dtype, "numpy_dtype", None)
    if held is not None and held.kind in "biuf":  # numbers that may be missing
        return np.ma.MaskedArray(column.to_numpy(held, na_value=held.type(0)), column.isna().to_numpy())
    return [None if missing else item for item, missing in zip(column.tolist(), column.isna().tolist(), strict=True)]
