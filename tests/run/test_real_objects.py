"""Every check, on each kind of object that models are made of. One layer is right, and has a fault for each check."""

import functools

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import pytest_mlnumerics as mln

X = np.random.default_rng(0).standard_normal((2, 3, 2)).astype("float32")
WEIGHT = np.array([0.7, -1.3], "float32")


def running_sum(x, weight, extra, fault, xp):
    """`extra` is a mask, or the offsets of packed sequences."""
    detached = weight.detach() if xp is torch else jax.lax.stop_gradient(weight)
    if fault == "gradient":
        weight = (weight + detached) / 2
    if fault == "nan":
        weight = weight + xp.sqrt(weight - detached) * 0
    if fault == "compiled" and x.sum() > 1e9:
        x = -x
    if fault == "autocast" and torch.is_autocast_enabled("cpu"):
        x = x * 1.5
    y = x * weight
    if fault == "rows":
        y = y + 0.1 * y.mean(0)
    if fault == "future":
        y = y + 0.1 * y.mean(1)[:, None]

    positions = xp.arange(x.shape[1])
    sees = positions[:, None] >= positions
    if extra is not None and fault != "extra" and extra.ndim == 2:
        y = y * extra[..., None]
    elif extra is not None and fault != "extra":
        sequence = (positions[:, None] >= extra).sum(1)
        sees = sees & (sequence[:, None] == sequence)
    return (sees[:, :, None] * y[:, None]).sum(2)


def in_jax(x, weight, extra, fault):
    """Eager JAX would compile each operation for each shape."""
    return (running_sum if fault == "compiled" else _jitted_sum)(x, weight, extra, fault, jnp)


_jitted_sum = jax.jit(running_sum, static_argnums=(3, 4))


class Linen(linen.Module):
    fault: str | None

    @linen.compact
    def __call__(self, x, extra=None):
        return in_jax(x, self.param("weight", linen.initializers.ones, (2,)), extra, self.fault)


class Equinox(eqx.Module):
    weight: jax.Array
    fault: str | None = eqx.field(static=True)

    def __call__(self, x, extra=None):
        return in_jax(x, self.weight, extra, self.fault)


class EquinoxOfOneRow(Equinox):
    def __call__(self, x, extra=None):
        return super().__call__(x[None], None if extra is None else extra[None])[0]


class Nnx(nnx.Module):
    def __init__(self, fault):
        self.weight, self.fault = nnx.Param(jnp.asarray(WEIGHT)), fault

    def __call__(self, x, extra=None):
        return in_jax(x, self.weight[...], extra, self.fault)


class Hashable(Equinox):
    __hash__, __eq__ = object.__hash__, object.__eq__  # as `jax.jit` needs


class Scale(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.weight, self.fault = torch.nn.Parameter(torch.tensor(WEIGHT)), fault

    def forward(self, x, extra=None):
        weight = self.weight.full_tensor() if hasattr(self.weight, "full_tensor") else self.weight
        return running_sum(x, weight, extra, self.fault, torch)


class Model(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.layer = Scale(fault)

    def forward(self, x, extra=None):
        return self.layer(x, extra)


def variables():
    return {"params": {"weight": jnp.asarray(WEIGHT)}}


def captured(fault):
    model = Model(fault)
    return lambda x, extra=None: model(x, extra)


def checkpointed(fault):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Model(fault)
    model.layer = checkpoint_wrapper(model.layer)
    return model


def mesh_of_ranks():
    return torch.distributed.device_mesh.init_device_mesh("cpu", (2,))


def tensor_parallel(fault):
    from torch.distributed.tensor import Shard, distribute_tensor

    model = Model(fault)
    model.layer.weight = torch.nn.Parameter(distribute_tensor(model.layer.weight.detach(), mesh_of_ranks(), [Shard(0)]))
    return model


def fully_sharded(fault):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(Model(fault), mesh=mesh_of_ranks())


JAX_MODULES = {
    "bound linen": lambda fault: Linen(fault).bind(variables()),
    "Partial": lambda fault: jax.tree_util.Partial(Linen(fault).apply, variables()),
    "jit": lambda fault: jax.jit(Hashable(jnp.asarray(WEIGHT), fault)),
    "nnx.jit": lambda fault: nnx.jit(Nnx(fault)),
    "vmap": lambda fault: jax.vmap(EquinoxOfOneRow(jnp.asarray(WEIGHT), fault)),
    "automatic mesh": lambda fault: Equinox(jnp.asarray(WEIGHT), fault),
    "explicit mesh": lambda fault: Equinox(jnp.asarray(WEIGHT), fault),
}
TORCH_MODULES = {
    "captured": captured,
    "torch.compile": lambda fault: torch.compile(Model(fault), backend="eager"),
    "checkpointed": checkpointed,
}
MODULES_ON_RANKS = {
    "DTensor": tensor_parallel,
    "DDP": lambda fault: torch.nn.parallel.DistributedDataParallel(Model(fault)),
    "FSDP2": fully_sharded,
}


def against_plain(f, x):
    plain = Model(None) if isinstance(x, torch.Tensor) else Equinox(jnp.asarray(WEIGHT), None)
    assert any("weight" in name for name in mln.check_reference(f, plain, x).checked)


def in_steps(f, x):
    def step(seen, chunk):
        seen = chunk if seen is None else (torch if isinstance(x, torch.Tensor) else jnp).concatenate([seen, chunk], 1)
        return seen, f(seen)[:, -chunk.shape[1] :]

    mln.check_incremental(step, f, x, state=None, chunks=[2, 1], grads=False)


# Each check, by the fault that it must find.
CHECKS = {
    "reference": ("gradient", against_plain),
    "grads": ("gradient", mln.check_grads),
    "finite": ("nan", mln.check_finite),
    "contract": ("rows", functools.partial(mln.check_contract, batch_axis=0)),
    "causal": ("future", functools.partial(mln.check_causal, grads=False)),
    "incremental": ("future", in_steps),
    "padding": ("extra", functools.partial(mln.check_padding, side="left")),
    "packing": ("extra", functools.partial(mln.check_packing, grads=False)),
    "autocast": ("autocast", mln.check_autocast),
    "transforms": ("compiled", functools.partial(mln.check_transforms, grads=False)),
}


def applies(kind, check):
    """A function of one row cannot mix rows or be given offsets."""
    if kind in JAX_MODULES:
        return check != "autocast" and (kind, check) not in [("vmap", "contract"), ("vmap", "packing")]
    return check != "transforms"  # Inductor would take most of this suite's time


def passes_and_fails(make, check, x):
    fault, run = CHECKS[check]
    run(make(None), x)
    with pytest.raises(
        (AssertionError, jax.errors.TracerBoolConversionError) if fault == "compiled" else AssertionError
    ) as caught:
        run(make(fault), x)
    assert not isinstance(caught.value, mln.InconclusiveCheck)
    assert str(caught.value).startswith("check_") or fault == "compiled"


@pytest.mark.parametrize(
    ("kind", "check"),
    [
        (kind, check)
        for kind in (*JAX_MODULES, *TORCH_MODULES, *MODULES_ON_RANKS)
        for check in CHECKS
        if applies(kind, check)
    ],
)
def test_each_check_passes_the_right_object_and_fails_the_faulty_one(kind, check):
    if kind in TORCH_MODULES:
        passes_and_fails(TORCH_MODULES[kind], check, torch.tensor(X))
    elif kind in MODULES_ON_RANKS:
        mln.on_ranks(functools.partial(passes_and_fails, MODULES_ON_RANKS[kind], check), 2)(torch.tensor(X))
    elif kind.endswith("mesh"):
        axis = AxisType.Auto if kind == "automatic mesh" else AxisType.Explicit
        mesh = jax.make_mesh((2,), ("rows",), axis_types=(axis,))
        with jax.default_device(None), jax.set_mesh(mesh):
            passes_and_fails(JAX_MODULES[kind], check, jax.device_put(X, NamedSharding(mesh, PartitionSpec("rows"))))
    else:
        passes_and_fails(JAX_MODULES[kind], check, jnp.asarray(X))


def test_a_jax_closure_over_parameters_is_inconclusive_unless_they_are_left_out():
    module, held, x = Equinox(jnp.asarray(WEIGHT), "gradient"), variables(), jnp.asarray(X)
    for f in lambda x: module(x), lambda x: Linen("gradient").apply(held, x):
        for check in mln.check_grads, functools.partial(mln.check_reference, f):
            with pytest.raises(mln.InconclusiveCheck, match="bind its variables"):
                check(f, x)
            assert check(f, x, wrt=0).checked


def test_a_captured_module_needs_no_partner_and_no_gradient_on_the_other_side():
    model, x = Model(None), torch.tensor(X)
    loose = torch.tensor(WEIGHT)
    for reference in lambda x: (x * loose).cumsum(1), lambda x: (x * model.layer.weight.detach()).cumsum(1):
        assert "a captured module's parameters" in mln.check_reference(lambda x: model(x), reference, x).skipped


def test_ddp_is_checked_with_its_own_reduction():
    def check(share):
        def reduce(_, bucket):
            torch.distributed.all_reduce(bucket.buffer())
            (done := torch.futures.Future()).set_result(bucket.buffer() * share)
            return done

        model = torch.nn.parallel.DistributedDataParallel(Model(None))
        model.register_comm_hook(None, reduce)
        mln.check_reference(model, Model(None), torch.tensor(X))
        assert model.module.layer.weight.grad is None

    mln.on_ranks(check, 2)(1 / 2)
    with pytest.raises(AssertionError, match=r"parameter layer\.weight.*WRONG"):
        mln.on_ranks(check, 2)(1)


def test_a_module_with_tensors_of_its_own_kind_is_checked_for_its_outputs():
    class Packed(torch.Tensor):
        def __new__(cls, values):
            return cls._make_wrapper_subclass(cls, values.shape)

        def __init__(self, values):
            self.values = values

        @classmethod
        def __torch_dispatch__(cls, operator, types, args, kwargs=None):
            if operator in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
                return Packed(args[0].values.clone())
            return operator(*(x.values if isinstance(x, Packed) else x for x in args), **kwargs or {})

    def quantised(factor):
        model = Model(None)
        model.layer.weight = torch.nn.Parameter(Packed(factor * torch.tensor(WEIGHT)))
        return model

    mln.check_reference(quantised(1), Model(None), torch.tensor(X), grads=False)
    with pytest.raises(AssertionError, match="WRONG"):
        mln.check_reference(quantised(1.1), Model(None), torch.tensor(X), grads=False)


def accumulating(share):
    def f(total, x):
        total[...] += share * x
        return 2 * x

    return f


@pytest.mark.parametrize("wrong", [accumulating(2), lambda total, x: 2 * x], ids=["twice", "never"])
def test_a_ref_is_compared_and_left_as_it_was(wrong):
    args = jax.new_ref(jnp.zeros(3)), jnp.ones(3)
    mln.check_reference(accumulating(1), accumulating(1), args)
    for check in mln.check_grads, mln.check_finite, mln.check_contract:
        check(accumulating(1), args)
    # Under vmap over axis 1, JAX 0.10 transposes the gradient of `ref[...] += x`.
    mln.check_transforms(accumulating(1), args, grads=False)
    with pytest.raises(AssertionError, match=r"args\[0\]\.value.*WRONG"):
        mln.check_reference(wrong, accumulating(1), args)
    assert not args[0][...].any()


def newton_root(x):
    def improve(state):
        return state[0] + 1, (state[1] + x / state[1]) / 2

    return jax.lax.while_loop(lambda state: state[0] < 12, improve, (0, jnp.ones_like(x)))[1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_custom_vjp_and_a_while_loop_check_each_other(order):
    def implicit_root(slope):
        root = jax.custom_vjp(lambda x: newton_root(x))
        root.defvjp(lambda x: (newton_root(x),) * 2, lambda y, gradient: (slope * gradient / y,))
        return root

    x = jnp.linspace(0.5, 3, 8)
    assert "gradient of args[0]" in mln.check_reference(*(implicit_root(0.5), newton_root)[::order], x).checked
    with pytest.raises(AssertionError, match="WRONG"):
        mln.check_reference(*(implicit_root(0.6), newton_root)[::order], x)


def test_a_literal_whose_rounding_is_magnified_is_no_fault_and_excuses_no_other():
    def corrected(rate):
        return lambda x: rate * x / jnp.sqrt((1 - 0.999 ** jnp.int32(1)) / 0.001)

    x = jnp.asarray(X)
    mln.check_reference(corrected(1), lambda x: 1 * x, x, grads=False)
    with pytest.raises(AssertionError, match="WRONG"):
        mln.check_reference(corrected(1.0002), lambda x: 1 * x, x, grads=False)
    with pytest.raises(AssertionError, match="WRONG"):
        mln.check_reference(lambda x: x + 10000.1 - 10000.1, lambda x: 1 * x, x, grads=False)


def test_shardings_and_weak_types_tell_objects_apart():
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(AxisType.Auto,))
    by_rows, copies = (jax.device_put(X, NamedSharding(mesh, PartitionSpec(name))) for name in ("rows", None))
    assert mln.objects_are_equal(by_rows, by_rows + 0)
    assert not mln.objects_are_equal(by_rows, copies)
    assert not mln.objects_are_equal(copies, jnp.asarray(X))
    assert not mln.objects_are_equal(jnp.asarray(1.0), jnp.float32(1.0))
    mln.assert_close(by_rows, copies)
