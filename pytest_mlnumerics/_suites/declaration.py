"""An op as `op_suite` declares it, and the drawn examples on which each check runs."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hypothesis import strategies as st

from .. import _backends
from .._capabilities import machine
from .._capabilities.machine import device_name
from .._capabilities.requirements import requirement
from .._checks.contract.checks import check_contract
from .._checks.gradients.checks import check_grads
from .._checks.reference.checks import check_autocast, check_reference
from .._compare.options import make_options
from .._core.arguments import check_keywords
from .._core.axes import Axes
from .._core.dtypes import FLOAT32, DType, as_dtype
from .._core.errors import NotApplicable, NothingToDifferentiate
from .._core.layouts import LAYOUTS
from .._strategies.operands import requests_for
from .._strategies.sizes import parse_signature
from .examples import Examples
from .reach import Reach
from .schedule import EFFORTS, Schedule
from .transforms.checks import check_transforms
from .trials import Trials

_CLOSENESS = tuple(name for name in inspect.signature(make_options).parameters if name != "check_device")
_FOR_ANOTHER_SIDE = ("reference_in", "layers", "parameters")  # they describe the reference, and not the op


def _keywords(check: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(check).parameters
    own = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    return [*own, *_CLOSENESS, "err_msg"] if "closeness" in parameters else own


def _has_rows(axes: Any, args: Any) -> bool:
    """The check of a batch tries a single row by itself."""
    if axes is None:
        return True
    batch_axis = Axes.of("batch_axis", axes)
    batch_axis.require_one_for_each(len(args))
    for position, argument in enumerate(args):
        shape = tuple(getattr(argument, "shape", ()))
        axis = batch_axis.axis_of(position, f"args[{position}]", shape)
        if axis is not None and shape[axis] < 2:
            return False
    return True


@dataclass(frozen=True)
class Declaration:
    f: Any
    reference: Any
    inputs: Any
    framework: str
    max_examples: int | None
    dims: Mapping[str, Any]
    values: Mapping[str, Any]  # the keywords of `operands` that say what the elements may be
    shared: Mapping[str, Any]
    _reaches: dict[tuple[str, DType], Reach] = field(default_factory=dict)  # the five tests share the measurements

    def __post_init__(self) -> None:
        checks = (check_reference, check_grads, check_contract)
        check_keywords(self.shared, list(dict.fromkeys(name for check in checks for name in _keywords(check))))

    def run(self, test: str, device: Any, dtype: Any, key: str) -> None:
        """`key` keeps its saved examples apart from those of any other test."""
        __tracebackhide__ = True
        check, given = getattr(self, f"_{test}")(device_name(device), dtype)
        given = {"f": self._built(self.f, dtype, device), **given}
        unsupported: dict[str, str] = {}
        checked = 0

        def once(**call: Any) -> None:
            __tracebackhide__ = True
            nonlocal checked
            try:
                found = check(**call)
                unsupported.update(found.skipped if check is check_transforms else {})
                checked += 1
            except NothingToDifferentiate as error:
                if check is not check_grads or checked:
                    raise
                unsupported["a gradient"] = str(error)

        schedule = Schedule(Trials(check.__name__, given, key), once, EFFORTS[test], self.max_examples)
        accepts = functools.partial(_has_rows, given.get("batch_axis"))
        if isinstance(self.inputs, str):
            examples = self._examples(dtype, device)
            if (case := (device_name(device), as_dtype(dtype))) not in self._reaches:
                self._reaches[case] = Reach(given["f"], given.get("kwargs"), examples)
            schedule.run_signature(examples, self._reaches[case], accepts)
        elif isinstance(arguments := self.inputs(dtype, device), st.SearchStrategy):
            schedule.run_strategy(arguments.filter(accepts))
        else:
            raise TypeError(f"inputs must return a strategy for tuples of arguments, not {arguments!r}")
        if unsupported:
            raise NotApplicable("; ".join(f"without {what}: {why}" for what, why in unsupported.items()))

    def _examples(self, dtype: Any, device: Any) -> Examples:
        signature = parse_signature(self.inputs)
        layout: Any = "any"
        if self.shared.get("mutates") is not None and _backends.arrays(self.framework).has_layouts:
            # An array that repeats its elements cannot be written.
            layout = st.sampled_from([name for name in LAYOUTS if name != "expanded"])
        keywords = {"dtype": dtype, "framework": self.framework, "device": device, "layout": layout, **self.values}
        return Examples(signature, requests_for(len(signature), keywords), self.dims)

    def _for(self, check: Callable[..., Any], *, without: tuple[str, ...] = ()) -> dict[str, Any]:
        return {name: value for name, value in self.shared.items() if name in _keywords(check) and name not in without}

    def _reference(self, device: str, dtype: Any) -> tuple[Any, dict[str, Any]]:
        if self.reference is None:
            raise NotApplicable("no reference is declared")
        return check_reference, {"reference": self._built(self.reference, dtype, device), **self._for(check_reference)}

    def _grads(self, device: str, dtype: Any) -> tuple[Any, dict[str, Any]]:
        if self.shared.get("grads") is False or self.framework == "numpy":
            raise NotApplicable("the op is declared without gradients")
        return check_grads, self._for(check_grads)

    def _contract(self, device: str, dtype: Any) -> tuple[Any, dict[str, Any]]:
        return check_contract, self._for(check_contract)

    def _autocast(self, device: str, dtype: Any) -> tuple[Any, dict[str, Any]]:
        if self.framework != "torch" or as_dtype(dtype) is not FLOAT32:
            raise NotApplicable("autocast is for torch's float32")
        low = "bfloat16" if device.startswith("cpu") else "float16"
        if problem := requirement("amp", (low, device)).problem(machine.current):
            raise NotApplicable(problem)
        # A tolerance that was given for the op's own dtype is not meant for the lower one.
        return check_autocast, {"dtype": low, **self._for(check_autocast, without=("rtol", "atol", "ulps", "preset"))}

    def _transforms(self, device: str, dtype: Any) -> tuple[Any, dict[str, Any]]:
        if self.framework == "numpy":
            raise NotApplicable("NumPy has no transforms")
        return check_transforms, self._for(check_reference, without=_FOR_ANOTHER_SIDE)

    def _built(self, f: Any, dtype: Any, device: Any) -> Any:
        """A torch module is copied into the case's dtype and onto its device."""
        is_movable = _backends.is_module(f) and hasattr(f, "to") and self.framework == "torch"
        return copy.deepcopy(f).to(device, dtype) if is_movable and as_dtype(dtype).inexact else f
