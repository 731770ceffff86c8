"""A user's call as data, and the only code that runs it."""
