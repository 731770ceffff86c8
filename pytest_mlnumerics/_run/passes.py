"""The forward and backward passes of a run, on a framework's own arrays. Only `runner.py` uses this."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from .._core.dtypes import DType
from .._core.keys import Key, Kind
from .program import Bound, Program
from .runs import Mode


class Passes:
    """Making one runs the forward pass. It reads no values, so the arrays may be JAX's tracers."""

    def __init__(
        self, program: Program, mode: Mode, inputs: Sequence[Any], tangents: Sequence[Any], *, keeps_graph: bool = False
    ) -> None:
        __tracebackhide__ = True
        self._program = program
        self._pullback: Callable[[Sequence[Any]], list[Any]] | None = None
        self.tangents: dict[Key, Any] = {}

        # Only a plain call has these.
        self.tree: Any = None
        self.arguments_before: dict[str, Any] = {}
        self._bound: Bound | None = None

        if mode is Mode.REVERSE:
            self.outputs, self._pullback = program.vjp(inputs, twice=keeps_graph)
        elif mode is Mode.FORWARD:
            self.outputs, output_tangents = program.jvp(inputs, tangents)
            keys = (Key(Kind.TANGENT, name) for name in self.outputs)
            self.tangents = dict(zip(keys, output_tangents, strict=True))
        elif mode is Mode.TRACKED:
            self.outputs = program.outputs(inputs)
        else:
            self._bound = program.bind(inputs, writable=mode is Mode.CALL)
            self.arguments_before = self._bound.arrays()
            self.tree = program.invoke(self._bound)
            self.outputs = program.named(self.tree)

    def arguments_after(self) -> dict[str, Any]:
        """The arguments, parameters and buffers as a plain call left them."""
        return self._bound.arrays() if self._bound else {}

    def backward(self, cotangents: Sequence[Any], stores_outputs_in: DType | None = None) -> dict[Key, Any]:
        """From a cotangent for each output to a gradient for each checked input, or None if no path leads there."""
        __tracebackhide__ = True
        assert self._pullback is not None
        keys = [Key(Kind.GRADIENT, self._program.inputs[index].name) for index in self._program.checked]
        with contextlib.ExitStack() as rounding:
            if stores_outputs_in is not None:
                outputs = list(self.outputs.values())
                rounding.enter_context(self._program.autodiff.with_outputs_rounded(outputs, stores_outputs_in))
            return dict(zip(keys, self._pullback(cotangents), strict=True))
