"""Checks of training over many steps: trajectories, optimizers, and resuming from a checkpoint."""
