import textwrap

import jax.numpy as jnp
import pytest
import torch

from pytest_mlnumerics import check_transforms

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


def test_check_transforms_alone():
    assert check_transforms(jnp.tanh, jnp.arange(3.0)).checked == ("jit", "vmap")
    with pytest.raises(ValueError, match="without jit"):
        check_transforms(lambda x: x * float(x[0]), jnp.arange(3.0))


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
        ("inputs='n', dtypes=['float33']", "float33"),
        ("inputs='n', xfail={'test_grad[': 'why'}", "matches no test"),
        ("inputs='n', dtypes='bf16', skip={'float16': 'why'}", "matches no test"),
    ],
)
def test_a_mistake_is_an_error_at_collection(suite, mistake, message):
    result = suite(f"TestIt = op_suite(silu, {mistake})")
    assert result.ret == pytest.ExitCode.INTERRUPTED and message in result.stdout.str()
