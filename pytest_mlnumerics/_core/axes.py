"""Reads a keyword that gives an axis, either for all arguments or for each one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Axes:
    """The value of `axis=`, `batch_axis=` or `split=`. None leaves an argument out."""

    keyword: str
    for_all: int | None = None
    for_each: tuple[int | None, ...] | None = None

    @classmethod
    def of(cls, keyword: str, value: Any) -> Axes:
        is_for_each = isinstance(value, tuple | list)
        entries = tuple(value) if is_for_each else (value,)
        if any(entry is not None and type(entry) is not int for entry in entries):
            raise TypeError(f"{keyword} must be an int, or an int or None for each argument, not {value!r}")
        if is_for_each:
            return cls(keyword, for_each=entries)
        return cls(keyword, for_all=value)

    @property
    def first(self) -> int | None:
        """The first axis that is given."""
        return next((axis for axis in self.for_each or (self.for_all,) if axis is not None), None)

    def require_one_for_each(self, argument_count: int) -> None:
        if self.for_each is not None and len(self.for_each) != argument_count:
            raise ValueError(
                f"{self.keyword} has {len(self.for_each)} entries, and args {argument_count};"
                " give one for each argument"
            )

    def applies_to(self, argument: int | str) -> bool:
        """Whether the argument with that position or keyword has an axis."""
        return self._entry(argument) is not None

    def _entry(self, argument: int | str) -> int | None:
        if self.for_each is None:
            return self.for_all
        return self.for_each[argument] if isinstance(argument, int) else None

    def axis_of(self, argument: int | str, name: str, shape: tuple[int, ...]) -> int | None:
        """The axis, counted from 0, of an array in that argument. A scalar has none."""
        axis = self._entry(argument)
        if axis is None or not shape:
            return None
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"{self.keyword}={axis} is no axis of {name}, whose shape is {shape}."
                f" To leave it out, give an axis or None for each argument, as in {self.keyword}=({axis}, None)"
            )
        return axis % len(shape)
