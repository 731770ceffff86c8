"""False alarms and missed bugs of gradient checkers and of reference checks.

A planted bug counts if it moves some element by 16 eps of the gradient's largest, and by 16 subnormal steps,
under each of three random cotangents.
"""

import itertools
from functools import partial

import jax
import jax.test_util
import numpy as np
import torch

from pytest_mlnumerics import check_grads, check_reference

from ..harness.cases import FAIL, PASS, case, expected_for
from ..harness.tables import count_of, grouped, verdicts
from ..subjects.backward_ops import BUGS, OPS, TORCH, gradient, jax_op, plain_op, torch_op
from ..subjects.compiled import as_kernel

JAX_SHARE = 0.1  # of the groups, since JAX takes five times as long
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
SHAPES = ((4, 6), (100, 250))
MAGNITUDES = (1e-6, 1e-2, 1.0, 1e2)


def matters(name, bug, x):
    info = torch.finfo(x.dtype)
    for _ in range(3):
        g = torch.randn_like(OPS[name][0](TORCH, x.double()))
        right, wrong = (gradient(TORCH, name, which, x.double(), g) for which in (None, bug))
        # The last term is the rounding of the backward pass itself, which saturation leaves as all there is.
        noise = (gradient(TORCH, name, None, TORCH.up(x), g.to(TORCH.up(x).dtype)) - right).abs().max()
        if (wrong - right).abs().max() < 16 * max(info.eps * right.abs().max(), info.eps * info.tiny, noise):
            return False
    return True


def results(f, x, g):
    x = x.clone().requires_grad_()
    y = f(x)
    return y.detach(), torch.autograd.grad(y, x, g.to(y.dtype))[0]


def twice_the_baseline(f, reference, x, g):
    runs = results(f, x, g), results(reference, x, g), results(reference, x.double(), g)
    for ours, baseline, truth in zip(*runs, strict=True):
        assert (ours - truth).abs().max() <= 2 * (baseline - truth).abs().max()


def in_jax(check, name, bug, x, is_fixed):
    with jax.enable_x64(x.dtype == torch.float64):
        array = jax.numpy.asarray(x.double().numpy(), str(x.dtype).removeprefix("torch."))
        check(jax_op(name, bug, array.dtype if is_fixed else None), array)


def declare_reference_case(name, bug, x):
    f, reference = torch_op(name, bug), plain_op(name)
    g = torch.randn_like(reference(x))
    peers = {
        "assert_close": lambda: torch.testing.assert_close(results(f, x, g), results(reference, x, g)),
        "by hand": partial(twice_the_baseline, f, reference, x, g),
    }
    check = partial(check_reference, f, reference, (x,))
    case("with a reference", "torch", bug or "right", expected=expected_for(bug), check=check, peers=peers)


def declare_gradient_cases(kind, name, bug, x, with_jax):
    is_fixed = kind == "fixed-dtype"
    f = torch_op(name, bug, x.dtype if is_fixed else None)
    # A user of torch's checker widens the arguments where the function allows it.
    leaf = (x if is_fixed else x.double()).clone().requires_grad_()
    peers = {"fast mode": partial(fast_gradcheck, f, leaf)}
    if x.numel() < 1000:
        peers["gradcheck"] = partial(torch.autograd.gradcheck, f, (leaf,))
    case(kind, "torch", bug or "right", expected=expected_for(bug), check=partial(check_grads, f, (x,)), peers=peers)
    if with_jax:
        check = partial(in_jax, lambda f, a: check_grads(f, (a,)), name, bug, x, is_fixed)
        peer = partial(
            in_jax, lambda f, a: jax.test_util.check_grads(f, (a,), 1, modes=["rev"]), name, bug, x, is_fixed
        )
        case(kind, "JAX", bug or "right", expected=expected_for(bug), check=check, peers={"test_util": peer})


def declare_kernel_cases(name, bug, x):
    """The same function as a compiled kernel, which has no record. Its peers' verdicts are those of "fixed-dtype"."""
    ways = {"compiled for one dtype": [x.dtype]}
    if x.dtype.itemsize == 2:
        ways["compiled, and takes float32"] = [x.dtype, torch.float32]
    for way, dtypes in ways.items():
        check = partial(check_grads, as_kernel(torch_op(name, bug), dtypes), (x,))
        case(way, "torch", bug or "right", expected=expected_for(bug), check=check)


def fast_gradcheck(f, x):
    # On a mismatch torch builds the whole Jacobian, only to word its message. That takes gigabytes here.
    torch.autograd.gradcheck.__globals__["_run_slow_mode_and_get_error"] = lambda *args, **kwargs: ""
    torch.autograd.gradcheck(f, (x,), fast_mode=True)


def declare(seed, name, dtype, shape, magnitude, with_jax):
    torch.manual_seed(seed)
    x = (torch.randn(shape, dtype=torch.float64) * magnitude).to(dtype)
    if not torch_op(name)(x).isfinite().all():
        return  # the result does not fit the dtype
    for bug in (None, *(bug for bug in BUGS if matters(name, bug, x))):
        declare_gradient_cases("free", name, bug, x, with_jax)
        declare_gradient_cases("fixed-dtype", name, bug, x, with_jax)
        declare_reference_case(name, bug, x)
        declare_kernel_cases(name, bug, x)


def groups():
    all_labels = list(itertools.product(OPS, DTYPES, SHAPES, MAGNITUDES))
    with_jax = np.random.default_rng(1).random(len(all_labels)) < JAX_SHARE
    return {labels: partial(declare, seed, *labels, with_jax[seed]) for seed, labels in enumerate(all_labels)}


PEER_TITLES = {
    "gradcheck": "torch's `gradcheck`, small cases",
    "fast mode": "torch's `gradcheck`, fast mode",
    "test_util": "`jax.test_util.check_grads`",
    "assert_close": "`torch.testing.assert_close`",
    "by hand": "twice the reference's error",
}


def tables(outcomes):
    table = [["function", "checker", "right: pass", "right: false alarm", "bugs: caught", "bugs: pass"]]
    for (kind, framework), own in sorted(grouped(outcomes, lambda outcome: outcome.case[:2]).items()):
        our_title = "`check_reference`" if kind == "with a reference" else f"`check_grads`, {framework}"
        for peer, title in {None: our_title, **PEER_TITLES}.items():
            right, bugs = verdicts(own, PASS, peer), verdicts(own, FAIL, peer)
            if right:
                table.append(
                    [kind, title, count_of(PASS, right), right.count(FAIL), count_of(FAIL, bugs), bugs.count(PASS)]
                )
    return {"gradients": table}
