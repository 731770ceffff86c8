import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from benchmarks.subjects import optimizers
from pytest_mlnumerics import InconclusiveCheck, check_optimizer, check_steps, on_ranks


def descent(rate_at=lambda step: 1e-3):
    def train(weight, gradients):
        yield {"weight": weight, "step": 0}
        for step, gradient in enumerate(gradients, 1):
            weight = weight - rate_at(step) * gradient
            yield {"weight": weight, "step": step}

    return train


def test_the_first_wrong_step_is_named(make, rng):
    args = make(rng.standard_normal(8)), make(rng.standard_normal((14, 8)))
    assert check_steps(descent(), descent(), args).checked
    with pytest.raises(AssertionError, match=r"^check_steps: first wrong at step 13, .*state\['weight'\]"):
        check_steps(descent(lambda step: 1e-3 if step < 13 else 2e-3), descent(), args)


def test_a_fault_in_one_element_of_a_large_state_is_traced_to_its_step():
    def train(weight, gradients, slip=11):
        yield weight
        for step, gradient in enumerate(gradients, 1):
            weight -= gradient
            weight[1] += step == slip
            yield weight

    with pytest.raises(AssertionError, match="first wrong at step 11"):
        check_steps(train, lambda *args: train(*args, slip=0), (torch.randn(2000), torch.randn(16, 2000)))


def test_a_stalled_average_fails_even_against_itself():
    def average(mean, values):
        yield mean
        for value in values:
            yield mean.lerp_(value, 1e-3)

    check_steps(average, average, (torch.ones(32), 2 + torch.rand(20, 32)))
    with pytest.raises(AssertionError, match="Keep that state in float32"):
        check_steps(average, average, (torch.ones(32).bfloat16(), 2 + torch.rand(20, 32).bfloat16()))


def test_careless_loops_are_told_why():
    args = torch.randn(4), torch.randn(3, 4)
    with pytest.raises(ValueError, match="differ in length"):
        check_steps(descent(), lambda weight, gradients: descent()(weight, gradients[1:]), args)
    with pytest.raises(ValueError, match="only once"):
        check_steps(lambda weight, _: [weight], descent(), args)
    with pytest.raises(TypeError, match="must yield"):
        check_steps(lambda weight, _: weight, descent(), args)
    with pytest.raises(InconclusiveCheck, match="change nothing"):
        check_steps(*[lambda weight, gradients: [weight.sub_(x) for x in gradients]] * 2, args)
    with pytest.raises(AssertionError, match="before the first step"):
        check_steps(lambda weight, gradients: descent()(weight + 1, gradients), descent(), args)


def test_steps_on_ranks():
    def sharded(share):
        def train(weight, gradients):
            yield weight
            for gradient in gradients.clone():
                torch.distributed.all_reduce(gradient)
                yield weight.sub_(share * gradient)

        return on_ranks(train, 2)

    def plain(weight, gradients):
        return [weight, *(weight - gradients.cumsum(0))]

    args = torch.randn(4), torch.randn(3, 4)
    check_steps(sharded(1 / 2), plain, args)
    with pytest.raises(AssertionError, match="first wrong at step 1,"):
        check_steps(sharded(1), plain, args)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_optimizer_passes(dtype):
    assert len(check_optimizer(optimizers.planted(None), optimizers.stock, dtype=dtype, steps=12).checked) == 4


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("eps inside the root", "step 1,"),
        ("decay without a gradient", r"step 2, in the change of state\['intermittent'\]\n"),
        ("ignores strides", r"step 1, in the change of state\['strided'\]\n"),
        ("counter is not saved", "step 7,"),
    ],
)
def test_a_planted_fault_is_found_where_it_begins(fault, where):
    with pytest.raises(AssertionError, match=f"first wrong at {where}"):
        check_optimizer(optimizers.planted(fault), optimizers.stock, steps=12)


def test_optax_against_torch_on_given_parameters():
    options = {"steps": 4, "params": [jnp.ones((2, 3)), np.ones(3, "float32")]}
    check_optimizer(optax.adam(1e-3), torch.optim.Adam, **options)
    with pytest.raises(AssertionError, match="first wrong at step 1,"):
        check_optimizer(optax.adam(1e-3, eps_root=1e-8), torch.optim.Adam, **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_in_one_element_at_one_step_fails(make, rng, dtype):
    def states(start, changes, _):
        return [start, *(start + change for change in changes)]

    def with_a_spike(start, changes, spike):
        return [state + spike * (step == 3) for step, state in enumerate(states(start, changes, spike))]

    start, changes = make(rng.standard_normal(2000), dtype), make(rng.standard_normal((5, 2000)), dtype)
    check_steps(with_a_spike, states, (start, changes, make(np.zeros(2000), dtype)))
    with pytest.raises(AssertionError, match="first wrong at step 3,"):
        check_steps(with_a_spike, states, (start, changes, make(5 * (np.arange(2000) == 1), dtype)))
