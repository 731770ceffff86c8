"""Time and memory beside the peers. Ours and the peer take turns, and each keeps its best time.

Arguments name the sections to run: large, small, start_up, gradients, strategies, cuda, checks, checks_at_ten_times
and gpt2.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis.extra.numpy as hnp
import jax
import numpy as np
import torch
from check_speed import checks, checks_at_ten_times, gpt2
from hypothesis import Phase, given, seed, settings
from tables import print_table
from timing import best_times, duration, extra_bytes, failing

from pytest_mlnumerics import assert_close, available, check_grads
from pytest_mlnumerics.strategies import tensors

LARGE = 1 << 25


def extra_memory(call):
    return f"{extra_bytes(call) / 1e6:.0f} MB"


def race(work, peer_name, ours, peer, *args, memory=False, **timing):
    ours, peer = (functools.partial(call, *args) for call in (ours, peer))
    own, theirs = best_times(ours, peer, **timing)
    return [
        work,
        duration(own),
        f"{peer_name}: {duration(theirs)}",
        f"{theirs / own:.1f}x",
        (memory and extra_memory(ours)) or "",
    ]


def pair(size, dtype=torch.float32, device="cpu"):
    """Two results that differ by rounding, so that no shortcut for equal arrays applies."""
    expected = torch.randn(size, device=device)
    return (expected * (1 + torch.finfo(dtype).eps / 3) + expected * 1e-7).to(dtype), expected.to(dtype)


def growth(work, small, large):
    short, long = best_times(lambda: assert_close(*small), lambda: assert_close(*large))
    return [work, duration(long), f"itself on a tenth: {duration(short)}", f"{long / short:.1f}x the time", ""]


def large():
    import chex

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
    yield growth("ten times the elements", pair(LARGE // 2), pair(LARGE * 5))


def state_dicts(leaves):
    pairs = {f"layers.{number}.weight": pair((8, 8)) for number in range(leaves)}
    return [{name: both[side] for name, both in pairs.items()} for side in (0, 1)]


def small():
    from coola.equality import objects_are_allclose

    yield race("64 elements", "torch", assert_close, torch.testing.assert_close, *pair(64), number=2000)
    values = np.linspace(1, 2, 50_000)
    lists = (values * (1 + 1e-12)).tolist(), values.tolist()
    yield race("lists of 50,000 floats", "NumPy", assert_close, np.testing.assert_allclose, *lists)
    for name, peer in (("torch", torch.testing.assert_close), ("coola", objects_are_allclose)):
        yield race("3,000 small tensors", name, assert_close, peer, *state_dicts(3000), rounds=15)
    yield growth("ten times the leaves", state_dicts(3000), state_dicts(30000))


def start_up():
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_it.py").write_text("def test_it(): pass")

        def pytest(*args):
            command = [sys.executable, "-m", "pytest", "-p", "no:randomly", *args]
            return lambda: subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)

        own, without = best_times(pytest(), pytest("-p", "no:mlnumerics"), rounds=40)
    yield [
        "pytest's start-up",
        duration(own),
        f"without us: {duration(without)}",
        f"{1e3 * (own - without):+.0f} ms",
        "",
    ]


def gradients():
    x = torch.randn(4096, dtype=torch.float64, requires_grad=True)
    both = check_grads, torch.autograd.gradcheck
    yield race("gradient of a softmax of 4,096", "torch", *both, lambda x: x.softmax(-1), (x,), rounds=3)
    for rows in (100, 1000):
        check = functools.partial(check_grads, lambda x: x.softmax(-1), torch.randn(rows, 1000))
        yield [
            f"gradient of a softmax of {rows:,} x 1,000",
            duration(*best_times(check, rounds=1)),
            "",
            "",
            extra_memory(check),
        ]


def strategies():
    def hundred(strategy):
        quick = settings(database=None, phases=[Phase.generate], deadline=None)
        return seed(0)(quick(given(strategy)(lambda x: None)))

    peer = hundred(hnp.arrays(np.float32, (256, 256)))
    yield race("100 draws of 256 x 256", "Hypothesis", hundred(tensors((256, 256))), peer)


def cuda():
    for dtype in (torch.float32, torch.float16, torch.bfloat16) if available("cuda") else ():
        for exponent in (16, 25, 28):
            work = f"2^{exponent} {str(dtype).removeprefix('torch.')} on CUDA"
            arrays = pair(1 << exponent, dtype, "cuda")
            yield race(work, "torch", assert_close, torch.testing.assert_close, *arrays, number=10)


def main():
    torch.manual_seed(0)
    known = large, small, start_up, gradients, strategies, cuda, gpt2, checks, checks_at_ten_times
    sections = [section for section in known if section.__name__ in sys.argv or not sys.argv[1:]]
    print_table(["work", "ours", "peer", "ratio", "our extra memory"], (row for s in sections for row in s()))


if __name__ == "__main__":
    main()
