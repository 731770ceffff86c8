"""All that torch's gradcheck and JAX's check_grads ask of a backward pass, beside its formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from pytest_mlnumerics import InconclusiveCheck, check_contract, check_finite, check_grads, check_reference, check_vjp


def two_outputs(backward):
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            ctx.slope = x.cos()
            return x.sin(), 3 * x

    Op.backward = staticmethod(backward)
    return Op.apply


def right(ctx, first, second):
    terms = [g * slope for g, slope in ((first, ctx.slope), (second, 3)) if g is not None]
    return sum(terms) if terms else None


def reference(x):
    return x.sin(), 3 * x


CHECKS = [check_grads, check_finite, check_contract, lambda f, x: check_reference(f, reference, x)]
BROKEN = {
    "raises for no incoming gradient": lambda ctx, a, b: a * ctx.slope + 3 * b,
    r"no incoming gradient for output\[1\]": lambda ctx, a, b: None if b is None else right(ctx, a, b),
    r"no incoming gradient for output\[0\], output\[1\]": lambda ctx, a, b: right(ctx, a, b) + 0,
    "transposed": lambda ctx, a, b: right(ctx, a if a is None else a.view(-1).view(a.shape), b),
    "expanded": lambda ctx, a, b: right(ctx, a if a is None or a.stride(0) else 2 * a, b),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("message", BROKEN)
def test_every_check_tries_each_form_of_the_incoming_gradient(check, message):
    assert check(two_outputs(right), torch.randn(4, 5))
    with pytest.raises(AssertionError, match=message):
        check(two_outputs(BROKEN[message]), torch.randn(4, 5))


def test_a_second_backward_pass_must_agree():
    def spoiling(ctx, first, second):
        found = right(ctx, first, second)
        ctx.slope.zero_()
        return found

    x = torch.randn(4, 5)
    with pytest.raises(torch.autograd.gradcheck.__globals__["GradcheckError"]):
        torch.autograd.gradcheck(two_outputs(spoiling), x.double().requires_grad_())
    with pytest.raises(AssertionError, match="changes for a second backward pass"):
        check_grads(two_outputs(spoiling), x)
    assert check_reference(two_outputs(spoiling), reference, x)  # as a kernel that saves memory may


@pytest.mark.parametrize(
    "check", [check_grads, check_finite, check_contract, lambda f, x: check_reference(f, jnp.sin, x)]
)
def test_jax_rules_that_break_training(check):
    wide, clipped = jax.custom_vjp(jnp.sin), jax.custom_jvp(jnp.sin)
    wide.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x.astype("float32")),))
    clipped.defjvps(lambda tangent, _, x: jnp.clip(jnp.cos(x) * tangent, -1e4, 1e4))
    assert check(wide, jnp.linspace(-1, 1, 8))
    with pytest.raises(AssertionError, match=r"gradient of args\[0\] has dtype float32"):
        check(wide, jnp.linspace(-1, 1, 8, dtype="bfloat16"))
    with pytest.raises((AssertionError, NotImplementedError), match="Transpose rule"):
        check(clipped, jnp.linspace(-1, 1, 8))


def test_an_output_keeps_its_dtype_when_it_is_differentiated():
    def f(x):
        return x.sin().double() if x.requires_grad else x.sin()

    for check in (check_grads, lambda f, x: check_reference(f, torch.sin, x)):
        with pytest.raises(AssertionError, match="changes when the function is differentiated, to output: float64"):
            check(f, torch.randn(4))


def test_reverse_mode_is_needed_unless_the_caller_says_otherwise():
    class ForwardOnly(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        jvp = staticmethod(lambda ctx, tangent: 2 * tangent)

    assert check_grads(ForwardOnly.apply, torch.randn(3), modes="fwd").modes == ("fwd",)
    with pytest.raises(AssertionError, match=r'(?s)does not support reverse mode.*modes="fwd"'):
        check_grads(ForwardOnly.apply, torch.randn(3))


def test_a_while_loop_is_checked_in_forward_mode():
    def newton(a, detach=lambda x: x):
        def step(state):
            return state[0] + 1, (state[1] + detach(a) / state[1]) / 2

        return jax.lax.while_loop(lambda state: state[0] < 10, step, (0, jnp.ones_like(a)))[1]

    x = jnp.linspace(0.5, 30, 12)
    assert check_grads(newton, x).modes == ("fwd",)
    for pair in ((newton, jnp.sqrt), (jnp.sqrt, newton)):
        assert check_reference(*pair, x).checked == ("output", "tangent of output")
    with pytest.raises(AssertionError, match=r"(?s)1 of 2 results are wrong.*gradient of args\[0\]"):
        check_reference(lambda a: newton(a, jax.lax.stop_gradient), jnp.sqrt, x)


def test_numpy_code_is_pointed_to_check_vjp_which_names_a_misshapen_gradient():
    args = np.ones((5, 4), "f"), np.ones(4, "f")
    with pytest.raises(AssertionError, match="use check_vjp"):
        check_grads(np.tanh, args[0])
    assert check_vjp(np.add, lambda x, b: (x + b, lambda g: (g, g.sum(0))), args)
    with pytest.raises(AssertionError, match=r"gradient of args\[1\] has .* shape \(5, 4\)"):
        check_vjp(np.add, lambda x, b: (x + b, lambda g: (g, g)), args)


def test_a_function_of_a_symmetric_matrix_is_told_how():
    a = torch.randn(4, 4)
    a = a @ a.T + 4 * torch.eye(4)
    with pytest.raises(AssertionError, match=r"args\[0\] is symmetric.*a.mT"):
        check_grads(torch.linalg.cholesky, a)
    assert check_grads(lambda a: torch.linalg.cholesky((a + a.mT.conj()) / 2), a)


@pytest.mark.parametrize("f", [torch.atanh, torch.erfinv, torch.log1p])
def test_a_pole_is_inconclusive_and_not_wrong(f):
    with pytest.raises(InconclusiveCheck, match="infinite"):
        check_grads(f, torch.tensor([0.3, -1, 0.5]).bfloat16())


@pytest.mark.parametrize("shape", [(), (4, 5)])
def test_a_backward_pass_may_refuse_a_second_call(shape):
    def once_only(error):
        def backward(ctx, first, second):
            if ctx.slope is None:
                raise error("the buffer is spent")
            found, ctx.slope = right(ctx, first, second), None
            return found

        return two_outputs(backward)

    assert (
        "the buffer is spent"
        in check_grads(once_only(RuntimeError), torch.randn(shape)).skipped["a second backward pass"]
    )
    with pytest.raises(AssertionError, match="raises for a second backward pass"):
        check_grads(once_only(AttributeError), torch.randn(shape))
