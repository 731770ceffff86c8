"""Repairs the interpreter's arithmetic, where a probe shows that it differs from a GPU's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ...._core.dtypes import Array, as_dtype
from ...._core.exceptions import call_user
from .patching import Patches

_BFLOAT16 = as_dtype("bfloat16").numpy
_FLOATS = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5b16": "float8_e5m2fnuz",
}


def repair(patches: Patches) -> None:
    interpreter = patches.interpreter
    if not _holds(_rounds_to_nearest, interpreter):
        patches.wrap(interpreter, "_convert_float", _convert)
    if not _holds(_multiplies_bfloat16, interpreter):  # it takes the bits for integers
        patches.wrap(interpreter, "_get_np_dtype", _numpy_dtype)
        for name in ("load", "store", "atomic_cas", "atomic_rmw"):
            patches.wrap(interpreter._interpreter, name, _on_bits)
    if not _holds(_adds_bfloat16_atomically, interpreter):
        patches.wrap(interpreter._interpreter, "atomic_rmw", functools.partial(_atomic, interpreter._interpreter))
    if not _holds(_sums_in_a_tree, interpreter):
        patches.wrap(interpreter.ReduceOps, "sum", _sum)
        patches.wrap(interpreter.ScanOps, "cumsum", _cumsum)
    if not _holds(_spreads_a_comparison, interpreter):  # so that one can be a mask
        patches.wrap(interpreter.InterpreterBuilder, "create_splat", functools.partial(_splat, interpreter))
    if not _holds(_passes_floats_as_tensors, interpreter):
        patches.wrap(interpreter.GridExecutor, "_init_args_hst", functools.partial(_with_float_tensors, interpreter))


@functools.cache
def _holds(probe: Callable[[Any], bool], interpreter: Any) -> bool:
    try:
        return probe(interpreter)
    except (TypeError, ValueError, RuntimeError):
        return False


def _bfloat16(interpreter: Any, value: float) -> Any:
    builder = interpreter.interpreter_builder
    return builder.create_fp_trunc(builder.get_fp32(value), interpreter.tl.bfloat16)


def _value(interpreter: Any, handle: Any) -> float:
    return float(interpreter.interpreter_builder.create_fp_ext(handle, interpreter.tl.float32).data[0])


def _rounds_to_nearest(interpreter: Any) -> bool:
    return _value(interpreter, _bfloat16(interpreter, 1.999)) == 2


def _multiplies_bfloat16(interpreter: Any) -> bool:
    x = _bfloat16(interpreter, 1.5)
    return _value(interpreter, interpreter.interpreter_builder.create_fmul(x, x)) == 2.25


def _adds_bfloat16_atomically(interpreter: Any) -> bool:
    tl, ir, builder = interpreter.tl, interpreter._ir, interpreter.interpreter_builder
    total, term = _bfloat16(interpreter, 1.5), _bfloat16(interpreter, 1)
    pointer = interpreter.TensorHandle(np.array([total.data.ctypes.data], np.uint64), tl.pointer_type(tl.bfloat16))
    builder.create_atomic_rmw(ir.ATOMIC_OP.FADD, pointer, term, builder.get_int1(True), ir.MEM_SEMANTIC.RELAXED, None)
    return _value(interpreter, total) == 2.5


def _sums_in_a_tree(interpreter: Any) -> bool:
    """A running sum of ones stalls at 256 in bfloat16."""
    tl = interpreter.tl
    handle = interpreter.TensorHandle(np.repeat(_bfloat16(interpreter, 1).data, 512), tl.bfloat16)
    total = interpreter.ReduceOps(0, None, False).sum(tl.tensor(handle, tl.block_type(tl.bfloat16, [512])))
    return _value(interpreter, total.handle) == 512


def _spreads_a_comparison(interpreter: Any) -> bool:
    tl, builder = interpreter.tl, interpreter.interpreter_builder
    is_less = builder.create_icmpSLT(builder.get_int32(0), builder.get_int32(1))
    return bool(builder.create_splat(tl.block_type(tl.int1, [2]), is_less).data.dtype == bool)


def _passes_floats_as_tensors(interpreter: Any) -> bool:
    return not isinstance(interpreter._implicit_cvt(0.5), float)


def _numpy_dtype(original: Callable[..., Any], triton_dtype: Any) -> Any:
    """NumPy then computes in bfloat16, with the ufuncs of ml_dtypes."""
    is_bfloat16 = getattr(triton_dtype.scalar, "name", None) == "bf16"
    return _BFLOAT16 if is_bfloat16 else call_user(original, triton_dtype)


def _convert(original: Callable[..., Any], bits: Array, source: Any, target: Any, rounding: Any) -> Any:
    if source.name not in _FLOATS or target.name not in _FLOATS or getattr(rounding, "name", None) == "RTZ":
        return call_user(original, bits, source, target, rounding)
    dtype = as_dtype(_FLOATS[target.name])
    values = np.ascontiguousarray(bits).view(as_dtype(_FLOATS[source.name]).numpy)
    if dtype.is_narrow:  # a GPU saturates these
        values = np.clip(values.astype(np.float64), -dtype.largest, dtype.largest)
    return dtype.store(values).view(f"u{dtype.numpy.itemsize}")


def _on_bits(original: Callable[..., Any], *args: Any) -> Any:
    """Its code in C++ takes only NumPy's own dtypes."""
    if not any(x is _BFLOAT16 or getattr(x, "dtype", None) is _BFLOAT16 for x in args):
        return call_user(original, *args)
    dtypes: list[Any] = [np.dtype(np.uint16) if x is _BFLOAT16 else x for x in args]
    result = call_user(original, *(x.view(np.uint16) if getattr(x, "dtype", None) is _BFLOAT16 else x for x in dtypes))
    return None if result is None else result.view(_BFLOAT16)


def _atomic(
    memory: Any, original: Callable[..., Any], operation: Any, pointers: Array, terms: Array, mask: Array, order: Any
) -> Any:
    if terms.dtype is not _BFLOAT16 or operation != memory.RMW_OP.FADD:
        return call_user(original, operation, pointers, terms, mask, order)
    pending = np.broadcast_to(mask, pointers.shape).copy()
    before = np.zeros(pointers.shape, _BFLOAT16)
    while pending.any():  # lanes that share an address take turns
        lanes = np.flatnonzero(pending)
        now = np.zeros_like(pending)
        now.flat[lanes[np.unique(pointers.flat[lanes], return_index=True)[1]]] = True
        before = memory.load(pointers, now, before, _BFLOAT16)
        memory.store(pointers, before + terms, now)
        pending &= ~now
    return before


def _sum(original: Callable[..., Any], reduction: Any, tensor: Any) -> Any:
    """A GPU adds neighbours, and then their sums. In 16 bits that loses far less than a running sum does."""
    if not (tensor.dtype.is_bf16() or tensor.dtype.is_fp16()):
        return call_user(original, reduction, tensor)
    data = tensor.handle.data
    terms = data.reshape(-1) if reduction.axis is None else np.moveaxis(data, reduction.axis, 0)
    while len(terms) > 1:  # each side of a block is a power of two
        terms = terms[::2] + terms[1::2]
    shape = np.empty(data.shape, bool).any(reduction.axis, keepdims=reduction.keep_dims).shape
    return reduction.to_tensor(terms.reshape(shape), tensor.dtype)


def _cumsum(original: Callable[..., Any], scan: Any, tensor: Any) -> Any:
    if not (tensor.dtype.is_bf16() or tensor.dtype.is_fp16()):
        return call_user(original, scan, tensor)
    sums, reach = np.moveaxis(tensor.handle.data, scan.axis, 0).copy(), 1
    while reach < len(sums):
        sums[reach:] = sums[reach:] + sums[:-reach]
        reach *= 2
    return [scan.to_tensor(np.moveaxis(sums, 0, scan.axis), tensor.dtype)]


def _splat(interpreter: Any, original: Callable[..., Any], builder: Any, block: Any, scalar: Any) -> Any:
    if scalar.data.dtype == bool:  # it is labelled with the dtype of what was compared
        scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1, scalar.attr)
    return call_user(original, builder, block, scalar)


def _with_float_tensors(interpreter: Any, original: Callable[..., Any], executor: Any, *given: Any) -> Any:
    """On a GPU a Python float arrives as a float32 tensor, unless it is annotated. It then widens what it meets."""
    tl, annotations = interpreter.tl, inspect.get_annotations(executor.fn)

    def converted(name: str, value: Any) -> Any:
        if not isinstance(value, float) or name in executor.constexprs:
            return value
        dtype = tl.float64 if "64" in str(annotations.get(name)) else tl.float32
        return tl.tensor(interpreter.TensorHandle(np.array([value], _FLOATS[dtype.name]), dtype), dtype)

    args, kwargs = call_user(original, executor, *given)
    args = [converted(name, value) for name, value in zip(executor.arg_names, args, strict=False)]
    return args, {name: converted(name, value) for name, value in kwargs.items()}
