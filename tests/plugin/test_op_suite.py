import textwrap

import pytest
import torch

HEAD = """import numpy as np, torch, torch.nn.functional as F
from pytest_mlnumerics import op_suite, strategies

def silu(x): return x * x.sigmoid()
"""


@pytest.fixture
def suite(run, monkeypatch):
    compile_fully = torch.compile  # Inductor takes most of a minute for each op
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_fully(f, backend="aot_eager"))
    yield lambda source, *options, **how: run(HEAD + textwrap.dedent(source), "-v", "-rs", *options, **how)
    torch._dynamo.reset()


def outcomes(result):
    lines = (line.split() for line in result.outlines if line.startswith("test_it.py::"))
    return {words[0].rpartition("::test_")[2]: words[1] for words in lines}


def test_a_right_op_passes_and_what_does_not_apply_is_skipped(suite):
    source = """
        cases = dict(dtypes=["fp32", "bf16"], devices="cpu", max_examples=3)
        TestIt = op_suite(F.silu, reference=silu, inputs="b d", batch_axis=0, **cases)
    """
    result = suite(source, "-omarkers=dtypes: the project's own")
    result.assert_outcomes(passed=9, skipped=1)
    result.stdout.fnmatch_lines(["*test_it.py:7: autocast is for torch's float32"])


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("lambda x: x.argmax(-1), reference=lambda x: x.argmax(-1)", {"reference": "PASSED", "grads": "SKIPPED"}),
        ("lambda x: x * x.sum().item(), grads=False", {"reference": "SKIPPED", "transforms": "SKIPPED"}),
        ("np.tanh, framework='numpy'", {"contract": "PASSED", "grads": "SKIPPED", "transforms": "SKIPPED"}),
        ("__import__('jax').numpy.tanh, framework='jax'", {"transforms": "PASSED", "autocast": "SKIPPED"}),
        ("torch.nn.Linear(4, 3).double()", {"grads": "PASSED", "transforms": "PASSED"}),
        ("lambda x: x * x.sigmoid().detach(), reference=silu", {"reference": "FAILED", "grads": "FAILED"}),
        ("lambda x: x - x.mean(), batch_axis=0", {"contract": "FAILED", "grads": "PASSED"}),
        ("lambda x: x + torch.compiler.is_compiling()", {"transforms": "FAILED"}),
        (
            "F.silu, reference=F.relu, xfail={'reference': 'known', 'grads': 'mended'}",
            {"reference": "XFAIL", "grads": "FAILED"},
        ),
        ("F.silu, skip={'float32': 'not yet'}", {"grads": "SKIPPED"}),
    ],
)
def test_each_outcome_is_in_the_test_that_one_expects(suite, declaration, expected):
    source = f"TestIt = op_suite({declaration}, inputs='3 4', dtypes='float32', devices='cpu', max_examples=3)"
    found = outcomes(suite(source, "-k", " or ".join(expected)))
    assert found == {f"{test}[cpu-float32]": outcome for test, outcome in expected.items()}


def test_a_failure_shrinks_and_prints_its_call_at_the_declaration(suite):
    source = """
        def inputs(dtype, device):
            return strategies.operands("n", dtype, device=device)

        def short(x):
            return silu(x) * (torch.arange(len(x)) < 2)

        TestIt = op_suite(short, reference=silu, inputs=inputs, dtypes="float32", devices="cpu", seed=3)
    """
    result = suite(source, "-k", "reference")
    result.stdout.fnmatch_lines(
        [
            "E *: check_reference(",
            "E *args=(torch.tensor(?1.0, 1.0, 1.0?,*",
            "E *f=short,",
            "test_it.py:12: AssertionError",
        ]
    )
    result.stdout.no_fnmatch_line("*pytest_mlnumerics/*")


def test_a_failure_under_a_transform_prints_a_public_call(suite):
    source = """
        def moody(x): return x + torch.compiler.is_compiling()
        TestIt = op_suite(moody, inputs="2", dtypes="float32", devices="cpu", max_examples=1)
    """
    suite(source, "-k", "transforms").stdout.fnmatch_lines(["E *under torch.compile*", "E *: check_transforms("])


def test_a_fake_kernel_with_other_strides_fails(suite):
    source = """
        @torch.library.custom_op("suite::doubled", mutates_args=())
        def doubled(x: torch.Tensor) -> torch.Tensor:
            return (2 * x).contiguous()

        doubled.register_fake(lambda x: x.new_empty(x.shape[::-1]).T)
        TestIt = op_suite(doubled, inputs="3 4", dtypes="float32", devices="cpu", grads=False, max_examples=1)
    """
    result = suite(source, "-k", "transforms")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*test_faketensor failed*"])


def test_each_autotuned_configuration_is_tested(suite, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    source = """
        import triton, triton.language as tl

        def declared(*blocks):
            @triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=[])
            @triton.jit
            def kernel(x, out, size, BLOCK: tl.constexpr):
                at = tl.arange(0, BLOCK)
                tl.store(out + at, 2 * tl.load(x + at, at < size), at < size)

            def doubled(x):
                out = x.new_zeros(len(x))
                kernel[(1,)](x.contiguous(), out, len(x))
                return out

            options = dict(inputs="12", dtypes="float32", devices="cpu", grads=False, max_examples=2)
            return op_suite(doubled, reference=lambda x: 2 * x, **options)

        TestRight, TestWrong = declared(16, 32), declared(16, 8, 32)
    """
    result = suite(source, "-k", "reference", fresh=True)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E *with kernel configured as BLOCK: 8,*"])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("inputs='n', refrence=silu", "refrence"),
        ("inputs='n,,'", "malformed"),
        ("inputs='n', dims={'m': 3}", "not in the signature"),
        ("inputs='n', values='edgy'", "edgy"),
        ("inputs='n', min_value=(0, 1)", "one for each"),
        ("inputs=print, min_value=0", "are for a signature"),
        ("inputs='n', dtypes=['float33']", "float33"),
        ("inputs='n', xfail={'test_grad[': 'why'}", "matches no test"),
        ("inputs='n', dtypes='bf16', skip={'float16': 'why'}", "matches no test"),
    ],
)
def test_a_mistake_is_an_error_at_collection(suite, mistake, message):
    result = suite(f"TestIt = op_suite(silu, {mistake})")
    assert result.ret == pytest.ExitCode.INTERRUPTED and message in result.stdout.str()


SOFTMAX = """
    def softmax(x, rescales=True, start=-torch.inf, subtracts=True):
        top, total = torch.full_like(x[:, :1], start if subtracts else 0), 0
        for block in x.split(2048, -1):
            new = torch.maximum(top, block.amax(-1, keepdim=True)) if subtracts else top
            total = total * ((top - new).exp() if rescales else 1) + (block - new).exp().sum(-1, keepdim=True)
            top = new
        return (x - top).exp() / total

    def declared(kwargs, reference=lambda x, **_: x.softmax(-1), dtypes="float32", **more):
        options = dict(inputs="rows d", dtypes=dtypes, devices="cpu", max_examples=1, grads=False)
        return op_suite(softmax, reference=reference, kwargs=kwargs, **options, **more)
"""


def test_long_sides_and_large_values(suite):
    source = """
    TestRight = declared({})
    TestWrongPastABlock = declared({"rescales": False})
    TestWrongWithoutAMaximum = declared({"subtracts": False})
    TestWrongInFloat64 = declared({"subtracts": False}, dtypes="float64")
    TestWrongForNegativeRows = declared({"start": 0})
    TestRightWithinItsSizes = declared({"rescales": False}, dims={"d": (1, 2048)})
    TestRightWithinItsBounds = declared({"subtracts": False}, min_value=-20, max_value=20)
    TestRightBesideANaiveReference = declared({}, lambda x: x.exp() / x.exp().sum(-1, True), dtypes="float64")
    """
    result = suite(SOFTMAX + source, "-k", "test_reference")
    verdicts = [line.split()[:2] for line in result.outlines if line.startswith("test_it.py::")]
    assert [verdict for _, verdict in verdicts] == ["PASSED" if "Right" in name else "FAILED" for name, _ in verdicts]
    assert len(verdicts) == 8
    result.stdout.fnmatch_lines(["E *with d = 4097; *dims=*"])


def test_each_side_is_long_in_turn_in_each_test_that_judges_values(suite):
    source = """
        seen = set()

        def product(a, b):
            seen.add((*a.shape, b.shape[1]))
            return a @ b

        TestIt = op_suite(product, inputs="m k, k n", dims={"n": 2}, dtypes="float32", devices="cpu", max_examples=1)

        def test_seen():
            assert {(4097, 3, 2), (3, 4097, 2)} <= seen and max(m * k for m, k, _ in seen) == 3 * 4097
    """
    for test in "test_grads", "test_contract":
        suite(source, "-k", f"{test} or test_seen").assert_outcomes(passed=2)


def test_an_op_that_works_in_place(suite):
    source = """
        options = dict(inputs="rows d", dims={"d": 2}, mutates=[0], dtypes="float32", devices="cpu", max_examples=8)
        TestRight = op_suite(torch.tanh_, reference=lambda x: x.copy_(x.tanh()), **options)
        TestWrong = op_suite(torch.tanh, reference=torch.tanh_, **options)
    """
    suite(source, "-k", "Right and not transforms or Wrong and reference").assert_outcomes(passed=4, failed=1)


def test_a_suite_is_collected_once_under_any_name_or_none(suite):
    source = """
        def declared():
            return dict(reference=np.sin, inputs="2", framework="numpy", dtypes="float32", max_examples=1)

        test_lower_case = op_suite(np.sin, **declared())
        op_suite(np.sin, **declared())
        for _ in range(2):
            TestInALoop = op_suite(np.sin, **declared())
        Base = op_suite(np.sin, **declared())
        class TestDerived(Base): ...
    """
    result = suite(source, "-k", "reference")
    result.assert_outcomes(passed=5)
    result.stdout.fnmatch_lines(["*::test_lower_case::*", "*::op_suite_at_line_10::*"])
