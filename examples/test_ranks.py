"""A sharded step against its single-device self: on ranks of torch.distributed, and over JAX's devices."""

import pytest

from pytest_mlnumerics import assert_close, check_reference, on_ranks, requires_jax, requires_torch


def gradients(x, y, wrap=lambda model: model):
    import torch

    model = torch.nn.Linear(8, 3).to(x.dtype)  # every rank starts from the caller's random state
    wrapped = wrap(model)  # DDP reduces gradients only while it is alive
    torch.nn.functional.mse_loss(wrapped(x), y).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@requires_torch
def test_ddp_gives_the_gradients_of_one_device():
    import torch

    def step(x, y):
        return gradients(x, y, torch.nn.parallel.DistributedDataParallel)

    torch.manual_seed(0)
    x, y = torch.randn(7, 8), torch.randn(7, 3)
    check_reference(on_ranks(step, 2, split=0), gradients, (x[:6], y[:6]), grads=False)
    with pytest.raises(AssertionError, match="wrong"):  # a mean of means is wrong for uneven shards
        check_reference(on_ranks(step, 2, split=0), gradients, (x, y), grads=False)


@pytest.mark.ranks(2)
def test_an_all_reduce(rank, world_size):
    import torch

    torch.distributed.all_reduce(total := torch.tensor(rank + 1.0))
    assert_close(total, world_size * (world_size + 1) / 2)


@requires_jax
def test_shard_map_needs_no_adapter():
    import jax
    from jax.sharding import Mesh, PartitionSpec

    def standardized(x, mean=lambda x: x.mean(0)):
        return x * jax.lax.rsqrt(mean(x * x))

    def on_one_shard(x):
        return standardized(x, lambda x: jax.lax.pmean(x.mean(0), "rows"))

    mesh = Mesh(jax.devices("cpu"), "rows")  # conftest.py sets JAX_NUM_CPU_DEVICES
    rows = PartitionSpec("rows")
    x = jax.device_put(jax.random.normal(jax.random.key(0), (8, 4)), jax.NamedSharding(mesh, rows))
    check_reference(jax.jit(jax.shard_map(on_one_shard, mesh=mesh, in_specs=rows, out_specs=rows)), standardized, x)
