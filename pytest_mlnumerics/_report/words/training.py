"""What `check_steps`, `check_optimizer` and `check_resume` say."""

from ..._core.messages import Wording


class Steps(Wording):
    FIRST_WRONG = "first wrong at step {step}, in the change of {names:first 3}"
    OTHER_START = "the two sides differ before the first step, in {names:first 3}"
    LOST = "rounding loses {share:.0%} of the change of {key} over {steps} steps"
    AT_THE_END = "at the last step, {problem}"
    KEEP_WIDER = "Keep that state in float32."
    NOTHING_CHANGES = "the steps change nothing. Yield what they change and, in a list, put a copy of each state"


class Resume(Wording):
    INTERRUPTION = "an interruption after step {stop}"
    DIFFERS = "resumed after step {stop}, the run is first wrong at step {step}, in {names:first 3}"
    NOT_RESTORED = "Not restored: {names:first 8}"
    LOOKS_RESTORED = "The loaded run looks like the saved one. Look for state in an iterator, a closure or a global."
    NOTHING_CHANGES = "every step gives the same output. Return something that training changes, such as the loss"
    NOT_REPEATABLE = "two unbroken runs differ in {name} by more than rounding. Seed each generator in start"
