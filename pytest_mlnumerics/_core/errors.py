"""The exceptions and warnings that checks raise."""


class InconclusiveCheck(AssertionError):
    """The check could not tell right from wrong. The message says why, and what would help.

        with pytest.raises(InconclusiveCheck):
            check_grads(torch.sqrt, torch.zeros(3))

    It is an `AssertionError`, so the test fails. Under `@given` the example is drawn again, unless over half are so,
    or the function has clearly lost precision.
    """

    _blames_arguments = True


class StructureMismatch(AssertionError, ValueError):
    """Two objects differ in type, keys, length, shape, dtype or device."""


class UncheckedResultWarning(UserWarning):
    """Nobody looked at the result of `allclose`."""


class DeviceFault(AssertionError):
    """A kernel crashed on an accelerator. Every later call on that device will raise too."""

    def __init__(self, call: str, cause: Exception | None = None) -> None:
        super().__init__(f"{call}: a device fault, after which every call on that device will fail too. {cause}")


class NothingToDifferentiate(ValueError):
    """No output of the function has a gradient."""


class NotApplicable(ValueError):
    """A check says nothing about this op. In a suite, the message is the reason for a skip."""
