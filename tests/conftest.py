import contextlib
import gc
import os
import sys

import hypothesis
import jax
import numpy as np
import pytest
import torch
from _pytest.pytester import SysModulesSnapshot

from pytest_mlnumerics import _backends
from pytest_mlnumerics._backends.protocols import Device
from pytest_mlnumerics._capabilities import machine
from pytest_mlnumerics._core.dtypes import as_dtype

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # xdist workers share one GPU
if not torch.cuda.device_count():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before torch's compiler imports Triton
jax.config.update("jax_disable_most_optimizations", True)  # compiling tiny ops is most of the JAX tests' time
jax.config.update("jax_num_cpu_devices", 4)  # they stand in for accelerators

# Built on the default profile even in CI, whose own profile would hide deadline and health check faults.
hypothesis.settings.register_profile(
    "seeded", hypothesis.settings.get_profile("default"), derandomize=True, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and JAX


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports what is left at exit as leaked


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["numpy", "torch", "jax"])
def make(request):
    """Builds an array in each framework in turn."""
    backend = _backends.arrays(request.param)

    def build(values, dtype="float32"):
        with backend.wide():
            return backend.from_numpy(np.asarray(values).astype(as_dtype(dtype).numpy))

    build.framework = request.param
    return build


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs a test module in a pytest of its own, in this process unless `fresh`."""

    def forget_only_the_suite(_):
        # torch and JAX cannot be imported twice, so what they load during an inner run has to stay.
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(pytester.path)):
                del sys.modules[name]

    monkeypatch.setattr(SysModulesSnapshot, "restore", forget_only_the_suite)

    def run_module(source, *args, fresh=False):
        if source is not None:
            pytester.makepyfile(test_it=source)
        runner = pytester.runpytest_subprocess if fresh else pytester.runpytest_inprocess
        return runner("-pno:randomly", "-pno:benchmark", "-pno:cacheprovider", "--strict-markers", *args)

    return run_module


class DescribedRuntime:
    def __init__(self, devices, lacks=()):
        self.devices, self.lacks, self.asked = devices, lacks, []

    def version(self):
        return "2.5.0.dev20240901+cu124"

    def counts(self):
        self.asked.append("counts")
        return {kind: len(found) for kind, found in self.devices.items()}

    def details(self, kind):
        self.asked.append("details")
        return self.devices[kind]

    def try_open(self, kind):
        if kind in self.lacks:
            raise RuntimeError("all CUDA-capable devices are busy or unavailable")

    def try_dtype(self, dtype, device):
        if (dtype.name, device) in self.lacks:
            raise TypeError(f"{device} has no {dtype}")

    def try_amp(self, dtype, device):
        pass

    def device_object(self, device):
        return device


class BrokenDriver(DescribedRuntime):
    def counts(self):
        raise RuntimeError("CUDA driver version is insufficient")


def broken_import():
    raise ImportError("libcudart.so.12: cannot open shared object file")


MACHINES = {
    "no GPU": lambda: {"torch": DescribedRuntime({}), "jax": DescribedRuntime({})},
    "T4": lambda: {"torch": DescribedRuntime({"cuda": [Device("Tesla T4", (7, 5), 15.6)]})},
    "two A100s": lambda: {"torch": DescribedRuntime({"cuda": [Device("A100", (8, 0), 42.4)] * 2})},
    "H100": lambda: {"torch": DescribedRuntime({"cuda": [Device("H100", (9, 0), 85.0)]})},
    "B200": lambda: {"torch": DescribedRuntime({"cuda": [Device("B200", (10, 0), 190.0)]})},
    "busy card": lambda: {"torch": DescribedRuntime({"cuda": [Device("H100", (9, 0), 85.0)]}, lacks=["cuda"])},
    "ROCm": lambda: {"torch": DescribedRuntime({"rocm": [Device("MI300X", None, 206.0)]})},
    "MPS": lambda: {"torch": DescribedRuntime({"mps": [Device("mps")]}, lacks=[("float64", "mps")])},
    "TPU": lambda: {"jax": DescribedRuntime({"tpu": [Device("TPU v5e")] * 4})},
    "no torch": lambda: {"jax": DescribedRuntime({})},
    "nothing": dict,
    "broken driver": lambda: {"torch": BrokenDriver({})},
    "broken import": lambda: {"torch": None},
}


@pytest.fixture
def describe_machine(monkeypatch):
    """Puts one of MACHINES in place of this one, and returns its runtimes."""

    def describe(name):
        runtimes = MACHINES[name]()
        installed = {**runtimes, "numpy": _backends.runtime("numpy")}
        described = machine.Machine(lambda name: installed[name] or broken_import(), installed.__contains__)
        monkeypatch.setattr(machine, "current", described)
        return runtimes

    return describe


@pytest.fixture(autouse=True)
def _jax_on_the_cpu(request):
    """Unless a test asks for a GPU, it sees the same arithmetic on every machine."""
    wants_gpu = request.node.get_closest_marker("requires_cuda")
    with contextlib.nullcontext() if wants_gpu else jax.default_device(_backends.runtime("jax").device_object("cpu")):
        yield


@pytest.fixture
def check_golden():
    """As the `assert_golden` fixture does it in a test that passes. It returns whether it wrote the file."""
    from pytest_mlnumerics._compare import golden
    from pytest_mlnumerics._core.files import write_whole

    def check(tree, file, closeness, *, update):
        if content := golden.check_golden(tree, file, closeness, update=update):
            write_whole(file, content)
        return bool(content)

    return check
