"""Holds every check to the same keywords, errors and result.

Each function below calls one check on code that is off by the share `error`, and so is correct for an error of 0.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pytest_mlnumerics as mln
from pytest_mlnumerics import CheckResult, InconclusiveCheck

X = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))


def check_reference(error, **keywords):
    return mln.check_reference(lambda x: x.sin() * (1 + error), torch.sin, X, **keywords)


def check_devices(error, **keywords):
    x = jnp.asarray(X.numpy())
    keywords.setdefault("grads", None if "wrt" in keywords else False)  # a traced array has no device to ask for

    def f(x):
        return jnp.sin(x) * (1 + error * x.device.id) if error else jnp.sin(x)

    return mln.check_devices(f, x, ["cpu:1"], **keywords)


def check_autocast(error, **keywords):
    return mln.check_autocast(lambda x: x.sin() * (1 + error * torch.is_autocast_enabled("cpu")), X, **keywords)


def check_grads(error, **keywords):
    return mln.check_grads(lambda x: (x + error * (x - x.detach())).sin(), X, **keywords)


def check_jvp(error, **keywords):
    def rule(primals, tangents):
        return primals[0].sin(), primals[0].cos() * tangents[0] * (1 + error)

    return mln.check_jvp(torch.sin, rule, X, **keywords)


def check_vjp(error, **keywords):
    def rule(x):
        return x.sin(), lambda cotangent: (x.cos() * cotangent * (1 + error),)

    return mln.check_vjp(torch.sin, rule, X, **keywords)


def check_contract(error, **keywords):
    return mln.check_contract(lambda x: x.sin() * (1 + error * (not x.is_contiguous())), X, **keywords)


def check_finite(error, **keywords):
    return mln.check_finite(lambda x: (x * 0 + 1 - 100 * error).sqrt(), X, **keywords)


def check_causal(error, **keywords):
    return mln.check_causal(lambda x: x.cumsum(1) + error * x.roll(-1, 1), X, **keywords)


def check_incremental(error, **keywords):
    def step(total, x):
        y = x.cumsum(1) + (0 if total is None else total * (1 + error))
        return y[:, -1:], y

    return mln.check_incremental(step, lambda x: x.cumsum(1), X, **keywords)


def check_padding(error, **keywords):
    return mln.check_padding(lambda x, mask: x.sin() * (1 + error * (not mask.all())), X, **keywords)


def check_packing(error, **keywords):
    return mln.check_packing(lambda x, offsets: x.sin() * (1 + error * (len(offsets) > 2)), X, **keywords)


def check_quantizer(error, **keywords):
    def quantize(x):
        scale = max(np.abs(x).max(), 1e-6) / 127
        return np.round(x / scale * (1 - error)), scale

    return mln.check_quantizer(quantize, X.numpy(), "int8", **keywords)


def check_transforms(error, **keywords):
    keywords.setdefault("grads", None if "wrt" in keywords else False)  # or the plain run is traced as well

    def f(x):
        return jnp.sin(x) * (1 + error * isinstance(x, jax.core.Tracer))

    return mln.check_transforms(f, jnp.asarray(X.numpy()), **keywords)


def check_steps(error, **keywords):
    return mln.check_steps(lambda x: [x, x + x.sin() * (1 + error)], lambda x: [x, x + x.sin()], X, **keywords)


def check_optimizer(error, **keywords):
    def descent(rate):
        return lambda params: torch.optim.SGD(params, rate)

    return mln.check_optimizer(descent(1 + error), descent(1), steps=2, params=[X], **keywords)


def check_resume(error, **keywords):
    def save(count, folder):
        (folder / "count").write_text(str(count * (1 + error)))

    def load(folder):
        return float((folder / "count").read_text())

    return mln.check_resume(float, lambda count: (count + 1, count), save, load, **keywords)


def check_distribution(error, **keywords):
    expected = torch.distributions.Uniform(0, 1)
    return mln.check_distribution(lambda: torch.rand(512) * (1 - error), expected, calls=64, **keywords)


CHECKS = [globals()[name] for name in mln.__all__ if name.startswith("check_")]
WITH_A_REFERENCE = [check_reference, check_devices, check_autocast, check_steps, check_optimizer]
COMPARE_TWO_RUNS = [check for check in CHECKS if check not in (check_quantizer, check_resume, check_distribution)]
DRAW_VALUES = [check for check in CHECKS if check not in (check_steps, check_resume)]
SELECT = [check for check in COMPARE_TWO_RUNS if check not in (check_jvp, check_vjp, check_steps, check_optimizer)]
MAY_LEAVE_GRADIENTS_OUT = [check for check in SELECT if check is not check_grads]

# Each shared keyword with the checks that take it, a good value, and bad values with their errors.
KEYWORDS = {
    "seed": (DRAW_VALUES, 7, [(1.5, TypeError, "seed must be an int"), (-1, ValueError, "seed must be at least 0")]),
    "err_msg": (CHECKS, "my kernel", [(3, TypeError, "err_msg must be a string")]),
    "precision": (COMPARE_TWO_RUNS, " TF32", [("int8", ValueError, "unknown precision 'int8'")]),
    "formula_rtol": (
        COMPARE_TWO_RUNS,
        1e-3,
        [(-1, ValueError, "formula_rtol must"), ("1%", TypeError, "formula_rtol")],
    ),
    "kwargs": ([*SELECT, check_steps, check_distribution], {}, [([1], TypeError, "kwargs must be a dict")]),
    "outputs": ([*SELECT, check_distribution], lambda y: y, [("logits", TypeError, "outputs must be a function")]),
    "wrt": (SELECT, 0, [(5, ValueError, "wrt=5 selects nothing"), ([1.5], TypeError, "wrt takes positions")]),
    "grads": (MAY_LEAVE_GRADIENTS_OUT, True, [("no", TypeError, "grads must be None, True or False")]),
}


def named(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize("check", CHECKS, ids=named)
def test_every_check_has_the_same_keywords_errors_and_result(check):
    taken = {name: entry for name, entry in KEYWORDS.items() if check in entry[0]}
    for result in check(0), check(0, **{name: good for name, (_, good, _) in taken.items()}):
        assert isinstance(result, CheckResult)
        assert isinstance(result.checked, tuple) and result.checked
        assert all(type(text) is str for text in (*result.checked, *result.skipped, *result.skipped.values()))

    for name, (_, _, bad_values) in taken.items():
        for value, error, message in bad_values:
            with pytest.raises(error, match=message):
                check(0, **{name: value})
    if "grads" in taken:
        with pytest.raises(ValueError, match="no effect with grads=False"):
            check(0, grads=False, wrt=0)
    with pytest.raises(TypeError, match="sede"):
        check(0, sede=1)

    with pytest.raises(AssertionError) as caught:
        check(0.03, err_msg="my kernel")
    assert not isinstance(caught.value, InconclusiveCheck)
    assert "(my kernel" in str(caught.value).splitlines()[0]


@pytest.mark.tolerance(rtol=0.1)
@pytest.mark.parametrize("check", CHECKS, ids=named)
def test_a_tolerance_for_comparisons_reaches_the_reference_checks_and_no_other(check):
    if check in WITH_A_REFERENCE:
        assert check(0.03).checked
    else:
        with pytest.raises(AssertionError):
            check(0.03)


def test_the_shared_keywords_have_one_default():
    defaults = {
        "seed": 0,
        "precision": None,
        "formula_rtol": None,
        "kwargs": None,
        "outputs": None,
        "wrt": None,
        "err_msg": "",
    }
    for check in set(CHECKS) - {check_grads, check_jvp, check_vjp}:  # whose defaults a marker may replace
        parameters = inspect.signature(getattr(mln, check.__name__)).parameters
        for name in defaults.keys() & parameters.keys():
            assert parameters[name].default == defaults[name]


HAVE_TWO_FORMULAS = [
    check for check in COMPARE_TWO_RUNS if check not in (check_finite, check_causal, check_padding, check_packing)
]


@pytest.mark.parametrize("check", HAVE_TWO_FORMULAS, ids=named)
def test_formula_rtol_accepts_an_approximation_and_no_more(check):
    with pytest.raises(AssertionError):
        check(1e-3)
    assert check(1e-3, formula_rtol=1e-2).checked
    with pytest.raises(AssertionError):
        check(0.05, formula_rtol=1e-2)
