"""Puts watchers in place of other libraries' assertions, and takes them out. It imports none of those."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from .._core.frames import is_installed
from .._core.private import convenience
from .source import is_asserted
from .watchers import ApproxWatcher, HelperWatcher, Watcher

_TARGETS = {
    "numpy": ("allclose", "isclose"),
    "numpy.testing": ("assert_allclose", "assert_array_almost_equal", "assert_almost_equal"),
    "torch": ("allclose", "isclose"),
    "torch.testing": ("assert_close",),
    "jax.numpy": ("allclose", "isclose"),
    "chex": ("assert_trees_all_close", "assert_trees_all_close_ulp"),
    "pytest": ("approx",),
}
_LIBRARIES = ("numpy", "torch", "jax", "chex", "pytest", "_pytest")  # whose own uses of these are left alone


class Patches:
    """Also an import hook, which patches a library the moment that the suite imports it."""

    def __init__(self, record: Callable[[str, Any, FrameType], None], test_files: Sequence[str]) -> None:
        self.record, self.active, self.unmeasured = record, False, 0
        self.inside = threading.local()
        self._test_files = ["conftest.py", *(os.path.basename(pattern) for pattern in test_files)]
        self._watchers: list[Watcher] = []
        self._methods: list[tuple[type, str, Any]] = []
        self.is_test_code = functools.cache(self._is_test_code)

    def install(self) -> None:
        self.active = True
        sys.meta_path.insert(0, self)
        for name in _TARGETS.keys() & sys.modules.keys():
            self._patch(name)
        _rebind({id(watcher.original): watcher for watcher in self._watchers}, skip=_LIBRARIES)

    def remove(self) -> None:
        self.active = False  # for a watcher that something other than a module still holds
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        _rebind({id(watcher): watcher.original for watcher in self._watchers})
        for holder, name, method in self._methods:
            setattr(holder, name, method)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _TARGETS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                if self.active and module.__name__ == name:
                    self._patch(name)

            loader.exec_module = execute_and_patch
        return spec

    def _patch(self, name: str) -> None:
        module = sys.modules[name]
        for attribute in (attribute for attribute in _TARGETS[name] if hasattr(module, attribute)):
            kind = ApproxWatcher if attribute == "approx" else Watcher
            watcher = kind(self, f"{name}.{attribute}", getattr(module, attribute))
            if name == "torch":  # TorchScript knows its builtins by identity
                with convenience(f"audit torch.{attribute}"):
                    module.jit._builtins._register_builtin(watcher, f"aten::{attribute}")
                    setattr(module, attribute, watcher)
            else:
                setattr(module, attribute, watcher)
            self._watchers.append(watcher)

    def watch_helper(self, name: str) -> bool:
        """Watch a function or a method of the suite, if its module is loaded. Packages before that may be left out."""
        parts, found = name.replace(":", ".").split("."), False
        for split in (len(parts) - 1, len(parts) - 2):
            suffix = "." + ".".join(parts[: max(split, 0)])
            for home in [module for key, module in list(sys.modules.items()) if f".{key}".endswith(suffix)]:
                holder = home if split == len(parts) - 1 else getattr(home, parts[-2], None)
                held = inspect.getattr_static(holder, parts[-1], None)
                function = getattr(held, "__func__", held)
                if callable(function):
                    found = True
                    if not isinstance(function, Watcher):
                        self._watch(holder, parts[-1], held, HelperWatcher(self, name, function))
        return found

    def _watch(self, holder: Any, attribute: str, held: Any, watcher: Watcher) -> None:
        self._watchers.append(watcher)
        if isinstance(holder, type):
            self._methods.append((holder, attribute, held))
            setattr(holder, attribute, type(held)(watcher) if isinstance(held, staticmethod | classmethod) else watcher)
        else:
            _rebind({id(held): watcher})

    def _is_test_code(self, file: str, line: int, asserts: bool) -> bool:
        """In a test file every call counts. In the project's other files, only one that is asserted."""
        if any(fnmatch.fnmatch(os.path.basename(file), pattern) for pattern in self._test_files):
            return True
        if is_installed(file) and not any("test" in part for part in file.split(os.sep)[-4:]):
            return False
        return asserts or is_asserted(file, line)


def _rebind(replacements: dict[int, Any], skip: Sequence[str] = ()) -> None:
    """Replace the names that modules have imported."""
    for name, module in list(sys.modules.items()) if replacements else ():
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in skip:
            # Not vars(), which would make a lazy module load itself.
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update({k: replacements[id(v)] for k, v in list(namespace.items()) if id(v) in replacements})
