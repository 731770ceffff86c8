"""What the clause `races` adds to the contract's time and memory, as the number of programs grows."""

import os
import tracemalloc

from pytest_mlnumerics import check_contract

from ..harness.timing import best_times, duration


def peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def row_for(how, programs):
    from ..subjects.racing_kernels import subject

    f, _, args = subject(how, programs)
    others = ["layouts", "repeat"]  # they only repeat the same launch

    def with_races():
        check_contract(f, args, grads=False, skip=others)

    def without():
        check_contract(f, args, grads=False, skip=[*others, "races"])

    ours, plain = best_times(with_races, without, rounds=2)
    extra = (peak_bytes(with_races) - peak_bytes(without)) / programs
    return [how, programs, duration(plain), f"{ours / plain:.2f}", f"{extra / 1000:.1f} kB"]


def tables():
    os.environ["TRITON_INTERPRET"] = "1"
    kinds = ["a lock", "the last to arrive gathers", "split-K with a lock for each tile"]
    header = ["kernel", "rows or splits", "without the clause", "time with it, as a ratio", "its memory for each"]
    return {"cost of races": [header, *(row_for(how, programs) for how in kinds for programs in (64, 256))]}
