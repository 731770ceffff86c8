"""Kernels for `y = x * x * w` over rows, in Triton and in C, each with a switch for one planted fault.

Triton's interpreter must be on before this is imported. Every fault leaves the values right in a plain unit test, or
nearly so.
"""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl

# fault: the clause that it breaks. Each is planted in the forward pass and in the backward pass.
IN_TRITON = {
    "a store past the end": "bounds",
    "a store before the start": "bounds",
    "a discarded read one past the end": "bounds",
    "a far read": "bounds",
    "an atomic past the end": "bounds",
    "an unwritten last row": "initialised",
    "a sum into unwritten memory": "initialised",
    "an overwritten input": "inputs",
    "a result in a shared workspace": "repeat",
    "an ignored stride": "layouts",
    "a scale from the whole batch": "batch",
    "a 32-bit offset": "offsets",
}
IN_C = {
    "a store past the end": "bounds",
    "a read past the end": "bounds",
    "an unwritten last row": "initialised",
    "an overwritten input": "inputs",
    "an ignored stride": "layouts",
    "a 32-bit offset": "offsets",
}


def reference(x, w):
    return x * x * w


@triton.jit
def product(a, b, w, out, rows, columns, a_row, a_column, b_row, b_column, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    if FAULT != "a 32-bit offset":
        row = row.to(tl.int64)
    if FAULT == "an ignored stride":
        b_column = 1
    live, place = column < columns, out + row * columns + column
    second = b + row * b_row + column * b_column
    if FAULT == "a discarded read one past the end":
        value = tl.where(live, tl.load(second, mask=column <= columns), 0)
    else:
        value = tl.load(second, mask=live)
    value = value * tl.load(a + row * a_row + column * a_column, mask=live) * tl.load(w + column, mask=live)
    if FAULT == "a far read":
        value = tl.where(live, value, tl.load(w + column + 1000000, mask=~live))
    if FAULT == "a sum into unwritten memory":
        value += 0 * tl.load(place, mask=live)
    tl.store(place, value, mask=live)
    if FAULT == "a store past the end":
        tl.store(place, value, mask=row * columns + column == rows * columns)
    if FAULT == "a store before the start":
        tl.store(place - 1, value, mask=row + column == 0)
    if FAULT == "an atomic past the end":
        tl.atomic_add(place, 0.0, mask=column <= columns)
    if FAULT == "an overwritten input":
        tl.store(second, value, mask=live)


def in_triton(a, b, w, out, fault):
    rows = len(a) - (fault == "an unwritten last row")
    product[(rows,)](
        a, b, w, out, rows, a.shape[1], *a.stride(), *b.stride(), fault or "", triton.next_power_of_2(a.shape[1] + 1)
    )


SOURCE = """
void product(float *a, float *b, float *w, float *out, long rows, long columns, long a_row, long a_column, long b_row,
             long b_column, int fault) {
    for (long i = 0; i < rows - (fault == 2); i++)
        for (long j = 0; j < columns; j++) {
            float *second = b + (fault == 5 ? (int)(i * b_row) : i * b_row) + j * (fault == 4 ? 1 : b_column);
            out[i * columns + j] = a[i * a_row + j * a_column] * *second * w[j] + (fault == 1 ? 0 * w[j + 1] : 0);
            if (fault == 3) *second = out[i * columns + j];
        }
    if (fault == 0) out[rows * columns] = 0;
}
"""


@functools.cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "product.c").write_text(SOURCE)
        subprocess.run(["cc", "-shared", "-fPIC", "-o", "product.so", "product.c"], cwd=folder, check=True)
        return ctypes.CDLL(str(Path(folder, "product.so")))


def in_c(a, b, w, out, fault):
    pointers = (ctypes.c_void_p(x.data_ptr()) for x in (a, b, w, out))
    numbers = map(ctypes.c_long, (*a.shape, *a.stride(), *b.stride()))
    library().product(*pointers, *numbers, list(IN_C).index(fault) if fault else -1)


def launcher(kernel, fault):
    """`launch(a, b, w)` is `a * b * w`."""
    workspace = {}

    def launch(a, b, w):
        out = torch.empty(a.shape, dtype=a.dtype, device=a.device)
        if fault == "a result in a shared workspace":
            out = workspace.setdefault(a.shape, out)[:]
        kernel(a, b, w.contiguous(), out, fault)
        if fault == "a scale from the whole batch":  # as in quantisation with one scale for the tensor
            step = out.abs().max() / 2**16
            out = (out / step).round() * step
        return out

    return launch


def as_function(kernel, fault=None, where="forward"):
    forward, backward = (launcher(kernel, fault if where == which else None) for which in ("forward", "backward"))

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x.clone(), w)
            return forward(x.clone(), x, w)

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            for_w = (g * x * x).sum(0)
            return backward(x, g, 2 * w), for_w

    return Product.apply


def as_custom_op(kernel, fault=None, where="forward"):
    name = f"faulty::{kernel.__name__}_{where}_{(fault or 'right').replace(' ', '_').replace('-', '_')}"
    operators = {}
    for which in ("forward", "backward"):
        launch = launcher(kernel, fault if where == which else None)
        schema = "(Tensor a, Tensor b, Tensor w) -> Tensor"
        operators[which] = torch.library.custom_op(f"{name}_{which}", launch, mutates_args=(), schema=schema)
        operators[which].register_fake(lambda a, b, w: a.new_empty(a.shape))

    def gradients(ctx, g):
        a, b, w = ctx.saved_tensors
        for_a, for_w = g * b * w, (g * a * b).sum(0)
        return for_a, operators["backward"](a, g, w), for_w

    def save(ctx, inputs, output):
        ctx.save_for_backward(*(x.clone() for x in inputs))

    operators["forward"].register_autograd(gradients, setup_context=save)

    def f(x, w):
        # The first factor is a constant, so that the backward kernel's result is the gradient itself.
        return operators["forward"](x.detach().clone(), x, w)

    f.operator = operators["forward"]
    return f
