"""Records the operators of a torch function, forward and backward, and notices what it cannot see."""

from __future__ import annotations

import contextlib
import enum
import itertools
import re
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from ..._core.dtypes import DType, as_dtype
from ..._core.exceptions import call_user
from ..._core.frames import first_users, stack
from ..operators import FUSED_ATTENTION, UNREPLAYABLE
from ..protocols import Flat
from ..records import Gap, Record
from .draws import is_draw
from .modes import each_operator, is_dense
from .replaying import TorchRecord
from .steps import Call, Load, Place, by_name, flat_memory, leaves, mapped, name_of

# The methods that hand a tensor's values over without calling an operator. A kernel is launched with `data_ptr`.
_EXITS = {"tolist": Gap.PYTHON, "numpy": Gap.PYTHON, "__dlpack__": Gap.KERNEL, "data_ptr": Gap.KERNEL}
_REACHES_PYTHON = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READS_ONLY_SHAPES = re.compile(r".*_like|new_.*")
_OVERWRITES = re.compile(r"(copy|fill|zero|_?index_put(_impl)?|index_copy|scatter|masked_fill)_")
_UNDECLARED_WRITES = ("running_mean", "running_var")  # batch norm's schema does not mention them
# A storage that is this large, and mostly outside the tensor, is not worth a copy. The contract makes one of 2^32.
_HUGE_BYTES = 1 << 28


class _State(enum.Enum):
    KNOWN = enum.auto()
    BLANK = enum.auto()  # it comes from `empty`, so only a kernel out of sight can have given it values
    UNSEEN = enum.auto()  # it must be copied before it is read again


@dataclass
class _Memory:
    number: int
    dtype: torch.dtype  # real
    varies: bool
    state: _State = _State.KNOWN


def record(function: Flat, arrays: Sequence[Any], stored_as: Sequence[DType | None]) -> Record | None:
    __tracebackhide__ = True
    recorder = _Recorder()
    for index, (array, dtype) in enumerate(zip(arrays, stored_as, strict=True)):
        if is_dense(array):
            recorder.add_input(index, array, dtype)
    with _watching_exits(recorder), each_operator(recorder.operator):
        results = function(arrays)
    return recorder.finish(results)


class _Recorder:
    def __init__(self) -> None:
        self._steps: list[Load | Call] = []
        self._memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._given: dict[int, DType | None] = {}  # the dtype of each buffer's memory, and None for an input's
        self._inputs: dict[int, Place] = {}  # by position
        self._sizes: dict[int, int] = {}  # of each memory, in real elements
        self._strangers: dict[int, weakref.ref[Any]] = {}  # floating memory that is no input, and that nothing made
        self._forward_lines: dict[int, str | None] = {}  # by the number of the autograd node
        self._gaps: set[Gap] = set()
        self._is_too_large = False

    def add_input(self, index: int, tensor: torch.Tensor, stored_as: DType | None) -> None:
        self._given[self._new_memory(tensor, stored_as is None, _State.UNSEEN).number] = stored_as
        self._inputs[index] = self._place(tensor)

    def note_exit(self, tensor: torch.Tensor, gap: Gap) -> None:
        memory = self._memories.get(tensor.untyped_storage()) if is_dense(tensor) else None
        if memory is not None and memory.varies:
            self._gaps.add(gap)

    def finish(self, results: list[Any]) -> Record | None:
        # What a function captures outlives the call. Any other stranger was computed out of sight.
        made_unseen = any(storage() is None for storage in self._strangers.values())
        strangers = len(self._strangers)
        places = []
        for result in results:
            if is_dense(result):
                self._load(result)
            elif isinstance(result, torch.Tensor) and not result._is_zerotensor():
                made_unseen = True
            places.append(self._place(result) if is_dense(result) else None)
        if made_unseen or len(self._strangers) > strangers:
            self._gaps.add(Gap.KERNEL)
        if self._is_too_large:
            return None
        return TorchRecord(self._steps, self._sizes, self._inputs, results, places, max(self._gaps, default=None))

    def operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        name = name_of(op)
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if name.startswith("lift_fresh") and is_dense(args[0]) and args[0].untyped_storage() not in self._memories:
            self._new_memory(args[0], False, _State.UNSEEN)  # as `torch.tensor([1.0])` does
        # Forward mode finds the shape of a zero tangent on the meta device.
        is_meta = any(x.is_meta for x in tensors) or kwargs.get("device") == torch.device("meta")
        if op.is_view or torch.Tag.inplace_view in op.tags or is_meta or self._is_too_large:
            return call_user(op, *args, **kwargs)

        dense = [x for x in tensors if is_dense(x)]
        written = _written(op, args, kwargs)
        overwrites = _OVERWRITES.fullmatch(name) or is_draw(op) or any(x is y for x in written for y in kwargs.values())
        reads_values = not _READS_ONLY_SHAPES.fullmatch(name)
        for tensor in dense:
            self._load(tensor, is_read=reads_values and not (overwrites and any(tensor is x for x in written)))
        varying = [x for x in dense if reads_values and self._memory(x).varies]

        returned = call_user(op, *args, **kwargs)

        if _reaches_python(op, tensors, varying):
            self._gaps.add(Gap.PYTHON)
        has_stranger = any(not is_dense(x) and not x._is_zerotensor() for x in tensors)
        if has_stranger or _is_opaque(op, args, kwargs):
            self._note_unseen(returned, written if op.namespace != "c10d" else dense, bool(varying) or has_stranger)
        else:
            self._note_call(op, args, kwargs, returned, written, varying)
        return returned

    def _note_unseen(self, returned: Any, written: Sequence[torch.Tensor], varies: bool) -> None:
        """If they depend on no input, as a dropout mask does not, these results are only more data."""
        for tensor in filter(is_dense, [*leaves(returned), *written]):
            self._new_memory(tensor, varies, _State.UNSEEN)
        if varies:
            self._gaps.add(Gap.KERNEL)

    def _note_call(
        self, op: Any, args: Any, kwargs: Any, returned: Any, written: list[torch.Tensor], varying: list[torch.Tensor]
    ) -> None:
        is_decision = any(x.is_floating_point() for x in varying)
        state = _State.BLANK if "empty" in name_of(op) else _State.KNOWN
        results: list[Place | None] = []
        decisions = {}
        for index, result in enumerate(leaves(returned)):
            if not is_dense(result) or result.untyped_storage() in self._memories:
                if isinstance(result, torch.Tensor) and not is_dense(result) and varying:
                    self._gaps.add(Gap.KERNEL)
                results.append(None)
                continue
            self._new_memory(result, bool(varying), state)
            results.append(self._place(result))
            if (is_decision or name_of(op) == "native_dropout") and not _is_floating(result):
                decisions[index] = result.clone()

        for tensor in written:
            memory = self._memory(tensor)
            memory.varies, memory.state = memory.varies or bool(varying), _State.KNOWN
        if written or any(results):
            args, kwargs = mapped(self._stand_in, (args, kwargs))
            places = [self._place(tensor) for tensor in written]
            self._steps.append(Call(op, args, kwargs, results, places, decisions, self._line()))

    def _stand_in(self, value: Any) -> Any:
        if is_dense(value):
            return self._place(value)
        if isinstance(value, torch.Tensor):  # autograd's zero without storage
            zeros = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
            self._new_memory(zeros, False, _State.UNSEEN)
            self._load(zeros)
            return self._place(zeros)
        return value

    def _load(self, tensor: torch.Tensor, *, is_read: bool = True) -> None:
        """Copy the tensor's memory into the record, unless the steps so far give its values."""
        storage = tensor.untyped_storage()
        memory = self._memories.get(storage)
        is_constant = memory is None or not memory.varies
        if memory is None:
            memory = self._new_memory(tensor, tensor.requires_grad, _State.UNSEEN)
            if _is_floating(tensor) and tensor.ndim:  # a Python number may arrive as a tensor without axes
                self._strangers[memory.number] = weakref.ref(storage)
        elif memory.state is _State.BLANK and is_read and tensor.numel():
            self._gaps.add(Gap.KERNEL)
            memory, is_constant = self._new_memory(tensor, True, _State.UNSEEN), False
        elif memory.dtype != tensor.dtype.to_real():  # its bits are read as another dtype's
            if memory.varies:
                self._gaps.add(Gap.KERNEL)
            memory = self._new_memory(tensor, memory.varies, _State.UNSEEN)

        if memory.state is _State.UNSEEN:
            memory.state = _State.KNOWN
            self._is_too_large |= storage.nbytes() > max(_HUGE_BYTES, 16 * tensor.nbytes)
            if not self._is_too_large:
                stored_as = as_dtype(tensor.dtype) if is_constant and _is_floating(tensor) else None
                stored_as = self._given.get(memory.number, stored_as)
                is_input = memory.number in self._given and stored_as is None
                self._steps.append(Load(memory.number, flat_memory(tensor).clone(), is_input, stored_as))

    def _new_memory(self, tensor: torch.Tensor, varies: bool, state: _State) -> _Memory:
        memory = _Memory(next(self._numbers), tensor.dtype.to_real(), varies, state)
        self._memories[tensor.untyped_storage()] = memory
        return memory

    def _memory(self, tensor: torch.Tensor) -> _Memory:
        return self._memories[tensor.untyped_storage()]

    def _place(self, tensor: torch.Tensor) -> Place:
        memory = self._memory(tensor)
        self._sizes[memory.number] = tensor.untyped_storage().nbytes() // memory.dtype.itemsize
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Place(memory.number, *layout, tensor.dtype, tensor.is_conj(), tensor.is_neg(), memory.varies)

    def _line(self) -> str | None:
        """An operator of a backward pass that is not written in Python has the line of its forward pass."""
        line, node = first_users(stack(sys._getframe(3))), torch._C._current_autograd_node()
        if node is None:
            self._forward_lines.setdefault(torch.autograd._get_sequence_nr() - 1, line)
            return line
        return line or self._forward_lines.get(node._sequence_nr())


def _written(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not op._schema.is_mutable and "batch_norm" not in op.__name__:
        return []
    given = by_name(op, args, kwargs)
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    if "backward" not in op.__name__ and given.get("training"):
        names += [name for name in _UNDECLARED_WRITES if name not in names]
    return [x for x in leaves([given.get(name) for name in names]) if is_dense(x)]


def _is_opaque(op: Any, args: Any, kwargs: Any) -> bool:
    name = name_of(op)
    if FUSED_ATTENTION.fullmatch(name):
        return bool(by_name(op, args, kwargs).get("dropout_p"))
    if op.namespace not in ("aten", "prims") or UNREPLAYABLE.fullmatch(name):
        return True
    return is_draw(op) and name != "native_dropout"  # whose mask is kept


def _reaches_python(op: Any, tensors: Sequence[torch.Tensor], varying: Sequence[torch.Tensor]) -> bool:
    if not varying or not _REACHES_PYTHON & set(op.tags):
        return False
    if name_of(op) == "index":  # its shape follows only a boolean mask
        return any(x.dtype == torch.bool and x is not tensors[0] for x in varying)
    return name_of(op) != "masked_select" or any(x is tensors[1] for x in varying)


def _is_floating(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@contextlib.contextmanager
def _watching_exits(recorder: _Recorder) -> Iterator[None]:
    """A function mode would see these too, but torch's modules take other paths under one."""

    def watched(name: str) -> Any:
        original = getattr(torch.Tensor, name)

        def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            recorder.note_exit(tensor, _EXITS[name])
            return call_user(original, tensor, *args, **kwargs)

        return method

    with mock.patch.multiple(torch.Tensor, **{name: watched(name) for name in _EXITS}):
        yield


RECORDING = record
