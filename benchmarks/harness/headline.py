"""The README's table: the hardest benchmark of each check, beside what one would use instead."""

from pathlib import Path

from . import record
from .cases import FAIL, PASS
from .tables import verdicts, with_tables

README = Path(__file__).parents[2] / "README.md"
ASSERT_CLOSE = "`torch.testing.assert_close`"


def _all(outcome):
    return True


def _run_as(*way):
    return lambda outcome: outcome.case[2:] == way


# The check and its cases, the benchmark, our cases, the peer's cases, and the peer's title and its name in the record.
_ROWS = [
    ("`assert_close`, at magnitudes from 1e-6 to 1e3", "closeness", _all, _all, ASSERT_CLOSE, "torch"),
    (
        "`check_reference`, on bugs that look like rounding",
        "rounding",
        _run_as(),
        _run_as(),
        "twice the reference's error",
        "by hand",
    ),
    (
        "the same, in a compiled kernel of one dtype",
        "rounding",
        _run_as("compiled for one dtype"),
        _run_as(),
        "twice the reference's error",
        "by hand",
    ),
    (
        "`check_grads`, on a compiled kernel of one dtype",
        "gradients",
        lambda outcome: outcome.case[0] == "compiled for one dtype",
        lambda outcome: outcome.case[0] == "fixed-dtype",
        "torch's `gradcheck`",
        "gradcheck",
    ),
    ("`check_contract`", "contract", _all, _all, "`torch.library.opcheck`", "opcheck"),
    ("the four sequence checks", "sequences", _all, _all, ASSERT_CLOSE, "by hand"),
    ("`on_ranks`", "ranks", _all, _all, ASSERT_CLOSE, "assert_close"),
    ("`check_optimizer`", "optimizers", _all, _all, "the final weights", f"{ASSERT_CLOSE} on the final weights"),
    (
        "`check_resume`",
        "resuming",
        _all,
        _all,
        "the loaded weights",
        f"{ASSERT_CLOSE} on the loaded model's `state_dict()`",
    ),
    ("`check_distribution`", "distributions", _all, _all, "chi-square at p = 0.01", "a chi-square test at p = 0.01"),
    (
        "`check_quantizer`",
        "quantizers",
        lambda outcome: outcome.group[0] == "planted",
        lambda outcome: outcome.group[0] == "planted",
        "a threshold on the SQNR",
        "SQNR",
    ),
]


def _share(count, among):
    if not among:
        return "not measured"
    return f"{count / len(among):.1%}" if count else f"0 of {len(among):,}"


def _figures(outcomes, peer=None):
    correct, faulty = verdicts(outcomes, PASS, peer), verdicts(outcomes, FAIL, peer)
    return [_share(len(correct) - correct.count(PASS), correct), _share(faulty.count(PASS), faulty)]


def current_readme():
    """The README's text, with the table that the record gives."""
    table = [["check", "false alarms", "missed bugs", "by hand", "false alarms", "missed bugs"]]
    for title, benchmark, is_ours, is_peers, peer_title, peer in _ROWS:
        outcomes = record.read_outcomes(benchmark)
        ours, theirs = list(filter(is_ours, outcomes)), list(filter(is_peers, outcomes))
        table.append([title, *_figures(ours), peer_title, *_figures(theirs, peer)])
    return with_tables(README.read_text(encoding="utf-8"), {"headline": table})
