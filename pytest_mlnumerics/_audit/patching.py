"""Puts watchers in place of other libraries' assertions, and takes them out. It imports none of those."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import linecache
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

_TARGETS = {
    "numpy": "allclose",
    "numpy.testing": "assert_allclose",
    "torch": "allclose",
    "torch.testing": "assert_close",
    "jax.numpy": "allclose",
}
_CALL = (lambda call, args, kwargs, __tracebackhide__: call(*args, **kwargs)).__code__


class Patches:
    """Also an import hook, which patches a library the moment that the suite imports it."""

    def __init__(self, record: Callable[[str, Any, FrameType], None], test_files: Sequence[str]) -> None:
        self.record, self.active = record, False
        self.inside = threading.local()
        self._test_files = ["conftest.py", *(os.path.basename(pattern) for pattern in test_files)]
        self._watchers: list[Watcher] = []
        self.is_test_code = functools.cache(self._is_test_code)

    def install(self) -> None:
        self.active = True
        sys.meta_path.insert(0, self)
        for name in _TARGETS.keys() & sys.modules.keys():
            self._patch(name)
        _rebind({id(watcher.original): watcher for watcher in self._watchers}, skip=("numpy", "torch", "jax"))

    def remove(self) -> None:
        self.active = False  # for a watcher that something other than a module still holds
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)
        _rebind({id(watcher): watcher.original for watcher in self._watchers})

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
        module, attribute = sys.modules[name], _TARGETS[name]
        if hasattr(module, attribute):
            watcher = Watcher(self, f"{name}.{attribute}", getattr(module, attribute))
            self._watchers.append(watcher)
            setattr(module, attribute, watcher)
            if name == "torch":  # TorchScript knows its builtins by identity
                module.jit._builtins._register_builtin(watcher, "aten::allclose")

    def _is_test_code(self, file: str, line: int, asserts: bool) -> bool:
        """In a test file every call counts. In the project's other files, only one that is asserted."""
        if any(fnmatch.fnmatch(os.path.basename(file), pattern) for pattern in self._test_files):
            return True
        installed = "site-packages" in file or "dist-packages" in file or file.startswith(sysconfig.get_path("stdlib"))
        if installed and "tests" not in file.split(os.sep)[-4:]:
            return False
        return asserts or "assert" in linecache.getline(file, line)


class Watcher:
    """Stands in for a function. It equals that function, since dispatch tables are keyed by it."""

    def __init__(self, patches: Patches, name: str, original: Callable[..., Any]) -> None:
        self.patches, self.name, self.original = patches, name, original
        functools.update_wrapper(self, original, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        torch = sys.modules.get("torch")
        if torch is not None and hasattr(torch, "compiler") and torch.compiler.is_compiling():
            return self.original(*args, **kwargs)
        patches, frame = self.patches, sys._getframe(1)
        file, line, asserts = frame.f_code.co_filename, frame.f_lineno or 1, "assert" in self.name
        # From a frame that looks like the caller's, so that a warning keeps its file, line and module.
        call = FunctionType(_call_from(file, line), frame.f_globals)
        if not patches.active or vars(patches.inside) or not patches.is_test_code(file, line, asserts):
            return call(self.original, args, kwargs, True)
        patches.inside.call = True
        try:
            result = call(self.original, args, kwargs, True)
            self._note(args, kwargs, asserts or result, frame)
            return result
        except AssertionError:
            self._note(args, kwargs, False, frame)
            raise
        finally:
            del patches.inside.call

    def _note(self, args: tuple[Any, ...], kwargs: dict[str, Any], outcome: Any, frame: FrameType) -> None:
        from .audit import measure

        if (margin := measure(self.name, args, kwargs, outcome)) is not None:
            self.patches.record(self.name, margin, frame)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self.name,)


@functools.cache
def _call_from(file: str, line: int) -> CodeType:
    return _CALL.replace(co_filename=file, co_firstlineno=line)


def _rebind(replacements: dict[int, Any], skip: Sequence[str] = ()) -> None:
    """Replace the names that modules have imported."""
    for name, module in list(sys.modules.items()) if replacements else ():
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in skip:
            # Not vars(), which would make a lazy module load itself.
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update({k: replacements[id(v)] for k, v in list(namespace.items()) if id(v) in replacements})
