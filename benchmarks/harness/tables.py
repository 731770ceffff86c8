"""Counts outcomes for the tables of docs/benchmarks.md, and writes those tables into the page."""

import re
from pathlib import Path

from .cases import FAIL, PASS

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def grouped(outcomes, key):
    """The outcomes by `key(outcome)`, in the order in which the keys first occur."""
    groups = {}
    for outcome in outcomes:
        groups.setdefault(key(outcome), []).append(outcome)
    return groups


def verdicts(outcomes, expected, peer=None):
    """Our verdicts, or a peer's, on the cases whose correct verdict is `expected`."""
    chosen = [outcome for outcome in outcomes if outcome.expected == expected]
    if peer is None:
        return [outcome.verdict for outcome in chosen]
    return [outcome.peers[peer] for outcome in chosen if peer in outcome.peers]


def count_of(verdict, among):
    return f"{among.count(verdict):,} of {len(among):,}"


def false_alarms(outcomes, peer=None):
    """How many correct cases do not pass. An inconclusive check fails a user's test, so it counts."""
    given = verdicts(outcomes, PASS, peer)
    return f"{len(given) - given.count(PASS):,} of {len(given):,}"


def false_passes(outcomes, peer=None):
    return count_of(PASS, verdicts(outcomes, FAIL, peer))


def as_markdown(table):
    """A table is a list of rows, of which the first is its header."""
    header, *rows = table
    lines = ["| " + " | ".join(map(str, row)) + " |\n" for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header) + "\n")
    return "".join(lines)


def with_tables(page, tables):
    """The page's text, with each table in place of the one under its `<!-- table: NAME -->` line."""
    for name, table in tables.items():
        place = re.search(rf"^<!-- table: {re.escape(name)} -->\n\n((?:\|.*\n)*)", page, re.MULTILINE)
        if place is None:
            raise ValueError(f"the page needs the line <!-- table: {name} -->, followed by an empty line")
        page = page[: place.start(1)] + as_markdown(table) + page[place.end(1) :]
    return page
