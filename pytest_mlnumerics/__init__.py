"""Tolerances, gradient checks, tensor strategies and GPU markers for NumPy, PyTorch and JAX tests.

    def test_softmax(assert_close):
        assert_close(fused_softmax(x), x.softmax(-1))

`pytest --markers` describes the markers, and `pytest --fixtures` the fixtures. The strategies are in `strategies`.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import strategies
    from ._backends.general.arrays import Backend
    from ._capabilities.requirements import available
    from ._checks.contract.checks import ContractResult, check_contract
    from ._checks.distribution.checks import DistributionResult, check_distribution
    from ._checks.finite import FiniteResult, check_finite
    from ._checks.gradients.checks import check_grads, check_jvp, check_vjp
    from ._checks.gradients.result import GradResult
    from ._checks.quantizer.checks import check_quantizer
    from ._checks.reference.checks import check_autocast, check_devices, check_reference
    from ._checks.reference.result import ReferenceResult
    from ._checks.sequences.causal import check_causal
    from ._checks.sequences.incremental import check_incremental
    from ._checks.sequences.packing import check_packing
    from ._checks.sequences.padding import check_padding
    from ._compare.assertions import allclose, assert_close, objects_are_equal, tolerance
    from ._core.errors import InconclusiveCheck
    from ._core.results import CheckResult
    from ._core.tolerances import Tolerance
    from ._ranks.adapter import on_ranks
    from ._suites.training.optimizers import check_optimizer
    from ._suites.training.resuming import check_resume
    from ._suites.training.steps import check_steps
    from ._suites.transforms.checks import check_transforms
    from .plugin.decorators import (
        requires,
        requires_amp,
        requires_api,
        requires_cuda,
        requires_dtype,
        requires_gpu,
        requires_jax,
        requires_mps,
        requires_torch,
        requires_tpu,
    )
    from .plugin.op_suite import op_suite

__all__ = [
    "Backend",
    "CheckResult",
    "ContractResult",
    "DistributionResult",
    "FiniteResult",
    "GradResult",
    "InconclusiveCheck",
    "ReferenceResult",
    "Tolerance",
    "allclose",
    "assert_close",
    "available",
    "check_autocast",
    "check_causal",
    "check_contract",
    "check_devices",
    "check_distribution",
    "check_finite",
    "check_grads",
    "check_incremental",
    "check_jvp",
    "check_optimizer",
    "check_packing",
    "check_padding",
    "check_quantizer",
    "check_reference",
    "check_resume",
    "check_steps",
    "check_transforms",
    "check_vjp",
    "objects_are_equal",
    "on_ranks",
    "op_suite",
    "requires",
    "requires_amp",
    "requires_api",
    "requires_cuda",
    "requires_dtype",
    "requires_gpu",
    "requires_jax",
    "requires_mps",
    "requires_torch",
    "requires_tpu",
    "strategies",
    "tolerance",
]

pytest_plugins = ["pytest_mlnumerics.plugin"]

# Names are imported on first use, so that a suite which uses none of them never loads NumPy.
_HOMES = {
    "_backends.general.arrays": ("Backend",),
    "_core.errors": ("InconclusiveCheck",),
    "_core.tolerances": ("Tolerance",),
    "_capabilities.requirements": ("available",),
    "_compare.assertions": ("allclose", "assert_close", "objects_are_equal", "tolerance"),
    "_checks.contract.checks": ("ContractResult", "check_contract"),
    "_checks.distribution.checks": ("DistributionResult", "check_distribution"),
    "_checks.finite": ("FiniteResult", "check_finite"),
    "_checks.gradients.checks": ("check_grads", "check_jvp", "check_vjp"),
    "_checks.gradients.result": ("GradResult",),
    "_checks.reference.result": ("ReferenceResult",),
    "_checks.reference.checks": ("check_autocast", "check_devices", "check_reference"),
    "_checks.sequences.causal": ("check_causal",),
    "_checks.sequences.incremental": ("check_incremental",),
    "_checks.sequences.packing": ("check_packing",),
    "_checks.sequences.padding": ("check_padding",),
    "_ranks.adapter": ("on_ranks",),
    "_suites.training.optimizers": ("check_optimizer",),
    "_suites.training.resuming": ("check_resume",),
    "_suites.training.steps": ("check_steps",),
    "_checks.quantizer.checks": ("check_quantizer",),
    "_core.results": ("CheckResult",),
    "_suites.transforms.checks": ("check_transforms",),
    "plugin.op_suite": ("op_suite",),
    "plugin.decorators": tuple(name for name in __all__ if name.startswith("requires")),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "strategies":
            return importlib.import_module(f"{__name__}.strategies")
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        """For `help()` and tab completion."""
        return [*__all__, "__all__", "__doc__", "__file__", "__name__", "__path__"]
