"""What the caller of a check has asked for. Every check reads its shared keywords through `make_policy`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._compare.options import Options
from .._core.arguments import checked_flag, checked_grads, checked_int, checked_number
from .._core.dtypes import DType, as_precision
from .._core.messages import Message
from .._core.tolerances import Amount
from .._report.words.common import Title

DEFAULT_FACTOR = 2.0


@dataclass(frozen=True)
class Policy:
    check: str
    title: Message  # the start of a failure's first line
    grads: bool | None = None
    seed: int = 0
    precision: DType | None = None  # what the function may round to inside
    formula_rtol: float | None = None  # by how much the two formulas may differ

    # Only the reference checks have `closeness`, so tolerance markers, hooks and ini options reach no other check.
    closeness: Options | None = None
    factor: float = DEFAULT_FACTOR  # an error may be this many times the expected side's largest
    unbiased: bool = False
    autocast: DType | None = None

    # A gradient check's own tolerances.
    rtol: Amount = None
    atol: Amount = None

    has_reference: bool = False  # whether the caller has given one, or else the function is compared with itself
    doubts_tails: bool = False  # whether digits that are lost in a function's tail are inconclusive, and not wrong


def make_policy(
    check: str,
    *,
    err_msg: Any = "",
    seed: Any = 0,
    grads: Any = None,
    wrt: Any = None,
    precision: Any = None,
    formula_rtol: Any = None,
    factor: Any = DEFAULT_FACTOR,
    unbiased: Any = False,
    autocast: DType | None = None,
    **settings: Any,
) -> Policy:
    """Validate the user's keywords. `settings` are the other fields of `Policy`, which the check itself chooses."""
    if not isinstance(err_msg, str):
        raise TypeError(f"err_msg must be a string, not {err_msg!r}")
    title = Title.AUTOCAST(dtype=autocast) if autocast else Title.PLAIN(check=check)
    if err_msg:
        title = Title.WITH_MESSAGE(title=title, message=err_msg)
    return Policy(
        check,
        title,
        grads=checked_grads(grads, wrt),
        seed=checked_int("seed", seed, 0),
        precision=as_precision(precision),
        formula_rtol=None if formula_rtol is None else checked_number("formula_rtol", formula_rtol),
        factor=checked_number("factor", factor),
        unbiased=checked_flag("unbiased", unbiased),
        autocast=autocast,
        **settings,
    )
