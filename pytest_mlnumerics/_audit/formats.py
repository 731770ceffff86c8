"""The report as terminal lines, JSON and HTML. docs/audit.md describes the JSON."""

from __future__ import annotations

import html
import json
import math
import re
import string
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .._core.audit_limits import FINDINGS, LOOSE_ERROR, TIGHT_SHARE
from .sites import Site

VERSION = 1
_LISTED, _NEAREST = 20, 5
_MEANINGS = {
    "failed": "the comparison failed",
    "vacuous": "all zeros would have passed, or nothing was compared",
    "loose": f"a {LOOSE_ERROR:.0%} error would have passed",
    "tight": f"over {TIGHT_SHARE:.0%} of the tolerance was used",
    "aliased": "an array faced its own memory, which tests a view, but not a change",
}
_BINS = {
    "0": 0,
    "to 0.1%": 1e-3,
    "to 1%": 0.01,
    "to 10%": 0.1,
    "to 50%": 0.5,
    "to 80%": 0.8,
    "to 100%": 1,
    "over": math.inf,
}


def as_lines(sites: Iterable[Site], root: Path, *, whole: bool) -> list[str]:
    rows = _rows(sites, root)
    lines = [_totals(rows)]
    for finding in FINDINGS[1:]:
        found = [row for row in rows if row["counts"][finding]]
        shown = found if whole else found[:_LISTED]
        lines += [f"{finding}: {_MEANINGS[finding]}"] if found else []
        lines += [f"  {_where(row)} {finding} in {_describe(row, finding)}; {_advice(row, finding)}" for row in shown]
        lines += [f"  and {len(found) - len(shown):,} more; -v lists all"] if shown != found else []
    nearest = [row for row in rows if row["finding"] == "sound" and row["used"] and "." not in row["check"]]
    lines += ["nearest to failing among the rest:"] if nearest else []
    return lines + [f"  {_where(row)} {_describe(row)}" for row in nearest[: None if whole else _NEAREST]]


def as_json(sites: Iterable[Site], root: Path, incomplete: Sequence[str] = ()) -> str:
    content = {"version": VERSION, "sites": _rows(sites, root), "incomplete": list(incomplete)}
    return json.dumps(content, indent=1, allow_nan=False) + "\n"


def as_html(sites: Iterable[Site], root: Path, incomplete: Sequence[str] = ()) -> str:
    rows = _rows(sites, root)
    page = string.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    text = page.substitute(
        totals=html.escape(". It is incomplete: ".join([_totals(rows), *incomplete])),
        legend="".join(f'<li><b class="{name}">{name}</b> {text}</li>' for name, text in _MEANINGS.items()),
        histogram=_histogram(rows),
        rows="\n".join(map(_table_row, rows)),
        failures="\n".join(figure(row) for row in rows for figure in _FIGURES if figure(row)) or "<p>None.</p>",
    )
    return text.encode("utf-8", "backslashreplace").decode()  # a test id may hold a lone surrogate


def _rows(sites: Iterable[Site], root: Path) -> list[dict[str, Any]]:
    rows = []
    for site in sorted(sites, key=lambda site: (site.order, site.file, site.line)):
        suggestion = None if site.finding in ("sound", "aliased") or site.flaw else site.suggestion()
        rows.append(
            {
                "file": _relative(site.file, root),
                "line": site.line,
                "via": site.via and f"{_relative(site.via[0], root)}:{site.via[1]}",
                "check": site.check,
                "test": site.test,
                "finding": site.finding,
                "calls": site.calls,
                "counts": {name: site.count(name) for name in FINDINGS},
                "used": site.used if math.isfinite(site.used) else None,
                "tolerance": site.tolerance,
                "suggestion": suggestion and dict(zip(("rtol", "atol"), suggestion, strict=True)),
                "flaw": site.flaw,
                "heat": site.heat if site.failed else None,
                "place": site.place if site.failed else None,
            }
        )
    return rows


def _relative(name: str, root: Path) -> str:
    file = Path(name)
    return (file.relative_to(root) if file.is_relative_to(root) else file).as_posix()


def _totals(rows: list[dict[str, Any]]) -> str:
    calls = sum(row["calls"] for row in rows)
    counts = ((sum(row["finding"] == name for row in rows), name) for name in (*FINDINGS, "sound"))
    found = ", ".join(f"{count:,} {name}" for count, name in counts if count) or "no check ran"
    return f"{calls:,} call{'s' * (calls != 1)} from {len(rows):,} line{'s' * (len(rows) != 1)}: {found}"


def _where(row: dict[str, Any]) -> str:
    return f"{row['file']}:{row['line']}"


def _percent(share: float | None) -> str:
    if share is None or share >= 10:
        return "infinite" if share is None else f"{share:,.0f}x" if share < 1e9 else f"{share:.0e}x"
    return f"{share:.0%}" if share >= 0.1 or not share else f"{100 * share:.2g}%" if share >= 1e-4 else "under 0.01%"


def _describe(row: dict[str, Any], finding: str | None = None) -> str:
    calls = f" ({row['counts'][finding]:,} of {row['calls']:,} calls)" if finding and row["calls"] > 1 else ""
    used = f", used {_percent(row['used'])} of {row['tolerance']}" if row["tolerance"] else ""
    via = f" via {row['via']}" if row["via"] else ""
    return f"{row['check']}{via}{calls}{used}"


def _advice(row: dict[str, Any], finding: str | None = None) -> str:
    if (finding or row["finding"]) == "aliased":
        return "if one side is a snapshot, copy it"
    if row["flaw"]:
        return str(row["flaw"])
    if row["suggestion"]:
        return "try rtol={rtol:g}, atol={atol:g}".format(**row["suggestion"])
    if row["finding"] in ("sound", "failed"):
        return ""
    return "no one tolerance both passes and sees a 10% error" if row["used"] else "give it values to compare"


def _histogram(rows: list[dict[str, Any]]) -> str:
    counts = dict.fromkeys(_BINS, 0)
    for row in filter(_has_a_share, rows):
        counts[next(label for label, top in _BINS.items() if _sortable(row) <= top)] += 1
    tallest = max(1, *counts.values())
    return "".join(
        f'<div>{count:,}<i style="height:{90 * count / tallest:.0f}px"></i>{label}</div>'
        for label, count in counts.items()
    )


def _has_a_share(row: dict[str, Any]) -> bool:
    """A check that fails without a tolerance has none."""
    return bool(row["tolerance"] or row["used"] != 0)


def _sortable(row: dict[str, Any]) -> float:
    return 1e300 if row["used"] is None else float(row["used"])


def _unbroken(text: str) -> str:
    """A browser would break 1e-05 at its hyphen."""
    return re.sub(r"[\w=.]+e-\d+", r"<span>\g<0></span>", html.escape(text))


def _table_row(row: dict[str, Any]) -> str:
    finding = row["finding"]
    cells = [
        f'<td data-key="{(*FINDINGS, "sound").index(finding)}"><b class="{finding}">{finding}</b></td>',
        f"<td>{html.escape(_where(row))}<small>{html.escape(row['test'])}</small></td>",
        f"<td>{html.escape(row['check'])}</td>",
        f'<td data-key="{row["calls"]}">{row["calls"]:,}</td>',
        f'<td data-key="{_sortable(row)}">{_percent(row["used"]) if _has_a_share(row) else ""}</td>',
        f"<td>{_unbroken(row['tolerance'])}</td>",
        f"<td>{_unbroken(_advice(row).removeprefix('try '))}</td>",
    ]
    return f"<tr>{''.join(cells)}</tr>"


def _heat_map(row: dict[str, Any]) -> str:
    def colour(ratio: float) -> str:
        if ratio <= 1:
            return f"hsl(210 60% {96 - 25 * ratio:.0f}%)"
        return f"hsl(8 80% {68 - 10 * min(math.log10(ratio), 4):.0f}%)"

    if not (heat := row["heat"]):
        return ""
    cells = "".join(
        f'<rect x="{x}" y="{y}" width="1" height="1" fill="{colour(ratio)}"><title>{ratio:.3g}</title></rect>'
        for y, line in enumerate(heat)
        for x, ratio in enumerate(line)
    )
    columns = len(heat[0])
    return (
        f'<figure><svg viewBox="0 0 {columns} {len(heat)}" width="{10 * columns}" height="{10 * len(heat)}">'
        f"{cells}</svg><figcaption>{html.escape(_where(row))}<small>{html.escape(row['test'])}</small></figcaption></figure>"
    )


def _depth_plot(row: dict[str, Any]) -> str:
    """Each layer's error as a share of its budget, in the order in which the layers finish. The line is the budget."""
    if not (layers := (row["place"] or {}).get("layers")):
        return ""

    def top(used: float) -> float:
        return 50 - 15 * min(max(math.log10(max(used, 1e-9)), -3), 3)

    bars = "".join(
        f'<rect x="{8 * x}" y="{top(layer["used"]):.0f}" width="6" height="{100 - top(layer["used"]):.0f}"'
        f' fill="hsl({8 if layer["wrong"] else 210} 70% 55%)">'
        f"<title>{html.escape(layer['name'])}: {_percent(layer['used'])} of its budget</title></rect>"
        for x, layer in enumerate(layers)
    )
    width, blamed = 8 * len(layers), row["place"].get("layer")
    blame = f" First wrong layer: {html.escape(blamed)}" if blamed else ""
    return (
        f'<figure><svg viewBox="0 0 {width} 100" width="{min(max(width, 160), 900)}" height="100"'
        ' preserveAspectRatio="none">'
        f'{bars}<line x2="{width}" y1="50" y2="50" stroke="gray"/></svg><figcaption>{html.escape(_where(row))}'
        f"<small>Error over budget by depth, on a log scale.{blame}</small>"
        "</figcaption></figure>"
    )


def _draws_plot(row: dict[str, Any]) -> str:
    """For each outcome, its share of the draws beside the expected one. A root scale keeps a tail visible."""
    if not (bars := (row["place"] or {}).get("histogram")):
        return ""
    tallest = max(max(bar["share"], bar["expected"]) for bar in bars)
    shapes = []
    for number, bar in enumerate(bars):
        top = 26 * number + 4
        shapes.append(f'<text x="4" y="{top + 14}">{html.escape(bar["label"])}</text>')
        for name, offset, colour in ("expected", 0, "hsl(210 60% 70%)"), ("share", 11, "hsl(8 70% 55%)"):
            length = 200 * math.sqrt(max(bar[name], 0) / tallest)
            shapes.append(f'<rect x="170" y="{top + offset}" width="{length:.0f}" height="10" fill="{colour}"/>')
            shapes.append(f'<text x="{174 + length:.0f}" y="{top + offset + 9}">{100 * bar[name]:.3g}%</text>')
    return (
        f'<figure><svg width="430" height="{26 * len(bars) + 4}" font-size="11">{"".join(shapes)}</svg>'
        f"<figcaption>{html.escape(_where(row))}"
        "<small>The expected share of each outcome in blue, and the drawn one in red, on a root scale.</small>"
        "</figcaption></figure>"
    )


_FIGURES = (_heat_map, _depth_plot, _draws_plot)
