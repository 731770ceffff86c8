"""Right Triton kernels of the usual kinds, each with a switch for a fault. They need no GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax(x, out, columns, RESCALES: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * columns
    top, total = -float("inf"), 0.0
    for first in range(0, columns, BLOCK):
        at = first + tl.arange(0, BLOCK)
        block = tl.load(x + start + at, at < columns, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(block))
        if RESCALES:
            total *= tl.exp(top - new_top)
        total += tl.sum(tl.exp(block - new_top))
        top = new_top
    for first in range(0, columns, BLOCK):
        at = first + tl.arange(0, BLOCK)
        block = tl.load(x + start + at, at < columns).to(tl.float32)
        tl.store(out + start + at, tl.exp(block - top) / total, at < columns)


def softmax(x, rescales=True):
    out = x.new_empty(x.shape)
    _softmax[(len(x),)](x.contiguous(), out, x.shape[1], rescales, 256)
    return out


@triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 64)], key=[])
@triton.jit
def _matmul(a, b, out, rows, columns, depth, NARROW_SUM: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, depth, 16):
        inner = first + tl.arange(0, 16)
        left = tl.load(a + row * depth + inner[None, :], (row < rows) & (inner[None, :] < depth), 0.0)
        right = tl.load(b + inner[:, None] * columns + column, (inner[:, None] < depth) & (column < columns), 0.0)
        total = tl.dot(left, right, total)
        if NARROW_SUM:
            total = total.to(tl.bfloat16).to(tl.float32)
    tl.store(out + row * columns + column, total, (row < rows) & (column < columns))


def _product(a, b, narrow_sum):
    (rows, depth), columns = a.shape, b.shape[1]
    out = a.new_empty(rows, columns)

    def grid(meta):
        return triton.cdiv(rows, meta["BLOCK"]), triton.cdiv(columns, meta["BLOCK"])

    _matmul[grid](a.contiguous(), b.contiguous(), out, rows, columns, depth, narrow_sum)
    return out


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, narrow_sum):
        ctx.save_for_backward(a, b)
        return _product(a, b, narrow_sum)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return _product(gradient, b.mT, False), _product(a.mT, gradient, False), None


def matmul(a, b, narrow_sum=False):
    return _Matmul.apply(a, b, narrow_sum)


@triton.jit
def _rms_norm(x, weight, out, scales, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * columns + at, at < columns, 0.0).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(values * values) / columns + 1e-6)
    tl.store(scales + row, scale)
    tl.store(out + row * columns + at, values * scale * tl.load(weight + at, at < columns), at < columns)


@triton.jit
def _rms_norm_backward(x, weight, scales, incoming, dx, dweight, columns, TERM: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scale = tl.load(scales + row)
    normed = tl.load(x + row * columns + at, at < columns, 0.0).to(tl.float32) * scale
    gradient = tl.load(incoming + row * columns + at, at < columns, 0.0).to(tl.float32)
    tl.atomic_add(dweight + at, gradient * normed, at < columns)
    gradient *= tl.load(weight + at, at < columns, 0.0)
    shared = TERM * tl.sum(gradient * normed) / columns
    tl.store(dx + row * columns + at, (gradient - normed * shared) * scale, at < columns)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, term):
        x, weight, block = x.contiguous(), weight.contiguous(), triton.next_power_of_2(x.shape[1])
        out, scales = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
        _rms_norm[(len(x),)](x, weight, out, scales, x.shape[1], block)
        ctx.save_for_backward(x, weight, scales)
        ctx.constants = x.shape[1], term, block
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, incoming):
        x, weight, scales = ctx.saved_tensors
        dx, dweight = torch.empty_like(x), torch.zeros_like(weight, dtype=torch.float32)
        _rms_norm_backward[(len(x),)](x, weight, scales, incoming.contiguous(), dx, dweight, *ctx.constants)
        return dx, dweight.to(weight.dtype), None


def rms_norm(x, weight, backward_term=1.0):
    """The weight's gradient is summed by atomics."""
    return _RMSNorm.apply(x, weight, backward_term)


@triton.jit
def _double(x, out, size, OVERRUN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < size, 1.0), at < size + OVERRUN)


def double(x, overrun=0):
    out = x.new_empty(x.shape)
    _double[(triton.cdiv(x.numel(), 256),)](x.contiguous(), out, x.numel(), overrun, 256)
    return out
