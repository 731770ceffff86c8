"""A user's function and arguments as a program that can be run again, in any precision."""
