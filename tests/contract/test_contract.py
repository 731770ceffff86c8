import os
import shutil
import sys
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from pytest_mlnumerics import check_contract

ALL = {"batch_axis": (0, None), "large_offsets": True}


@pytest.fixture(scope="module")
def kernels():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        pytest.importorskip("triton")
        yield pytest.importorskip("benchmarks.subjects.faulty_kernels")


def arguments():
    return torch.randn(5, 12), torch.randn(12)


@pytest.mark.parametrize("language", ["triton", "c"])
@pytest.mark.parametrize(("wrap", "where"), [("as_function", "backward"), ("as_custom_op", "forward")])
def test_each_fault_is_caught_under_its_clause(kernels, language, wrap, where):
    if language == "c" and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    kernel, wrap, calls = getattr(kernels, f"in_{language}"), getattr(kernels, wrap), []
    right = wrap(kernel)
    result = check_contract(lambda *args: calls.append(0) or right(*args), arguments(), **ALL)
    assert len(result.checked) == (8 if language == "triton" else 7) and not result.skipped and len(calls) <= 30
    # The interpreter is slow, so each pass gets every other fault. The benchmark has them all.
    for fault, clause in list(getattr(kernels, f"IN_{language.upper()}").items())[where == "forward" :: 2]:
        with pytest.raises(AssertionError, match=f"{clause} is broken in the {where} pass"):
            check_contract(wrap(kernel, fault, where), arguments(), **ALL)


def test_an_interpreted_access_names_the_kernels_line(kernels):
    with pytest.raises(
        AssertionError, match=r"faulty_kernels\.py:\d+, in the kernel product: a load .* element 60 of b"
    ):
        check_contract(kernels.as_function(kernels.in_triton, "a discarded read one past the end"), arguments())


def test_saved_state_that_a_later_call_overwrites():
    saved = {}

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            saved["x"] = x.clone()
            return x * x

        @staticmethod
        def backward(ctx, g):
            return 2 * saved["x"] * g

    with pytest.raises(AssertionError, match="repeat is broken in the backward pass: when another forward"):
        check_contract(Square.apply, torch.randn(4))
    assert "repeat" in check_contract(Square.apply, torch.randn(4), skip=["repeat"]).skipped


def test_rounding_that_varies_passes_unless_deterministic(rng):
    def shuffled_sum(x):
        return x[:, rng.permutation(x.shape[1])].sum(1)

    x = torch.randn(8, 300)
    assert "repeat" in check_contract(shuffled_sum, x).checked
    with pytest.raises(AssertionError, match="repeat is broken"):
        check_contract(shuffled_sum, x, deterministic=True)


def test_modules_randomness_and_intended_writes():
    x = torch.randn(6, 4)
    assert "batch" in check_contract(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), x, batch_axis=0).checked
    assert "inputs" in check_contract(nn.BatchNorm1d(4), x).checked
    with pytest.raises(AssertionError, match="batch is broken"):
        check_contract(nn.BatchNorm1d(4), x, batch_axis=0)
    with pytest.raises(AssertionError, match=r"inputs is broken.*args\[0\]"):
        check_contract(torch.relu_, x)
    assert "inputs" in check_contract(torch.relu_, x, mutates=[0]).checked
    assert "batch: output[1]" in check_contract(lambda x: (2 * x, x.mean()), x, batch_axis=0).skipped


def as_if_contiguous(x):
    return x.as_strided(x.shape, (x.shape[1], 1)) * 2 if x.stride(0) == 1 else x * 2


@pytest.mark.parametrize(
    "noisy",
    [nn.functional.dropout, lambda y: y + torch.randn_like(y), lambda y: torch.native_dropout(y, 0.5, True)[0]],
    ids=["in place", "like", "two results"],
)
def test_draws_hide_no_ignored_strides(noisy):
    x = torch.randn(6, 4)
    result = check_contract(lambda x: noisy(x * 2), x, large_offsets=True)
    assert list(result.skipped) == ["batch"]
    with pytest.raises(AssertionError, match="layouts is broken in the forward pass"):
        check_contract(lambda x: noisy(as_if_contiguous(x)), x)


def test_a_layout_miss_that_a_kernels_own_draws_may_explain_is_not_called_checked():
    def f(x, seed=None):
        own = np.random.default_rng(seed or int(torch.randint(1 << 30, ())))
        return as_if_contiguous(x) * torch.from_numpy(own.random(x.shape, np.float32))

    result = check_contract(f, torch.randn(6, 4))
    assert "layouts" not in result.checked and "pass its seed" in result.skipped["layouts"]
    with pytest.raises(AssertionError, match="layouts is broken"):
        check_contract(f, (torch.randn(6, 4), 7))


def test_refusals_and_blind_spots_are_listed():
    x = torch.randn(3, 4)
    assert "layouts: args[0] is transposed" in check_contract(lambda x: x.view(-1) * 2, x).skipped
    result = check_contract(lambda x: torch.frombuffer(bytearray(8), dtype=torch.float32), x)
    assert "out of its sight" in result.skipped["initialised"] and "initialised" not in result.checked


def test_jax_and_numpy_get_the_clauses_that_apply():
    x = np.arange(12.0, dtype="f").reshape(3, 4)
    result = check_contract(jnp.tanh, jnp.asarray(x), batch_axis=0)
    assert result.checked == ("repeat", "batch") and "no layouts" in result.skipped["layouts"]
    with pytest.raises(AssertionError, match="batch is broken"):
        check_contract(lambda x: x / x.max(), jnp.asarray(x), batch_axis=0)
    assert check_contract(np.tanh, x, large_offsets=True).checked == ("inputs", "repeat", "layouts", "offsets")
    with pytest.raises(AssertionError, match="layouts is broken"):
        check_contract(lambda x: x.ravel("K"), x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["bound"]}, "Did you mean 'bounds'"),
        ({"batch_axis": 0}, "one size"),
        ({"batch_axis": (0,)}, "entries"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        check_contract(torch.mul, arguments(), **options)


@pytest.mark.parametrize("how", ["marker", "option"])
def test_the_guard_fails_a_stray_store_and_poisons_empty(run, how):
    mark = "pytestmark = pytest.mark.guard_memory" if how == "marker" else ""
    source = f"""
        import ctypes, pytest, torch
        {mark}
        def test_stray():
            out = torch.zeros(4)
            ctypes.memset(out.data_ptr(), 0, 20)
        def test_poison():
            assert torch.empty(3).isnan().all()
    """
    result = run(source, *(["--mlnumerics-guard"] if how == "option" else []))
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["4 bytes were written past the end of the (4,) tensor that test_it.py:4 allocated*"])


@pytest.mark.guard_memory
def test_the_guard_changes_nothing_for_right_code():
    x = torch.arange(6.0)
    view = x[2:]
    assert x.storage_offset() == 0 and x.untyped_storage().nbytes() == 24
    assert x.resize_(600)[:6].tolist() == [0, 1, 2, 3, 4, 5] and view.data_ptr() == x.data_ptr() + 8
    assert torch.add(view, 1, out=torch.empty(0)).tolist() == [3, 4, 5, 6]
    assert torch.ones(4).as_strided((2, 2), (1, 1), 1).sum() == 4 and torch.empty(3, device="meta").is_meta
    assert torch.ones(4).untyped_storage().resize_(0).nbytes() == 0
    shared = np.zeros(2, "f")
    torch.as_tensor(shared).add_(1)
    assert shared.tolist() == [1, 1]
    graphs = []
    compiled = torch.compile(lambda x: x.sin() + torch.zeros(4), backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled(view), view.sin()) and graphs


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.guard_memory
def test_the_guard_frees_what_the_test_frees():
    def pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    before = pages()
    for _ in range(400):
        torch.ones(1 << 18)
    assert (pages() - before) * os.sysconf("SC_PAGE_SIZE") < 100e6  # of the 400 MB that were allocated


@pytest.mark.parametrize("m", [torch, jnp], ids=["torch", "jax"])
@pytest.mark.parametrize("rows", [2, 8])
def test_a_squeeze_that_drops_a_batch_of_one(m, rows):
    x = m.asarray(np.random.default_rng(0).random((rows, 5), "f"))
    assert "batch" in check_contract(lambda x: x[:, :1].squeeze(1), x, batch_axis=0).checked
    with pytest.raises(AssertionError, match=r"with 1 of \d rows, output has shape \(\), not \(1,\)"):
        check_contract(lambda x: x[:, :1].squeeze(), x, batch_axis=0)


@pytest.mark.parametrize("keeps", [max, min])
@pytest.mark.parametrize("scale", [0.01, 0.3, 5])
def test_a_workspace_that_is_never_reset(keeps, scale):
    seen = []

    def kernel(x):
        seen.append(float(x.detach().abs().max()))
        return x / keeps(seen)

    with pytest.raises(AssertionError, match=r"repeat is broken|layouts is broken"):
        check_contract(kernel, scale * torch.randn(4, 30))


@pytest.mark.parametrize("right_calls", [1, 3])
def test_a_stale_workspace_that_reaches_a_few_elements(right_calls):
    calls = []

    def kernel(x):
        stale = torch.zeros_like(x)
        if len(calls) >= right_calls:
            stale[0, 0], stale[1, 1] = 0.01, -0.01
        calls.append(None)
        return 2 * x + stale

    with pytest.raises(AssertionError, match=r"repeat is broken"):
        check_contract(kernel, torch.ones(40, 300))


def test_determinism_is_asked_of_repeats_and_rows_but_not_of_layouts():
    x = torch.randn(64, 300)
    assert "layouts" in check_contract(lambda x: x.sum(-1), x, deterministic=True, large_offsets=True).checked
    with pytest.raises(AssertionError, match="batch is broken"):
        check_contract(
            lambda x: (x if len(x) > 1 else x.flip(1)).cumsum(1)[:, -1] + x.roll(len(x), 1).sum(1),
            x,
            deterministic=True,
            batch_axis=0,
        )


def test_draws_that_follow_the_alignment_are_pinned_too():
    def dropout(x, p, train):
        mask = torch.rand(x.shape).roll(x.data_ptr() % 16) > p
        return x * mask / (1 - p), mask

    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl("native_dropout", dropout, "CPU")
        assert "layouts" in check_contract(lambda x: torch.native_dropout(x, 0.5, True)[0], torch.randn(8, 16)).checked


def test_an_expanded_argument_may_be_given_other_rows():
    x = torch.randn(1, 6).expand(4, 6)
    assert "batch" in check_contract(lambda x: x.softmax(-1), x, batch_axis=0).checked
    with pytest.raises(AssertionError, match="batch is broken"):
        check_contract(lambda x: x - x.mean(0), x, batch_axis=0)


def test_gelu_has_another_kernel_for_another_layout_and_its_tail_cancels():
    x = torch.linspace(-3.2, -3, 8).expand(9, 8)
    assert check_contract(torch.nn.functional.gelu, x)
    with pytest.raises(AssertionError, match="layouts is broken"):
        check_contract(lambda x: torch.nn.functional.gelu(x, approximate="tanh" if x.is_contiguous() else "none"), x)


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:Casting complex values")
def test_an_output_in_complex32_keeps_the_contract():
    assert "inputs" in check_contract(lambda x: x.chalf(), torch.linspace(-1, 1, 6)).checked


@pytest.mark.parametrize(
    "switches", [lambda n: n < 16, lambda n: n <= 64, lambda n: n == 32, lambda n: 8 < n < 16, lambda n: n > 128]
)
def test_rows_whose_bits_follow_their_number(switches):
    def row_sum(x, switches):
        columns = x.unbind(1)
        return sum(columns[::-1] if switches(len(x)) else columns)

    options = {"batch_axis": 0, "grads": False, "skip": ["layouts", "repeat"]}
    x = torch.randn(200, 16)
    check_contract(row_sum, (x, switches), **options | {"batch_axis": (0, None)})
    check_contract(lambda x: row_sum(x, lambda n: True), x, deterministic=True, **options)
    with pytest.raises(AssertionError, match=r"batch is broken .* with \d+ of 200 rows"):
        check_contract(lambda x: row_sum(x, switches), x, deterministic=True, **options)
