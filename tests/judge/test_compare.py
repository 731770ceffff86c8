"""The one comparison, on pairs of runs that no check has chosen."""

from dataclasses import replace

import pytest
import torch

from benchmarks.subjects.compiled import as_kernel
from pytest_mlnumerics._core.dtypes import FLOAT64
from pytest_mlnumerics._core.findings import Verdict
from pytest_mlnumerics._core.keys import Key, Kind
from pytest_mlnumerics._judge.compare import compare
from pytest_mlnumerics._judge.pairs import Agreement, Pair
from pytest_mlnumerics._judge.policy import make_policy
from pytest_mlnumerics._report.conclusion import checking
from pytest_mlnumerics._report.words.common import Difference, Doubt
from pytest_mlnumerics._report.words.skips import Part, Why
from pytest_mlnumerics._run.checking import work_done
from pytest_mlnumerics._run.cotangents import cotangents_of
from pytest_mlnumerics._run.plan import make_plan
from pytest_mlnumerics._run.prepare import Request
from pytest_mlnumerics._run.runner import execute

X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
OUTPUT = Key(Kind.OUTPUT, "output")


def results_of(f, x, *, backward=False, dtype=None):
    first = make_plan(Request.of(f, x)).first
    run = replace(first.run, dtype=dtype)
    return execute(run.with_cotangents(cotangents_of(first.floating_outputs, 0)) if backward else run)


def compared(actual, expected, x=X, *, backward=False, precision=None, **fields):
    policy = make_policy("a test", precision=precision)
    with checking(policy):
        sides = (results_of(f, x, backward=backward) for f in (actual, expected))
        return compare(Pair(*sides, **fields), policy)


def verdicts(report):
    return {finding.key: finding.verdict for finding in report.findings}


def cancelling(x):
    return (x + 300).sum(1) - 300 * x.shape[1]


def cancelling_in_reverse(x):
    return cancelling(x.flip(1))


def test_results_within_the_tolerance_take_no_samples():
    before = work_done["samples"]
    assert verdicts(compared(lambda x: x.sin() * (1 + 1e-6), torch.sin)) == {OUTPUT: Verdict.OK}
    assert work_done["samples"] == before


def test_samples_explain_another_order_of_a_sum_that_cancels_and_no_fault():
    assert not torch.allclose(cancelling_in_reverse(X), cancelling(X), rtol=1e-5, atol=1e-5)
    assert not compared(cancelling_in_reverse, cancelling).not_passed
    assert compared(lambda x: cancelling(x) - x[:, 0], cancelling).wrong


def test_only_the_expected_sides_rounding_sets_the_budget():
    def downcast(x):
        return x.bfloat16().sin().to(x.dtype)

    assert compared(downcast, torch.sin).wrong
    assert not compared(torch.sin, downcast).not_passed
    assert not compared(downcast, torch.sin, precision="bfloat16").not_passed


def test_a_narrower_result_is_held_to_its_twins_dtype():
    assert compared(lambda x: x.sin().bfloat16(), torch.sin).wrong


def test_the_actual_side_is_run_again_only_to_record_it():
    calls = []

    def actual(x):
        calls.append(None)
        return cancelling(x) * 1.5

    assert compared(actual, cancelling).wrong
    assert len(calls) == 3  # the plan's own call, the run that is compared, and its record


def test_each_result_gets_a_finding_of_its_own():
    report = compared(lambda x: (x + 0.01 * (x - x.detach())).sin(), torch.sin, backward=True)
    assert verdicts(report) == {OUTPUT: Verdict.OK, Key(Kind.GRADIENT, "args[0]"): Verdict.WRONG}
    assert verdicts(compared(torch.cos, torch.sin, backward=True, keys=[OUTPUT])) == {OUTPUT: Verdict.WRONG}


def test_a_finding_names_the_wrong_element():
    bump = torch.zeros_like(X).index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(0.01))
    [finding] = compared(lambda x: x.sin() + bump, torch.sin).wrong
    assert finding.measurement.wrong_elements().tolist() == [3 * 64 + 5]
    assert finding.measurement.worst_element().allowed < 1e-4 < 1 < finding.measurement.used


@pytest.mark.parametrize(
    ("agreement", "passing", "failing"),
    [(Agreement.BITWISE, 0, 2e-7), (Agreement.LAST_BIT, 0, 5e-6), (Agreement.ROUNDING, 4e-6, 3e-5)],
)
def test_each_kind_of_agreement_has_its_own_limit(agreement, passing, failing):
    assert not compared(lambda x: x * (1 + passing), lambda x: x * 1, agreement=agreement).not_passed
    assert compared(lambda x: x * (1 + failing), lambda x: x * 1, agreement=agreement).wrong


def test_a_common_factor_fails_though_each_element_is_within_its_tolerance():
    [finding] = compared(lambda x: x * 1.012, lambda x: x * 1, X.bfloat16(), agreement=Agreement.ELEMENTS).wrong
    assert not finding.measurement.budget.elements_over()


def test_nans_and_infinities_must_match():
    assert not compared(torch.log, torch.log).not_passed
    assert compared(lambda x: x.log().nan_to_num(), torch.log).wrong
    assert compared(lambda x: x / (x > 0), lambda x: -x / (x > 0)).wrong


def test_another_shape_is_wrong():
    [finding] = compared(lambda x: x[1:], lambda x: x * 1).wrong
    assert finding.says(Difference.DTYPE_OR_SHAPE)


def test_integers_must_be_equal():
    assert not compared(lambda x: x.argmax(1), lambda x: (-x).argmin(1)).not_passed
    assert compared(lambda x: x.argmax(1) + 1, lambda x: x.argmax(1)).wrong


def test_a_result_that_is_mostly_rounding_is_inconclusive():
    def lossy(x):
        return (x + 200) - 200

    policy = make_policy("a test")
    with checking(policy):
        pair = Pair(results_of(lossy, X.bfloat16()), results_of(lossy, X.bfloat16(), dtype=FLOAT64))
        [finding] = compare(pair, policy).not_passed
    assert finding.verdict is Verdict.INCONCLUSIVE and finding.says(Doubt.ILL_CONDITIONED)


def test_a_sample_that_raises_is_reported_and_excuses_nothing():
    def takes_only_these_values(x):
        assert torch.equal(x, X)
        return as_kernel(cancelling, [x.dtype])(x)

    report = compared(cancelling_in_reverse, takes_only_these_values)
    assert report.wrong
    assert [(skip.part.topic, skip.why.topic) for skip in report.skips] == [(Part.SAMPLES, Why.SAMPLE_RAISES)]


def test_a_sample_of_another_shape_is_reported():
    def shrinks_for_other_values(x):
        return as_kernel(cancelling, [x.dtype])(x if torch.equal(x, X) else x[1:])

    report = compared(cancelling_in_reverse, shrinks_for_other_values)
    assert [(skip.part.topic, skip.why.topic) for skip in report.skips] == [(Part.SAMPLES, Why.SAMPLE_CHANGES_SHAPE)]
