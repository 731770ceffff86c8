"""Keeps a compiled function compiled during a check, and leaves dynamo afterwards as the check found it."""

from __future__ import annotations

import collections
import contextlib
import importlib
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ..._core.private import convenience

# Past its limit of 8 compilations dynamo runs a function eagerly, and only logs that. A check asks for many more.
_LIMITS = {"cache_size_limit": 1024, "accumulated_cache_size_limit": 1024, "fail_on_cache_limit_hit": True}
_REGION = 1 << 30  # of dynamo's cache, whose entries do not count toward the limit of the user's own calls
_MOST_ENTRIES = 128  # for one function, since all regions together have a limit of 256
_sizes_seen: dict[Any, Any] = {}  # from which dynamo decides what to compile for dynamic shapes


@contextlib.contextmanager
def staying_compiled() -> Iterator[None]:
    config = importlib.import_module("torch._dynamo.config")
    with contextlib.ExitStack() as undo:
        with convenience("keep its compilations apart from yours"):
            frames, converter, pgo = (
                importlib.import_module(f"torch._dynamo.{name}") for name in ("eval_frame", "convert_frame", "pgo")
            )
            before = _entries(frames, converter)
            for code, (theirs, _) in before.items():
                if theirs >= config.cache_size_limit:  # dynamo may have given it up, and would not ask again
                    frames.reset_code(code)
                    before[code] = 0, 0
            undo.callback(_forget_ours, frames, converter, before)
            ours = _sizes_seen.setdefault("state", collections.defaultdict(pgo.CodeState))
            undo.enter_context(mock.patch.object(pgo, "_CODE_STATE", ours))
            undo.enter_context(mock.patch.dict(converter.FRAME_COMPILE_COUNTER))
            if choose := getattr(frames, "set_eval_frame_isolate_recompiles_id", None):  # since torch 2.13

                def choose_ours(region: int) -> Any:
                    return choose(_REGION + region + 1 if region < _REGION else region)

                undo.callback(choose, frames.get_eval_frame_isolate_recompiles_id())
                undo.enter_context(mock.patch.object(frames, "set_eval_frame_isolate_recompiles_id", choose_ours))
        undo.enter_context(config.patch(_LIMITS | {"suppress_errors": False}))
        undo.enter_context(warnings.catch_warnings())
        # Dynamo reads it from our copy of an argument, and under `-W error` fails to hide its own warning.
        warnings.filterwarnings("ignore", r"The \.grad attribute of a Tensor that is not a leaf")
        yield


def _entries(frames: Any, converter: Any) -> dict[Any, tuple[int, int]]:
    """For each function that dynamo has seen, the number of compilations outside our region, and of all."""
    found = {}
    for code in filter(None, (reference() for reference in converter.input_codes.seen)):
        regions = [getattr(entry, "isolate_recompiles_id", -1) for entry in frames._debug_get_cache_entry_list(code)]
        found[code] = sum(region < _REGION for region in regions), len(regions)
    return found


def _forget_ours(frames: Any, converter: Any, before: dict[Any, tuple[int, int]]) -> None:
    """Dynamo can only drop all of a function's compilations, which it then makes again as they are needed."""
    for code, (theirs, total) in _entries(frames, converter).items():
        if theirs > before.get(code, (0, 0))[0] or total - theirs > _MOST_ENTRIES:
            frames.reset_code(code)
