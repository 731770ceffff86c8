"""Steps on several ranks, each with a switch for one planted fault, and their single-device selves."""

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

ROWS, WIDTH, HIDDEN, CLASSES = 13, 8, 24, 11  # no world size divides the rows or the classes


def network(like):
    """The same weights in every dtype, since bfloat16 holds them."""
    layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH)
    return nn.Sequential(*layers).bfloat16().to(like)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def summed(x):
    dist.all_reduce(x := x.clone())
    return x


def own(x, axis=0):
    return x.tensor_split(dist.get_world_size(), axis)[dist.get_rank()]


def squared_error(model, x, y):
    return (model(x) - y).square().sum() / ROWS


def single(x, y):
    squared_error(model := network(x), x, y).backward()
    return gradients(model)


def ddp(fault, x, y):
    model = DistributedDataParallel(network(x))
    # DDP averages over the ranks, so each rank's sum is scaled to make the mean of all rows.
    scale = ROWS / len(x) if fault == "a mean of means" else dist.get_world_size()
    (squared_error(model, x, y) * scale).backward()
    return gradients(model.module)


def fsdp(fault, x, y):
    model = fully_shard(network(x), mesh=init_device_mesh(x.device.type, (dist.get_world_size(),)))
    (squared_error(model, x, y) * dist.get_world_size()).backward()
    return gradients(model)


def accumulation(fault, x, y):
    model = DistributedDataParallel(network(x))
    (*first, last), scale = zip(x.tensor_split(3), y.tensor_split(3), strict=True), dist.get_world_size()
    with model.no_sync():
        for batch in first:
            (squared_error(model, *batch) * scale).backward()
    (squared_error(model, *last) * scale * (1 + 2 * (fault == "a sum for a mean"))).backward()
    return gradients(model.module)


def sequence_parallel(fault, x, y):
    """Each rank has some positions and all weights, whose gradients it sums by hand."""
    model = network(x)
    is_dropped = fault == "a last shard that is dropped" and dist.get_rank() == dist.get_world_size() - 1
    (squared_error(model, x, y) * (not is_dropped)).backward()
    found = {name: summed(gradient) for name, gradient in gradients(model).items()}
    if fault == "a replicated parameter whose gradient is not reduced":
        found["0.weight"] = model[0].weight.grad
    if fault == "a doubled reduction":
        found["1.bias"] = summed(found["1.bias"])
    return found


def tensor_parallel(fault, x, y):
    mesh = init_device_mesh(x.device.type, (dist.get_world_size(),))
    model = parallelize_module(network(x), mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})
    squared_error(model, x, y).backward()
    return gradients(model)


def row_parallel(fault, x, weight, bias):
    if fault == "a bias added on every rank":
        return summed(F.linear(x, weight, bias))
    partial = F.linear(x, weight)
    return (partial if fault == "a missing reduction" else summed(partial)) + bias


def cross_entropy(logits, labels):
    losses = F.cross_entropy(logits := logits.detach().requires_grad_(), labels, reduction="none")
    return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]


def vocabulary_parallel(fault, logits, labels):
    wide = logits.float()
    dist.all_reduce(largest := wide.amax(1, keepdim=True), dist.ReduceOp.MAX)
    weights = (wide - largest).exp()
    total = summed(weights.sum(1, keepdim=True))
    classes = own(torch.arange(CLASSES, device=labels.device))
    is_label = labels[:, None] == classes + (fault == "one rank's offset off by one" and dist.get_rank() == 1)
    losses = total.log()[:, 0] - summed(((wide - largest) * (labels[:, None] == classes)).sum(1))
    return losses.to(logits.dtype), (weights / total - is_label.float()).to(logits.dtype)


def attention(q, k, v):
    return (q @ k.T / WIDTH**0.5).softmax(-1) @ v


def ring_attention(fault, q, k, v):
    rank, size, block = dist.get_rank(), dist.get_world_size(), torch.cat([k, v], 1)
    lengths, outputs, totals = [len(part) for part in torch.arange(ROWS).tensor_split(size)], [], []
    for hop in range(size - (fault == "a last shard that is dropped")):
        if hop:
            received = block.new_empty(lengths[(rank - hop) % size], 2 * WIDTH)
            exchange = (
                dist.P2POp(dist.isend, block, (rank + 1) % size),
                dist.P2POp(dist.irecv, received, (rank - 1) % size),
            )
            for request in dist.batch_isend_irecv(list(exchange)):
                request.wait()
            block = received
        scores = q.float() @ block[:, :WIDTH].float().T / WIDTH**0.5
        outputs.append(scores.softmax(-1) @ block[:, WIDTH:].float())
        totals.append(scores.logsumexp(-1, keepdim=True))
    return (torch.stack(totals).softmax(0) * torch.stack(outputs)).sum(0).to(q.dtype)


def clipped(gradient):
    return gradient / gradient.norm().clamp(min=1)


def sharded_clipping(fault, gradient):
    power = gradient.float().square().sum()
    norm = (power if fault == "clipping by the local norm" else summed(power)).sqrt()
    return (gradient / norm.clamp(min=1)).to(gradient.dtype)


def dropped(x, seed):
    return 2 * x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)) < 0.5).to(x.device)


def dropout(ranks, x):
    return torch.cat([dropped(part, rank) for rank, part in enumerate(x.tensor_split(ranks))])


def sharded_dropout(fault, x):
    return dropped(x, 0 if fault == "the same dropout mask on every rank" else dist.get_rank())


class Case(NamedTuple):
    step: Any
    reference: Any
    shapes: list
    split: Any
    join: Any
    faults: list


BATCH = [(ROWS, WIDTH)] * 2


def cases(ranks):
    return {
        "DDP": Case(ddp, single, BATCH, 0, None, ["a mean of means"]),
        "FSDP2": Case(fsdp, single, BATCH, 0, None, []),
        "gradient accumulation": Case(accumulation, single, BATCH, 0, None, ["a sum for a mean"]),
        "sequence parallelism": Case(
            sequence_parallel,
            single,
            BATCH,
            0,
            None,
            [
                "a last shard that is dropped",
                "a replicated parameter whose gradient is not reduced",
                "a doubled reduction",
            ],
        ),
        "tensor parallelism": Case(tensor_parallel, single, BATCH, None, None, []),
        "a row-parallel layer": Case(
            row_parallel,
            F.linear,
            [(4, ROWS), (WIDTH, ROWS), (WIDTH,)],
            (1, 1, None),
            None,
            ["a missing reduction", "a bias added on every rank"],
        ),
        "a vocabulary-parallel loss": Case(
            vocabulary_parallel,
            cross_entropy,
            [(32, CLASSES), 32],
            (1, None),
            (None, 1),
            ["one rank's offset off by one"],
        ),
        "ring attention": Case(ring_attention, attention, [(ROWS, WIDTH)] * 3, 0, 0, ["a last shard that is dropped"]),
        "clipping": Case(sharded_clipping, clipped, BATCH[:1], 0, 0, ["clipping by the local norm"]),
        "dropout": Case(
            sharded_dropout, functools.partial(dropout, ranks), BATCH[:1], 0, 0, ["the same dropout mask on every rank"]
        ),
    }


def arguments(case, dtype, device="cpu"):
    """A shape that is an int stands for so many labels."""
    drawn = (torch.randint(CLASSES, (x,)) if isinstance(x, int) else torch.randn(x).to(dtype) for x in case.shapes)
    return [x.to(device) for x in drawn]
