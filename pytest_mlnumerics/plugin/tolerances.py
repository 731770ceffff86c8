"""Reads tolerances from the marker, the hook and the ini file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from .._capabilities.machine import KINDS
from .._core.arguments import check_name
from .._core.dtypes import as_dtype
from .._core.tolerances import Layer, Tolerance
from .markers import arguments
from .settings import as_usage_error, uncommented

_AMOUNTS = ("rtol", "atol", "ulps")
_KEYWORDS = (*_AMOUNTS, "preset")
_FORM = "write 'dtype[@device] rtol=... atol=...' or 'dtype[@device] ulps=...', one dtype on a line"


def marker_layer(mark: pytest.Mark) -> Layer:
    given = arguments(mark, _KEYWORDS)
    if not given:
        raise TypeError(f"the tolerance marker sets nothing; give it one of: {', '.join(_KEYWORDS)}")
    return Layer("the tolerance marker", **given)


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
    for line in _entries(lines):
        with as_usage_error(f"mlnumerics_tolerances, in the line {line!r}"):
            dtype, device, amounts = _parse(line)
            if (dtype, device) in found:
                raise ValueError(f"an earlier line is for {dtype} too; merge the two")
            Layer("", **amounts)  # refuses ulps beside rtol
            by_dtype: dict[str, Any] = {name: {dtype: amount} for name, amount in amounts.items()}
            found[dtype, device] = device, Layer(f"the ini line {line!r}", **by_dtype)
    # A float32 line covers complex64 too, unless that has its own.
    layers = [found[key] for key in sorted(found, key=lambda key: (key[1] is None, not key[0].is_complex))]
    with as_usage_error("mlnumerics_preset"):
        return [
            *layers,
            (None, Layer("the ini option mlnumerics_preset", preset=uncommented(preset).strip(" \"'").lower() or None)),
        ]


def _entries(lines: Sequence[str]) -> list[str]:
    """One for each dtype. A semicolon separates two of them, unless a setting follows it."""
    texts = (uncommented(part) for line in lines for part in str(line).splitlines())
    entries = (entry for text in texts for entry in re.split(r";(?!\s*\w+\s*=)", text))
    return [stripped for entry in entries if (stripped := entry.strip())]


def _parse(line: str) -> tuple[Any, str | None, dict[str, Any]]:
    target, *settings = re.split(r"[\s,;]+", re.sub(r"\s*([=@])\s*", r"\1", line.lower()).strip(",; "))
    name, at, device = target.rstrip(":").partition("@")
    if not settings or "=" in target:
        raise ValueError(_FORM)
    if at:
        check_name("device", device, KINDS)
    amounts = {}
    for key, equals, text in (setting.partition("=") for setting in settings):
        if not equals or key in amounts:
            raise ValueError(_FORM)
        check_name("setting", key, _AMOUNTS)
        try:
            amounts[key] = float(text)
        except ValueError:
            raise ValueError(f"{key} must be a number, such as 1e-5, not {text!r}") from None
    return as_dtype(name), device or None, amounts
