"""`op_suite`, which makes a class of tests from one declaration."""

from __future__ import annotations

import ast
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest

from .._backends import FRAMEWORKS
from .._capabilities.machine import KINDS, device_name
from .._core import scope
from .._core.arguments import check_name, checked_int
from .._core.dtypes import FLOATS, as_dtype
from .._core.errors import NotApplicable
from .._strategies.operands import check_signature
from .._strategies.sizes import parse_signature
from .._suites.declaration import Declaration
from .._suites.schedule import EFFORTS
from .lost_suites import DECLARED
from .markers import IMPORTED
from .running import skipped


def op_suite(
    f: Callable[..., Any],
    *,
    inputs: str | Callable[[Any, Any], Any],
    reference: Callable[..., Any] | None = None,
    framework: str = "torch",
    dtypes: Any = None,
    devices: Any = None,
    dims: Mapping[str, Any] | None = None,
    values: Any = None,
    min_value: Any = None,
    max_value: Any = None,
    batch_axis: int | Sequence[int | None] | None = None,
    max_examples: int | None = None,
    skip: Mapping[str, str] | None = None,
    xfail: Mapping[str, str] | None = None,
    **shared: Any,
) -> type:
    """A class of tests for an op, over devices and dtypes, on drawn shapes, layouts and values.

        TestRMSNorm = op_suite(rms_norm, reference=plain_rms_norm, inputs="rows d, d", batch_axis=(0, None))

    Args:
        f: The function or module under test.
        inputs: A signature, as for `operands`, or a function `(dtype, device) -> strategy` of argument tuples.
        reference: A plain implementation. Without one, `test_reference` is skipped.
        framework: "torch", "jax" or "numpy".
        dtypes: The dtypes to test. By default the four usual floats.
        devices: The devices to test. By default the CPU and each kind of accelerator found.
        dims: Sizes by name, as for `operands`. Each other named side also gets long examples, up to 4,097.
        values: The kind of values, as for `operands`. A tuple has one entry for each operand.
        min_value: The lower bound of the values, likewise.
        max_value: The upper bound, likewise.
        batch_axis: As for `check_contract`.
        max_examples: How many inputs each test draws. By default from 4 to 40.
        skip: Reasons, by a part of a test's id such as "test_grads" or "bfloat16".
        xfail: The same, for tests that must fail.
        **shared: Each goes to the checks that take it, as `kwargs`, `grads` and `precision` do.

    Returns:
        A class for pytest to collect. It is collected under any name.
    """
    __tracebackhide__ = True
    if not callable(f) or not (reference is None or callable(reference)):
        raise TypeError("f and reference must be functions or modules")
    elements = {"values": values, "min_value": min_value, "max_value": max_value}
    elements = {name: value for name, value in elements.items() if value is not None}
    if not callable(inputs):
        check_signature(parse_signature(inputs), dims, elements)
    elif elements or dims is not None:
        raise TypeError("dims, values, min_value and max_value are for a signature; pass them to your strategy")
    check_name("framework", framework, FRAMEWORKS)
    shared |= {} if batch_axis is None else {"batch_axis": batch_axis}
    most = None if max_examples is None else checked_int("max_examples", max_examples, 1)
    declared = Declaration(f, reference, inputs, framework, most, dims or {}, elements, shared)
    on, of = _names("devices", devices, device_name), _names("dtypes", dtypes, lambda dtype: as_dtype(dtype).name)
    ids = [f"test_{test}[{d}-{t}]" for test, d, t in itertools.product(EFFORTS, on or KINDS, of or FLOATS)]
    skips, xfails = _reasons("skip", skip, ids), _reasons("xfail", xfail, ids)
    caller = scope.caller()

    def make_test(test: str) -> Callable[..., None]:
        def run(request: pytest.FixtureRequest, device: Any, dtype: Any) -> None:
            __tracebackhide__ = True
            name = request.node.name
            for reason in (reason for part, reason in skips.items() if part in name):
                raise skipped(reason)
            for reason in (reason for part, reason in xfails.items() if part in name):
                request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
            try:
                declared.run(test, device, dtype, request.node.nodeid)
            except NotApplicable as why:
                raise skipped(str(why)) from None

        return _declared_at(caller, f"test_{test}", run)

    ours = {"framework": framework, IMPORTED: True}
    marks = [pytest.mark.devices.with_args(*on, **ours), pytest.mark.dtypes.with_args(*of, **ours)]
    tests = {f"test_{test}": make_test(test) for test in EFFORTS}
    suite = type("OpSuite", (), {"__module__": caller.f_globals.get("__name__", ""), "pytestmark": marks, **tests})
    if caller.f_code.co_name in ("<module>", "<listcomp>", "<dictcomp>"):
        caller.f_globals.setdefault(DECLARED, []).append((caller.f_lineno, suite))
    return suite


def _declared_at(caller: types.FrameType, name: str, run: Callable[..., None]) -> Callable[..., None]:
    """A method that calls `run` from the declaration's line, which pytest then reports as the test's."""
    tree = ast.parse(f"def {name}(self, request, device, dtype): run(request, device, dtype)")
    for node in ast.walk(tree):
        vars(node).update(lineno=caller.f_lineno, end_lineno=caller.f_lineno, col_offset=0, end_col_offset=0)
    namespace: dict[str, Any] = {"__name__": caller.f_globals.get("__name__", ""), "run": run}
    exec(compile(tree, caller.f_code.co_filename, "exec"), namespace)
    method: Callable[..., None] = namespace[name]
    return method


def _names(keyword: str, given: Any, namer: Callable[[Any], str]) -> list[str]:
    if isinstance(given, list | tuple) and not given:
        raise ValueError(f"{keyword} is empty; name some, or leave it out")
    return [] if given is None else list(map(namer, given if isinstance(given, list | tuple) else [given]))


def _reasons(keyword: str, given: Any, ids: Sequence[str]) -> dict[str, str]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{keyword} must map a part of a test's id to a reason, like {{'test_grads': 'no backward'}}")
    # "float16" is part of "bfloat16", and is not meant for it.
    found = {f"-{part}]" if part in FLOATS else part: str(reason) for part, reason in (given or {}).items()}
    for part, written in zip(found, given or (), strict=True):
        if not any(part in name for name in ids):
            raise ValueError(f"{keyword} names {written!r}, which matches no test. The ids are like {ids[0]}")
    return found
