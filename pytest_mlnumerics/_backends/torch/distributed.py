"""What a rank needs of torch: a process group, the caller's settings, and tensors that cross between processes."""

from __future__ import annotations

import contextlib
import datetime
import functools
import io
import marshal
import os
import pickle
import pkgutil
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from ..._core.private import convenience

_NEVER = datetime.timedelta(days=1)  # the caller ends a hang, and can say where each rank stands
_MOST_GROUPS = 64  # each keeps threads and sockets, and torch's caches of device meshes forbid destroying it
_AUTOCAST_DEVICES = ("cpu", "cuda")


def start_group(store: str, rank: int, size: int, *, on_cuda: bool) -> None:
    """The ranks meet in the file `store`."""
    if on_cuda:
        torch.cuda.set_device(rank)
    backend = "cpu:gloo,cuda:nccl" if on_cuda else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=_NEVER)


def take_own_card() -> bool:
    """Under torchrun, if each process can have one."""
    has_cards = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_cards:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return has_cards


def existing_group(timeout: float) -> tuple[int, int] | None:
    """This process's rank and the world size, if it is one of a group. Under torchrun it joins the launcher's."""
    if not dist.is_initialized() and dist.is_torchelastic_launched():
        on_cuda = take_own_card()
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_cuda else "gloo", timeout=datetime.timedelta(seconds=timeout)
        )
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None


def gathered(data: bytes, timeout: float) -> list[bytes]:
    """Each rank's `data`, through a group in which no collective of the user's can be waiting."""
    found = [b""] * dist.get_world_size()
    dist.all_gather_object(found, data, _side_group(dist.group.WORLD, timeout))
    return found


@functools.cache
def _side_group(world: object, timeout: float) -> Any:
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=timeout))


def prepare_gathering(timeout: float) -> None:
    """Making a group is a collective too, so it has to come before the user's."""
    _side_group(dist.group.WORLD, timeout)


def group_progress() -> tuple[int, ...] | None:
    """How many operations each backend of the default group has seen. None if the group is not fit for another call."""
    with convenience("tell whether ranks can be reused"):
        world: Any = dist.group.WORLD
        if world is not None and len(dist.distributed_c10d._world.pg_map) <= _MOST_GROUPS:
            backends = (world._get_backend(device) for device in world._device_types)
            return (id(world), *(backend._get_sequence_number_for_group() for backend in backends))
    return None


def whole(value: Any) -> Any:
    """The plain tensor that a DTensor stands for. Every rank must ask."""
    return value.full_tensor().detach()


def is_sharded(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "full_tensor")


def plain(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return getattr(value, "wait", lambda: value)().detach()  # a functional collective returns a promise


def shard(tensor: torch.Tensor, axis: int, rank: int, size: int) -> torch.Tensor:
    """A copy, since a view would be sent with all of its storage."""
    part = tensor.detach().tensor_split(size, axis)[rank].contiguous().clone().requires_grad_(tensor.requires_grad)
    if tensor.is_leaf and tensor.grad is not None:
        part.grad = shard(tensor.grad, axis, rank, size)
    return part


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends what cloudpickle and torch would lose or refuse."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # with its file name, by which a failure on a rank is located
            return marshal.loads, (marshal.dumps(value),)  # each rank runs the same Python
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:  # as `torch.ops` is
            return pkgutil.resolve_name, (value.__name__,)
        if isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
            return _with_gradient, (*value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), value.grad)
        return super().reducer_override(value)


def _with_gradient(rebuild: Any, arguments: tuple[Any, ...], gradient: torch.Tensor) -> Any:
    tensor = rebuild(*arguments)
    tensor.grad = gradient
    return tensor


_PICKLING = types.SimpleNamespace(Pickler=_Pickler, dump=cloudpickle.dump, __name__="cloudpickle")


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=_PICKLING, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    """What was on any card comes to this process's own."""

    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else storage

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


@dataclass(frozen=True)
class Settings:
    """torch's global state in the caller."""

    default_dtype: torch.dtype
    default_device: str
    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]
    deterministic: tuple[bool, bool]
    matmul_precision: str
    cudnn_tf32: bool
    threads: int

    @classmethod
    def current(cls) -> Settings:
        precision, cudnn_tf32 = "highest", False
        with contextlib.suppress(RuntimeError):  # these getters raise once torch's newer switches are set
            precision, cudnn_tf32 = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        return cls(
            torch.get_default_dtype(),
            torch.get_default_device().type,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            {kind: torch.get_autocast_dtype(kind) for kind in _AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)},
            (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
            precision,
            cudnn_tf32,
            torch.get_num_threads(),
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Each is set, whatever an earlier call has left."""
        torch.set_default_dtype(self.default_dtype)
        current = Settings.current()
        if self.default_device != current.default_device:
            torch.set_default_device(None if self.default_device == "cpu" else self.default_device)
        if self.deterministic != current.deterministic:  # setting it imports Inductor
            torch.use_deterministic_algorithms(self.deterministic[0], warn_only=self.deterministic[1])
        torch.set_float32_matmul_precision(self.matmul_precision)
        torch.backends.cudnn.allow_tf32 = self.cudnn_tf32
        torch.set_num_threads(max(1, self.threads // dist.get_world_size()))
        torch.clear_autocast_cache()
        for kind in _AUTOCAST_DEVICES:
            torch.set_autocast_enabled(kind, False)
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.inference_mode(self.inference))
            modes.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast.items():
                modes.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield


def random_state(*, on_cuda: bool) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if on_cuda else [])]


def set_random_state(state: list[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    if state[1:]:
        torch.cuda.set_rng_state(state[1])


def branch_random_state(rank: int) -> None:
    entropy = [int(torch.randint(2**62, (), device="cpu")), rank]
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
