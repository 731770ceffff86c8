"""An op as `op_suite` declares it, and the drawn examples on which each check runs."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import hypothesis
from hypothesis import strategies as st

from .. import _backends, strategies
from .._capabilities import machine
from .._capabilities.machine import device_name
from .._capabilities.requirements import requirement
from .._checks.contract.checks import check_contract
from .._checks.gradients.checks import check_grads
from .._checks.reference.checks import check_autocast, check_reference
from .._compare.options import make_options
from .._core.arguments import check_keywords
from .._core.axes import Axes
from .._core.dtypes import FLOAT32, as_dtype
from .._core.errors import NotApplicable, NothingToDifferentiate
from .autotuning import in_each_configuration
from .transforms import check_transforms

# For each test, its default number of examples. Hypothesis's first few are tiny, and each of the last is compiled.
EXAMPLES = {"reference": 40, "grads": 15, "contract": 20, "autocast": 10, "transforms": 4}
_CLOSENESS = tuple(name for name in inspect.signature(make_options).parameters if name != "check_device")
_FOR_ANOTHER_SIDE = ("reference_in", "layers", "parameters")  # they describe the reference, and not the op


def _keywords(check: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(check).parameters
    own = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    return [*own, *_CLOSENESS, "err_msg"] if "closeness" in parameters else own


def _has_rows(batch_axis: Axes, args: Any) -> bool:
    batch_axis.require_one_for_each(len(args))
    for position, argument in enumerate(args):
        shape = tuple(getattr(argument, "shape", ()))
        axis = batch_axis.axis_of(position, f"args[{position}]", shape)
        if axis is not None and shape[axis] < 2:
            return False
    return True


def _below_this_module(error: BaseException) -> TracebackType | None:
    """Hypothesis's stand-in for `example` claims a line of this file, and pytest would report that."""
    found = entry = error.__traceback__
    while entry is not None:
        found = entry.tb_next if entry.tb_frame.f_code.co_filename == __file__ else found
        entry = entry.tb_next
    return found


@dataclass(frozen=True)
class Declaration:
    f: Any
    reference: Any
    inputs: Any
    framework: str
    max_examples: int | None
    shared: Mapping[str, Any]

    def __post_init__(self) -> None:
        checks = (check_reference, check_grads, check_contract)
        check_keywords(self.shared, list(dict.fromkeys(name for check in checks for name in _keywords(check))))

    def run(self, test: str, device: Any, dtype: Any, key: str) -> None:
        """`key` keeps its saved examples apart from those of any other test."""
        __tracebackhide__ = True
        check, given = getattr(self, f"_{test}")(device_name(device), dtype)
        if isinstance(self.inputs, str):
            arguments = strategies.operands(self.inputs, dtype, framework=self.framework, device=device, layout="any")
        elif not isinstance(arguments := self.inputs(dtype, device), st.SearchStrategy):
            raise TypeError(f"inputs must return a strategy for tuples of arguments, not {arguments!r}")
        if "batch_axis" in given:  # the check tries a single row by itself
            arguments = arguments.filter(functools.partial(_has_rows, Axes.of("batch_axis", given["batch_axis"])))
        given = {"f": self._built(self.f, dtype, device), **given}
        unsupported: dict[str, str] = {}
        checked = 0

        def example(**call: Any) -> None:
            __tracebackhide__ = True
            nonlocal checked

            def once() -> None:
                __tracebackhide__ = True
                found = check(**call)
                unsupported.update(found.skipped if check is check_transforms else {})

            try:
                in_each_configuration(once)
                checked += 1
            except NothingToDifferentiate as error:
                if check is not check_grads or checked:
                    raise
                unsupported["a gradient"] = str(error)

        # Hypothesis prints a failure as a call of this function, which is then the call that reproduces it.
        example.__name__ = example.__qualname__ = check.__name__
        vars(example)["_hypothesis_internal_add_digest"] = key.encode()
        drawn = hypothesis.given(args=arguments, **{name: st.just(value) for name, value in given.items()})
        configured = hypothesis.settings(
            max_examples=self.max_examples or EXAMPLES[test],
            deadline=None,
            report_multiple_bugs=False,
            phases=set(hypothesis.settings().phases) - {hypothesis.Phase.explain},
            suppress_health_check=[hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.data_too_large],
        )
        try:
            configured(drawn(example))()
        except AssertionError as error:
            raise error.with_traceback(_below_this_module(error)) from error.__cause__
        if unsupported:
            raise NotApplicable("; ".join(f"without {what}: {why}" for what, why in unsupported.items()))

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
