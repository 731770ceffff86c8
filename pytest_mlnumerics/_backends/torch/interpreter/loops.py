"""Makes the index of a kernel's loop a tensor, as it is on a GPU. The interpreter leaves it a Python int."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...._core.exceptions import call_user
from .patching import Patches

_rewritten: dict[Any, Any] = {}  # the kernels as checks run them


def repair(patches: Patches) -> None:
    interpreter = patches.interpreter
    transformer: Any = type(interpreter.FunctionRewriter.ast_transformer)
    if _leaves_loops_alone(transformer):
        interpreter.interpreter_semantic.mlnumerics_indices = functools.partial(_indices, interpreter)
        patches.replace(interpreter.FunctionRewriter, "ast_transformer", _with_tensor_indices(transformer))
        patches.replace(interpreter.InterpretedFunction, "rewritten_fn", _rewritten)


@functools.cache
def _leaves_loops_alone(transformer: Any) -> bool:
    source = "for index in range(1):\n    pass"
    return ast.unparse(transformer().visit(ast.parse(source))) == source


@functools.cache
def _with_tensor_indices(transformer: Any) -> Any:
    """It adds to the interpreter's own rewriting of a kernel's source. `static_range` is unrolled, and stays."""

    def visit_for(self: ast.NodeTransformer, loop: ast.For) -> ast.For:
        self.generic_visit(loop)
        call = loop.iter
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] == "range":
            semantic = ast.Name("interpreter_semantic", ast.Load())  # which the interpreter gives each kernel
            call.func, call.args = ast.Attribute(semantic, "mlnumerics_indices", ast.Load()), [call.func, *call.args]
        return loop

    return type("Transformer", (transformer,), {"visit_For": visit_for})()


def _indices(interpreter: Any, make_range: Callable[..., range], /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    tl, indices = interpreter.tl, call_user(make_range, *args, **kwargs)
    has_wide_bound = any(isinstance(x, tl.tensor) and x.dtype.int_bitwidth == 64 for x in (*args, *kwargs.values()))
    dtype = tl.int64 if has_wide_bound or max(abs(indices.start), abs(indices.stop)) >= 2**31 else tl.int32
    stored = interpreter._get_np_dtype(dtype)
    return (tl.tensor(interpreter.TensorHandle(np.array([index], stored), dtype), dtype) for index in indices)
