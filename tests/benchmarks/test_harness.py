"""The harness must notice what the record is there for: a new false pass, and a slowdown."""

from dataclasses import replace

import pytest
import torch

from benchmarks.harness import headline, record, runner, tables
from benchmarks.harness.cases import FAIL, PASS, Outcome, case, run_group
from benchmarks.harness.changes import changes
from pytest_mlnumerics import check_grads, check_reference

CAUGHT = Outcome(("norm", "bfloat16"), ("no eps",), FAIL, FAIL, 100, 50, {"by hand": PASS})


def test_a_case_records_its_verdict_its_work_and_its_peers():
    x = torch.rand(8)

    def declare():
        case("right", expected=PASS, check=lambda: check_reference(torch.sin, torch.sin, x), peers={"lazy": list})
        case("wrong", torch.float32, expected=FAIL, check=lambda: check_reference(torch.tan, torch.sin, x))
        case("unclear", expected=PASS, check=lambda: check_grads(torch.sqrt, x * 0))
        case("misused", expected=PASS, check=lambda: check_grads(x, x))

    right, wrong, unclear, misused = run_group(("sine",), declare, with_peers=True)
    assert (right.verdict, right.samples, right.peers) == (PASS, 0, {"lazy": PASS})
    assert (wrong.name, wrong.verdict) == ("sine / wrong / float32", FAIL)
    assert wrong.calls > right.calls > 0 and wrong.samples > 0
    assert (unclear.verdict, misused.verdict) == ("inconclusive", "raises TypeError")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"calls": 120, "samples": 10}, []),
        ({"verdict": PASS}, ["FALSE PASS"]),
        ({"verdict": "inconclusive"}, ["worse"]),
        ({"calls": 600}, ["slower"]),
        ({"samples": 300}, ["slower"]),
        ({"case": ("other",)}, ["gone", "new"]),
    ],
)
def test_what_counts_as_a_change(change, expected):
    assert [line.partition(":")[0] for line in changes([CAUGHT], [replace(CAUGHT, **change)])] == expected


def test_the_record_keeps_every_field(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "FOLDER", tmp_path)
    record.write_outcomes("norms", [CAUGHT])
    assert record.read_outcomes("norms") == [CAUGHT]


def test_a_share_follows_its_seed_and_fits_its_time():
    seconds, names = record.read_seconds(), ["rounding", "sequences"]
    share = runner.share_of(names, 20, seed=0)
    assert share == runner.share_of(names, 20, seed=0) != runner.share_of(names, 20, seed=1)
    assert 10 < sum(seconds[name, group] for name in names for group in share[name]) <= 20


def test_a_table_replaces_the_one_under_its_marker_and_nothing_else():
    page = "before\n<!-- table: a -->\n\n| old |\n|---|\n\nafter\n"
    assert tables.with_tables(page, {"a": [["new"], [1]]}) == page.replace("| old |\n|---|", "| new |\n|---|\n| 1 |")
    with pytest.raises(ValueError, match="table: b"):
        tables.with_tables(page, {"b": [["new"]]})


def test_the_readmes_table_is_that_of_the_record():
    assert headline.README.read_text(encoding="utf-8") == headline.current_readme()
