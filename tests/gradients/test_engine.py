"""The engine that compares a formula with finite differences, without the checks around it."""

import contextlib

import numpy as np
import pytest
import torch

from pytest_mlnumerics._checks.gradients.agreement import agreeing_inputs
from pytest_mlnumerics._checks.gradients.formula import check_formula
from pytest_mlnumerics._checks.gradients.point import Point
from pytest_mlnumerics._checks.gradients.settings import Settings
from pytest_mlnumerics._core.findings import Stop
from pytest_mlnumerics._report.text import word
from pytest_mlnumerics._run.plan import make_plan
from pytest_mlnumerics._run.prepare import Request
from pytest_mlnumerics._run.runner import execute
from pytest_mlnumerics._run.runs import Mode, Run


def resolution(f, args, modes=("rev",)):
    settings = Settings(None, None, None, np.random.default_rng(0), formula_rtol=1e-9)
    point = Point(execute(Run(make_plan(Request.of(f, args)).program, mode=Mode.TRACKED)), modes, settings.rng)
    with np.errstate(all="ignore"):
        return check_formula(point, settings, agreeing_inputs(point, settings))


@contextlib.contextmanager
def stops_as_wrong():
    with pytest.raises(Stop) as caught:
        yield caught
    assert caught.value.finding.is_wrong


def inputs(count, size=16):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(size, dtype=torch.float64, generator=generator) for _ in range(count))


def steeper(x, factor):
    return x.detach() + factor * (x - x.detach())


def test_a_pass_takes_as_many_calls_for_many_inputs_as_for_two():
    def calls(count):
        made = []
        assert resolution(lambda *xs: made.append(None) or torch.stack(xs).sin().sum(0), inputs(count)) < 1e-6
        return len(made)

    assert calls(40) == calls(2) <= 16


@pytest.mark.parametrize("modes", [("rev",), ("fwd",), ("rev", "fwd")])
@pytest.mark.parametrize("weight", [1e-4, 1, 1e4])
def test_one_wrong_element_of_one_input_among_many_is_named_however_faint(modes, weight):
    factors = torch.ones(16, dtype=torch.float64).index_fill(0, torch.tensor(5), 1.01)

    def f(*xs):
        return torch.stack(xs[:7] + xs[8:]).sin().sum(0) + weight * steeper(xs[7], factors).sin()

    with stops_as_wrong() as caught:
        resolution(f, inputs(12), modes)
    assert "args[7][5]" in word(caught.value.finding.notes[0])


def test_errors_that_cancel_between_inputs_are_found():
    x = inputs(1)[0]
    with stops_as_wrong():
        resolution(lambda a, b: (steeper(a, 1.001) + steeper(b, 0.999)).sin(), (x, x.clone()))


def test_the_resolution_follows_the_noise_and_holds():
    def in_float32(x, factor=1):
        return steeper(x, factor).float().sin().double()

    found = resolution(in_float32, inputs(1))
    assert resolution(torch.sin, inputs(1)) < found / 100 < 1e-5
    with stops_as_wrong():
        resolution(lambda x: in_float32(x, 1 + 4 * found), inputs(1))


def test_a_function_that_is_all_noise_does_not_pass():
    rng = np.random.default_rng(0)
    with pytest.raises(Stop):
        resolution(lambda x: x.sin() + 100 * torch.from_numpy(rng.normal(size=16)), inputs(1))
