"""Reads tolerances from the marker, the hook and the ini file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from .._capabilities.machine import KINDS
from .._core.arguments import check_name, checked_flag
from .._core.dtypes import as_dtype
from .._core.tolerances import Layer, Tolerance
from .markers import arguments
from .settings import as_usage_error, words

_AMOUNTS = ("rtol", "atol", "ulps")
_KEYWORDS = (*_AMOUNTS, "preset")
_FORM = "write 'dtype[@device] rtol=... atol=...' or 'dtype[@device] ulps=...', one dtype on a line"


def read_markers(marks: Sequence[pytest.Mark], check_dtype: bool | None) -> tuple[list[Layer], bool | None]:
    """Their layers, and the default of `check_dtype` that the closest of them sets."""
    layers, keywords = [], (*_KEYWORDS, "check_dtype")
    for mark in reversed(marks):
        if not (given := arguments(mark, keywords)):
            raise TypeError(f"the tolerance marker sets nothing; give it one of: {', '.join(keywords)}")
        if (flag := given.pop("check_dtype", None)) is not None:
            check_dtype = checked_flag("check_dtype", flag)
        layers.append(Layer("the tolerance marker", **given))
    return layers[::-1], check_dtype


def hook_layer(answer: Any) -> Layer:
    source = "the hook pytest_mlnumerics_tolerance"
    if isinstance(answer, Tolerance):
        answer = (answer.rtol, answer.atol) if answer.ulps is None else {"ulps": answer.ulps}
    if isinstance(answer, tuple) and len(answer) == 2:
        return Layer(source, *answer)
    if not isinstance(answer, Mapping) or answer.keys() - _KEYWORDS:
        keys = ", ".join(_KEYWORDS)
        raise TypeError(f"{source} must return a Tolerance, (rtol, atol), a dict of {keys}, or None; not {answer!r}")
    return Layer(source, **answer)


def ini_layers(lines: Sequence[str], preset: str) -> list[tuple[str | None, Layer]]:
    """Each with the kind of device that it is for, the most specific first."""
    found = {}
    for line, entry in _entries(lines):
        with as_usage_error(f"mlnumerics_tolerances, in the line {line!r}", [line]):
            dtype, device, amounts = _parse(*entry)
            if (dtype, device) in found:
                raise ValueError(f"an earlier line is for {dtype} too; merge the two")
            Layer("", **amounts)  # refuses ulps beside rtol
            by_dtype: dict[str, Any] = {name: {dtype: amount} for name, amount in amounts.items()}
            found[dtype, device] = device, Layer(f"the ini line {' '.join(entry)!r}", **by_dtype)
    # A float32 line covers complex64 too, unless that has its own.
    layers = [found[key] for key in sorted(found, key=lambda key: (key[1] is None, not key[0].is_complex))]
    with as_usage_error("mlnumerics_preset", [preset]):
        named = " ".join(words(preset)).lower() or None
        return [*layers, (None, Layer("the ini option mlnumerics_preset", preset=named))]


def _entries(values: Sequence[str]) -> list[tuple[str, list[str]]]:
    """The words for each dtype, and the line in which they stand. A word that sets nothing begins the next."""
    entries: list[tuple[str, list[str]]] = []
    for line in (line.strip() for value in values for line in str(value).splitlines()):
        with as_usage_error(f"mlnumerics_tolerances, in the line {line!r}", [line]):
            for position, word in enumerate(words(re.sub(r"\s*([=@])\s*", r"\1", line.lower()))):
                if not position or "=" not in word:
                    entries.append((line, []))
                entries[-1][1].append(word)
    return entries


def _parse(target: str, *settings: str) -> tuple[Any, str | None, dict[str, Any]]:
    name, at, device = target.rstrip(":").partition("@")
    if not settings or "=" in target:
        raise ValueError(_FORM)
    if at:
        check_name("device", device, KINDS)
    amounts = {}
    for key, _, text in (setting.partition("=") for setting in settings):
        if key in amounts:
            raise ValueError(_FORM)
        check_name("setting", key, _AMOUNTS)
        try:
            amounts[key] = float(text)
        except ValueError:
            raise ValueError(f"{key} must be a number, such as 1e-5, not {text!r}") from None
    return as_dtype(name), device or None, amounts
