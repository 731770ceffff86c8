"""Runs a function on several ranks of `torch.distributed`."""
