"""Turns messages and keys into text."""

from __future__ import annotations

import string
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._compare.report import report
from .._core.exceptions import Unsupported, described
from .._core.findings import Bar, Finding, Stop
from .._core.keys import Key
from .._core.messages import Message
from . import measurements
from .words.common import NAME_OF_KIND, Frame
from .words.gradients import MODE_NAMES

_ORDINALS = ("first", "second", "third")
_BAR_LENGTH = 30


def word(value: Any) -> str:
    if isinstance(value, Message):
        return _FORMATTER.vformat(value.topic.value, (), value.facts)
    if isinstance(value, Key):
        return NAME_OF_KIND[value.kind].format(value.name)
    if isinstance(value, Finding):
        return word(result_name(value))
    return str(value)


def result_name(finding: Finding) -> Key | Message | None:
    """The result that a finding is about, with the circumstances of its run."""
    if finding.reason:
        return Frame.RESULT_WITH_REASON(key=finding.key, reason=finding.reason)
    return finding.key


def indented(messages: Iterable[Any]) -> list[str]:
    """The lines of `messages`, each two spaces further in."""
    return [f"  {line}".rstrip() for message in messages for line in word(message).splitlines()]


def _joined(separator: str) -> Callable[[Iterable[Any]], str]:
    return lambda values: separator.join(map(word, values))


def _first(values: Iterable[Any], count: int) -> str:
    names = list(map(word, values))
    return ", ".join([*names[:count], "..."] if len(names) > count else names)


def _error(error: BaseException | Unsupported) -> str:
    if isinstance(error, Stop):
        return word(error.finding.problem).partition("\n")[0]
    return described(error.error if isinstance(error, Unsupported) else error)


def _chunk(index: int) -> str:
    return f"the {_ORDINALS[index]} chunk" if index < len(_ORDINALS) else f"chunk {index + 1}"


def _histogram(bars: Sequence[Bar]) -> str:
    labels, tallest = [word(bar.label) for bar in bars], max(bar.share for bar in bars)
    width = max(map(len, labels))
    lines = [f"{'':{width}}  {'expected':>8}  {'drawn':>8}"]
    for label, bar in zip(labels, bars, strict=True):
        shares = (f"{_FORMATS['percent'](max(share, 0)):>8}" for share in (bar.expected, bar.share))
        lines.append("  ".join([label.ljust(width), *shares, "#" * round(_BAR_LENGTH * bar.share / tallest)]))
    return "\n".join(lines)


# The formats that a template may use beside Python's own and "first N", as in "{names:and}".
_FORMATS: dict[str, Callable[[Any], str]] = {
    "": word,
    "list": _joined(", "),
    "and": _joined(" and "),
    "or": _joined(" or "),
    "of": _joined(" of "),
    "indented": lambda messages: "\n".join(indented(messages)),
    "error": _error,
    "whole error": lambda error: f"{type(error).__name__}: {error}",
    "number": lambda value: "NaN" if value != value else f"{value:.4g}",
    "percent": lambda share: f"{100 * share:.3g}%",
    "mode": MODE_NAMES.__getitem__,
    "chunk": _chunk,
    "histogram": _histogram,
    "described": lambda leaf: leaf.described(),
    "with article": lambda key: f"the {word(key)}" if key.is_derivative else word(key),
    "comparison": report,
    "summary": measurements.summary_of,
    "details": lambda measurement: "\n".join(measurements.details_of(measurement)),
    "remarks": lambda measurement: "\n".join(map(word, measurements.remarks_on(measurement))),
    "table": lambda findings: "\n".join(measurements.table_of(findings, word)),
    "in detail": lambda findings: "\n".join(measurements.in_detail(findings, word)),
}


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec in _FORMATS:
            return _FORMATS[format_spec](value)
        if format_spec.startswith("first "):
            return _first(value, int(format_spec.removeprefix("first ")))
        return format(value, format_spec)


_FORMATTER = _Formatter()
