"""`op_suite` on interpreted kernels."""

from unittest import mock

import pytest
import torch

from pytest_mlnumerics import op_suite

triton, tl = map(pytest.importorskip, ("triton", "triton.language"))


def run_test(suite, name="test_reference"):
    request = mock.Mock()
    request.node.name = request.node.nodeid = name
    getattr(suite(), name)(request, torch.device("cpu"), torch.float32)


def row_sum(configs, seen, **options):
    @triton.autotune(configs, key=["columns"], **options)
    @triton.jit
    def kernel(x, out, columns, BLOCK: tl.constexpr):
        at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(out + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * columns + at, at < columns, 0.0)))

    def f(x):
        out = x.new_zeros(len(x))
        kernel[lambda meta: (len(x), triton.cdiv(x.shape[1], meta["BLOCK"]))](x.contiguous(), out, x.shape[1])
        seen.append((*x.shape, kernel.best_config))
        return out

    return op_suite(f, reference=lambda x: x.sum(1), inputs="rows d", grads=False, max_examples=2)


def test_sides_follow_the_interpreters_work_and_warps_are_not_tried():
    configs, seen = [triton.Config({"BLOCK": size}, warps) for size in (512, 1024) for warps in (2, 4)], []
    run_test(row_sum(configs, seen, reset_to_zero=["out"]))
    assert 129 <= max(rows for rows, _, _ in seen) < 4097
    assert {config for _, columns, config in seen if columns == 4097} == {configs[0], configs[2]}


def test_a_missing_reset_to_zero_fails_each_time():
    suite = row_sum([triton.Config({"BLOCK": size}) for size in (512, 1024)], [])
    for _ in range(2):
        with pytest.raises(AssertionError, match=r"(?s)wrong.*reset_to_zero"):
            run_test(suite)


def test_compiling_is_skipped_by_name():
    with pytest.raises(pytest.skip.Exception, match=r"torch\.compile cannot take a kernel"):
        run_test(row_sum([triton.Config({"BLOCK": 512})], []), "test_transforms")
