"""Registers our markers, and tells them from a project's own markers of the same name."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import pytest

from .._core.arguments import check_keywords

Marks: TypeAlias = dict[str, list[pytest.Mark]]

_LINES = (
    "tolerance(rtol=None, atol=None, ulps=None, preset=None, check_dtype=None): defaults of pytest-mlnumerics' checks",
    "gradcheck(order=1, modes=None, atol=None, rtol=None, eps=None, seed=0): check the returned (f, args)",
    "devices(*names, framework=None): parametrize `device`; bare, the CPU and each kind of accelerator found",
    "dtypes(*names, framework=None): parametrize `dtype`; bare, the four usual floats",
    "ranks(*sizes, timeout=60): run the test's body on each rank of a process group, once for each size",
    "autocast(dtype='bfloat16', device=None): run the test under torch.autocast",
    "x64(enabled=True): switch JAX's 64-bit types for the test",
    "tf32(enabled=True): switch TF32 matmuls and convolutions for the test",
    "guard_memory(): fence the torch tensors that the test creates, and poison the uninitialised ones",
    "default_dtype(dtype): set torch's default dtype for the test",
    "needs_gpu: set by pytest-mlnumerics on each test whose markers or case need an accelerator, for -m",
    "requires(name, absent=False, reason=None): skip without the named capability",
    "requires_torch(version=None): skip without torch",
    "requires_jax(version=None): skip without JAX",
    "requires_cuda(count=1, capability=None, memory_gb=None, framework=None): skip without CUDA",
    "requires_gpu(count=1, framework=None): skip without a CUDA, ROCm, MPS or XPU device",
    "requires_mps(): skip without an Apple GPU",
    "requires_tpu(): skip without a TPU",
    "requires_amp(dtype='float16', device='cuda'): skip unless autocast and GradScaler work",
    "requires_dtype(dtype, device='cpu', framework=None): skip unless the dtype is native there",
    "requires_api(name): skip unless the dotted name exists",
)
IMPORTED = "mlnumerics"  # the keyword by which a marker that was imported from us is known, whoever registers its name
OWN_LABEL = (
    "If this marker is a label of your own, register it under `markers` in the ini file, and leave out -p mlnumerics"
)
NAMES = frozenset(line.partition("(")[0] for line in _LINES if not line.startswith("needs_gpu"))
_PLUGIN_NAMES = {"mlnumerics", "pytest_mlnumerics", "pytest_mlnumerics.plugin"}


def pytest_configure(config: pytest.Config) -> None:
    for line in _LINES:
        config.addinivalue_line("markers", line)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [
        f"mlnumerics: the marker {name!r} is the project's own; -p mlnumerics would make it ours"
        for name in sorted(_left_to_project(config))
    ]


def our_marks(item: pytest.Item) -> Marks:
    """By name, the closest to the test first."""
    found: Marks = {}
    for mark in (mark for level in levels(item) for mark in level):
        found.setdefault(mark.name, []).append(mark)
    return found


def levels(item: pytest.Item) -> list[list[pytest.Mark]]:
    """Our marks, by the place where they were written: the test's case, the test, each class, the module."""
    if not any(mark.name in NAMES for mark in item.iter_markers()):
        return []
    theirs, found = _left_to_project(item.config), []
    for node in reversed(item.listchain()):
        rest = [mark for mark in node.own_markers if mark.name in NAMES]
        rest = [mark for mark in rest if mark.name not in theirs or IMPORTED in mark.kwargs]
        # pytest lists a case's marks after the test's, and a class's after those of its base.
        closer = [node.callspec.marks] if hasattr(node, "callspec") else []
        if isinstance(node, pytest.Class):
            closer = [_declared(kind) for kind in node.obj.__mro__]
        for written in closer:
            found.append([mark for mark in rest if id(mark) in map(id, written)])
            rest = [mark for mark in rest if id(mark) not in map(id, written)]
        found.append(rest)
    return found


def _declared(kind: type) -> list[pytest.Mark]:
    given = vars(kind).get("pytestmark", [])
    return [
        x.mark if isinstance(x, pytest.MarkDecorator) else x for x in (given if isinstance(given, list) else [given])
    ]


def refuse_contradictions(item: pytest.Item) -> None:
    """Of two marks in one place that set one thing, one would be lost."""
    for first, second in (pair for level in levels(item) for pair in itertools.combinations(level, 2)):
        if first.name != second.name or first.name.startswith(("requires", "devices", "dtypes")):
            continue
        if first.name in ("tolerance", "gradcheck"):  # their keywords add up, and so do tolerances by dtype
            pairs = [(value, second.kwargs.get(key, value)) for key, value in first.kwargs.items()]
            differ = any(
                a != b and not (isinstance(a, dict) and isinstance(b, dict) and not a.keys() & b) for a, b in pairs
            )
            differ |= any(a != b for a, b in zip(first.args, second.args, strict=False))
        else:
            differ = first != second
        if differ:
            raise ValueError(
                f"two stacked {first.name} markers disagree; keep one, or use pytest.param(marks=...) for each"
            )


def arguments(mark: pytest.Mark, names: Sequence[str], positional: int = 0) -> dict[str, Any]:
    """A mark's arguments by name. The first `positional` may be given without theirs."""
    check_keywords(mark.kwargs, names, f"the {mark.name} marker: ")
    if len(mark.args) > positional or mark.kwargs.keys() & names[: len(mark.args)]:
        raise TypeError(f"the {mark.name} marker got {mark.args}; use its keywords: {', '.join(names)}")
    return {**dict(zip(names, mark.args, strict=False)), **mark.kwargs}


def _left_to_project(config: pytest.Config) -> frozenset[str]:
    asked = {*(config.option.plugins or ()), *os.environ.get("PYTEST_PLUGINS", "").split(",")}
    if asked & _PLUGIN_NAMES or config.pluginmanager.has_plugin("pytest_mlnumerics"):
        return frozenset()
    others = (line for line in config.getini("markers") if line not in _LINES)
    return NAMES.intersection(re.split("[:(]", line)[0].strip() for line in others)
