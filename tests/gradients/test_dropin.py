"""Each test runs on torch's own checker too, unless it is about a difference."""

import inspect

import pytest
import torch
from torch import nn
from torch.autograd.gradcheck import GradcheckError

from pytest_mlnumerics import dropin


@pytest.fixture(params=[torch.autograd, dropin], ids=["torch", "dropin"])
def checker(request):
    return request.param


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def sine(backward, jvp=None, materializes=True):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(materializes)
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x.sin()

    Sine.backward = staticmethod(lambda ctx, g: backward(*ctx.saved_tensors, g))
    if jvp:
        Sine.jvp = staticmethod(lambda ctx, t: jvp(*ctx.saved_tensors, t))
    return Sine.apply


def right(x, g):
    return g * x.cos()


def too_steep(x, g):
    return 1.01 * g * x.cos()


@pytest.mark.parametrize("name", dropin.__all__)
def test_the_signatures_are_torchs_but_for_the_default_tolerances(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (dropin, torch.autograd))
    assert [(key, each.kind) for key, each in ours.items()] == [(key, each.kind) for key, each in theirs.items()]
    assert {key for key in ours if ours[key].default != theirs[key].default} == {"eps", "atol", "rtol"}


def test_it_returns_true_or_raises_or_returns_false(checker):
    assert checker.gradcheck(sine(right), leaf(3, 4)) is True
    assert checker.gradcheck(sine(too_steep), [leaf(3, 4)], raise_exception=False) is False
    with pytest.raises(GradcheckError):
        checker.gradcheck(sine(too_steep), leaf(3, 4), fast_mode=False)


@pytest.mark.parametrize(("f", "message"), [(sine(too_steep), "1.01 times"), (lambda x: (x - x.detach()).sqrt(), "")])
def test_a_failure_or_a_doubt_is_both_kinds_of_error(f, message):
    with pytest.raises(GradcheckError, match=message or None) as caught:
        dropin.gradcheck(f, leaf(3))
    assert isinstance(caught.value, AssertionError)
    assert dropin.gradcheck(f, leaf(3), raise_exception=False) is False


def test_an_assertion_of_the_function_is_no_verdict(checker):
    def picky(x):
        assert x.ndim == 2, "mine"

    with pytest.raises(AssertionError, match="mine"):
        checker.gradcheck(picky, leaf(3), raise_exception=False)


@pytest.mark.parametrize("options", [{"rtol": 0.02}, {"atol": 0.02}, {"atol": 0.02, "eps": 1e-4}])
def test_a_tolerance_that_is_given_holds(checker, options):
    assert checker.gradcheck(sine(too_steep), leaf(3, 4), **options)
    assert not checker.gradcheck(sine(lambda x, g: 1.5 * right(x, g)), leaf(3, 4), raise_exception=False, **options)


def test_it_is_sharper_than_torch_and_takes_any_dtype():
    slightly_off = sine(lambda x, g: 1.0001 * right(x, g))
    assert torch.autograd.gradcheck(slightly_off, leaf(3, 4))
    assert not dropin.gradcheck(slightly_off, leaf(3, 4), raise_exception=False)
    assert dropin.gradcheck(torch.nn.functional.hardsigmoid, leaf(3, 4))  # whose slope is 1 / 6 in float32
    assert dropin.gradcheck(sine(right), leaf(3, 4, dtype=torch.bfloat16))


class LosesItsBias(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias.detach()


def test_only_the_inputs_that_require_a_gradient_are_checked(checker):
    assert checker.gradcheck(lambda a, b: a * b.detach(), (leaf(3), leaf(3).detach()))
    assert checker.gradcheck(LosesItsBias(3, 2).double(), leaf(4, 3))
    with pytest.raises(ValueError, match=r"requires?.grad"):
        checker.gradcheck(torch.sin, leaf(3).detach())


def test_a_parameter_among_the_inputs_reaches_its_module(checker):
    layer, x = LosesItsBias(3, 2).double(), leaf(4, 3).detach()
    assert checker.gradcheck(lambda _: layer(x), layer.weight)
    assert checker.gradgradcheck(lambda _: layer(x).sin(), layer.weight)
    assert not checker.gradcheck(lambda *_: layer(x), tuple(layer.parameters()), raise_exception=False)


def test_outputs_without_a_gradient_are_left_out_unless_all_are(checker):
    assert checker.gradcheck(lambda x: (x.detach().mean(), x.sin(), x.argmax()), leaf(3))
    assert checker.gradcheck(lambda x: torch.ones(3, dtype=x.dtype), leaf(3))
    assert checker.gradcheck(torch.sin, leaf(0))
    assert not checker.gradcheck(lambda x: x.detach().sin(), leaf(3), raise_exception=False)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_only_the_modes_that_are_named_are_checked(checker):
    wrong_forward, wrong_backward = sine(right, too_steep), sine(too_steep, right)
    assert checker.gradcheck(wrong_forward, leaf(3))
    assert not checker.gradcheck(wrong_forward, leaf(3), check_forward_ad=True, raise_exception=False)
    assert checker.gradcheck(wrong_backward, leaf(3), check_forward_ad=True, check_backward_ad=False)


def test_an_undefined_gradient(checker):
    crashes_for_none = sine(right, materializes=False)
    assert checker.gradcheck(crashes_for_none, leaf(3), check_undefined_grad=False)
    with pytest.raises((GradcheckError, TypeError)):
        checker.gradcheck(crashes_for_none, leaf(3))


def test_nondet_tol(checker):
    class Drifting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.passes = 0
            return 2 * x

        @staticmethod
        def backward(ctx, g):
            ctx.passes += 1
            return g * (2 + 1e-8 * ctx.passes)

    assert not checker.gradcheck(Drifting.apply, leaf(3, 4), raise_exception=False)
    assert checker.gradcheck(Drifting.apply, leaf(3, 4), nondet_tol=1e-5)


@pytest.mark.filterwarnings("ignore:Please use", "ignore:`torch.jit.script`")
def test_batched_gradients(checker):
    reads_a_value = sine(lambda x, g: right(x, g) if g.sum().item() < 1e9 else g)
    assert checker.gradcheck(reads_a_value, leaf(3))
    assert checker.gradcheck(
        torch.sin, leaf(3), check_batched_grad=True, check_forward_ad=True, check_batched_forward_grad=True
    )
    assert not checker.gradcheck(reads_a_value, leaf(3), check_batched_grad=True, raise_exception=False)


def test_a_sparse_input(checker):
    a = leaf(4, 5).detach().relu().to_sparse().requires_grad_()
    assert checker.gradcheck(torch.sparse.mm, (a, leaf(5, 3)), masked=True)
    assert not checker.gradcheck(
        lambda a, b: torch.sparse.mm(a.detach(), b), (a, leaf(5, 3)), masked=True, raise_exception=False
    )


def test_a_backward_pass_that_ignores_strides_fails():
    misreads = sine(lambda x, g: right(x, g if g.is_contiguous() else g.T.reshape(g.shape)))
    assert not dropin.gradcheck(misreads, leaf(3, 4), raise_exception=False)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # torch's own first use of forward mode
@pytest.mark.parametrize("options", [{}, {"gen_non_contig_grad_outputs": True}, {"check_fwd_over_rev": True}])
def test_second_derivatives(checker, options):
    assert checker.gradgradcheck(lambda a, n, b: (a * b**n).sin(), (leaf(3, 4), 2, leaf(4)), **options)
    first_only = sine(lambda x, g: right(x.detach(), g), right)
    assert checker.gradcheck(first_only, leaf(3))
    assert not checker.gradgradcheck(first_only, leaf(3), raise_exception=False, **options)


def test_given_incoming_gradients(checker):
    assert checker.gradgradcheck(lambda x: (x.sin(), x.exp()), leaf(3), (leaf(3), leaf(3).detach()))
    assert checker.gradgradcheck(nn.Sequential(nn.Linear(3, 2), nn.Tanh()).double(), leaf(4, 3), leaf(4, 2))
