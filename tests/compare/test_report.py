import numpy as np
import pytest
import torch

from pytest_mlnumerics import allclose, assert_close

EXPECTED = torch.randn(40, 40, generator=torch.Generator().manual_seed(0))


def with_tail(index):
    actual = EXPECTED.clone()
    actual[index] += 1 + torch.rand_like(actual[index])
    return actual


def test_the_report_says_what_where_and_how_far():
    actual = torch.ones(4, 8)
    actual[3, 7], actual[0, 0] = 1.5, float("nan")
    with pytest.raises(AssertionError) as caught:
        assert_close(actual, torch.ones(4, 8), rtol=0.1, atol=0, err_msg="after step 3")
    lines = [" ".join(line.split()) for line in str(caught.value).splitlines()]
    assert lines[:2] == ["after step 3", "2 of 32 elements (6.25%) are not close"]
    assert "tolerance: rtol=0.1, atol=0 (rtol from the call, atol from the call)" in lines
    assert "[3, 7] 1.5 1 0.5 5 4.194e+06" in lines
    assert "NaN: 1 in actual, 0 in expected" in lines
    assert lines[-4:] == ["#.......", "........", "........", ".......#"]


@pytest.mark.parametrize(
    ("cause", "build"),
    [
        ("constant factor of 0.125", lambda: EXPECTED / 8),
        ("constant offset of 0.5", lambda: EXPECTED + 0.5),
        ("sign is flipped", lambda: -EXPECTED),
        ("transposed", lambda: EXPECTED.T),
        ("shifted by one (+1) along axis 1", lambda: EXPECTED.roll(1, 1)),
        ("all zeros", lambda: 0 * EXPECTED),
        ("last 3 rows", lambda: with_tail(np.s_[-3:])),
        ("last column", lambda: with_tail(np.s_[:, -1])),
        ("size of bfloat16 rounding", lambda: EXPECTED.bfloat16().float()),
        ("size of float16 or TF32 rounding", lambda: EXPECTED.half().float()),
    ],
)
def test_likely_causes(cause, build):
    assert cause in str(allclose(build(), EXPECTED)).partition("likely cause:")[2]


@pytest.mark.parametrize("seed", range(1, 11))
def test_no_cause_is_offered_for_noise(seed):
    torch.manual_seed(seed)
    for actual in (torch.randn(40, 40), EXPECTED + 0.1 * torch.randn(40, 40), EXPECTED.tanh()):
        report = str(allclose(actual, EXPECTED))
        assert "likely cause" not in report and "check_reference" in report


def test_a_forgotten_assert_warns_and_names_its_line():
    with pytest.warns(UserWarning, match=r"test_report.py:\d+ was never used"):
        allclose(1.0, 1.0)
