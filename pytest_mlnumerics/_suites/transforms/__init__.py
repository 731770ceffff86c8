"""`check_transforms`: an op under its framework's compiler and under `vmap`, against the plain op."""
