"""What `check_transforms` says."""

from ..._core.messages import Wording


class Transform(Wording):
    CANNOT_COMPILE = "f works as it is, and raises under {transform}: {error:error}"
    BATCHING_RAISES = "f works on each example, and raises {when}: {error:error}"
