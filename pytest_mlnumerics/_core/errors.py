"""The exceptions and warnings that checks raise."""


class InconclusiveCheck(AssertionError):
    """The check could not tell right from wrong. The message says why, and what would help."""


class StructureMismatch(AssertionError, ValueError):
    """Two objects differ in type, keys, length, shape, dtype or device."""


class UncheckedResultWarning(UserWarning):
    """Nobody looked at the result of `allclose`."""
