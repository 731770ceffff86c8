"""Runs the groups of one benchmark in worker processes."""

import concurrent.futures
import functools
import importlib
import multiprocessing
import os
import warnings

import jax
import torch

from .cases import as_label, run_group
from .drawing import ignore_constants_in_source_files

# A verdict near its bound follows the last bits of a kernel. With these, x86-64 machines choose the same kernels.
ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_CBWR": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "TRITON_INTERPRET": "1",
}


def overhead_seconds(benchmark, group):
    """What a group takes beside its checks, to make its arguments and to return its outcomes."""
    if benchmark == "real_assertions":  # its arguments come from whole suites of other libraries
        return 2 if group[0] == "op_db" else 30
    return 0.2


def module_of(benchmark):
    return importlib.import_module(f"benchmarks.verdicts.{benchmark}")


@functools.cache
def groups_of(benchmark):
    return {tuple(map(as_label, labels)): declare for labels, declare in module_of(benchmark).groups().items()}


def run_groups(benchmark, groups, *, with_peers):
    """Yield each group with its outcomes. A benchmark gets new workers, since some change torch's global settings."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])  # which would take each worker seconds to import
    run = functools.partial(_run_in_worker, benchmark, with_peers)
    with concurrent.futures.ProcessPoolExecutor(min(len(groups), os.cpu_count()), context, _prepare_worker) as pool:
        yield from zip(groups, pool.map(run, groups), strict=True)


def _prepare_worker():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    ignore_constants_in_source_files()


def _run_in_worker(benchmark, with_peers, group):
    outcomes = run_group(group, groups_of(benchmark)[group], with_peers=with_peers)
    jax.clear_caches()  # or the compiled functions of all groups stay in memory
    return outcomes
