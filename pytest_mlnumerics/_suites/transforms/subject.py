"""The function under test, and the ways to call it and its transforms without touching the caller's objects."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from ... import _backends
from ..._backends import argument_trees
from ..._checks.reference.checks import against_itself, check_reference
from ..._core.exceptions import Unsupported, attempt, call_user
from ..._core.findings import Stop, wrong
from ..._core.messages import Message
from ..._core.trees import Path, render
from ..._judge.policy import Policy
from ..._report.conclusion import checking
from ..._run.elements import non_finite_positions
from ..._run.plan import make_plan
from ..._run.prepare import Request
from ..._run.program import named_leaves
from ..._run.runs import Results

Function = Callable[..., Any]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> dict[str, Any]:
        return dict(named_leaves(self.args, self.kwargs))

    def with_leaves(self, leaves: Mapping[str, Any]) -> Call:
        def changed(root: str, tree: Any) -> Any:
            def visit(path: Path, leaf: Any) -> Any:
                return leaves.get(root + render(path), leaf)

            return argument_trees.map(visit, tree) if any(name.startswith(root) for name in leaves) else tree

        args = tuple(changed(f"args[{index}]", x) for index, x in enumerate(self.args))
        return Call(args, {key: changed(f"kwargs[{key!r}]", x) for key, x in self.kwargs.items()})

    def of(self, f: Function) -> Any:
        __tracebackhide__ = True
        return call_user(f, *self.args, **self.kwargs)


def with_refs_inside(request: Request) -> Request:
    """A function that takes an array for each of JAX's refs, and also returns what it has written there."""
    given = Call(request.args, request.kwargs)
    refs = {name: x for name, x in given.leaves().items() if _backends.state(request.framework).is_ref(x)}
    if not refs:
        return request

    def function(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        new = {name: sys.modules["jax"].new_ref(x) for name, x in call.leaves().items() if name in refs}
        result = call.with_leaves(new).of(request.function)
        result = result if request.outputs is None else call_user(request.outputs, result)
        return result, {name: ref[...] for name, ref in new.items()}

    plain = given.with_leaves({name: ref[...] for name, ref in refs.items()})
    return replace(request, function=function, args=plain.args, kwargs=plain.kwargs, outputs=None)


@dataclass(frozen=True)
class Subject:
    request: Request
    policy: Policy
    options: Mapping[str, Any]  # for `check_reference`
    first: Results  # of the caller's own call
    is_interpreted: bool  # whether that ran a kernel under Triton's interpreter

    @classmethod
    def of(cls, request: Request, policy: Policy, options: Mapping[str, Any]) -> Subject:
        __tracebackhide__ = True
        operations = _backends.state(request.framework).interpreted_operations
        before = operations()
        with checking(policy):
            first = make_plan(request).first
        return cls(request, policy, options, first, operations() > before)

    @property
    def call(self) -> Call:
        return Call(self.request.args, self.request.kwargs)

    def transformed(self, transform: Callable[[Function, Call], Any]) -> Function:
        """A function with the arguments of f. For a torch module it is a method, so that the parameters are checked."""
        f = self.request.function

        def function(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return transform(f, Call(args, kwargs))

        if self.request.framework == "torch" and _backends.is_module(f):
            return types.MethodType(lambda _, *args, **kwargs: function(*args, **kwargs), getattr(f, "__self__", f))
        return function

    def selected(self, result: Any) -> Any:
        return result if self.request.outputs is None else call_user(self.request.outputs, result)

    def attempt(self, f: Function, call: Call) -> Results | Unsupported:
        __tracebackhide__ = True
        with checking(self.policy):
            plan = attempt(
                make_plan, replace(self.request, function=f, args=call.args, kwargs=call.kwargs, outputs=None)
            )
        return plan if isinstance(plan, Unsupported) else plan.first

    def takes(self, call: Call) -> bool:
        """Whether the plain function works on these arguments, and is finite if it is for the caller's."""
        __tracebackhide__ = True
        results = self.attempt(self.transformed(lambda f, call: self.selected(call.of(f))), call)
        return isinstance(results, Results) and (_is_finite(results) or not _is_finite(self.first))

    def compare(self, when: str, f: Function, plain: Function, call: Call) -> None:
        __tracebackhide__ = True
        err_msg = ", ".join(filter(None, [self.options["err_msg"], when]))
        with against_itself():
            check_reference(f, plain, call.args, kwargs=call.kwargs, **{**self.options, "err_msg": err_msg})

    def fail(self, problem: Message, *notes: Message, cause: Exception) -> NoReturn:
        __tracebackhide__ = True
        with checking(self.policy):
            raise Stop(wrong(problem, *notes, cause=cause))


def _is_finite(results: Results) -> bool:
    return not any(non_finite_positions(leaf).size for leaf in results.floating_outputs.values())
