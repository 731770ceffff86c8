"""The RMS norm of `checks` with ten times the rows, whose time and memory for each element should stay the same."""

import torch

from .checks import rms_norm_table


def tables():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return {"large RMS norm": rms_norm_table(5120)}
