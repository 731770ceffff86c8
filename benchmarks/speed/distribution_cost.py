"""The time that `check_distribution` takes beyond its sampler's own, and its memory, for two sizes of vocabulary."""

import time

import torch

from pytest_mlnumerics import check_distribution

from ..harness.timing import extra_bytes, megabytes


def row_for(rows, classes):
    probabilities = (2 * torch.randn(rows, classes)).softmax(-1)
    totals, in_sampler, results = probabilities.double().cumsum(-1), [0.0], []

    def sample():
        start = time.process_time()
        drawn = torch.searchsorted(totals, totals[:, -1:] * torch.rand(rows, 1, dtype=torch.float64))
        in_sampler[0] += time.process_time() - start
        return drawn

    start = time.process_time()
    memory = extra_bytes(lambda: results.append(check_distribution(sample, probabilities)))
    seconds, result = time.process_time() - start - in_sampler[0], results[0]
    longer = extra_bytes(lambda: check_distribution(sample, probabilities, calls=8 * result.calls))
    figures = f"{result.calls:,}", f"{result.resolution:.1%}", f"{seconds:.1f} s", megabytes(memory), megabytes(longer)
    return [f"{rows} rows of {classes:,} classes", *figures]


def tables():
    torch.set_num_threads(1)
    header = ["sampler", "calls", "resolution", "our time", "our memory", "with 8 times the calls"]
    return {"cost of a distribution": [header, row_for(64, 32), row_for(64, 150_000)]}
