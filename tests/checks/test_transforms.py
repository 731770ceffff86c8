"""`check_transforms`."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

from pytest_mlnumerics import check_transforms


@pytest.fixture(autouse=True)
def _without_inductor(monkeypatch):
    compile_fully = torch.compile  # Inductor takes most of a minute for each op
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_fully(f, backend="aot_eager"))
    yield
    torch._dynamo.reset()


def with_rule(plain, rule):
    class Op(torch.autograd.Function):
        forward = staticmethod(lambda *args: plain(*args))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        vmap = staticmethod(lambda info, dims, *args: (rule(dims, *args), 0))

    uncompiled = torch.compiler.disable(lambda *args: Op.apply(*args))
    return lambda *args: uncompiled(*args)


@pytest.mark.parametrize(
    ("plain", "x"),
    [
        (lambda x: F.normalize(x, dim=-1), torch.linspace(-1, 2, 12).view(3, 4)),
        (lambda x: x.argmax(-1), torch.linspace(-1, 2, 12).view(3, 4)),
        (torch.square, torch.arange(6)),
    ],
)
def test_a_batching_rule_that_repeats_its_first_example(plain, x):
    def rule(dims, x, repeats):
        return torch.stack([plain(x.select(dims[0], index * (not repeats))) for index in range(x.shape[dims[0]])])

    assert check_transforms(with_rule(plain, lambda *args: rule(*args, False)), x, grads=False).checked == ("vmap",)
    with pytest.raises(AssertionError, match="under vmap"):
        check_transforms(with_rule(plain, lambda *args: rule(*args, True)), x, grads=False)


def test_a_batching_rule_that_assumes_where_the_batch_is():
    def right(dims, *args):
        return torch.sub(*(x if dim is None else x.movedim(dim, 0) for x, dim in zip(args, dims, strict=True)))

    args = torch.randn(3), torch.randn(3)
    check_transforms(with_rule(torch.sub, right), args, grads=False)
    with pytest.raises(AssertionError, match="over the last axis"):
        check_transforms(with_rule(torch.sub, lambda dims, a, b: a - b), args, grads=False)
    with pytest.raises(AssertionError, match=r"raises under vmap over args\[0\] alone: TypeError"):
        crashing = with_rule(torch.sub, lambda dims, a, b: a.movedim(dims[0], 0) - b.movedim(dims[1], 0))
        check_transforms(crashing, args, grads=False)


def test_a_missing_batching_rule_is_no_fault():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    for f in Double.apply, F.dropout, lambda x: x * x.sum().item():
        assert "vmap" in check_transforms(f, torch.randn(3), grads=False).skipped


def test_arguments_with_a_structure_get_examples_that_the_function_takes():
    x = torch.eye(3) + 0.9 * torch.ones(3, 3)
    assert "vmap" in check_transforms(torch.linalg.cholesky, x).checked


def test_what_jit_rejects_fails():
    x = jnp.arange(1.0, 4.0)
    assert check_transforms(jnp.tanh, x).checked == ("jit", "vmap")
    assert "jit" in check_transforms(lambda x, n, p: jnp.tile(x, n) * (2 if p > 0.4 else 3), (x, 2, 0.5)).checked
    with pytest.raises(AssertionError, match="raises under jit"):
        check_transforms(lambda x: x * float(x[0]), x)


def test_what_torch_cannot_compile_fails():
    @torch.library.custom_op("transforms::without_a_fake_kernel", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(lambda x: x.no_such_method())
    with pytest.raises(AssertionError, match=r"raises under torch\.compile"):
        check_transforms(lambda x: double(x) + 1, torch.randn(3), grads=False)


def test_a_compilation_that_is_switched_off_is_not_claimed():
    def moody(x):
        return x * (1 + torch.compiler.is_compiling())

    with pytest.raises(AssertionError, match=r"under torch\.compile"):
        check_transforms(moody, torch.randn(3))
    with torch.compiler.set_stance("force_eager"):
        assert "nothing was compiled" in check_transforms(moody, torch.randn(3)).skipped["torch.compile"]
    with jax.disable_jit():
        assert check_transforms(jnp.tanh, jnp.arange(3.0)).checked == ("vmap",)


def test_a_scalar_that_a_compilation_keeps():
    kept = {}

    @torch.compiler.assume_constant_result
    def first(factor):
        return kept.setdefault("factor", factor)

    def scaled(x, factor, keeps):
        return x * (first(factor) if keeps and torch.compiler.is_compiling() else factor)

    check_transforms(lambda x, factor: scaled(x, factor, False), (torch.randn(3), 3))
    with pytest.raises(AssertionError, match=r"in a later call with args\[1\] = 2"):
        check_transforms(lambda x, factor: scaled(x, factor, True), (torch.randn(3), 3))


def test_in_place_ops_and_the_callers_objects():
    def counted(x, count):
        count.add_(1)
        return x.relu_()

    x, count = torch.randn(3, 4), torch.zeros(3)
    before = x.clone()
    assert check_transforms(counted, x, kwargs={"count": count}, mutates=[0]).checked == ("torch.compile", "vmap")
    assert torch.equal(x, before) and not count.any()


def test_a_modules_parameters_and_the_shared_keywords():
    class Layer(torch.nn.Linear):
        is_wrong = False

        def forward(self, x):
            weight = self.weight.detach() if self.is_wrong and torch.compiler.is_compiling() else self.weight
            return {"y": F.linear(x, weight, self.bias), "name": "layer"}

    layer, options = Layer(4, 4), {"outputs": lambda result: result["y"], "err_msg": "mine"}
    assert len(check_transforms(layer, torch.randn(3, 4), wrt="parameter weight", **options).checked) == 2
    layer.is_wrong = True
    with pytest.raises(AssertionError, match=r"(?s)mine, under torch\.compile.*parameter weight"):
        check_transforms(layer, torch.randn(3, 4), **options)
    assert layer.weight.grad is None
