"""Compares a function with itself under `torch.compile` or `jax.jit`."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from ..._backends import owner
from ..._core.errors import InconclusiveCheck
from ..._core.exceptions import Unsupported, attempt, call_user
from ..._core.messages import Message
from ..._report.words.skips import Why
from ..._report.words.transforms import Transform
from .subject import Call, Function, Subject

# Times a Python float. It keeps a probability one.
_OTHER_FLOAT = 0.75


def check_torch_compile(subject: Subject) -> Message | None:
    """Return why it was not checked, if so."""
    __tracebackhide__ = True
    torch, f = importlib.import_module("torch"), subject.request.function
    if isinstance(f, torch._ops.OpOverload | torch._ops.OpOverloadPacket | torch.library.CustomOpDef):
        torch.library.opcheck(f, *subject.call)
    elif subject.is_interpreted:  # dynamo would trace the interpreter itself
        return Why.INTERPRETED()
    if why_not := _why_nothing_compiles(subject, torch):
        return why_not
    # With `fallback_random`, dropout draws the mask that it draws eagerly.
    compiled = torch.compile(_called_from_python(f), options={"fallback_random": True})
    _compare(subject, "torch.compile", lambda _, call: call.of(compiled))
    return None


def _called_from_python(f: Function) -> Function:
    """Given one of torch's own functions as it is, dynamo may compile nothing."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return f(*args, **kwargs)

    function.__code__ = function.__code__.replace(co_filename="<check_transforms>")  # a cache of its own
    return function


def _why_nothing_compiles(subject: Subject, torch: Any) -> Message | None:
    """`torch.compile` runs a function eagerly, and says nothing, if it is switched off or finds no graph."""
    __tracebackhide__ = True
    traced = importlib.import_module("torch._dynamo").optimize(_counting_backend)(
        _called_from_python(subject.request.function)
    )
    before = _counting_backend.runs
    result = subject.attempt(subject.transformed(lambda _, call: call.of(traced)), subject.call)
    if _counting_backend.runs == before and not isinstance(result, Unsupported):
        return Why.NOT_COMPILED()
    lacks_compiler = _lacks_compiler(torch.compile, torch)
    return Why.RAISES(error=lacks_compiler) if lacks_compiler else None


class _CountingBackend:
    """It runs each graph as it is."""

    runs = 0

    def __call__(self, graph: Any, example_inputs: Any) -> Function:
        def run(*args: Any) -> Any:
            self.runs += 1
            return call_user(graph, *args)

        return run


_counting_backend = _CountingBackend()


@functools.cache
def _lacks_compiler(compile_function: Callable[..., Any], torch: Any) -> Unsupported | None:
    """As on a machine without a C++ compiler."""
    result = attempt(call_user, compile_function(lambda x: x + 1), torch.ones(2))
    return result if isinstance(result, Unsupported) else None


def check_jit(subject: Subject) -> Message | None:
    """Arrays are traced. So are Python floats, if the function allows that. All else is static."""
    __tracebackhide__ = True
    jax = importlib.import_module("jax")
    if jax.config.jax_disable_jit:
        return Why.NOT_COMPILED()
    transform = _jitted(jax, subject, lambda leaf: bool(owner(leaf)) or type(leaf) is float)
    has_floats = any(type(leaf) is float for leaf in subject.call.leaves().values())
    if has_floats and isinstance(subject.attempt(subject.transformed(transform), subject.call), Unsupported):
        transform = _jitted(jax, subject, lambda leaf: bool(owner(leaf)))
    _compare(subject, "jit", transform)
    return None


def _jitted(jax: Any, subject: Subject, is_traced: Callable[[Any], bool]) -> Callable[[Function, Call], Any]:
    compiled: dict[str, Function] = {}  # one for each set of static numbers

    def transform(f: Function, call: Call) -> Any:
        __tracebackhide__ = True
        leaves = call.leaves()
        traced = {name: leaf for name, leaf in leaves.items() if is_traced(leaf)}
        static = repr([leaf for name, leaf in leaves.items() if name not in traced and _is_scalar(leaf)])
        has_objects = any(name not in traced and not _is_scalar(leaf) for name, leaf in leaves.items())
        if static not in compiled or has_objects:  # a module among the arguments is another one in each run
            compiled[static] = jax.jit(lambda traced: subject.selected(call.with_leaves(traced).of(f)))
        return call_user(compiled[static], traced)

    return transform


def _compare(subject: Subject, name: str, transform: Callable[[Function, Call], Any]) -> None:
    """A compiler may keep a number from the first call, so each Python scalar then takes another value."""
    __tracebackhide__ = True
    selects = subject.selected if name == "torch.compile" else lambda result: result
    compiled = subject.transformed(lambda f, call: selects(transform(f, call)))
    plain = subject.transformed(lambda f, call: subject.selected(call.of(f)))
    if isinstance(result := subject.attempt(compiled, subject.call), Unsupported):
        subject.fail(Transform.CANNOT_COMPILE(transform=name, error=result), cause=result.error)
    subject.compare(f"under {name}", compiled, plain, subject.call)

    for changed, call in _with_other_scalars(subject.call):
        if subject.takes(call):
            with contextlib.suppress(InconclusiveCheck):  # the caller's own call was conclusive
                subject.compare(f"under {name}, in a later call with {changed}", compiled, plain, call)


def _is_scalar(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float, str, type(None))


def _with_other_scalars(call: Call) -> Iterator[tuple[str, Call]]:
    for name, leaf in call.leaves().items():
        if type(leaf) is bool:
            other: Any = not leaf
        elif type(leaf) is int:
            other = leaf - 1 if leaf > 0 else leaf + 1  # a larger size could take a kernel past its arrays
        elif type(leaf) is float:
            other = leaf * _OTHER_FLOAT or 1 - _OTHER_FLOAT
        else:
            continue
        yield f"{name} = {other!r}", call.with_leaves({name: other})
