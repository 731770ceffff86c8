"""`assert_close` on CUDA beside `torch.testing.assert_close`."""

import itertools

import torch

from pytest_mlnumerics import assert_close, available

from ..harness.cases import as_label
from ..harness.racing import HEADER, pair, race
from ..harness.tables import as_markdown


def tables():
    if not available("cuda"):
        raise SystemExit("this benchmark needs a CUDA device")
    table = [HEADER]
    for dtype, exponent in itertools.product((torch.float32, torch.float16, torch.bfloat16), (16, 25, 28)):
        work, arrays = f"2^{exponent} {as_label(dtype)}", pair(1 << exponent, dtype, "cuda")
        table.append(race(work, "torch", assert_close, torch.testing.assert_close, *arrays, number=10))
    return {"CUDA": table}


if __name__ == "__main__":  # without the runner, which needs the development dependencies
    print(as_markdown(tables()["CUDA"]))
