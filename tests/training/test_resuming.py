import itertools
import random

import pytest
import torch

from benchmarks.subjects import trainers
from pytest_mlnumerics import InconclusiveCheck, check_resume


def test_a_whole_checkpoint_passes_and_leaves_the_generators_alone():
    before = torch.get_rng_state(), random.getstate()
    assert len(check_resume(*trainers.with_torch_save(None), steps=4).checked) == 3
    assert before[0].equal(torch.get_rng_state())
    assert before[1] == random.getstate()


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("scheduler", "scheduler.last_epoch"),
        ("torch's generator", "torch's random state"),
        ("the data's generator", "noise"),
        ("a buffer", "model.1.running_var"),
        ("16-bit state", "exp_avg"),
    ],
)
def test_the_lost_state_is_named(fault, name):
    with pytest.raises(
        AssertionError, match=f"resumed after step 1, the run is first wrong at step .*\n.*Not restored.*{name}"
    ):
        check_resume(*trainers.with_torch_save(fault))


def counter(output, load=int):
    return (
        int,
        lambda count: (count + 1, output(count)),
        lambda count, folder: (folder / "count").write_text(str(count)),
        lambda folder: load((folder / "count").read_text()),
    )


def test_noise_of_the_size_of_rounding_is_allowed_for_and_hides_nothing():
    wobble = itertools.cycle([0.0, 1e-7, -1e-7, 2e-7, 0.0])
    check_resume(*counter(lambda count: count + next(wobble)))
    with pytest.raises(AssertionError, match="first wrong at step 2"):
        check_resume(*counter(lambda count: count + next(wobble), load=lambda _: 0))


def test_a_run_that_cannot_show_a_fault_is_inconclusive():
    with pytest.raises(InconclusiveCheck, match="same output"):
        check_resume(*counter(lambda _: None))
    with pytest.raises(InconclusiveCheck, match="two unbroken runs differ"):
        check_resume(*counter(lambda _: random.SystemRandom().random()))


def test_at_most_eight_steps_are_interrupted():
    assert len(check_resume(*counter(float), steps=100).checked) == 8
