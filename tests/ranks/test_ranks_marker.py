import json
import subprocess
import sys

import pytest

HEAD = """
    import pytest, torch, torch.distributed as dist
    from pytest_mlnumerics import on_ranks, requires_cuda

    def total(value):
        dist.all_reduce(found := torch.tensor(float(value)))
        return found
"""


@pytest.mark.parametrize("mode", ["prepend", "append", "importlib"])
def test_the_body_runs_on_each_rank_under_each_import_mode(run, mode):
    source = """
    pytestmark = pytest.mark.ranks(2)

    @pytest.mark.dtypes("float32", "bfloat16")
    @pytest.mark.parametrize("step", [1, 2])
    def test_sum(rank, world_size, step, dtype, assert_close, tmp_path):
        assert_close(total(rank * step).to(dtype), step * (world_size - 1))

    class TestInAClass:
        def test_without_arguments(self):
            assert total(1) == 2

    def test_fails(rank):
        print("seen by", rank)
        assert total(1).item() + rank == 2

    def test_skips():
        pytest.skip("not today")

    def test_a_skip_hides_no_failure(rank):
        pytest.fail("broken") if rank else pytest.skip("not today")
    """
    result = run(HEAD + source, f"--import-mode={mode}", "-v", "-rs")
    result.assert_outcomes(passed=5, failed=2, skipped=1)
    result.stdout.fnmatch_lines(
        ["*test_fails?2ranks? FAILED*", "*on rank 1 of 2: assert (2.0 + 1) == 2", "?rank 1? seen by 1", "*not today"]
    )
    result.stdout.no_fnmatch_line("*pytest_mlnumerics/*")


def test_our_markers_fixtures_and_reports_reach_the_ranks(run, pytester):
    pytester.makeconftest("def pytest_mlnumerics_tolerance(dtype): return (0.5, 0) if dtype == 'float16' else None")
    source = """
    pytestmark = pytest.mark.ranks(2)

    @pytest.mark.tolerance(rtol={"float32": 0.1})
    @pytest.mark.default_dtype("float16")
    def test_tolerances(assert_close):
        assert_close(torch.tensor(1.4), torch.tensor(1.0))
        assert_close(torch.tensor(1.05).float(), torch.tensor(1.0).float())
        torch.testing.assert_close(total(1).float(), torch.tensor(2.0).float())

    @pytest.mark.gradcheck
    def test_gradcheck(rank):
        return lambda x: x * (x.detach() if rank else x), torch.randn(3)

    def test_forgotten_assert(allclose):
        allclose(1.0, 2.0)

    def test_golden(rank, assert_golden):
        assert_golden(torch.tensor(rank))
    """
    result = run(HEAD + source, "--mlnumerics-audit", "--mlnumerics-report=report.json", "--mlnumerics-update")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["*on rank 1 of 2: check_grads*", "*is `assert` missing?", "golden files written: 2"])
    report = (pytester.path / "report.json").read_text()
    assert all(check in json.dumps(json.loads(report)) for check in ("torch.testing.assert_close", '"assert_close"'))


def test_too_few_cards_skip_or_fail(run, describe_machine):
    describe_machine("H100")
    source = HEAD + "\n    @requires_cuda\n    @pytest.mark.ranks(2)\n    def test_it(): ..."
    run(source, "-rs").stdout.fnmatch_lines(["SKIPPED*needs 2 CUDA devices*"])
    run(source, "--mlnumerics-require=cuda").assert_outcomes(failed=1)


def test_with_given_the_marker_points_to_on_ranks(run):
    source = """
    from hypothesis import given, strategies

    @pytest.mark.ranks(2)
    @given(x=strategies.integers())
    def test_it(x): ...
    """
    result = run(HEAD + source)
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*does not go with @given*use on_ranks in the test"])


def test_under_torchrun_nothing_is_started(pytester):
    source = """
    import os

    @pytest.mark.ranks(2, 3)
    def test_marker(rank):
        assert rank == int(os.environ["RANK"]) and total(rank) == 1

    def test_adapter():
        here = os.getpid()
        found = on_ranks(lambda x: x + total(os.getpid() == here), split=0, join=0)(torch.arange(3.0))
        assert found.tolist() == [2, 3, 4]

    def test_an_exception_reaches_every_process():
        with pytest.raises(ZeroDivisionError, match="on rank 0 of 2"):
            on_ranks(lambda: 1 / dist.get_rank())()
    """
    pytester.makepyfile(test_it=HEAD + source)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [*launcher, "-m", "pytest", "-q", "-pno:randomly", "-pno:cacheprovider"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0 and done.stdout.count("3 passed, 1 skipped") == 2, done.stdout + done.stderr
