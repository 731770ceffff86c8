"""`assert_close` and the strategies beside their peers, on one thread. The arrays differ by rounding."""

import functools

import chex
import hypothesis.extra.numpy as hnp
import jax
import numpy as np
import torch
from coola.equality import objects_are_allclose
from hypothesis import Phase, given, seed, settings

from pytest_mlnumerics import assert_close
from pytest_mlnumerics.strategies import tensors

from ..harness.racing import HEADER, pair, race
from ..harness.timing import best_times, failing

LARGE = 1 << 25


def growth(work, small, large):
    short, long = best_times(lambda: assert_close(*small), lambda: assert_close(*large))
    return [work, f"{long / short:.1f} times as long"]


def large():
    both = assert_close, torch.testing.assert_close
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        actual, expected = (x.view(4096, -1) for x in pair(LARGE, dtype))
        name = f"2^25 {str(dtype).removeprefix('torch.')}"
        yield race(name, "torch", *both, actual, expected, memory=True)
        yield race(f"{name}, both transposed", "torch", *both, actual.T, expected.T, memory=True)
        yield race(f"{name}, one transposed", "torch", *both, actual.T.contiguous().T, expected, memory=True, rounds=3)
        wide = (x.repeat_interleave(2, 1)[:, ::2] for x in (actual, expected))
        yield race(f"{name}, every other column", "torch", *both, *wide, memory=True)
    actual, expected = pair(LARGE)
    arrays = actual.numpy(), expected.numpy()
    numpy_check = functools.partial(np.testing.assert_allclose, rtol=1e-5)
    yield race("2^25 float32, NumPy", "NumPy", assert_close, numpy_check, *arrays, memory=True)
    crossed = np.asfortranarray(arrays[0].reshape(4096, -1)), arrays[1].reshape(4096, -1)
    yield race("2^25 float32, NumPy, one transposed", "NumPy", assert_close, numpy_check, *crossed, memory=True)
    in_jax = (jax.device_put(x, jax.devices("cpu")[0]) for x in arrays)
    yield race("2^25 float32, JAX", "chex", assert_close, chex.assert_trees_all_close, *in_jax, memory=True)
    one_off = actual.clone()
    one_off[LARGE // 3] += 1
    for name, wrong in (("one element", one_off), ("every element", 1.5 * actual)):
        yield race(f"2^25 float32, failing in {name}", "torch", *map(failing, both), wrong, expected, memory=True)


def state_dicts(leaves):
    pairs = {f"layers.{number}.weight": pair((8, 8)) for number in range(leaves)}
    return [{name: both[side] for name, both in pairs.items()} for side in (0, 1)]


def small():
    yield race("64 elements", "torch", assert_close, torch.testing.assert_close, *pair(64), number=2000)
    values = np.linspace(1, 2, 50_000)
    lists = (values * (1 + 1e-12)).tolist(), values.tolist()
    yield race("lists of 50,000 floats", "NumPy", assert_close, np.testing.assert_allclose, *lists)
    for name, peer in (("torch", torch.testing.assert_close), ("coola", objects_are_allclose)):
        yield race("3,000 small tensors", name, assert_close, peer, *state_dicts(3000), rounds=15)


def strategies():
    def hundred(strategy):
        quick = settings(database=None, phases=[Phase.generate], deadline=None)
        return seed(0)(quick(given(strategy)(lambda x: None)))

    peer = hundred(hnp.arrays(np.float32, (256, 256)))
    yield race("100 draws of 256 x 256", "Hypothesis", hundred(tensors((256, 256))), peer)


def tables():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return {
        "comparisons": [HEADER, *large(), *small(), *strategies()],
        "growth": [
            ["`assert_close` on ten times the", "takes"],
            growth("elements", pair(LARGE // 2), pair(LARGE * 5)),
            growth("leaves", state_dicts(3000), state_dicts(30000)),
        ],
    }
