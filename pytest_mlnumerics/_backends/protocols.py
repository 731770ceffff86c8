"""What each backend provides. Where NumPy, torch and JAX agree, the base classes hold the behaviour."""

from __future__ import annotations

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._core.dtypes import Array, DType
from .._core.layouts import Layout
from .._core.trees import Node

# A function from a flat list of a framework's arrays to another.
Flat: TypeAlias = Callable[[Sequence[Any]], list[Any]]
# From one cotangent for each output to one gradient for each input, or None where no path leads to it.
Pullback: TypeAlias = Callable[[Sequence[Any]], list[Any]]
Enter: TypeAlias = Callable[[str, tuple[Any, ...], dict[str, Any]], None]  # a layer's name and its arguments
Leave: TypeAlias = Callable[[Any], None]  # what it returned


class Storage(Protocol):
    """The operations on an array's data that should run where the data lie."""

    xp: Any  # the module with `where`, `isfinite` and the other functions that NumPy and torch name alike

    def cast(self, data: Any, dtype: DType) -> Any:
        """The values in `dtype`, where they lie. They are not copied if they have it already."""

    def positions(self, mask: Any, *, sampled: bool = False) -> Array:
        """The row-major positions at which `mask` is true, or the usual sample of those, in NumPy."""

    def sum_of_squares(self, data: Any) -> float:
        """Of a flat real array, added up in float64 where the device has that."""

    def row_norms(self, rows: Any) -> Array:
        """The 2-norm of each row of a real matrix, in NumPy, added up in float64 where the device has that."""

    def host(self, data: Any) -> Array:
        """The values in NumPy, in a dtype at least as wide."""

    def computable(self, data: Any) -> Any:
        """The values where they lie, as floats of at least 32 bits."""

    def take(self, data: Any, positions: Array | None = None) -> Any:
        """The elements at these row-major positions, or else the usual sample, where they lie."""

    def sort(self, parts: Sequence[Any]) -> Any:
        """Some flat arrays as one, in ascending order."""

    def excess(self, actual: Any, expected: Any, rtol: float, equal_nan: bool) -> float:
        """The largest `|actual - expected| - rtol * |expected|`, rounded as the data's dtype rounds.

        Identical elements count as at most 0. Infinity or NaN means that the screen cannot tell.
        """


@dataclass(slots=True)
class View:
    """An array as the comparison sees it: dense, read-only and without autograd."""

    data: Any
    storage: Storage
    dtype: DType
    shape: tuple[int, ...]
    framework: str
    device: str = "cpu"
    label: str | None = None  # the array's own dtype, if `dtype` only describes its decoded values
    mask: Array | None = None

    @property
    def device_kind(self) -> str:
        return self.device.partition(":")[0]


class Arrays(ABC):
    """Recognises, views and builds one framework's arrays."""

    name: str
    has_layouts = True
    flushes_subnormals = False
    device_storage: Storage  # for the arrays that stay on their device

    @abstractmethod
    def view(self, array: Any) -> View: ...

    @abstractmethod
    def describe(self, array: Any) -> tuple[DType | None, str]:
        """The dtype (None if it is no plain number) and the device, without reading the data."""

    @abstractmethod
    def to_numpy(self, array: Any) -> Array:
        """The values in their own dtype. They may share the array's memory."""

    @abstractmethod
    def from_numpy(self, values: Array, device: str = "cpu", layout: Layout | None = None) -> Any:
        """A new array that shares no memory with `values`."""

    @abstractmethod
    def dtype_object(self, dtype: DType) -> Any:
        """The framework's own object. Raises ValueError, naming the fix, if it has none."""

    @abstractmethod
    def literal(self, values: str, dtype: DType, device: str) -> str:
        """Code that builds an array from the nested list `values`."""

    def adopt(self, values: Array, device: str | None, layout: Layout | None = None, placement: Any = None) -> Any:
        """As `from_numpy`, for `values` that nothing else holds. No `device` means the framework's default."""
        return self.from_numpy(values, device or "cpu", layout)

    def is_plain(self, array: Any) -> bool:
        """Whether an array built from its values can stand in for `array`."""
        return self.describe(array)[0] is not None

    def stays_on_device(self, array: Any) -> bool:
        """Whether a check compares this result where it lies, and not in NumPy."""
        return False

    def densified(self, array: Any) -> Any:
        """A sparse array as a dense one, through which gradients flow."""
        return array

    def has_float64(self, device: str | None) -> bool:
        return not (device or "").startswith("mps")

    def placement(self, array: Any) -> Any:
        """How `array` is spread over devices, if its device's name does not say it all."""
        return None

    def shards_of_rows(self, placement: Any) -> int:
        """Into how many parts a `placement` cuts the first axis."""
        return 1

    def rows_placement(self, placement: Any) -> Any:
        """That of a mask whose rows go with those of an array with `placement`."""
        return None

    def taken(self, array: Any, axis: int, *indices: Array) -> Any:
        """A contiguous copy of `array`, indexed with one array for each axis from `axis` on."""
        return array[(slice(None),) * axis + indices]

    def strict_traits(self, array: Any) -> dict[str, str]:
        """What two arrays must share, besides their dtype and device, to be the same object in all but identity."""
        return {}

    def replicas(self, arrays: Sequence[Any]) -> list[Any]:
        """Copies that a function cannot tell from `arrays`: those that share memory still do."""
        return [copy.deepcopy(array) for array in arrays]

    def snapshot(self, array: Any) -> Any:
        """The present values, which later writes do not reach, without any record of how they were computed."""
        return array

    def version(self, array: Any) -> object:
        """Something that changes whenever `array` is written."""
        return None

    def from_number(self, value: complex) -> Any:
        """An array that promotes as a Python number does."""
        return value

    def layout(self, array: Any) -> Layout | None:
        """How a copy must lie in memory to be like `array`. None is contiguous."""
        return None

    def open(self, value: Any) -> Node | None:
        """The top level of a container that only this framework knows."""
        return None

    def wide(self) -> AbstractContextManager[Any]:
        """A context in which 64-bit arrays keep their width."""
        return contextlib.nullcontext()


class Autodiff(ABC):
    """Runs and differentiates flat functions. Both derivatives can be differentiated again."""

    differentiates = True
    differentiates_numbers = False
    nests_forward_mode = True
    records_connections = False  # whether a pullback takes and gives None where no path leads

    @abstractmethod
    def vjp(self, function: Flat, inputs: Sequence[Any], *, twice: bool = False) -> tuple[list[Any], Pullback]:
        """The outputs, and their pullback in the framework's own convention for complex numbers.

        With `twice`, the pullback may be called again.
        """

    @abstractmethod
    def jvp(self, function: Flat, inputs: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs, and one tangent for each."""

    @abstractmethod
    def lacks_mode(self, error: Exception) -> bool:
        """Whether `error` says that a function has no rule for a mode, rather than a broken one."""

    def needs_forward_mode(self, error: Exception) -> bool:
        """Whether `error` says that the framework itself can differentiate this only in forward mode."""
        return False

    def needs_reverse_mode(self, error: Exception) -> bool:
        """Whether `error` says that a custom rule allows only reverse mode."""
        return False

    def vjp_by_forward_mode(self, function: Flat, inputs: Sequence[Any]) -> tuple[list[Any], Pullback]:
        """As `vjp`, at the cost of a forward pass for each element if the function `needs_forward_mode`."""
        return self.vjp(function, inputs)

    def conjugate(self, values: Array) -> Array:
        """Between the framework's complex gradients and `d/d(real) + 1j * d/d(imag)`."""
        return values

    def no_tangent(self, leaf: Any) -> Any:
        """What stands for the derivative of a leaf that has none."""
        return None

    def over_batch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` for each index of the first axis of its second argument."""
        return function

    def zeros_like(self, array: Any) -> Any:
        """What stands for a gradient that no path leads to."""
        raise NotImplementedError("this framework's pullbacks give zeros themselves")

    def tracked(self, array: Any) -> Any:
        """`array`, ready to be differentiated."""
        return array

    def writable(self, array: Any) -> Any:
        """What to hand to a function that may work in place."""
        return array

    def with_outputs_rounded(self, outputs: Sequence[Any], dtype: DType) -> AbstractContextManager[Any]:
        """Around a backward pass, which may read the outputs of its forward pass."""
        return contextlib.nullcontext()

    def asks_for_gradient(self, array: Any) -> bool:
        return False

    def is_parameter(self, array: Any) -> bool:
        """Whether `array` asks for its gradient by its type, which says nothing of the other arguments."""
        return False

    def is_differentiable(self, output: Any) -> bool:
        return True

    def sources(self, outputs: Sequence[Any], candidates: Sequence[Any]) -> list[bool]:
        """For each of `candidates`, whether the record of how `outputs` were computed leads back to it."""
        return [False] * len(candidates)

    def misses_tracking(self, error: Exception) -> bool:
        """Whether `error` is about an array that should, or should not, have been ready to be differentiated."""
        return False

    def is_enabled(self) -> bool:
        return True

    def enabled(self) -> AbstractContextManager[Any]:
        """A context in which differentiation is on."""
        return contextlib.nullcontext()


class State:
    """What a function may hold or change besides plain arrays. The defaults describe a framework with none of it."""

    def is_module(self, value: Any) -> bool:
        """Whether `value` is a module, or a method of one."""
        return False

    def module(self, value: Any) -> Module | None:
        """For a module, or for another object that is rebuilt from dense arrays."""
        return None

    def is_statistics(self, value: Any) -> bool:
        """Whether `value` holds running statistics, which a function returns but does not differentiate."""
        return False

    def is_ref(self, value: Any) -> bool:
        """Whether `value` is an array that exists to be written, in a framework whose others cannot be."""
        return False

    def is_weights(self, value: Any) -> bool:
        """Whether `value` is a dict that has a model's parameters under "params"."""
        return False

    def is_variable(self, value: Any) -> bool:
        """Whether `value` is a box around one array, which `value[...]` gives."""
        return False

    def generator_copy(self, value: Any) -> Any:
        """A copy of one of this framework's random generators, or None for anything else."""
        return None

    def is_generator(self, value: Any) -> bool:
        """Whether `value` is a random generator, or a key."""
        return self.generator_copy(value) is not None

    def new_keys(self, key: Any, seed: int) -> Iterator[Any]:
        """Endless keys of the same kind and shape as `key`, which follow from it and from `seed`."""
        raise NotImplementedError

    def draws(self, function: Flat, arrays: Sequence[Any]) -> bool:
        """Whether `function` draws from a key that it makes or holds by itself."""
        return False

    def accelerators(self) -> list[str]:
        """Those that have been started, each of which has a global generator. A function may move its data there."""
        return []

    def is_distributed(self) -> bool:
        """Whether this process is one of several ranks, which must all call a function equally often."""
        return False

    def randomness(self) -> Randomness:
        """Note the global random state."""
        return Randomness(lambda: None, lambda: False)

    def new_draws(self) -> Draws | None:
        """None if a seed or a key is all that two runs need to share."""
        return None

    def uses_tf32(self, device: str) -> bool:
        """Whether float32 matmuls there may have rounded to TF32 in the running check."""
        return False

    def without_erratic_tf32(self) -> AbstractContextManager[Any]:
        """Switch off the TF32 that the platform uses by default for only some layouts and sizes."""
        return contextlib.nullcontext()

    def may_interpret(self) -> bool:
        """Whether a function may run a kernel under Triton's interpreter."""
        return False

    def interpreted_operations(self) -> int:
        """How many that interpreter has made in the checks so far."""
        return 0

    def during_check(self) -> list[Callable[[], AbstractContextManager[Any]]]:
        """The settings that a check needs so far. Each is applied once."""
        return []


class Draws(ABC):
    """The random draws of one run."""

    @abstractmethod
    def recording(self) -> AbstractContextManager[None]:
        """Around that run."""

    @abstractmethod
    def given(self) -> AbstractContextManager[None]:
        """Around another run, which gets these draws in place of its own, as far as they fit."""

    @abstractmethod
    def are_those_of(self, other: Draws) -> bool: ...

    @abstractmethod
    def why_unfit_for(self, other: Draws) -> str | None:
        """Why the run that made `other` would still draw in another way, if it would."""


class Randomness(NamedTuple):
    rewind: Callable[[], None]
    has_moved: Callable[[], bool]
    is_slow: bool = False


class Slot(NamedTuple):
    """A module's parameter or buffer."""

    value: Any
    is_parameter: bool
    trainable: bool


class Module(ABC):
    """An object that holds arrays by name, and can run with others in their place."""

    value: Any
    slots: Mapping[str, Slot]
    is_array = False  # as a sparse tensor is, whose slot then counts as an argument
    takes_absent_gradients = True  # whether its backward pass may be given None for an output

    @abstractmethod
    def holding(self, arrays: Mapping[str, Any]) -> tuple[Any, Callable[[], Mapping[str, Any]]]:
        """The module with `arrays`, and a function that reads them after a call. It may be `value`, changed."""

    def layers(self) -> dict[str, Any]:
        """The modules inside it, by their qualified names."""
        return {}

    def watching(self, enter: Enter, leave: Leave) -> AbstractContextManager[Any]:
        """A context in which each call of one of its layers is announced."""
        return contextlib.nullcontext()

    def restore(self, *, was_held: bool) -> None:
        """Undo what a run did that Python's own containers do not show. It ran through `holding`, or as it is."""
        return None


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int] | None = None
    memory_gb: float | None = None


class Runtime(ABC):
    """Asks a framework what this machine has. Any method may raise on a broken installation.

    The defaults describe a framework with the CPU alone, and no settings.
    """

    @abstractmethod
    def version(self) -> str: ...

    def counts(self) -> dict[str, int]:
        """The accelerators by kind (cuda, rocm, mps, xpu, tpu), starting as little as possible."""
        return {}

    def details(self, kind: str) -> list[Device]:
        """Each accelerator of one kind. This may initialise the driver."""
        return []

    def try_open(self, kind: str) -> None:
        """Raise unless an accelerator that was counted can be used."""
        return None

    def try_dtype(self, dtype: DType, device: str) -> None:
        """Raise unless an array of `dtype` can live on `device`."""
        return None

    def try_amp(self, dtype: DType, device: str) -> None:
        """Raise unless autocast and gradient scaling work."""
        raise NotImplementedError("only torch has autocast")

    def device_object(self, device: str) -> Any:
        return device

    def device_name(self, device: Any) -> str | None:
        """The name of one of this framework's device objects, or None for anything else."""
        return None

    def autocast(self, dtype: DType | None, device: str) -> AbstractContextManager[Any]:
        """A region in which autocast is on, or off for a `dtype` of None."""
        raise NotImplementedError("only torch has autocast")

    def x64(self, enabled: bool) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def default_dtype(self, dtype: DType) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def tf32(self, enabled: bool) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()
