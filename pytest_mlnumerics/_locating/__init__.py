"""Says where a failure began. It runs only after one, and never changes a verdict."""
