"""A torch function is run as its caller runs it, nothing is left out in silence, and nothing is left behind."""

import concurrent.futures
import copy

import pytest
import torch
import transformers
from torch import nn

from pytest_mlnumerics import check_autocast, check_finite, check_grads, check_reference, objects_are_equal


def cube(backward=lambda x, g: 3 * x * x * g, jvp=None):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

    Cube.backward = staticmethod(lambda ctx, g: backward(*ctx.saved_tensors, g))
    if jvp:
        Cube.jvp = staticmethod(jvp)
    return Cube.apply


def refusing(dtype, f):
    def picky(x, *others):
        if x.dtype == dtype:
            raise NotImplementedError(f"no kernel for {dtype}")
        return f(x, *others)

    return picky


def test_a_refusal_is_in_the_result_and_loses_no_gradient():
    reference, x = refusing(torch.float64, lambda x: x**3 * x.isfinite().all().item()), torch.randn(6).half()
    assert "no kernel" in check_reference(cube(), reference, x).skipped["the float64 reference"]
    with pytest.raises(AssertionError, match="gradient"):
        check_reference(cube(lambda x, g: x * g), reference, x)
    assert check_grads(cube(), x).skipped.keys() == {"forward mode"}


def test_the_callers_own_exceptions_get_through():
    crashing = cube(refusing(torch.bfloat16, lambda x, g: 3 * x * x * g))
    for check in (check_grads, check_finite):
        with pytest.raises(NotImplementedError, match="no kernel"):
            check(crashing, torch.randn(4).bfloat16())
    with pytest.raises(ZeroDivisionError):
        check_grads(cube(jvp=lambda ctx, t: 1 / 0), torch.randn(4))


def test_without_a_baseline_dtypes_are_still_checked():
    x = torch.randn(8).bfloat16()

    def spectrum(x):
        return torch.fft.fft(x).abs()

    assert (
        "the reference in the given dtypes"
        in check_reference(lambda x: spectrum(x.float()).to(x.dtype), spectrum, x).skipped
    )
    with pytest.raises(AssertionError, match="dtypes differ"):
        check_reference(lambda x: spectrum(x.float()), spectrum, x)


def test_a_function_must_use_the_copies_that_it_is_given():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    with pytest.raises(ValueError, match="reads your own"):
        weight = layer.weight
        check_grads(lambda _, x: x @ weight.T, (weight, x))
    assert "args[0]" in check_grads(lambda _, x: layer(x), (layer.weight, x)).arguments
    with pytest.raises(ValueError, match="reads your own"):
        check_reference(lambda y, z: x * z, lambda y, z: x * z, (x, x + 1))
    with pytest.raises(ValueError, match="no output is connected"):
        check_grads(lambda x: torch.ones(3), x)
    assert (
        check_grads(torch.floor, x) and check_grads(torch.relu, -x.abs()) and check_grads(lambda a, b: a * a, (x, -x))
    )
    assert "parameter weight" in check_grads(lambda x: layer(x), x).arguments


def test_an_array_passed_twice_is_one_and_is_also_judged_apart():
    class Swapped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a + 2 * b

        @staticmethod
        def backward(ctx, g):
            return 2 * g, g

    x = torch.randn(4)
    with pytest.raises(AssertionError, match="wrong"):
        check_reference(lambda a, b: a + 2 * b + (a is b), lambda a, b: a + 2 * b, (x, x))
    with pytest.raises(AssertionError, match=r"unaliased|as separate arrays"):
        check_reference(Swapped.apply, lambda a, b: a + 2 * b, (x, x))
    with pytest.raises(AssertionError, match=r"unaliased|as separate arrays"):
        check_grads(Swapped.apply, (x, x))
    assert check_grads(torch.mul, (x, x)).arguments == ("args[0]", "args[1]")


def test_the_first_call_counts_in_the_callers_grad_mode():
    x, calls = torch.randn(5), []
    with pytest.raises(AssertionError, match="output"):
        check_reference(lambda x: calls.append(0) or x + (len(calls) == 1), lambda x: x + 0, x)
    with torch.no_grad():
        assert "gradient of args[0]" in check_reference(cube(), lambda x: x**3, x).checked
        for wrong in (lambda x: x**3 + (not torch.is_grad_enabled()), cube(lambda x, g: g)):
            with pytest.raises(AssertionError, match="wrong"):
                check_reference(wrong, lambda x: x**3, x)


def test_writes_and_buffers_are_results():
    def write(value):
        return lambda cache, x: (cache.add_(value), 2 * x)[1]

    args = torch.zeros(3), torch.randn(3)
    assert "args[0] after the call" in check_reference(write(1), write(1), args, grads=False).checked
    assert "a write to args[0]" in check_reference(lambda cache, x: 2 * x, write(1), args, grads=False).skipped
    for f, options in ((write(2), {}), (lambda cache, x: 2 * x, {"mutates": [0]})):
        with pytest.raises(AssertionError, match="after the call"):
            check_reference(f, write(1), args, grads=False, **options)
    with pytest.raises(AssertionError, match="buffer running_mean after the call"):
        check_reference(nn.BatchNorm1d(3, momentum=0.5), nn.BatchNorm1d(3), torch.randn(6, 3))


def test_a_backward_that_ignores_strides_fails_a_reference_check():
    careless = cube(lambda x, g: 3 * x * x * g.as_strided(x.shape, x.stride()))
    with pytest.raises(AssertionError, match="strided cotangent"):
        check_reference(careless, lambda x: x**3, torch.randn(3, 4))


def test_kwargs_wrt_and_outputs():
    def f(x, *, bias):
        return {"y": x * x + bias.detach(), "statistic": x.mean().detach()}

    x, options = torch.randn(3), {"kwargs": {"bias": torch.randn(3)}}
    with pytest.raises(AssertionError, match=r"kwargs\['bias'\]"):
        check_grads(f, x, outputs=lambda y: y["y"], **options)
    with pytest.raises(AssertionError, match="outputs="):
        check_grads(f, x, wrt=[0], **options)
    assert check_grads(f, x, wrt=[0], outputs=lambda y: y["y"], **options).arguments == ("args[0]",)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    assert check_autocast(model, x, wrt=["parameter 1"]).checked[1:] == (
        "gradient of parameter 1.weight",
        "gradient of parameter 1.bias",
    )
    with pytest.raises(ValueError, match="selects nothing"):
        check_grads(model, x, wrt=["parameter 2"])


@pytest.mark.parametrize("stop", [None, KeyboardInterrupt])
def test_the_callers_objects_stay_as_they_were(stop):
    class Stateful(nn.Linear):
        def forward(self, x, log, generator):
            self.table = getattr(self, "table", x.new_ones(3))
            log.append(x.dtype)
            if stop and x.dtype == torch.float64:
                raise stop
            return super().forward(norm(x.float()).to(x.dtype) * self.table) * torch.rand(3, generator=generator)

    model, norm, log, generator = Stateful(3, 3), nn.BatchNorm1d(3), [], torch.Generator()
    before = copy.deepcopy([model.state_dict(), norm.state_dict(), generator.get_state()])
    model.norm, weight = [norm], model.weight
    with pytest.raises(stop) if stop else torch.no_grad():
        check_grads(model, (torch.randn(5, 3), log, generator), modes="rev")
    assert objects_are_equal([model.state_dict(), norm.state_dict(), generator.get_state()], before, True, rtol=0)
    assert model.weight is weight and not log and not hasattr(model, "table")


def test_threads_take_turns_with_a_module():
    model = nn.Linear(3, 2)
    weight = model.weight
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(pool.map(check_grads, [model] * 3, torch.randn(3, 4, 3)))
    assert model.weight is weight


def test_a_language_model_with_labels_and_a_mask():
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
    )
    model, tokens = transformers.LlamaForCausalLM(config).bfloat16(), torch.randint(32, (2, 6))
    reference = copy.deepcopy(model)
    reference.set_attn_implementation("eager")
    kwargs = {"labels": tokens, "attention_mask": (torch.arange(6) < torch.tensor([[6], [4]])).long()}
    checked = check_reference(model, reference, tokens, kwargs=kwargs).checked
    assert {"output['loss']", "gradient of parameter lm_head.weight"} < set(checked)
    assert any(name.endswith("layers[0].keys") for name in checked)
    model.model.norm.register_forward_hook(lambda _, __, y: 1.2 * y)
    with pytest.raises(AssertionError, match=r"first wrong layer: model\.norm \(LlamaRMSNorm\), forward"):
        check_reference(model, reference, tokens, kwargs=kwargs)


def test_the_summary_counts_what_was_left_out_and_a_log_has_no_progress(run):
    result = run(
        """
        import torch
        from pytest_mlnumerics import check_reference
        from pytest_mlnumerics._run import checking

        def test_it(monkeypatch):
            monkeypatch.setattr(checking, "_PATIENCE", 0)
            check_reference(torch.sin, lambda x: x.detach().sin(), torch.ones(2))
    """,
        "-s",
    )
    result.stdout.fnmatch_lines(["not checked in test_it.py::*: gradients", "  *; pass grads=False if that is meant"])
    assert "check_reference: run" not in result.stdout.str() + result.stderr.str()


def test_a_long_check_shows_its_progress_on_a_terminal(monkeypatch, capsys):
    from pytest_mlnumerics._core import scope
    from pytest_mlnumerics._run import checking

    monkeypatch.setattr(checking, "_PATIENCE", 0)
    monkeypatch.setattr(scope, "current", scope.Scope())
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    check_grads(torch.sin, torch.ones(2))
    assert "check_grads: run 2, 0 s" in capsys.readouterr().err
