"""Triton kernels whose programs share memory: right ones with atomics, locks and split-K, and ones with a race."""

import torch
import triton
import triton.language as tl

COLUMNS = tl.constexpr(16)


@triton.jit
def _add_row(x, out):
    at = tl.arange(0, COLUMNS)
    tl.store(out + at, tl.load(out + at) + tl.load(x + tl.program_id(0) * COLUMNS + at))


@triton.jit
def _gather(parts, out):
    at, total = tl.arange(0, COLUMNS), tl.zeros([COLUMNS], tl.float32)
    for row in range(tl.num_programs(0)):
        total += tl.load(parts + row * COLUMNS + at)
    tl.store(out + at, total)


@triton.jit
def _column_sum(x, out, parts, flags, HOW: tl.constexpr):
    """One program for each row. Run one after another, all of these give the right sums."""
    program, last, at = tl.program_id(0), tl.num_programs(0) - 1, tl.arange(0, COLUMNS)
    row = tl.load(x + program * COLUMNS + at)
    part = parts + program * COLUMNS + at

    if HOW == "atomics":
        tl.atomic_add(out + at, row, sem="relaxed")
    elif HOW == "atomics, and a flag that each program sets":
        tl.atomic_add(out + at, row)
        tl.store(flags, 1)
    elif HOW == "a lock":
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        _add_row(x, out)
        tl.atomic_xchg(flags, 0)
    elif HOW == "a lock that acquires and releases":
        while tl.atomic_xchg(flags, 1, sem="acquire").to(tl.int1):
            pass
        _add_row(x, out)
        tl.atomic_xchg(flags, 0, sem="release")
    elif HOW == "a chain of flags":
        if program > 0:
            while tl.atomic_add(flags + program - 1, 0) == 0:
                pass
        _add_row(x, out)
        tl.atomic_xchg(flags + program, 1)
    elif HOW == "the last to arrive gathers":
        tl.store(part, row)
        if tl.atomic_add(flags, 1) == last:
            _gather(parts, out)
    elif HOW == "the last to arrive gathers, under a mask":
        tl.store(part, row)
        is_last = tl.atomic_add(flags, 1) + tl.zeros_like(at) == last
        total = tl.zeros([COLUMNS], tl.float32)
        for other in range(last + 1):
            total += tl.load(parts + other * COLUMNS + at, is_last, 0.0)
        tl.store(out + at, total, is_last)
    elif HOW == "two levels of counters":
        tl.store(part, row)
        if tl.atomic_add(flags + 1 + program % 2, 1) == (last - program % 2) // 2:  # noqa: SIM102
            if tl.atomic_add(flags, 1) == tl.minimum(last, 1):
                _gather(parts, out)

    elif HOW == "load, add and store":
        _add_row(x, out)
    elif HOW == "the first program zeroes":
        if program == 0:
            tl.store(out + at, 0.0)
        tl.atomic_add(out + at, row)
    elif HOW == "the first to arrive zeroes":
        if tl.atomic_add(flags, 1) == 0:
            tl.store(out + at, 0.0)
        tl.atomic_add(out + at, row)
    elif HOW == "the last program gathers":
        tl.store(part, row)
        if program == last:
            _gather(parts, out)
    elif HOW == "the last program gathers, after a count that it ignores":
        tl.store(part, row)
        tl.atomic_add(flags, 1)
        if program == last:
            _gather(parts, out)
    elif HOW == "the last program reads the atomic sum":
        tl.atomic_add(parts + at, row)
        if program == last:
            tl.store(out + at, tl.load(parts + at))
    elif HOW == "each program counts before it stores":
        is_last = tl.atomic_add(flags, 1) == last
        tl.store(part, row)
        if is_last:
            _gather(parts, out)
    elif HOW == "a lock whose result is not tested":
        tl.atomic_cas(flags, 0, 1)
        _add_row(x, out)
        tl.atomic_xchg(flags, 0)
    elif HOW == "a lock that is released too early":
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        total = tl.load(out + at) + row
        tl.atomic_xchg(flags, 0)
        tl.store(out + at, total)
    elif HOW == "a lock that is taken too late":
        total = tl.load(out + at) + row
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        tl.store(out + at, total)
        tl.atomic_xchg(flags, 0)
    elif HOW == "a lock that is released by a plain store":
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        _add_row(x, out)
        tl.store(flags, 0)
    elif HOW == "a relaxed lock":
        while tl.atomic_cas(flags, 0, 1, sem="relaxed") == 1:
            pass
        _add_row(x, out)
        tl.atomic_xchg(flags, 0, sem="relaxed")
    elif HOW == "two locks for one sum":
        while tl.atomic_cas(flags + program % 2, 0, 1) == 1:
            pass
        _add_row(x, out)
        tl.atomic_xchg(flags + program % 2, 0)
    elif HOW == "one scratch row for all":
        tl.store(parts + at, row)
        tl.atomic_add(out + at, tl.load(parts + at))
    elif HOW == "a scan that reads its neighbour's row":
        if program > 0:
            row += tl.load(part - COLUMNS)
        tl.store(part, row)
        if program == last:
            tl.store(out + at, row)
    else:
        tl.static_assert(HOW == "tiles that overlap by one element")
        wider = tl.arange(0, 2 * COLUMNS)
        tl.store(parts + program * COLUMNS + wider, program * 1.0, wider <= COLUMNS)
        tl.atomic_add(out + at, row)


def column_sum(x, how):
    out, parts, flags = x.new_zeros(16), x.new_zeros(len(x) + 1, 16), torch.zeros(len(x) + 3, dtype=torch.int32)
    _column_sum[(len(x),)](x.contiguous(), out, parts, flags.to(x.device), how)
    return out


@triton.jit
def _split_k(a, b, out, locks, depth, HOW: tl.constexpr):
    """A program for each tile of 16 rows and each stretch of 16 in the depth."""
    at = tl.arange(0, 16)
    rows, inner = tl.program_id(0) * 16 + at[:, None], tl.program_id(1) * 16 + at
    left, right = tl.load(a + rows * depth + inner[None, :]), tl.load(b + inner[:, None] * 16 + at[None, :])
    product, tile = tl.dot(left, right, input_precision="ieee"), out + rows * 16 + at[None, :]
    if HOW == "split-K with atomics":
        tl.atomic_add(tile, product)
    elif HOW == "split-K with a lock for each tile":
        while tl.atomic_cas(locks + tl.program_id(0), 0, 1) == 1:
            pass
        tl.store(tile, tl.load(tile) + product)
        tl.atomic_xchg(locks + tl.program_id(0), 0)
    else:
        tl.static_assert(HOW == "split-K with a lock for each split")
        while tl.atomic_cas(locks + tl.program_id(1), 0, 1) == 1:
            pass
        tl.store(tile, tl.load(tile) + product)
        tl.atomic_xchg(locks + tl.program_id(1), 0)


def split_k(a, b, how):
    out, locks = a.new_zeros(len(a), 16), a.new_zeros(max(a.shape), dtype=torch.int32)
    _split_k[len(a) // 16, len(b) // 16](a.contiguous(), b.contiguous(), out, locks, len(b), how)
    return out


RIGHT = [
    "atomics",
    "atomics, and a flag that each program sets",
    "a lock",
    "a lock that acquires and releases",
    "a chain of flags",
    "the last to arrive gathers",
    "the last to arrive gathers, under a mask",
    "two levels of counters",
    "split-K with atomics",
    "split-K with a lock for each tile",
]
RACING = [
    "load, add and store",
    "the first program zeroes",
    "the first to arrive zeroes",
    "the last program gathers",
    "the last program gathers, after a count that it ignores",
    "the last program reads the atomic sum",
    "each program counts before it stores",
    "a lock whose result is not tested",
    "a lock that is released too early",
    "a lock that is taken too late",
    "a lock that is released by a plain store",
    "a relaxed lock",
    "two locks for one sum",
    "one scratch row for all",
    "a scan that reads its neighbour's row",
    "tiles that overlap by one element",
    "split-K with a lock for each split",
]


def subject(how, rows=4):
    """The function, its plain formula, and their arguments."""
    if how.startswith("split-K"):
        return lambda a, b: split_k(a, b, how), torch.matmul, (torch.randn(32, 16 * rows), torch.randn(16 * rows, 16))
    return lambda x: column_sum(x, how), lambda x: x.sum(0), (torch.randn(rows, 16),)
