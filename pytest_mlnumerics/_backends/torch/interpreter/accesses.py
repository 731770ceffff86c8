"""Watches each load, store and atomic of a kernel, for those that stray and those that race."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...._core.dtypes import Array
from ...._core.exceptions import call_user
from ...._core.frames import users_line
from ...._core.private import convenience
from ...watching import Misuse
from .patching import Patches, is_in_use
from .races import Access, ProgramId, first_race
from .regions import Regions


class _Method(NamedTuple):
    """One of the interpreter's ways to touch memory, and the places of its arguments."""

    kind: str
    pointers: int
    mask: int | None
    values: int | None = None
    ordering: int | None = None


_METHODS = {
    "create_masked_load": _Method("load", pointers=0, mask=1),
    "create_masked_store": _Method("store", pointers=0, mask=2, values=1),
    "create_atomic_rmw": _Method("atomic", pointers=1, mask=3, ordering=4),
    "create_atomic_cas": _Method("atomic", pointers=0, mask=None, ordering=3),
}
# These go through a plain load or store. The last two of their arguments are the ordering and the scope.
_ATOMIC_FORMS = ("create_atomic_load", "create_atomic_store", "create_atomic_poll")
# What the result of an atomic may pass through on its way to a test.
_OPERATIONS = (
    *("binary_op", "unary_op", "ternary_op", "cast_impl", "create_idiv", "create_ashr", "create_bitcast"),
    *("create_splat", "create_unsplat", "create_broadcast", "create_expand_dims", "create_reshape"),
)
_SOURCES = "mlnumerics.atomics"  # an attribute of a value: the atomics that it stems from


class AccessWatch:
    def __init__(self, *, finds_races: bool) -> None:
        self._finds_races = finds_races
        self._patches: Patches | None = None
        self._faults: dict[tuple[str, str], Misuse] = {}  # the first of each clause and line
        self._scratch = np.zeros(2, np.uint64)
        self.has_seen_a_kernel = False

        # Of the running launch.
        self._kernel = ""
        self._regions = Regions([])
        self._log: list[Access] = []
        self._ordering: Any = None  # of the atomic form that is under way
        self._sources: Patches | None = None

    def install(self) -> None:
        if self._patches is not None or not is_in_use():
            return
        self._patches = patches = Patches()
        with convenience("check the accesses of an interpreted Triton kernel"):
            interpreter = patches.interpreter
            patches.wrap(interpreter.GridExecutor, "__call__", self._launch)
            patches.wrap(interpreter.GridExecutor, "_init_args_hst", self._take_arguments)
            for name, method in _METHODS.items():
                patches.wrap(interpreter.InterpreterBuilder, name, functools.partial(self._access, method))
            for name in filter(vars(interpreter.InterpreterBuilder).__contains__, _ATOMIC_FORMS):
                patches.wrap(interpreter.InterpreterBuilder, name, functools.partial(self._atomic_form, name))

    def remove(self) -> None:
        if self._patches is not None:
            self._patches.close()
        self._patches = None

    def faults(self) -> list[Misuse]:
        found, self._faults = list(self._faults.values()), {}
        return found

    def _launch(self, original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._kernel = executor.fn.__name__
        try:
            result = call_user(original, executor, *args, **kwargs)
            self.has_seen_a_kernel = True
            self._look_for_a_race()
            return result
        finally:
            if self._sources is not None:
                self._sources.close()
            self._log, self._sources = [], None

    def _take_arguments(self, original: Callable[..., Any], executor: Any, *given: Any) -> Any:
        args, kwargs = call_user(original, executor, *given)
        self._regions = Regions([*zip(executor.arg_names, args, strict=False), *kwargs.items()])
        return args, kwargs

    def _access(self, method: _Method, original: Callable[..., Any], builder: Any, *given: Any, **more: Any) -> Any:
        args, pointers = list(given), given[method.pointers]
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        lanes = np.broadcast_to(True if method.mask is None else args[method.mask].data, pointers.data.shape)
        addresses = pointers.data[lanes].view(np.int64)

        if (is_stray := self._regions.outside(addresses, width)) is not None:
            self._report_stray(method.kind, addresses[is_stray], width)
            # It is not carried out: those lanes touch memory that is ours.
            stray = np.zeros(lanes.shape, bool)
            stray[lanes] = is_stray
            harmless = np.where(stray, np.uint64(self._scratch.ctypes.data), pointers.data)
            args[method.pointers] = type(pointers)(harmless, pointers.dtype)
            lanes, addresses = lanes & ~stray, addresses[~is_stray]

        result = call_user(original, builder, *args, **more)
        if self._finds_races and addresses.size:
            self._note(method, args, builder.grid_idx, addresses, width, lanes, result)
        return result

    def _atomic_form(self, name: str, original: Callable[..., Any], builder: Any, *args: Any) -> Any:
        self._ordering, start = args[-2], len(self._log)
        try:
            return call_user(original, builder, *args)
        finally:
            self._ordering = None
            for access in self._log[start:] if name == "create_atomic_poll" else ():
                access.tested_at = len(self._log)

    def _note(
        self, method: _Method, args: Any, program: ProgramId, addresses: Array, width: int, lanes: Array, result: Any
    ) -> None:
        if method.mask is not None and self._sources is not None:
            self._test(args[method.mask])
        ordering = self._ordering if method.ordering is None else args[method.ordering]
        access = Access(program, users_line(), addresses, width, method.kind != "load", ordering is not None)
        self._log.append(access)

        if ordering is not None:
            access.releases = access.writes and "RELEASE" in ordering.name
            access.acquires = result is not None and "ACQUIRE" in ordering.name
            if access.acquires:
                result.attr[_SOURCES] = {id(access): access}
                self._follow_results()
        elif method.values is not None:
            access.values = np.broadcast_to(args[method.values].data, lanes.shape)[lanes]

    def _follow_results(self) -> None:
        """An atomic orders later accesses only once its program has acted on the result."""
        if self._sources is not None:
            return
        self._sources = patches = Patches()
        interpreter = patches.interpreter
        for name in filter(vars(interpreter.InterpreterBuilder).__contains__, _OPERATIONS):
            patches.wrap(interpreter.InterpreterBuilder, name, _passing_sources_on)
        patches.wrap(interpreter.ReduceOps, "apply", _passing_sources_on)
        self._watch_tests(interpreter.tl.tensor)
        patches.wrap(interpreter, "_patch_lang_tensor", self._after_patching_tensors)

    def _after_patching_tensors(self, original: Callable[..., Any], tensor_class: Any, *scope: Any) -> None:
        call_user(original, tensor_class, *scope)
        self._watch_tests(tensor_class)

    def _watch_tests(self, tensor_class: Any) -> None:
        """At the end of the launch, the interpreter puts back the methods that it had replaced."""
        for name in "__bool__", "__index__":

            def tested(tensor: Any, original: Callable[..., Any] = getattr(tensor_class, name)) -> Any:  # noqa: B008
                self._test(tensor.handle)
                return call_user(original, tensor)

            setattr(tensor_class, name, tested)

    def _test(self, handle: Any) -> None:
        for access in handle.attr.pop(_SOURCES, {}).values():
            if access.tested_at is None:
                access.tested_at = len(self._log)

    def _report_stray(self, kind: str, addresses: Array, width: int) -> None:
        line = users_line()
        if place := self._regions.place_of(int(addresses[0]), width):
            text = (
                f"{line}, in the kernel {self._kernel}: a {kind} of {addresses.size:,} elements lies outside every"
                f" argument; the first is element {place.element:,} of {place.name}, which has {place.size:,}"
            )
            self._faults.setdefault(("bounds", line), Misuse("bounds", text))

    def _look_for_a_race(self) -> None:
        if (race := first_race(self._log)) is None:
            return
        first, second, address = race
        place = self._regions.place_of(address, second.width)
        assert place is not None
        dimensions = max(axis + 1 for axis, last in enumerate(self._log[-1].program) if last)
        both = " and ".join(
            f"the {access.kind} of program {_named(access.program[:dimensions])} at {access.line}"
            for access in (first, second)
        )
        element = f"element {place.element:,} of {place.name}"
        text = f"in the kernel {self._kernel}, {both} touch {element}, and nothing puts them in order"
        self._faults.setdefault(("races", second.line), Misuse("races", text))


def _named(program: tuple[int, ...]) -> object:
    return program[0] if len(program) == 1 else program


def _passing_sources_on(original: Callable[..., Any], holder: Any, *args: Any) -> Any:
    result = call_user(original, holder, *args)
    sources = {key: access for x in args for key, access in _attributes(x).get(_SOURCES, {}).items()}
    if untested := {key: access for key, access in sources.items() if access.tested_at is None}:
        _attributes(result)[_SOURCES] = untested
    return result


def _attributes(value: Any) -> Any:
    """Of a tensor or of its handle."""
    return getattr(getattr(value, "handle", value), "attr", {})
