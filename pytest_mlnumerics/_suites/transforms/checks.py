"""`check_transforms`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..._core.errors import NotApplicable
from ..._core.findings import Report
from ..._core.results import CheckResult
from ..._judge.policy import make_policy
from ..._report.conclusion import conclude
from ..._report.text import word
from ..._report.words.skips import Part
from ..._run.leaves import Selectors
from ..._run.prepare import Request
from .batching import check_vmap
from .compiling import check_jit, check_torch_compile
from .subject import Subject, with_refs_inside

_COMPILERS = {"torch": ("torch.compile", check_torch_compile), "jax": ("jit", check_jit)}


def check_transforms(
    f: Callable[..., Any],
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    grads: bool | None = None,
    wrt: Selectors = None,
    mutates: Selectors = None,
    outputs: Callable[[Any], Any] | None = None,
    precision: Any = None,
    formula_rtol: float | None = None,
    seed: int = 0,
    err_msg: str = "",
    **options: Any,
) -> CheckResult:
    """Check that a function gives its plain outputs and gradients under `torch.compile` or `jax.jit`, and `vmap`.

        check_transforms(torch.nn.functional.silu, torch.randn(4, 8))

    A registered torch op also goes through `torch.library.opcheck`.

    Args:
        f: The function or module under test.
        args: Its arguments, as a tuple of arrays or trees, or one array.
        kwargs: Its keyword arguments.
        grads: None checks gradients if there are any. True insists on them, and False leaves them out.
        wrt: The gradients to check, by position in `args` or by name. By default, all.
        mutates: The arguments that `f` is meant to write, selected as for `wrt`.
        outputs: A function that selects from each result, such as `lambda y: y.logits`.
        precision: The dtype that `f` may round to inside, or "tf32".
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
        seed: The seed of the other examples of a batch, and of the cotangents.
        err_msg: Text for the first line of a failure.
        **options: The other keywords of `check_reference`, which makes each comparison.

    Returns:
        The transforms that were checked, and those that do not apply.
    """
    __tracebackhide__ = True
    policy = make_policy("check_transforms", err_msg=err_msg, seed=seed)
    request = Request.of(f, args, kwargs, wrt, outputs)
    if request.framework == "numpy":
        raise TypeError("NumPy has no transforms; pass torch tensors or JAX arrays")
    request = with_refs_inside(request)
    shared = {"grads": grads, "wrt": wrt, "mutates": mutates, "precision": precision, "formula_rtol": formula_rtol}
    # A preset ends the search for a tolerance, so that no marker or ini option loosens this check.
    subject = Subject.of(request, policy, {"preset": "scaled", "seed": seed, "err_msg": err_msg, **shared, **options})

    report = Report()
    for name, check in _COMPILERS[request.framework], ("vmap", check_vmap):
        if why_not := check(subject):
            report.skip(Part.TRANSFORM(transform=name), why_not)
        else:
            report.checked.append(name)
    if not report.checked:
        raise NotApplicable("; ".join(f"without {word(skip.part)}: {word(skip.why)}" for skip in report.skips))
    return conclude(policy, report)
