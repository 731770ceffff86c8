"""What a kernel owes its caller besides the right values."""
