"""Registers our markers, and tells them from a project's own markers of the same name."""

from __future__ import annotations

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
    "autocast(dtype='bfloat16', device=None): run the test under torch.autocast",
    "x64(enabled=True): switch JAX's 64-bit types for the test",
    "tf32(enabled=True): switch TF32 matmuls and convolutions for the test",
    "guard_memory(): fence the torch tensors that the test creates, and poison the uninitialised ones",
    "requires(name, absent=False): skip without the named capability",
    "requires_torch(version=None, absent=False): skip without torch",
    "requires_jax(version=None, absent=False): skip without JAX",
    "requires_cuda(count=1, capability=None, memory_gb=None, framework=None, absent=False): skip without CUDA",
    "requires_gpu(count=1, framework=None, absent=False): skip without a CUDA, ROCm, MPS or XPU device",
    "requires_mps(absent=False): skip without an Apple GPU",
    "requires_tpu(absent=False): skip without a TPU",
    "requires_amp(dtype='float16', device='cuda', absent=False): skip unless autocast and GradScaler work",
    "requires_dtype(dtype, device='cpu', framework=None, absent=False): skip unless the dtype is native there",
    "requires_api(name, absent=False): skip unless the dotted name exists",
)
_NAMES = frozenset(line.partition("(")[0] for line in _LINES)
_PLUGIN_NAMES = {"mlnumerics", "pytest_mlnumerics", "pytest_mlnumerics.plugin"}


def pytest_configure(config: pytest.Config) -> None:
    for line in _LINES:
        config.addinivalue_line("markers", line)


def pytest_report_header(config: pytest.Config) -> list[str]:
    return [
        f"mlnumerics: the marker {name!r} is the project's own; -p mlnumerics would make it ours"
        for name in sorted(_left_to_project(config))
    ]


def our_marks(node: pytest.Item) -> Marks:
    """By name, the closest to the test first."""
    found: Marks = {}
    for mark in node.iter_markers():
        if mark.name in _NAMES:
            found.setdefault(mark.name, []).append(mark)
    for name in _left_to_project(node.config) if found else ():
        found.pop(name, None)
    return found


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
    return _NAMES.intersection(re.split("[:(]", line)[0].strip() for line in others)
