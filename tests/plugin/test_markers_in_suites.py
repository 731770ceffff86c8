"""The markers beside a suite's own markers, fixtures and ways to parametrize."""

import textwrap

import pytest

HEAD = "import pytest, torch, unittest\nimport pytest_mlnumerics as m\n"


@pytest.fixture
def suite(run):
    return lambda source, *options: run(HEAD + textwrap.dedent(source), *options)


def test_an_imported_marker_acts_though_the_project_registers_its_name(suite, describe_machine):
    describe_machine("no GPU")
    source = """
        @m.requires_cuda
        def test_bare(): ...

        @m.requires_cuda(count=2, reason="exercises the ring")
        def test_called(): ...

        @pytest.mark.requires_cuda("the project's")
        def test_theirs(): ...
    """
    result = suite(source, "-rs", "-omarkers=requires_cuda: needs a GPU")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["*needs 2 CUDA devices; found * (exercises the ring)"])


@pytest.mark.parametrize(
    ("module", "base", "decorator"),
    [
        ("absl.testing", "parameterized.TestCase", "parameters(1, 2)"),
        ("parameterized", "unittest.TestCase", "expand([1, 2])"),
    ],
)
def test_marks_above_parameterized_apply(suite, module, base, decorator):
    pytest.importorskip(module)
    source = f"""
        from {module} import parameterized
        nowhere = m.requires_api("no.such.name")

        class TestIt({base}):
            RTOL = 0.1

            @pytest.mark.tolerance(rtol=RTOL)
            @parameterized.{decorator}
            @pytest.mark.tolerance(atol=0)
            def test_loose(self, n):
                assert m.tolerance("float32") == m.Tolerance(0.1, 0)

            @nowhere
            @parameterized.{decorator}
            def test_skipped(self, n): ...
    """
    suite(source).assert_outcomes(passed=2, skipped=2)


@pytest.mark.parametrize(
    ("first", "second", "outcome"),
    [
        ("dtypes('float32')", "dtypes('float64', 'fp32')", {"passed": 2}),
        ("dtypes('float32', framework='jax')", "dtypes('float64', framework='torch')", {"errors": 1}),
        ("tolerance(rtol={'half': 1})", "tolerance(rtol={'double': 2}, atol=1)", {"passed": 1}),
        ("tolerance(rtol=1)", "tolerance(rtol=2)", {"errors": 1}),
        ("gradcheck(order=1)", "gradcheck(order=2)", {"errors": 1}),
        ("autocast('bfloat16')", "autocast('float16')", {"errors": 1}),
        ("x64(True)", "x64(False)", {"errors": 1}),
    ],
)
def test_stacked_markers_add_up_or_are_refused(suite, first, second, outcome):
    argument = "dtype" if "dtypes" in first else ""
    suite(f"@pytest.mark.{first}\n@pytest.mark.{second}\ndef test_it({argument}): ...").assert_outcomes(**outcome)


def test_a_cases_mark_and_a_subclasss_are_the_closer_ones(suite):
    source = """
        @pytest.mark.tolerance(rtol=1)
        class TestBase:
            rtol = 1

            def test_class(self):
                assert m.tolerance("float32").rtol == self.rtol

        @pytest.mark.tolerance(rtol=2)
        class TestDerived(TestBase):
            rtol = 2

        @pytest.mark.tolerance(rtol=1)
        @pytest.mark.dtypes("float32", pytest.param("half", marks=pytest.mark.tolerance(rtol=2), id="narrow"))
        def test_case(dtype, request):
            assert m.tolerance(dtype).rtol == 4 / dtype.itemsize == 1 + ("narrow" in request.node.name)
    """
    suite(source).assert_outcomes(passed=4)


@pytest.mark.parametrize(
    ("library", "outcome"),
    [
        ("def fused(): ...", "passed"),
        ("other = 1", "skipped"),
        ("def fused(:", "errors"),
        ("import a_missing_dependency", "errors"),
        ("import os; os.missing", "errors"),
    ],
)
def test_requires_api_skips_for_a_missing_name_alone(suite, pytester, library, outcome):
    pytester.syspathinsert()
    pytester.makepyfile(**{"mylib/__init__": "", "mylib/ops": library})
    suite("@m.requires_api('mylib.ops.fused')\ndef test_it(): ...").assert_outcomes(**{outcome: 1})


@pytest.mark.parametrize(
    ("machine", "devices", "status"), [("no GPU", "cuda", 1), ("no GPU", "cpu,cuda", 0), ("H100", "cuda", 0)]
)
def test_a_run_for_a_device_on_which_nothing_ran_fails(suite, describe_machine, machine, devices, status):
    describe_machine(machine)
    result = suite(
        "@pytest.mark.devices\ndef test_it(device): ...\ndef test_plain(): ...", f"--mlnumerics-devices={devices}"
    )
    assert result.ret == status == ("no test ran there" in result.stdout.str())


@pytest.mark.parametrize("scope", ["class", "module", "session"])
def test_the_matrix_serves_fixtures_of_any_scope(suite, scope):
    source = f"""
        pytestmark = [pytest.mark.devices("cpu"), pytest.mark.dtypes("float32", "float16")]
        built = []

        @pytest.fixture(scope="{scope}")
        def ones(device, dtype):
            built.append(dtype)
            return torch.ones(1, device=device, dtype=dtype)

        class TestIt:
            def test_a(self, ones, dtype):
                assert ones.dtype == dtype and built.count(dtype) == 1

            test_b = test_a

        @pytest.mark.parametrize("size, dtype", [(1, "anything")])
        def test_own_cases(size, dtype):
            assert dtype == "anything"
    """
    suite(source).assert_outcomes(passed=5)


def test_a_displaced_fixture_is_named(suite):
    source = (
        "@pytest.fixture\ndef dtype(): ...\n@pytest.mark.dtypes('float32', 'half')\ndef test_it(dtype): assert dtype"
    )
    suite(source).stdout.fnmatch_lines(["*stood in for the project's fixture 'dtype' in 2 tests"])


def test_one_expression_selects_the_tests_that_need_a_gpu(suite):
    needing = ["requires_cuda", "requires_gpu", "requires_mps", "requires_amp", "requires('cuda', count=2)"]
    needing += ["requires_dtype('bf16', 'cuda')", "autocast('cuda')"]
    others = ["requires_cuda(absent=True)", "requires_amp('bf16', 'cpu')", "requires_dtype('bf16')", "autocast"]
    source = "@pytest.mark.devices('cpu', 'cuda')\ndef test_case(device): ...\n"
    for kind, markers in (("gpu", needing), ("rest", others)):
        source += "".join(f"@pytest.mark.{x}\ndef test_{kind}_{i}(): ...\n" for i, x in enumerate(markers))
    for expression, kind, device, count in (("needs_gpu", "gpu", "cuda", 7), ("not needs_gpu", "rest", "cpu", 4)):
        lines = suite(source, "--collect-only", "-q", "-m", expression).outlines
        expected = [f"test_case[{device}]", *(f"test_{kind}_{i}" for i in range(count))]
        assert [line.partition("::")[2] for line in lines if "::" in line] == expected


@pytest.mark.parametrize(("machine", "outcome"), [("T4", "skipped"), ("H100", "passed"), ("B200", "skipped")])
def test_a_range_of_capabilities(suite, describe_machine, machine, outcome):
    describe_machine(machine)
    suite("@m.requires_cuda(capability='>=9.0, <10')\ndef test_it(): ...").assert_outcomes(**{outcome: 1})


def test_default_dtype_covers_the_test_and_its_fixtures(suite):
    source = """
        @pytest.fixture
        def ones(): return torch.ones(1)

        @pytest.mark.default_dtype("float64")
        def test_set(ones):
            assert ones.dtype == torch.ones(1).dtype == torch.float64

        def test_restored(ones):
            assert ones.dtype == torch.float32

        @pytest.mark.default_dtype("int32")
        def test_refused(): ...
    """
    suite(source).assert_outcomes(passed=2, errors=1)


def test_the_suites_framework(suite):
    source = "import jax\n@pytest.mark.devices('cpu')\ndef test_it(device): assert isinstance(device, jax.Device)"
    suite(source, "-omlnumerics_framework=JAX # ours").assert_outcomes(passed=1)
    assert suite(source, "-omlnumerics_framework=flax").ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize("label", ["gradcheck", "gradcheck('slow')", "requires", "requires('network')"])
def test_a_plain_label_is_told_how_to_stay_one(suite, label):
    source = f"@pytest.mark.{label}\ndef test_it(): ..."
    suite(source).stdout.fnmatch_lines(["*register it under `markers`*"])
    suite(source, f"-omarkers={label}").assert_outcomes(passed=1)
