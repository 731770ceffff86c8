"""What an exception means: a function may decline a dtype, a layout or a size, and nothing else is passed over."""

import sys
import unittest
import warnings

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from pytest_mlnumerics import _backends, check_contract, check_devices, check_finite, check_grads, check_reference
from pytest_mlnumerics._backends.torch.arrays import TorchArrays
from pytest_mlnumerics._core import private, scope
from pytest_mlnumerics._core.scope import PACKAGE

CHECKS = {
    "reference": lambda f, x: check_reference(
        torch.sin, lambda x: f(x) * x.max().sign().item(), x
    ),  # no replay is whole
    "grads": lambda f, x: check_grads(lambda x: f(x) * x.max().sign().item(), x),
    "contract": lambda f, x: check_contract(f, x, batch_axis=0),
}
FATAL = [
    torch.OutOfMemoryError("CUDA out of memory"),
    MemoryError(),
    RuntimeError("RESOURCE_EXHAUSTED: while allocating"),
    RuntimeError("CUDA error: an illegal memory access was encountered"),
    RuntimeError("Triton Error [CUDA]: device-side assert triggered"),
]


def raising_later(error):
    """For anything but the caller's own dtype, layout and size."""

    def f(x):
        if (x.dtype, x.shape, x.is_contiguous()) != (torch.float32, (4, 8), True):
            raise error
        return x.sin()

    return f


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("error", FATAL, ids=repr)
def test_only_a_refusal_is_passed_over(check, error):
    assert CHECKS[check](raising_later(TypeError("not for me")), torch.randn(4, 8)).skipped
    with pytest.raises((type(error), AssertionError)) as caught:
        CHECKS[check](raising_later(error), torch.randn(4, 8))
    assert error in (caught.value, caught.value.__cause__)


def test_a_device_fault_names_the_call_that_caused_it():
    with pytest.raises(
        AssertionError, match=r"run \d+, with args\[0\]: float32 \(4, 8\) with strides \(1, 4\).*illegal"
    ):
        check_contract(raising_later(FATAL[3]), torch.randn(4, 8))

    def kernel(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(lambda g: g if g.storage_offset() == 0 else raising_later(FATAL[3])(g[0]))
        return y

    with pytest.raises(
        AssertionError, match=r"backward, for the incoming gradients of output: .* at offset 1: a device"
    ):
        check_reference(kernel, torch.sin, torch.randn(4, 8))


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.filterwarnings("error")
def test_a_warning_is_no_refusal(check):
    def f(x):
        if x.dtype == torch.float64 or not x.is_contiguous():
            warnings.warn("slow path", stacklevel=1)
        return x.sin()

    assert set(CHECKS[check](f, torch.randn(4, 8)).skipped) <= {"offsets"}


@pytest.mark.parametrize("check", ["reference", "grads"])
def test_an_error_of_our_own_is_no_refusal(check, monkeypatch):
    adopt = TorchArrays.adopt
    monkeypatch.setattr(TorchArrays, "adopt", lambda self, x, *rest: adopt(self, x, *rest * (1 + (x.itemsize == 8))))
    with pytest.raises(TypeError, match="positional arguments"):
        CHECKS[check](torch.sin, torch.randn(4, 8))


@pytest.mark.parametrize("check", [check_finite, check_grads, check_contract])
def test_an_interrupt_at_any_line_leaves_the_callers_objects(check):
    model, x, log = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()), torch.randn(3, 2), [1]
    model.register_forward_pre_hook(lambda _, args: args[1].append(2) or args[:1])
    held, state = [*model.parameters(), *model.buffers()], torch.get_rng_state()
    restoring = (
        PACKAGE + "_run/state.py",
        PACKAGE + "_backends/torch/modules.py",
        PACKAGE + "_backends/torch/state.py",
    )

    def interrupted(at):
        lines = iter(range(sys.maxsize))

        def trace(frame, event, _):
            if event == "line" and next(lines) == at:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename in restoring or frame.f_code.co_name == "restore" else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            check(model, (x, log))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    for at in range(1200, 4000, 23):
        assert interrupted(at) or check is check_finite
        assert all(a is b for a, b in zip(held, [*model.parameters(), *model.buffers()], strict=True))
        assert log == [1] and torch.equal(state, torch.get_rng_state()) and not model[1].running_mean.any()


@pytest.fixture
def compiled():
    """Compiles with a backend that scales each result, and counts the compiled calls."""
    torch._dynamo.reset()

    def compile_with(f, factor=1):
        def backend(graph, _):
            return lambda *args: compile_with.calls.append(None) or tuple(factor * y for y in graph(*args))

        return torch.compile(f, backend=backend, dynamic=False)

    compile_with.calls = []
    yield compile_with
    assert not private._lost
    torch._dynamo.reset()


def test_a_miscompiled_function_is_checked_compiled_at_any_count(compiled):
    miscompiled = compiled(lambda x: x.sin(), 1.1)
    for size in range(2, 14):
        with pytest.raises(AssertionError, match="wrong"):
            check_reference(miscompiled, torch.sin, torch.randn(size))


def test_also_after_its_caller_has_used_up_the_limit(compiled):
    miscompiled = compiled(lambda x: x.sin(), 1.1)
    for size in range(2, 12):
        miscompiled(torch.ones(size))
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(miscompiled, torch.sin, torch.randn(20))


def test_no_check_uses_up_its_callers_compilations(compiled):
    f, limit = compiled(lambda x: x.log() + 1), torch._dynamo.config.recompile_limit
    for size in range(2, 5):
        check_contract(f, torch.rand(size, 4) + 1)
        check_reference(lambda x: (x + 0).log() + 1.001, f, torch.rand(size).bfloat16() / 4 + 0.3, grads=False, atol=1)
    with pytest.raises(AssertionError, match="began at"):
        check_finite(f, -torch.ones(3))
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(torch.log, f, torch.rand(3))
    compiled.calls.clear()
    for size in range(20, 20 + limit):
        f(torch.ones(size))
    assert len(compiled.calls) == limit == torch._dynamo.config.recompile_limit


def test_checks_run_under_a_transfer_guard():
    f, x = jax.jit(jnp.tanh), jnp.linspace(-2, 2, 8)
    with jax.transfer_guard("disallow"):
        assert check_reference(f, f, x) and check_grads(f, x) and check_contract(f, x) and check_finite(f, x)


def test_without_float64_on_the_device_the_reference_runs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(type(_backends.arrays("jax")), "has_float64", lambda _, device: device != "cpu:1")
    x, seen = jax.device_put(jnp.linspace(-2, 2, 8), jax.devices("cpu")[1]), set()
    result = check_reference(jnp.sin, lambda x: seen.add((x.dtype.name, x.device.id)) or jnp.sin(x), x, grads=False)
    assert not result.skipped and ("float64", 0) in seen and ("float64", 1) not in seen
    assert check_grads(jnp.sin, x).dtype == "float32"


def test_check_devices_skips_if_jax_has_no_cpu(monkeypatch, describe_machine):
    def no_cpu(device):
        raise ValueError(f"JAX has no device {device!r} here")

    monkeypatch.setattr(scope, "current", scope.Scope())
    describe_machine("TPU")["jax"].device_object = no_cpu
    with pytest.raises(unittest.SkipTest, match="needs the CPU"):
        check_devices(jnp.sin, jnp.ones(2))


def test_an_accelerator_that_the_function_starts_is_rewound_too(monkeypatch):
    started, draws = [], [0]

    class Generator:
        get_rng_state = staticmethod(lambda _: torch.tensor(draws))
        set_rng_state = staticmethod(lambda state, _: draws.__setitem__(0, int(state)))

    def f(x):
        started[:], draws[0] = ["cuda:0"], draws[0] + 1
        return x * draws[0]

    monkeypatch.setattr(type(_backends.state("torch")), "accelerators", lambda _: list(started))
    monkeypatch.setattr(torch, "get_device_module", lambda _: Generator)
    assert check_grads(f, torch.randn(3))
