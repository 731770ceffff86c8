"""Training over many steps: a loop, an optimizer, and a run that is resumed."""

import functools

import numpy as np

from pytest_mlnumerics import check_optimizer, check_resume, check_steps, requires_torch


def test_a_moving_average():
    def in_place(mean, values):
        yield mean
        for value in values:
            mean += 0.01 * (value - mean)
            yield mean

    def plain(mean, values):
        yield mean
        for value in values:
            yield (mean := 0.99 * mean + 0.01 * value)

    check_steps(in_place, plain, (np.zeros(16, "float32"), np.random.default_rng(0).random((20, 16), "float32")))


@requires_torch
def test_the_foreach_path_of_adamw():
    import torch

    check_optimizer(functools.partial(torch.optim.AdamW, foreach=True), torch.optim.AdamW, steps=10)


def test_a_random_walk_resumes():
    def step(run):
        position, generator = run
        position = position + generator.normal()
        return (position, generator), position

    def save(run, folder):
        np.save(folder / "run.npy", np.array(run, object))

    check_resume(
        lambda: (0.0, np.random.default_rng(0)),
        step,
        save,
        lambda folder: tuple(np.load(folder / "run.npy", allow_pickle=True)),
    )
