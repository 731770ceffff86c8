"""Reads and writes the committed record: a file of tab-separated values for each benchmark, one case a line."""

import csv
from pathlib import Path

from .cases import Outcome

FOLDER = Path(__file__).parents[1] / "record"
COLUMNS = ("group", "case", "expected", "verdict", "calls", "samples", "peers")
# Times differ in every run, so they have a file of their own. The diff of any other file shows only real changes.
SECONDS_FILE = "seconds.tsv"
SEPARATOR = " / "


def read_outcomes(benchmark):
    outcomes = []
    for row in _read(f"{benchmark}.tsv"):
        peers = dict(entry.split(": ", 1) for entry in row["peers"].split("; ") if entry)
        group, case = _labels(row["group"]), _labels(row["case"])
        outcomes.append(
            Outcome(group, case, row["expected"], row["verdict"], int(row["calls"]), int(row["samples"]), peers)
        )
    return outcomes


def write_outcomes(benchmark, outcomes):
    rows = []
    for outcome in outcomes:
        group, case = SEPARATOR.join(outcome.group), SEPARATOR.join(outcome.case)
        peers = "; ".join(f"{name}: {verdict}" for name, verdict in outcome.peers.items())
        rows.append([group, case, outcome.expected, outcome.verdict, outcome.calls, outcome.samples, peers])
    _write(f"{benchmark}.tsv", COLUMNS, rows)


def read_seconds():
    """The CPU time of each group's checks, by benchmark and group."""
    return {(row["benchmark"], _labels(row["group"])): float(row["seconds"]) for row in _read(SECONDS_FILE)}


def write_seconds(seconds):
    rows = [[name, SEPARATOR.join(group), f"{value:.2f}"] for (name, group), value in sorted(seconds.items())]
    _write(SECONDS_FILE, ("benchmark", "group", "seconds"), rows)


def _labels(text):
    return tuple(text.split(SEPARATOR))


def _read(name):
    if not (FOLDER / name).exists():
        return []
    with open(FOLDER / name, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def _write(name, header, rows):
    with open(FOLDER / name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows([header, *rows])
