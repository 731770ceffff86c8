import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from pytest_mlnumerics import allclose, assert_close, objects_are_equal

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Encoder:
    layers: list
    name: str = "encoder"


class ForwardingTree:
    """Like a DI-treetensor tree: no Mapping, and any unknown attribute goes to the leaves."""

    def __init__(self, **leaves):
        self.leaves = leaves

    def keys(self):
        return self.leaves.keys()

    def __getitem__(self, key):
        return self.leaves[key]

    def __getattr__(self, name):
        return ForwardingTree(**{key: getattr(leaf, name) for key, leaf in self.leaves.items()})


class Registered:
    def __init__(self, value):
        self.value = value


jax.tree_util.register_pytree_node(Registered, lambda r: ([r.value], None), lambda _, c: Registered(*c))

LEAVES = {
    "string": lambda k: f"text {k}",
    "PRNG key": jax.random.key,
    "sparse": lambda k: (k * torch.eye(3)).to_sparse(),
    "quantized": lambda k: torch.quantize_per_tensor(torch.tensor([1.0 * k]), 0.1, 0, torch.qint8),
    "conjugated view": lambda k: torch.tensor([k * 1j]).conj(),
    "negated view": lambda k: torch.tensor([k * 1j]).conj().imag,
    "float0": lambda k: np.zeros(k, jax.dtypes.float0),
    "dataclass": lambda k: Encoder([torch.ones(2) * k]),
    "namedtuple": lambda k: Point(None, jnp.ones(2) * k),
    "forwarding tree": lambda k: ForwardingTree(a=torch.ones(2) * k),
    "registered node": lambda k: Registered(jnp.ones(2) * k),
    "array of strings": lambda k: np.array(["a", str(k)]),
    "set": lambda k: {k},
}


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
@pytest.mark.parametrize("kind", LEAVES)
@pytest.mark.parametrize("check", [allclose, objects_are_equal])
def test_every_kind_of_node_is_compared(check, kind):
    build = LEAVES[kind]
    assert check({"a": [build(1), None]}, {"a": [build(1), None]})
    assert not check({"a": [build(1), None]}, {"a": [build(2), None]})


def test_views_are_compared_by_the_values_that_they_show():
    assert_close(torch.tensor([1j]).conj(), torch.tensor([-1j]))
    assert not allclose(torch.tensor([1j]).conj().imag, torch.tensor([1.0]))


def test_an_array_without_data_is_an_error():
    for check in (assert_close, allclose, objects_are_equal):
        with pytest.raises(ValueError, match="meta tensor has no data"):
            check([torch.ones(2, device="meta")], [torch.ones(2, device="meta")])
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: assert_close(x, x))(1.0)


def test_cycles_and_deep_trees():
    def loop(value):
        tree = [value]
        tree.append(tree)
        return tree

    def deep(tree):
        for _ in range(10_000):
            tree = [tree]
        return tree

    for build in (loop, deep):
        assert allclose(build(1.0), build(1.0)) and not allclose(build(1.0), build(2.0))


def test_containers_are_alike_only_for_closeness():
    for a, b in [([1], (1,)), ({"a": 1}, collections.OrderedDict(a=1)), (torch.ones(2), np.ones(2, "f"))]:
        assert allclose(a, b)
        assert objects_are_equal(a, b) is False


def test_empty_things_are_equal():
    for empty in ([], {}, None, torch.ones(0)):
        assert objects_are_equal(empty, empty) is True
    assert not allclose([], None) and not allclose([], {})


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ({"a": 1}, {"b": 1}, r"missing \['b'\], unexpected \['a'\]"),
        ([1], [1, 2], "lengths differ: 1 and 2"),
        (1, 1.0, "types differ: int and float"),
        (torch.ones(2), torch.ones(3), "shapes differ"),
        (torch.ones(2), torch.ones(2).double(), "dtypes differ"),
    ],
)
def test_a_mismatch_of_structure_is_a_value_error_too(a, b, message):
    assert objects_are_equal(a, b) is False
    with pytest.raises(ValueError, match=message) as caught:
        objects_are_equal(a, b, raise_exception=True)
    assert isinstance(caught.value, AssertionError)


def test_tolerances_reach_every_depth_but_only_floating_arrays():
    def tree(x):
        return {"state": [(torch.tensor([x]),)]}

    assert objects_are_equal(tree(1.01), tree(1.0), rtol=0.02)
    with pytest.raises(AssertionError, match=r"\['optimizer'\]\['state'\]\[0\]\[0\]") as caught:
        objects_are_equal(tree(1.01), tree(1.0), True, "optimizer")
    assert not isinstance(caught.value, ValueError)
    assert not objects_are_equal(tree(101), tree(100), rtol=0.5, atol=5)
    assert not objects_are_equal(0.1 + 0.2, 0.3)
    assert objects_are_equal(tree(np.nan), tree(np.nan), equal_nan=True)


def test_every_failing_leaf_is_named_by_path():
    def model(k):
        return {"encoder": Encoder([Point(torch.ones(2), torch.full((2,), k * (i + 1.0))) for i in range(6)])}

    with pytest.raises(AssertionError, match="6 of 13 leaves differ") as caught:
        assert_close(model(2), model(1))
    assert all(f"['encoder'].layers[{i}].y" in str(caught.value) for i in range(6))
