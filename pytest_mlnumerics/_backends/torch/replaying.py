"""Replays the steps of a torch record."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..._core.dtypes import Array, as_dtype
from ..._core.exceptions import call_user, first_supported
from ..operators import SATURATING, Family
from ..records import Fingerprint, Gap, Record, fingerprint
from ..rounding import Role, Rounding, Site
from . import fused
from .arrays import ARRAYS
from .rounder import TorchRounder
from .steps import Call, Load, Place, by_name, family, flat_memory, leaves, mapped

# A sum that is under this share of its terms in float64 is zero, but for rounding.
_RESIDUE_SHARE = 1e-8


class TorchRecord(Record):
    def __init__(
        self,
        steps: Sequence[Load | Call],
        sizes: Mapping[int, int],
        inputs: Mapping[int, Place],
        results: list[Any],
        places: Sequence[Place | None],
        gap: Gap | None,
    ) -> None:
        """`places` has one for each result that is a dense tensor."""
        self.results, self.gap, self.sizes = results, gap, sizes
        self.zero_sums: set[Call] = set()  # known once a replay without noise has found them
        self._steps, self._inputs, self._places = steps, inputs, places
        self._fingerprints: dict[int, Fingerprint | None] = {}

        made = [(call, place) for call in steps if isinstance(call, Call) for place in call.made if place.is_floating]
        self.dtypes = {as_dtype(place.dtype).part for _, place in made if place.varies}
        self.largest_array = max((math.prod(place.shape) for _, place in made if place.varies), default=0)
        self.lines = list(dict.fromkeys(call.line for call, _ in made))

    def replay(self, wanted: Sequence[int], rounding: Rounding | None = None) -> list[Any]:
        with _in_float64():
            return self._run(wanted, _WideReplay(self, rounding))

    def replay_on(self, wanted: Sequence[int], values: Mapping[int, Array]) -> list[Any]:
        places = {index: self._inputs[index] for index in values}
        given = {place.memory: (place, values[index]) for index, place in places.items()}
        with _in_float64():
            return self._run(wanted, _WideReplay(self, None, given))

    def repeat(self) -> list[Any]:
        return self._run(range(len(self._places)), _Replay(self))

    def constants(self) -> set[Fingerprint | None]:
        return {self.fingerprint(step) for step in self._steps if isinstance(step, Load) and _is_constant(step)}

    def fingerprint(self, load: Load) -> Fingerprint | None:
        if load.memory not in self._fingerprints:
            self._fingerprints[load.memory] = fingerprint(ARRAYS.to_numpy(load.data))
        return self._fingerprints[load.memory]

    def _run(self, wanted: Sequence[int], replay: _Replay) -> list[Any]:
        places = [self._places[index] for index in wanted]
        with torch.no_grad(), torch._C._DisableAutocast():
            for step, freed in self._steps_for({place.memory for place in places if place}):
                if isinstance(step, Load):
                    replay.load(step)
                else:
                    replay.call(step)
                for memory in freed:
                    del replay.memories[memory]
            pairs = zip(wanted, places, strict=True)
            return [replay.read(place) if place else self.results[index] for index, place in pairs]

    def _steps_for(self, needed: set[int]) -> list[tuple[Load | Call, set[int]]]:
        """The steps on which some memories depend, each with the memories that it is the last to use."""
        chosen: list[tuple[Load | Call, set[int]]] = []
        for step in reversed(self._steps):
            if isinstance(step, Load):
                if step.memory in needed:
                    chosen.append((step, set()))
            elif any(place.memory in needed for place in step.made):
                used = {place.memory for place in (*step.operands, *step.made)}
                chosen.append((step, used - needed))
                needed |= used
        return chosen[::-1]


class _Replay:
    """In the recorded dtypes."""

    def __init__(self, record: TorchRecord) -> None:
        self.memories: dict[int, torch.Tensor] = {}
        self._record = record

    def load(self, step: Load) -> None:
        self._keep(step.memory, step.data.clone())

    def read(self, value: Any) -> Any:
        return value.within(self.memories[value.memory]) if isinstance(value, Place) else value

    def call(self, step: Call) -> None:
        args, kwargs = mapped(self.read, (step.args, step.kwargs))
        returned = leaves(self._compute(step, args, kwargs))
        if self._record.gap:  # what followed in Python holds only for these decisions
            returned = [step.decisions[i].clone() if i in step.decisions else y for i, y in enumerate(returned)]
        for place, result in zip(step.results, returned, strict=False):
            if place is not None:
                self._store(place, result)

    def _compute(self, step: Call, args: Any, kwargs: Any) -> Any:
        if step.name == "native_dropout":
            return fused.dropout(step.decisions[1], *args)
        returned = call_user(step.op, *args, **kwargs)
        return returned.zero_() if "empty" in step.name else returned

    def _dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _keep(self, memory: int, flat: torch.Tensor) -> None:
        """An `out=` argument may grow its storage later."""
        missing = self._record.sizes.get(memory, 0) - len(flat)
        self.memories[memory] = torch.cat([flat, flat.new_zeros(missing)]) if missing > 0 else flat

    def _store(self, place: Place, result: torch.Tensor | None) -> None:
        """In another dtype an operator may choose another layout, or leave out a result that nothing reads."""
        dtype = self._dtype_for(place.dtype)
        if result is not None and result.shape == place.shape:
            layout = result.dtype, result.stride(), result.storage_offset(), result.is_conj(), result.is_neg()
            is_new = result.untyped_storage().nbytes() and not result._is_view()
            if is_new and layout == (dtype, place.stride, place.offset, place.is_conj, place.is_neg):
                self._keep(place.memory, flat_memory(result))
                return
        size, device = self._record.sizes[place.memory], "cpu" if result is None else result.device
        self.memories[place.memory] = torch.zeros(size, dtype=dtype.to_real(), device=device)
        if result is not None and result.numel():
            call_user(self.read(place).copy_, result)


class _WideReplay(_Replay):
    """In float64, and on the CPU for a device that lacks it."""

    def __init__(
        self, record: TorchRecord, rounding: Rounding | None, given: Mapping[int, tuple[Place, Array]] | None = None
    ) -> None:
        """`given` has other values for some inputs, by their memories."""
        super().__init__(record)
        self._rounding, self._given = rounding, given or {}
        self._rounder = TorchRounder(rounding) if rounding else None

    def load(self, step: Load) -> None:
        dtype, device = step.data.dtype, _wide_device(step.data.device)
        if step.memory in self._given:
            place, values = self._given[step.memory]
            data = torch.zeros_like(step.data, dtype=torch.float64, device=device)
            place.within(data).copy_(torch.from_numpy(np.require(values, requirements=["C", "W"])))
        else:
            data = step.data.to(device).to(self._dtype_for(dtype), copy=True)
        if self._rounder and self._rounding and data.dtype == torch.float64:
            if step.is_input:
                site = Site(Role.INPUT, as_dtype(dtype))
                data = self._rounder.rounded(self._rounder.moved(data, site), site)
            elif self._rounding.moves_constants and step.stored_as:
                site = Site(Role.CONSTANT, step.stored_as.part, fingerprint=self._record.fingerprint(step))
                data = self._rounder.moved(data, site)
        self._keep(step.memory, data)

    def call(self, step: Call) -> None:
        super().call(step)
        if self._rounder is None or family(step.op) in (Family.MOVES, Family.ORDERS):
            return
        if step.name == "_to_copy" and len(step.floats) == 2:
            target, source = (as_dtype(place.dtype) for place in step.floats)
            if self._rounder.rounding.loses_nothing(source, target):
                return
        for place in (place for place in step.made if place.is_floating):
            site = _site(place, step)
            if place in step.written:
                tensor = self.read(place)
                tensor.copy_(self._rounder.result(family(step.op), tensor, site))
            else:
                self.memories[place.memory] = self._rounder.result(family(step.op), self.memories[place.memory], site)

    def _dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        return _widened(dtype, torch.float64)

    def _compute(self, step: Call, args: Any, kwargs: Any) -> Any:
        if step.name == "native_dropout" or not step.floats:
            return super()._compute(step, args, mapped(functools.partial(_in, torch.float64), kwargs))
        site = _site(step.floats[0], step)
        if fused.is_attention(step.name):
            return fused.attention(step, by_name(step.op, args, kwargs), self._rounder, site)

        if self._rounder is not None:
            return self._with_noise(step, args, kwargs, self._rounder, site)
        returned = self._in_widest(step, args, kwargs)
        if step.name == "sum" and not self._given and returned.abs().sum() < _RESIDUE_SHARE * args[0].abs().sum():
            self._record.zero_sums.add(step)
        return returned

    def _with_noise(self, step: Call, args: Any, kwargs: Any, rounder: TorchRounder, site: Site) -> Any:
        """An operator's results before they are rounded."""
        if family(step.op) is Family.ORDERS and not all(place.is_floating for place in step.made) and not step.written:
            return self._with_ties_broken(step, args, kwargs, rounder, site)
        if fused.has_shared_means(step.op):
            gradients = leaves(fused.step_by_step(step.op, args, kwargs, rounder, site))
            if rounder.rounding.keeps_losses:
                gradients[1:] = (leaves(self._in_precision(step, args, kwargs, None)))[1:]
            return gradients

        args = self._with_noise_in_operands(step, args, rounder, site)
        returned = self._in_widest(step, args, kwargs)
        # A kernel leaves out a sum that is zero, as the gradient of a softmax's maximum is. It then lacks the
        # correction that the reference happens to get from that sum's residue.
        if step in self._record.zero_sums and rounder.tosses_heads():
            return returned.zero_()
        if not step.written:
            returned = fused.with_hidden_error(step.name, args, returned, rounder, site)
        return returned.copy_(rounder.unsaturated(returned)) if step.name in SATURATING else returned

    def _in_widest(self, step: Call, args: Any, kwargs: Any) -> Any:
        """An operator without a float64 kernel runs in float32, or else as it did."""

        def in_precision(precision: torch.dtype | None) -> Any:
            if precision is None:
                self._record.gap = Gap.KERNEL
            return self._in_precision(step, args, kwargs, precision)

        return first_supported((torch.float64, torch.float32, None), in_precision)

    def _in_precision(self, step: Call, args: Any, kwargs: Any, precision: torch.dtype | None) -> Any:
        """Without a `precision`, in the recorded dtypes."""
        if precision is None:
            own = iter(step.operands)
            given = mapped(lambda x: x.to(next(own).dtype) if isinstance(x, torch.Tensor) else x, (args, kwargs))
        elif precision is torch.float64 and not step.names_a_dtype:
            given = args, kwargs
        else:
            given = mapped(functools.partial(_in, precision), (args, kwargs))
        if step.name in ("_softmax", "_log_softmax") and precision:  # its flag asks for float32 from float16
            given = (*given[0][:2], False), given[1]
        returned = super()._compute(step, *given)
        if step.written and precision is not torch.float64:
            for wide, narrow in zip(leaves((args, kwargs)), leaves(given), strict=True):
                if isinstance(wide, torch.Tensor) and narrow is not wide:
                    wide.copy_(narrow)
        return returned

    def _with_noise_in_operands(self, step: Call, args: Any, rounder: TorchRounder, site: Site) -> Any:
        written = {place.memory for place in step.written}
        places = {index: x for index, x in enumerate(step.args) if isinstance(x, Place) and x.memory not in written}
        places = {index: x for index, x in places.items() if args[index].dtype in (torch.float64, torch.complex128)}
        if not places:
            return args
        operands, sites = [args[index] for index in places], [_site(place, step) for place in places.values()]
        noisy = dict(zip(places, rounder.with_noise_in_operands(family(step.op), operands, sites, site), strict=True))
        return tuple(noisy.get(index, x) for index, x in enumerate(args))

    def _with_ties_broken(self, step: Call, args: Any, kwargs: Any, rounder: TorchRounder, site: Site) -> Any:
        """Another kernel may choose either of two equal values. Only the indices change."""
        moved = rounder.moved(args[0], site._replace(role=Role.CONTENDER))
        plain, other = (leaves(self._in_widest(step, (x, *args[1:]), kwargs)) for x in (args[0], moved))
        return [y if y.is_floating_point() else index for y, index in zip(plain, other, strict=True)]


def _site(place: Place, step: Call) -> Site:
    return Site(Role.RESULT, as_dtype(place.dtype).part, place.varies, step.line)


def _is_constant(load: Load) -> bool:
    return load.stored_as is not None and load.data.is_floating_point() and load.data.itemsize > 1


def _widened(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """A cast to fewer than 16 bits is a quantisation, and so part of the formula."""
    if dtype.is_complex:
        return precision.to_complex()
    return precision if dtype.is_floating_point and dtype.itemsize > 1 else dtype


def _wide_device(device: torch.device) -> torch.device:
    return device if ARRAYS.has_float64(device.type) else torch.device("cpu")


def _in(precision: torch.dtype, value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _widened(value, precision)
    if isinstance(value, torch.device):
        return _wide_device(value)
    return value.to(_widened(value.dtype, precision)) if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """For an operator that makes floats from integers, or from nothing."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
