import pytest

from pytest_mlnumerics import available
from pytest_mlnumerics._capabilities import machine
from pytest_mlnumerics._capabilities.requirements import requirement

NVIDIA = {"T4", "two A100s", "H100"}
WITH_TORCH = {*NVIDIA, "no GPU", "ROCm", "MPS"}


@pytest.mark.parametrize(
    ("name", "keywords", "met_on"),
    [
        ("torch", {"version": ">=2.5,<3"}, WITH_TORCH),
        ("torch", {"version": ">=2.6"}, set()),
        ("jax", {}, {"no GPU", "TPU", "no torch"}),
        ("cuda", {}, NVIDIA),
        ("cuda", {"count": 2}, {"two A100s"}),
        ("cuda", {"capability": (8, 0)}, {"two A100s", "H100"}),
        ("cuda", {"capability": "8.9"}, {"H100"}),
        ("cuda", {"memory_gb": 40}, {"two A100s", "H100"}),
        ("cuda", {"framework": "jax"}, set()),
        ("gpu", {}, {*NVIDIA, "ROCm", "MPS"}),
        ("mps", {}, {"MPS"}),
        ("tpu", {}, {"TPU"}),
        ("amp", {}, {*NVIDIA, "ROCm"}),
        ("amp", {"dtype": "bf16"}, {"two A100s", "H100", "ROCm"}),
        ("dtype", {"dtype": "float8_e4m3fn", "device": "cuda"}, {"H100", "ROCm"}),
        ("dtype", {"dtype": "float64", "device": "mps"}, set()),
        ("dtype", {"dtype": "bfloat16", "device": "tpu"}, {"TPU"}),
        ("dtype", {"dtype": "float64", "device": "tpu"}, set()),
    ],
)
def test_decisions_on_described_machines(describe_machine, name, keywords, met_on):
    for described in [*WITH_TORCH, "TPU", "no torch", "nothing"]:
        describe_machine(described)
        assert available(name, **keywords) is (described in met_on), described


@pytest.mark.parametrize(
    ("described", "found"),
    [
        ("T4", "Tesla T4 (capability 7.5, 16 GB)"),
        ("ROCm", "with 1 rocm device"),
        ("nothing", "torch is not installed"),
        ("broken driver", "RuntimeError: CUDA driver version is insufficient"),
        ("broken import", "ImportError: libcudart.so.12"),
    ],
)
def test_a_reason_says_what_was_needed_and_found(describe_machine, described, found):
    describe_machine(described)
    reason = requirement("cuda", (), {"capability": (8, 0)}).problem(machine.current)
    assert reason.startswith("needs 1 CUDA device with capability 8.0; found") and found in reason


def test_probes_run_once_and_start_cuda_only_if_they_must(describe_machine):
    torch = describe_machine("H100")["torch"]
    assert available("cuda") and available("gpu") and available("cuda")
    assert torch.asked == ["counts"]


@pytest.mark.parametrize(
    ("name", "keywords", "error", "message"),
    [
        ("cdua", {}, ValueError, "Did you mean 'cuda'"),
        ("cuda", {"memory": 8}, TypeError, "Did you mean 'memory_gb'"),
        ("cuda", {"count": 0}, ValueError, "at least 1"),
        ("cuda", {"capability": "hopper"}, ValueError, "compute capability"),
        ("cuda", {"framework": "tf"}, ValueError, "unknown framework"),
        ("torch", {"version": "2.4+"}, ValueError, "version range"),
        ("amp", {"dtype": "float32"}, ValueError, "float16 or bfloat16"),
        ("dtype", {}, TypeError, "missing"),
        ("api", {"name": "torch..x"}, ValueError, "dotted name"),
    ],
)
def test_bad_input_is_an_error_on_any_machine(describe_machine, name, keywords, error, message):
    describe_machine("nothing")
    with pytest.raises(error, match=message):
        available(name, **keywords)
