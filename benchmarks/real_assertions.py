"""Replays other people's assertions at our defaults and at torch's, whatever tolerance their authors gave.

The pairs are the results of each op in torch's `op_db` beside those of its NumPy and Python references, and all that
some of SciPy's and optax's shipped tests compare. Only floating pairs of one shape count, NaN matches NaN, and the
expected side is cast to the other's dtype. Arguments name the sources, and `--verbose` lists each pair that torch
passes and we reject.
"""

import argparse
import collections
import contextlib
import io
import itertools
import os
import tempfile
import traceback
import warnings

import numpy as np
import pytest
import torch
from tables import print_table, share
from torch.utils import _pytree as pytree

from pytest_mlnumerics import allclose

SUITES = {
    "scipy": (
        "scipy.linalg.tests.test_basic",
        "scipy.linalg.tests.test_matfuncs",
        "scipy.ndimage.tests.test_interpolation",
        "scipy.signal.tests.test_windows",
        "scipy.spatial.tests.test_distance",
        "scipy.special.tests.test_basic",
    ),
    "optax": (
        "optax.losses._classification_test",
        "optax.losses._regression_test",
        "optax.schedules._schedule_test",
        "optax.transforms._accumulation_test",
        "optax.transforms._clipping_test",
        "optax.tree_utils._tree_math_test",
    ),
}
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
SAMPLES = 4  # of each op in each dtype
MOST_FROM_A_LINE = 50  # so that one loop does not make up the figure


class Replay:
    def __init__(self, verbose):
        self.verbose, self.verdicts, self.seen = verbose, collections.Counter(), collections.Counter()

    def add(self, where, actual, expected):
        actual, expected = as_tensor(actual), as_tensor(expected)
        if actual is None or expected is None or self.seen[where] == MOST_FROM_A_LINE:
            return
        expected = expected if expected.ndim else expected.expand(actual.shape)
        if not (actual.is_floating_point() or actual.is_complex()) or actual.shape != expected.shape:
            return
        self.seen[where] += 1
        # The peer would take the tolerance of the wider dtype, which nobody means.
        expected = expected.to(actual.dtype) if expected.is_complex() <= actual.is_complex() else expected
        try:
            torch.testing.assert_close(actual, expected, equal_nan=True, check_dtype=False)
            torch_passes = True
        except AssertionError:
            torch_passes = False
        result = allclose(actual, expected, equal_nan=True)
        self.verdicts[torch_passes, bool(result)] += 1
        if self.verbose and torch_passes and not result:
            print(where, *str(result).splitlines()[2:6], sep=" | ", file=self.verbose, flush=True)


def as_tensor(value):
    if isinstance(value, torch.Tensor):
        is_plain = value.layout == torch.strided and value.dtype != torch.complex32
        return value.detach().resolve_conj() if is_plain else None
    try:
        values = np.array(value, order="C")
        if values.dtype.name == "bfloat16":
            return torch.from_numpy(values.astype(np.float32)).bfloat16()
        return None if np.ma.isMaskedArray(value) else torch.from_numpy(values)
    except (TypeError, ValueError):  # no numbers, a dtype that torch lacks, or a traced array
        return None


def replay_op_db(replay):
    from torch.testing._internal.common_methods_invocations import op_db, python_ref_db

    for op, dtype in itertools.product([*op_db, *python_ref_db], DTYPES):
        is_python = hasattr(op, "torch_opinfo")
        has_reference = is_python or (op.ref is not None and dtype is not torch.bfloat16)
        if not has_reference or dtype not in op.supported_dtypes("cpu") or op.has_nondeterministic_output:
            continue
        if "empty" in op.name:  # what it returns is uninitialised
            continue
        torch.manual_seed(0)
        for sample in itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES):
            other, reference = (sample, op.torch_opinfo) if is_python else (sample.numpy(), op.ref)
            try:
                expected = reference(other.input, *other.args, **other.kwargs)
                actual = op(sample.input, *sample.args, **sample.kwargs)
            except Exception:  # the two do not take the same arguments
                continue
            for pair in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=False):
                replay.add(f"{op.name} {dtype}", *pair)


def replay_suite(replay, modules):
    """Before the modules are imported, their assertions are replaced by ones that also hand over the pair."""
    import chex
    import jax
    from scipy._lib import _array_api

    def watch(holder, name, leaves=lambda value: [value]):
        original = getattr(holder, name)

        def watcher(actual, desired, *args, **kwargs):
            original(actual, desired, *args, **kwargs)  # a pair that its author expects to differ stops here
            caller = traceback.extract_stack(limit=2)[0]
            if "test" in os.path.basename(caller.filename):
                for pair in zip(leaves(actual), leaves(desired), strict=False):
                    replay.add(f"{os.path.basename(caller.filename)}:{caller.lineno}", *pair)

        patch.setattr(holder, name, watcher)

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for name in ("assert_allclose", "assert_almost_equal", "assert_array_almost_equal"):
            watch(np.testing, name)
        for name in ("xp_assert_close", "assert_almost_equal", "assert_array_almost_equal"):
            watch(_array_api, name)
        watch(chex, "assert_trees_all_close", jax.tree.leaves)
        with contextlib.suppress(ImportError):
            from optax._src import test_utils

            watch(test_utils, "assert_trees_all_close", jax.tree.leaves)
        patch.chdir(folder)
        with contextlib.redirect_stdout(io.StringIO()):
            pytest.main(["-pno:randomly", "-pno:mlnumerics", "-m", "not slow and not xslow", "--pyargs", *modules])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=["op_db", *SUITES])
    parser.add_argument("--verbose", action="store_true")
    options, rows, total = parser.parse_args(), [], collections.Counter()
    warnings.simplefilter("ignore")

    def row(name, verdicts):
        passed = verdicts[True, True] + verdicts[True, False]
        return [name, f"{verdicts.total():,}", share(verdicts[True, False], passed), verdicts[False, True]]

    with open(os.dup(1), "w") as terminal:  # which pytest does not capture
        for source in options.sources:
            replay = Replay(options.verbose and terminal)
            replay_op_db(replay) if source == "op_db" else replay_suite(replay, SUITES[source])
            rows.append(row(source, replay.verdicts))
            total += replay.verdicts
    header = ["source", "pairs", "torch passes, and we reject", "torch rejects, and we pass"]
    print_table(header, [*rows, row("all", total)])


if __name__ == "__main__":
    main()
