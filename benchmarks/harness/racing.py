"""Times a comparison beside its peer."""

import functools

import torch

from .timing import best_times, duration, extra_bytes, megabytes

HEADER = ["work", "peer", "ours", "times as fast", "our extra memory"]


def race(work, peer_name, ours, peer, *args, memory=False, **timing):
    ours, peer = (functools.partial(call, *args) for call in (ours, peer))
    own, theirs = best_times(ours, peer, **timing)
    return [work, peer_name, duration(own), f"{theirs / own:.1f}", megabytes(extra_bytes(ours)) if memory else ""]


def pair(size, dtype=torch.float32, device="cpu"):
    """Two results that differ by rounding, so that no shortcut for equal arrays applies."""
    expected = torch.randn(size, device=device)
    return (expected * (1 + torch.finfo(dtype).eps / 3) + expected * 1e-7).to(dtype), expected.to(dtype)
