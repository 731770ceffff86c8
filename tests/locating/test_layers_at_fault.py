import copy
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn

from pytest_mlnumerics import check_autocast, check_reference
from pytest_mlnumerics._checks.reference import places


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down, self.residual = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4), 1

    def forward(self, x, *, mask):
        return self.residual * x + self.down(self.act(self.up(x))) * mask


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.scale = nn.ModuleList([Block(), Block()]), 1

    def forward(self, x):
        for block in (*self.blocks, self.blocks[0]):
            x = block(x, mask=x[:, :1] > -1)
        return self.scale * x


def report(plant, **options):
    reference = Model()
    plant(model := copy.deepcopy(reference))
    with pytest.raises(AssertionError, match="results are wrong") as caught:
        check_reference(model, reference, torch.randn(6, 4), **options)
    return str(caught.value)


def doubled(layer, change=lambda y: 2 * y):
    layer.register_forward_hook(lambda _, __, y: change(y))


def test_a_leaf_leads_the_report_and_the_others_are_counted():
    text = report(lambda model: [doubled(model.blocks[1].act), doubled(model.blocks[0].down)])
    assert text.splitlines()[1] == "  first wrong layer: blocks.0.down (Linear), forward, call 1 of 2"
    assert "other wrong layers: 1 (blocks.1.act)" in text and len(text.splitlines()) < 25


def test_a_parents_own_code_and_a_backward_pass_alone():
    text = report(lambda model: setattr(model.blocks[1], "residual", 1.1))
    assert "first wrong layer: blocks.1 (Block), forward" in text and "in its own code" in text
    assert "blocks.1.up (Linear), backward" in report(
        lambda model: doubled(model.blocks[1].up, lambda y: 2 * y - y.detach())
    )
    assert "no layer can be blamed: each is right" in report(lambda model: setattr(model, "scale", 2))


def test_one_call_of_several():
    reference = nn.Sequential(*[nn.Tanh()] * 3)
    doubled((model := copy.deepcopy(reference))[0], lambda y: y * (1 + (y.abs().max() < 0.9)))
    with pytest.raises(AssertionError, match=r"layer: 0 \(Tanh\), forward, call 2 of 3"):
        check_reference(model, reference, torch.tensor([5.0, 1.0]))


def test_a_fused_layer_is_not_blamed_for_its_neighbours_work():
    def fuse(model, factor=1):
        block = model.blocks[0]
        del block.act
        block.act = lambda x: x
        doubled(block.up, lambda y: factor * y.tanh())

    assert "first wrong layer: blocks.1.down" in report(lambda model: [fuse(model), doubled(model.blocks[1].down)])
    assert "first wrong layer: blocks.0 (Block)" in report(lambda model: fuse(model, 2))
    fused = {"blocks.0.up": ["blocks.0.up", "blocks.0.act"]}
    assert "first wrong layer: blocks.0.up" in report(lambda model: fuse(model, 2), layers=fused)
    with pytest.raises(ValueError, match="unknown layer"):
        check_reference(Model(), Model(), torch.randn(6, 4), layers={"block.0": "blocks.0"})


def test_layers_pairs_other_names_with_their_parameters():
    reference = nn.Sequential(nn.Linear(3, 3))
    model = nn.Sequential()
    model.add_module("first", copy.deepcopy(reference[0]))
    assert check_reference(model, reference, torch.randn(2, 3), layers={"first": "0"})
    doubled(model.first)
    with pytest.raises(AssertionError, match="first wrong layer: first"):
        check_reference(model, reference, torch.randn(2, 3), layers={"first": "0"})


def test_under_autocast():
    doubled((model := Model()).blocks[1].up, lambda y: y * (1 + torch.is_autocast_enabled("cpu")))
    with pytest.raises(AssertionError, match=r"first wrong layer: blocks\.1\.up"):
        check_autocast(model, torch.randn(6, 4))


def test_ports_to_equinox_and_nnx():
    reference = nn.Module()
    reference.layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.GELU())
    reference.forward = reference.layers.forward
    weight, x = jnp.asarray(reference.layers[0].weight.detach().numpy()), jnp.linspace(-2, 2, 4)

    class Approximate(nnx.Module):
        def __call__(self, x):
            return jax.nn.gelu(x)

    first = eqx.tree_at(lambda layer: layer.weight, eqx.nn.Linear(4, 4, False, key=jax.random.key(0)), weight)
    kernel = nnx.Linear(4, 4, use_bias=False, kernel_init=lambda *_: weight.T, rngs=nnx.Rngs(0))
    for port in (eqx.nn.Sequential([first, eqx.nn.Lambda(jax.nn.gelu)]), nnx.Sequential(kernel, Approximate())):
        with pytest.raises(AssertionError, match=r"first wrong layer: layers\.1 "):
            check_reference(port, reference, x, grads=False)
    with pytest.raises(AssertionError, match=r"first wrong layer: layers\.1 "):
        exact = eqx.nn.Sequential([first, eqx.nn.Lambda(lambda x: jax.nn.gelu(x, False))])
        check_reference(eqx.nn.Sequential([first, eqx.nn.Lambda(jax.nn.gelu)]), exact, x, grads=False)


def test_a_search_that_fails_hides_nothing(monkeypatch):
    monkeypatch.setattr(places, "_judge_layer", lambda *_: 1 / 0)
    text = report(lambda model: doubled(model.blocks[0].up))
    assert "no layer can be blamed" in text and "ZeroDivisionError" in text and "at the worst element of" in text


def test_the_place_is_in_the_json_and_the_html_report(run, pytester):
    source = """
        import torch
        from pytest_mlnumerics import check_reference
        def test_it():
            ours, theirs = (torch.nn.Sequential(torch.nn.Tanh(), torch.nn.GELU(how)) for how in ("tanh", "none"))
            check_reference(ours, theirs, torch.linspace(-3, 3, 20))
    """
    run(source, "--mlnumerics-report=r.json", "--mlnumerics-report=r.html").assert_outcomes(failed=1)
    [site] = json.loads((pytester.path / "r.json").read_text())["sites"]
    assert site["place"]["layer"] == "1" and [layer["wrong"] for layer in site["place"]["layers"]] == [False, True]
    assert "Error over budget by depth" in (pytester.path / "r.html").read_text()
