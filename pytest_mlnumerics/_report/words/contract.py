"""What `check_contract` says."""

from ..._core.messages import Wording


class Broken(Wording):
    CLAUSE = "{clause} is broken in the {which_pass} pass: {problem}"
    UNDECIDED = "{problem}, and {doubt}"
    MISUSE = "{text}"
    OVERWRITTEN = "a second call overwrites the first one's results: {difference}"
    RAISES = "it raises {error:error}"
    ROW_SHAPE = "{key} has shape {shape}, not {expected}"


class Gap(Wording):
    """Why the guard may have missed a fault."""

    UNSEEN_ALLOCATION = "{key} was allocated out of its sight"
    BLIND = "{why}"


class When(Wording):
    """The circumstances under which the results must stay the same."""

    NEW_MEMORY_HOLDS = "when new memory holds bytes of {poison:#x}"
    FENCES_HOLD = "when the memory around each tensor holds bytes of {poison:#x}"
    SECOND_CALL = "in a second call"
    FIRST_CALL = "in the very first call"
    SECOND_BACKWARD = "in a second backward pass"
    INTERLEAVED = "when another forward pass comes before the backward pass"
    AFTER_OTHER_VALUES = "after a call on other values"
    AFTER_LARGER_VALUES = "after a call on larger values"
    LAID_OUT = "when {layouts}"
    OTHER_ROWS_CHANGE = "in rows {first}::2, when the other rows change"
    FEWER_ROWS = "with {count} of {total} rows"


class LaidOut(Wording):
    ALL = "{each:and}"
    NAMED = "{key} is {layout}"
    SPREAD = "{key} is spread over 2^31 elements"
