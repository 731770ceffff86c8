"""What a machine can do, and whether that meets what a test needs."""
