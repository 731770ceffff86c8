"""Replays other people's assertions at our defaults and at torch's, whatever tolerance their authors gave.

The pairs are the results of each op in torch's `op_db` beside those of its NumPy and Python references, and all that
some of SciPy's and optax's shipped tests compare. Only floating pairs of one shape count, NaN matches NaN, and the
expected side is cast to the other's dtype.
"""

import collections
import contextlib
import io
import itertools
import os
import tempfile
import traceback
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from pytest_mlnumerics import assert_close

from ..harness.cases import PASS, case
from ..harness.tables import grouped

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
    """Declares a case for each pair that it is given."""

    def __init__(self):
        self.seen = collections.Counter()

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
        check = partial(assert_close, actual, expected, equal_nan=True, check_dtype=False)
        peers = {"torch": partial(torch.testing.assert_close, actual, expected, equal_nan=True, check_dtype=False)}
        case(where, self.seen[where], expected=PASS, check=check, peers=peers)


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


def replay_op_db(dtype):
    from torch.testing._internal.common_methods_invocations import op_db, python_ref_db

    replay = Replay()
    for op in [*op_db, *python_ref_db]:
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
                replay.add(op.name, *pair)


def replay_suite(modules):
    """Before the modules are imported, their assertions are replaced by ones that also hand over the pair."""
    import chex
    import jax
    from scipy._lib import _array_api

    replay = Replay()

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


def groups():
    of_op_db = {("op_db", dtype): partial(replay_op_db, dtype) for dtype in DTYPES}
    return of_op_db | {(library,): partial(replay_suite, modules) for library, modules in SUITES.items()}


TITLES = {
    "op_db": "`op_db`, against its NumPy and Python references",
    "scipy": "six test modules of SciPy",
    "optax": "six test modules of optax",
}


def tables(outcomes):
    table = [["pairs from", "torch passes", "of those, we reject", "we pass, and torch rejects"]]
    for title, own in (grouped(outcomes, lambda outcome: TITLES[outcome.group[0]]) | {"all": outcomes}).items():
        passes = collections.Counter((outcome.peers["torch"] == PASS, outcome.verdict == PASS) for outcome in own)
        torch_passes = passes[True, True] + passes[True, False]
        table.append([title, f"{torch_passes:,}", passes[True, False], passes[False, True]])
    return {"real assertions": table}
