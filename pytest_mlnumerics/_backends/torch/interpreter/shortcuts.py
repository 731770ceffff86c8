"""Drops work that changes no value. Most of a small kernel's time in the interpreter goes into these steps."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ...._core.exceptions import call_user
from .patching import Patches


def install(patches: Patches) -> None:
    interpreter = patches.interpreter
    builder = interpreter.interpreter_builder
    _reuse_types(patches)

    # It builds a table of all dtypes for each operation.
    lookup, known = interpreter._get_np_dtype, dict[str, Any]()

    def numpy_dtype(triton_dtype: Any) -> Any:
        if (name := triton_dtype.scalar.name) not in known:
            known[name] = lookup(triton_dtype)
        return known[name]

    patches.replace(interpreter, "_get_np_dtype", numpy_dtype)

    # It repeats each integer operation in 64 bits, for an assertion that only debugging switches on.
    if not builder.options.debug:
        patches.replace(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    # It patches the whole language again for each call of a function inside a kernel, such as `tl.sum`.
    patched_for: set[int] = set()

    def patch_language(original: Callable[..., Any], function: Any) -> Any:
        if sys._getframe(2).f_code is not interpreter.InterpretedFunction.__call__.__code__:  # a launch begins
            patched_for.clear()
        elif id(function.__globals__) in patched_for:
            return None
        patched_for.add(id(function.__globals__))
        return call_user(original, function)

    patches.wrap(interpreter, "_patch_lang", patch_language)

    # For each launch it asks `inspect` for all members of several modules, to find the builtins among them.
    def patch_builtins(holder: Any, *more: Any) -> None:
        for name in _functions_of(holder):
            if getattr(member := getattr(holder, name), interpreter.tl.core.TRITON_BUILTIN, False):
                interpreter._patch_attr(holder, name, member, *more)

    patches.replace(interpreter, "_patch_builtin", patch_builtins)


def _reuse_types(patches: Patches) -> None:
    """Each operation builds, validates and compares the types of its blocks anew, though their names say all."""
    core, builder = patches.interpreter.tl.core, patches.interpreter.InterpreterBuilder
    with_element_type, get_block_type = core.block_type.with_element_ty, builder.get_block_ty
    initialise, broadcast = core.tensor.__init__, patches.interpreter.TritonSemantic.broadcast_impl_value
    block_types: dict[tuple[str, str], Any] = {}
    attributes: dict[str, dict[str, Any]] = {}

    def known_with_element_type(block: Any, element: Any) -> Any:
        if (names := (block.name, element.name)) not in block_types:
            block_types[names] = with_element_type(block, element)
        return block_types[names]

    def known_block_type(self: Any, element: Any, shape: Any) -> Any:
        if (names := (element.name, str(list(shape)))) not in block_types:
            block_types[names] = get_block_type(self, element, shape)
        return block_types[names]

    def initialise_like_the_first(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in attributes:
            initialise(tensor, handle, type)
            attributes[type.name] = dict(vars(tensor), handle=None)
        vars(tensor).update(attributes[type.name], handle=handle, type=type)

    def broadcast_unless_alike(semantic: Any, left: Any, right: Any) -> Any:
        if left.shape.values == right.shape.values:
            return left, right
        return broadcast(semantic, left, right)

    def has_same_name(block: Any, other: Any) -> bool:
        return isinstance(other, core.block_type) and block.name == other.name

    patches.replace(core.block_type, "with_element_ty", known_with_element_type)
    patches.replace(core.block_type, "__eq__", has_same_name)
    patches.replace(builder, "get_block_ty", known_block_type)
    patches.replace(core.tensor, "__init__", initialise_like_the_first)
    patches.replace(patches.interpreter.TritonSemantic, "broadcast_impl_value", broadcast_unless_alike)


@functools.cache
def _functions_of(holder: Any) -> list[str]:
    return [name for name, _ in inspect.getmembers(holder, inspect.isfunction)]
