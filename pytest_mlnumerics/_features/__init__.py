"""The checks themselves. They use the backends and the core, never pytest."""
