import pytest

NEEDS_CUDA = """
    import pytest
    from pytest_mlnumerics import requires_amp, requires_cuda

    @pytest.fixture(scope="module")
    def model():
        raise AssertionError("set up in vain")

    @requires_cuda
    def test_bare(model): ...

    @pytest.mark.requires_cuda(count=2)
    class TestCalled:
        def test_it(self, model): ...

    @pytest.mark.parametrize("k", [1, pytest.param(2, marks=requires_amp)])
    def test_param(k): ...

    @requires_cuda(absent=True)
    def test_absent(): ...
"""


def test_skips_come_before_fixtures_and_are_counted(run, describe_machine):
    describe_machine("no GPU")
    result = run(NEEDS_CUDA, "-rs")
    result.assert_outcomes(passed=2, skipped=3)
    result.stdout.fnmatch_lines(
        [
            "skipped for a missing capability: cuda: 2, amp: 1",
            "SKIPPED*test_it.py:8: needs 1 CUDA device; found torch 2.5* with no accelerator",
        ]
    )


def test_absent_skips_where_the_capability_is(run, describe_machine):
    describe_machine("H100")
    run(NEEDS_CUDA, "-k", "absent or param", "--mlnumerics-require=cuda").assert_outcomes(passed=2, skipped=1)


@pytest.mark.parametrize(("described", "cause"), [("no GPU", "no accelerator"), ("broken driver", "insufficient")])
def test_require_turns_skips_into_errors(run, describe_machine, described, cause):
    describe_machine(described)
    result = run(NEEDS_CUDA, "--mlnumerics-require=cuda")
    result.assert_outcomes(passed=2, errors=3)
    result.stdout.fnmatch_lines([f"needs 1 CUDA device; found*{cause}*"])


@pytest.mark.parametrize("args", [(), ("-k", "nothing")])
def test_require_is_red_even_if_no_test_asks(run, pytester, describe_machine, args):
    describe_machine("no GPU")
    pytester.makeini("[pytest]\nmlnumerics_require = torch, cuda")
    result = run("def test_it(): pass", *args)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["ERROR: --mlnumerics-require=cuda needs 1 CUDA device*"])
    describe_machine("T4")
    assert run(None).ret == pytest.ExitCode.OK


def test_check_devices_counts_as_a_skip_for_cuda(run, describe_machine):
    describe_machine("no GPU")
    source = "import torch, pytest_mlnumerics as m\ndef test_it(): m.check_devices(torch.sin, torch.ones(1))"
    run(source).stdout.fnmatch_lines(["*missing capability: cuda: 1"])
    run(source, "--mlnumerics-require=gpu").assert_outcomes(failed=1)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_capabilities_hook_with_and_without_xdist(run, pytester, workers):
    pytester.makeconftest("""
        asked = []
        def pytest_mlnumerics_capabilities():
            return {"fast_disk": lambda: asked.append(1) or len(asked) == 1, "triton": lambda: 1 / 0, "nccl": False}
    """)
    source = """
        import pytest
        from pytest_mlnumerics import available, requires

        @requires("fast_disk")
        def test_present():
            assert available("fast_disk") and not available("nccl")

        @requires("triton")
        def test_crashed(): ...
    """
    result = run(source, "-n", workers, "-rs", "--mlnumerics-require=nccl")
    result.assert_outcomes(passed=1, skipped=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*capability: triton: 1", "ERROR*nccl*", "SKIPPED*ZeroDivisionError*"])
    run(source, "-n", workers, "--mlnumerics-require=triton").assert_outcomes(passed=1, errors=1)


def test_a_fault_in_the_hook_shows_its_line(run, pytester):
    pytester.makeconftest("def pytest_mlnumerics_capabilities(): return {'nccl': int('x')}")
    result = run("import pytest\n@pytest.mark.requires('nccl')\ndef test_it(): ...")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["conftest.py:1: ValueError"])


def test_each_folder_has_its_own_probe_for_a_name(run, pytester):
    for folder, answer in (("has", True), ("lacks", False)):
        files = {
            "__init__": "",
            "conftest": f"def pytest_mlnumerics_capabilities(): return {{'kernel': lambda: {answer}}}",
            "test_it": f"import pytest_mlnumerics as m\ndef test_it(): assert m.available('kernel') is {answer}",
        }
        pytester.makepyfile(**{f"{folder}/{name}": text for name, text in files.items()})
    run(None).assert_outcomes(passed=2)


def test_a_dtype_class_is_not_taken_for_the_test(run):
    source = """
        import jax.numpy as jnp, numpy as np
        from pytest_mlnumerics import requires_dtype

        @requires_dtype(jnp.bfloat16)
        @requires_dtype(np.float32)
        def test_it(): ...
    """
    run(source).assert_outcomes(passed=1)


MATRIX = """
    import pytest

    @pytest.mark.devices
    @pytest.mark.dtypes("fp32", "bf16")
    def test_found(device, dtype): ...

    @pytest.mark.devices("cpu", "mps")
    def test_named(device): ...
"""


def test_the_matrix_skips_what_the_machine_lacks(run, describe_machine):
    describe_machine("T4")
    result = run(MATRIX, "-v", "--mlnumerics-require=cuda")
    result.assert_outcomes(passed=4, skipped=2)
    result.stdout.fnmatch_lines(["*test_found?cuda-bfloat16? SKIPPED*", "*test_named?mps? SKIPPED*"])


def test_options_narrow_the_matrix(run, describe_machine):
    describe_machine("H100")
    result = run(MATRIX, "-v", "--mlnumerics-devices=cuda", "--mlnumerics-dtypes=torch.bfloat16,half")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*test_found?cuda-bfloat16? PASSED*"])
    assert run(None, "--mlnumerics-dtypes=float33").ret == pytest.ExitCode.USAGE_ERROR


def test_cases_are_the_frameworks_own_objects(run):
    source = """
        import jax, jax.numpy as jnp, numpy as np, pytest, torch

        pytestmark = pytest.mark.dtypes

        @pytest.fixture
        def ones(device, dtype):
            return torch.ones(1, device=device, dtype=dtype)

        @pytest.mark.devices("cpu")
        def test_torch(ones, device, dtype):
            assert (ones.device, ones.dtype) == (device, dtype)

        @pytest.mark.devices("cpu", framework="jax")
        def test_jax_skips_float64(device, dtype):
            assert jnp.ones(1, dtype, device=device).dtype == dtype

        @pytest.mark.x64
        @pytest.mark.dtypes("float64", framework="jax")
        def test_jax_in_x64(dtype):
            assert jnp.ones(1, dtype).dtype == np.float64

        def test_without_the_argument(): ...
    """
    run(source).assert_outcomes(passed=9, skipped=1)


@pytest.mark.parametrize(
    "test",
    [
        "devices('cdua')\ndef test_it(device): ...",
        "dtypes('fp32', framwork='jax')\ndef test_it(dtype): ...",
        "dtypes([])\ndef test_it(dtype): ...",
        "dtypes\ndef test_it(): ...",
        "dtypes\nclass TestIt(unittest.TestCase):\n def test_it(self): ...",
    ],
)
def test_a_bad_matrix_is_an_error(run, test):
    run(f"import pytest, unittest\n@pytest.mark.{test}").assert_outcomes(errors=1)


def test_switches_are_set_for_the_test_and_restored_when_it_fails(run):
    source = """
        import jax, jax.numpy as jnp, pytest, torch

        def state():
            product = torch.ones(2, 2) @ torch.ones(2, 2)
            tf32 = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
            return product.dtype, jnp.ones(1).dtype, *tf32, jax.config.jax_default_matmul_precision

        BEFORE = state()

        @pytest.fixture(scope="module")
        def shared():
            yield state()
            assert state() == BEFORE

        @pytest.fixture
        def own():
            return state()

        @pytest.mark.xfail(raises=KeyError, strict=True)
        @pytest.mark.autocast("bfloat16", device="cpu")
        @pytest.mark.x64
        @pytest.mark.tf32(False)
        def test_set(own, shared):
            assert state() == (torch.bfloat16, "float64", False, False, "highest")
            assert own == (torch.float32, *state()[1:]) and shared == BEFORE
            raise KeyError

        @pytest.mark.tf32
        @pytest.mark.autocast("float16")
        def test_set_otherwise():
            assert state() == (torch.float16, "float32", True, True, "tensorfloat32")

        def test_restored():
            assert state() == BEFORE
    """
    run(source).assert_outcomes(passed=2, xfailed=1)


def test_cuda_autocast_without_a_gpu_is_skipped(run, describe_machine):
    describe_machine("no GPU")
    run("import pytest\n@pytest.mark.autocast('cuda')\ndef test_it(): ...").assert_outcomes(skipped=1)
